"""Pieces that several kinds of pod share."""

from collections.abc import Collection
from typing import Final, NamedTuple

from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.api.spec import SecretKey, Spec, Variable
from ascend_operator.facts import selectors
from ascend_operator.facts.pools import NodePool
from ascend_operator.plan import command, sources
from ascend_operator.render.merge import merge
from ascend_runtime import contract

ENGINE_CONTAINER: Final = "engine"
# Names what a pod without NPUs does for its service.
TASK_LABEL: Final = f"{contract.GROUP}/task"
HUB_CACHE = "/var/cache/hub"
HUB_CACHE_VOLUME = "hub-cache"
_CA_FOLDER = "/etc/ascend-inference/hub-ca"
_TOKEN_VARIABLES = {"hf": "HF_TOKEN", "modelscope": "MODELSCOPE_API_TOKEN"}
_FOLDER_VARIABLES = ("_HOME", "_CACHE", "_PATH")
_INHERITED = ("nodeSelector", "tolerations", "imagePullSecrets", "securityContext")
UNPRIVILEGED_POD: Object = {
    "runAsNonRoot": True,
    "runAsUser": 65532,
    "runAsGroup": 65532,
    "seccompProfile": {"type": "RuntimeDefault"},
}
UNPRIVILEGED_CONTAINER: Object = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}


def labels(service: str, role: str | None = None) -> dict[str, str]:
    """Return the labels that select a service's objects, or those of one role."""
    return {contract.SERVICE_LABEL: service, **({contract.ROLE_LABEL: role} if role else {})}


def plain(values: dict[str, str]) -> list[Object]:
    """Write variables whose values Kubernetes must not expand."""
    return [{"name": name, "value": command.escape(value)} for name, value in values.items()]


def from_field(name: str, path: str) -> Object:
    """Write a variable that holds one of the pod's own fields."""
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def from_secret(name: str, secret: SecretKey) -> Object:
    """Write a variable that holds one key of a Secret."""
    return {"name": name, "valueFrom": {"secretKeyRef": secret.dump()}}


def user_variables(variables: list[Variable]) -> list[Object]:
    """Write a role's `env`, with its literal values kept literal."""
    return [
        variable.dump() if variable.value_from else plain({variable.name: variable.value or ""})[0]
        for variable in variables
    ]


def pull_secrets(site: Site) -> Object:
    """Return the pod spec's `imagePullSecrets`, if the site has any."""
    secrets = [{"name": name} for name in site.image_pull_secrets]
    return {"imagePullSecrets": secrets} if secrets else {}


class Access(NamedTuple):
    """What a pod needs to read something."""

    volumes: list[Object]
    mounts: list[Object]
    variables: list[Object]


def hub_access(schemes: Collection[str], token: SecretKey | None, site: Site) -> Access:
    """The site's mirrors and certificate authority for these hubs, and the service's token."""
    found = Access([], [], [])
    if not schemes:
        return found
    found.volumes.append({"name": HUB_CACHE_VOLUME, "emptyDir": {}})
    found.mounts.append({"name": HUB_CACHE_VOLUME, "mountPath": HUB_CACHE})
    settings: dict[str, str | None] = {}
    if (bundle := site.hub_ca_bundle).config_map:
        source = {"name": bundle.config_map, "items": [{"key": bundle.key, "path": "ca.crt"}]}
        found.volumes.append({"name": "ais-hub-ca", "configMap": source})
        found.mounts.append({"name": "ais-hub-ca", "readOnly": True, "mountPath": _CA_FOLDER})
        # OpenSSL and httpx read the first, and requests only the second.
        settings |= dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"), f"{_CA_FOLDER}/ca.crt")
    if "hf" in schemes:
        settings |= {"HF_HOME": HUB_CACHE, "HF_ENDPOINT": site.hugging_face_endpoint}
        # Xet would fetch the weights from Hugging Face's own storage, past the mirror.
        settings["HF_HUB_DISABLE_XET"] = site.hugging_face_endpoint and "1"
    if "modelscope" in schemes:
        settings |= {"VLLM_USE_MODELSCOPE": "true", "MODELSCOPE_CACHE": HUB_CACHE}
        # The engine's client puts https:// before whatever it is given.
        domain = (site.model_scope_endpoint or "").removeprefix("https://")
        settings["MODELSCOPE_DOMAIN"] = domain.rstrip("/")
    found.variables.extend(plain({name: value for name, value in settings.items() if value}))
    if token:
        found.variables.extend(from_secret(_TOKEN_VARIABLES[hub], token) for hub in sorted(schemes))
    return found


def model_access(spec: Spec, site: Site) -> Access:
    """The volumes, mounts and variables with which a pod reads its weights."""
    every = sources.every(spec)
    hubs = {weights.location.scheme for weights in every if weights.location.on_hub}
    found = hub_access(hubs, spec.model.token_secret, site)
    volumes: dict[str, Object] = {}
    for weights in (weights for weights in every if not weights.location.on_hub):
        where = weights.location
        source: Object = {"hostPath": {"path": where.source, "type": "Directory"}}
        if where.scheme == "pvc":
            source = {"persistentVolumeClaim": {"claimName": where.source, "readOnly": True}}
        # A pod cannot hold one claim as two volumes.
        name = next((known for known, other in volumes.items() if other == source), weights.volume)
        volumes[name] = source
        found.mounts.append({"name": name, "readOnly": True, "mountPath": weights.mount_point})
    found.volumes.extend({"name": name, **source} for name, source in volumes.items())
    return found


def _reaches_hub(variable: str) -> bool:
    """Cache folders are left out: they lie on volumes that only decode mounts."""
    hub = variable.startswith(("HF_", "MODELSCOPE_")) and not variable.endswith(_FOLDER_VARIABLES)
    return hub or variable.upper().endswith("_PROXY")


def hub_variables(variables: list[Object]) -> list[Object]:
    """Those of an engine's variables that name proxies, mirrors and tokens."""
    return [variable for variable in variables if _reaches_hub(variable["name"])]


def with_variables(access: Access, variables: list[Object]) -> Access:
    """Lay a manifest's own variables over the site's."""
    return access._replace(variables=merge(access.variables, variables, "env"))


def like_decode(spec: Spec) -> tuple[Object, list[Object]]:
    """What a pod that reads the model takes from decode: pod fields, and variables for the hub.

    The fields decide where it runs and what it may read there. The variables name proxies,
    mirrors and tokens.
    """
    decode = merge({}, spec.decode.pod_template).get("spec", {})
    own = [c for c in decode.get("containers", ()) if c.get("name") == ENGINE_CONTAINER]
    variables: list[Object] = []
    for given in (user_variables(spec.decode.env), *(c.get("env", []) for c in own)):
        variables = merge(variables, hub_variables(given), "env")
    return {field: decode[field] for field in _INHERITED if field in decode}, variables


def keep_within(pod_spec: Object, pool: NodePool) -> None:
    """Confine a pod to its pool, after the user's template, which can narrow it but not leave."""
    if pool.tolerations:
        pod_spec["tolerations"] = [*pod_spec.get("tolerations", ()), *pool.tolerations]
    alternatives = pool.node_selectors
    if len(alternatives) == 1:
        exact = {k: value for k, value in pool.node_selector.items() if isinstance(value, str)}
        if exact:
            pod_spec["nodeSelector"] = {**pod_spec.get("nodeSelector", {}), **exact}
        alternatives = [{k: value for k, value in pool.node_selector.items() if k not in exact}]
    if any(alternatives):
        affinity = pod_spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        required["nodeSelectorTerms"] = [
            {**term, "matchExpressions": [*term.get("matchExpressions", ()), *expressions]}
            for term in required.get("nodeSelectorTerms") or [{}]
            for expressions in map(selectors.expressions, alternatives)
        ]
