"""What `aisctl doctor` reads of a cluster. It only ever sends GET."""

from dataclasses import dataclass, field

from ascend_operator.api.base import Object
from ascend_operator.facts import device_plugin
from ascend_operator.facts.device_plugin import DevicePlugin
from ascend_runtime.kube import ApiError, Kube, path_of

_FORBIDDEN = 403
_OPERATOR = "app.kubernetes.io/name=ascend-operator"


@dataclass(frozen=True)
class Volcano:
    """Volcano's scheduler, as its Deployment and ConfigMap show it."""

    name: str
    is_ready: bool
    release: tuple[int, int] | None
    # None if its configuration could not be read.
    has_ascend_plugin: bool | None


@dataclass
class Survey:
    """What was read. A list is None where the user may not read it."""

    kubernetes: str
    nodes: list[Object]
    has_pod_groups: bool
    plugins: list[DevicePlugin] | None = None
    schedulers: list[Volcano] | None = None
    # The `site.json` of each installed operator, by its ConfigMap's namespace and name.
    installed: dict[str, str] | None = None
    namespace: Object | None = None
    # What the user had no permission to read.
    unseen: list[str] = field(default_factory=list)


def _name(item: Object) -> str:
    return f"{item['metadata']['namespace']}/{item['metadata']['name']}"


class _Reader:
    def __init__(self, kube: Kube, unseen: list[str]) -> None:
        self._kube, self._unseen = kube, unseen

    async def get(self, what: str, path: str, **query: str) -> Object | None:
        try:
            return await self._kube.call("GET", path, **query)
        except ApiError as error:
            if error.status == _FORBIDDEN:
                self._unseen.append(what)
            elif error.status != 404:
                raise
            return None

    async def everywhere(
        self, api_version: str, kind: str, usual_namespace: str, **query: str
    ) -> tuple[list[Object], bool]:
        """List a kind in all namespaces, or else in its usual one. Say whether that was all."""
        whole = await self.get(f"{kind}s in all namespaces", path_of(api_version, kind), **query)
        path = path_of(api_version, kind, usual_namespace)
        found = whole or await self.get(f"{kind}s in {usual_namespace}", path, **query)
        return found["items"] if found else [], whole is not None

    async def volcano(self, deployment: Object) -> Volcano:
        pod = deployment["spec"]["template"]["spec"]
        mounted = [v["configMap"]["name"] for v in pod.get("volumes", ()) if "configMap" in v]
        namespace, texts = deployment["metadata"]["namespace"], []
        for name in mounted or ["volcano-scheduler-configmap"]:
            path = path_of("v1", "ConfigMap", namespace, name)
            if found := await self.get(f"ConfigMap {namespace}/{name}", path):
                texts += found.get("data", {}).values()
        return Volcano(
            name=_name(deployment),
            is_ready=bool(deployment.get("status", {}).get("readyReplicas")),
            release=device_plugin.release_of(pod["containers"][0]["image"]),
            has_ascend_plugin=any("volcano-npu" in text for text in texts) if texts else None,
        )


def _is_volcano(deployment: Object) -> bool:
    image = deployment["spec"]["template"]["spec"]["containers"][0]["image"]
    return "vc-scheduler" in image or deployment["metadata"]["name"] == "volcano-scheduler"


async def take(kube: Kube, namespace: str) -> Survey:
    """Read the cluster. Without its version and nodes nothing can be said, so those raise."""
    volcano_api = await kube.find("/apis/scheduling.volcano.sh/v1beta1") or {"resources": []}
    survey = Survey(
        kubernetes=(await kube.call("GET", "/version"))["gitVersion"],
        nodes=await kube.items("/api/v1/nodes"),
        has_pod_groups=any(kind["name"] == "podgroups" for kind in volcano_api["resources"]),
    )
    reader = _Reader(kube, survey.unseen)
    daemon_sets, saw_all = await reader.everywhere("apps/v1", "DaemonSet", "kube-system")
    if (plugins := device_plugin.find(daemon_sets)) or saw_all:
        survey.plugins = plugins
    deployments, saw_all = await reader.everywhere("apps/v1", "Deployment", "volcano-system")
    if (own := list(filter(_is_volcano, deployments))) or saw_all:
        survey.schedulers = [await reader.volcano(deployment) for deployment in own]
    maps, saw_all = await reader.everywhere(
        "v1", "ConfigMap", "ascend-system", labelSelector=_OPERATOR
    )
    sites = {_name(m): m["data"]["site.json"] for m in maps if "site.json" in m.get("data", {})}
    if sites or saw_all:
        survey.installed = sites
    path = path_of("v1", "Namespace", name=namespace)
    survey.namespace = await reader.get(f"Namespace {namespace}", path)
    return survey
