"""What a service has once: its routers, their access, its Services and its network policy."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Router, RouterLimits, SecretKey
from ascend_operator.plan import names, ports
from ascend_operator.plan.command import escape
from ascend_operator.render import common, guard, limits
from ascend_operator.render.merge import merge
from ascend_runtime import contract

CONTAINER = "router"
_RBAC = "rbac.authorization.k8s.io"
_STOP_SECONDS = 15
_KEYS_FOLDER = "/var/run/ascend-inference/api-keys"
_ENGINE_PODS = {"key": contract.INSTANCE_LABEL, "operator": "Exists"}
# A router is cheap to move, and Kubernetes would otherwise wait five minutes.
LEAVE_A_LOST_NODE: Final = [
    {
        "key": f"node.kubernetes.io/{state}",
        "operator": "Exists",
        "effect": "NoExecute",
        "tolerationSeconds": 10,
    }
    for state in ("not-ready", "unreachable")
]


class Media(NamedTuple):
    """The hosts of spec.model.mediaHosts, and those of decode's --allowed-media-domains."""

    hosts: Sequence[str] = ()
    domains: Sequence[str] = ()


_PUBLIC_MEDIA = Media()


def named(api_version: str, kind: str, name: str, **body: object) -> Object:
    """An object, before it has a namespace and an owner."""
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **body}


def _limit_flags(asked: RouterLimits) -> list[str]:
    """Only those that are set, so that an older image in `podTemplate` still starts."""
    changed = asked.model_dump(exclude_defaults=True, by_alias=False)
    return [f"--{name.replace('_', '-')}={value}" for name, value in changed.items()]


def _mount_keys(pod_spec: Object, keys: SecretKey) -> None:
    """The kubelet refreshes a mounted Secret, and never a variable."""
    secret = {"secretName": keys.name, "items": [{"key": keys.key, "path": "keys"}]}
    pod_spec["volumes"] = [{"name": "ais-api-keys", "secret": secret}]
    (container,) = pod_spec["containers"]
    container["volumeMounts"] = [
        {"name": "ais-api-keys", "mountPath": _KEYS_FOLDER, "readOnly": True}
    ]
    container["env"] = [
        *common.plain({contract.API_KEY_FILE: f"{_KEYS_FOLDER}/keys"}),
        # An older router image, which `podTemplate` can name, would otherwise ask for no key.
        common.from_secret(contract.API_KEY, keys),
    ]


def _own_container(pod: Object) -> Object:
    found: Object = next(c for c in pod["spec"]["containers"] if c["name"] == CONTAINER)
    return found


def _media_flags(media: Media) -> list[str]:
    lists = {"--media-hosts": media.hosts, "--media-domains": media.domains}
    return [escape(f"{flag}={' '.join(hosts)}") for flag, hosts in lists.items() if hosts]


def sends_key(service: str, rendered: list[Object], site: Site) -> bool:
    """Whether the routers among these objects can reach an engine that asks for its key."""
    deployments = {i["metadata"]["name"]: i for i in rendered if i["kind"] == "Deployment"}
    pod = deployments[names.router(service)]["spec"]["template"]
    return guard.knows_keys(_own_container(pod)["image"], site)


def _router_pod(
    service: str, router: Router, drain_seconds: int, site: Site, media: Media
) -> Object:
    container = {
        "name": CONTAINER,
        "image": site.operator_image,
        "command": ["python3", "-m", "ascend_runtime.router"],
        "args": [
            f"--service={service}",
            f"--port={ports.ROUTER_HTTP}",
            f"--admin-port={ports.ROUTER_ADMIN}",
            f"--drain-seconds={drain_seconds}",
            *_limit_flags(router.limits),
            *_media_flags(media),
        ],
        "ports": [
            {"name": "http", "containerPort": ports.ROUTER_HTTP},
            {"name": "admin", "containerPort": ports.ROUTER_ADMIN},
        ],
        "resources": {"requests": {"cpu": "500m", "memory": "256Mi"}},
        "readinessProbe": {
            "httpGet": {"path": "/ready", "port": "admin"},
            "periodSeconds": 2,
            "timeoutSeconds": 5,
        },
        "securityContext": common.UNPRIVILEGED_CONTAINER,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": common.labels(service, "router")},
    }
    pod: Object = {
        "metadata": {
            "labels": common.labels(service, "router"),
            "annotations": {contract.GUARDED_ANNOTATION: "true"},
        },
        "spec": {
            "serviceAccountName": names.router(service),
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": drain_seconds + _STOP_SECONDS,
            "securityContext": common.UNPRIVILEGED_POD,
            "containers": [container],
            "tolerations": LEAVE_A_LOST_NODE,
            "topologySpreadConstraints": [spread],
            **common.pull_secrets(site),
        },
    }
    if router.api_key_secret:
        _mount_keys(pod["spec"], router.api_key_secret)
    merged: Object = merge(pod, router.pod_template)
    own = _own_container(merged)
    guard.mount_key(merged["spec"], own, service)
    # A quota on limits refuses a pod without them. The router can hold each body twice.
    limits.set_default(
        own, cpu="2", memory=f"{4096 + 2 * router.limits.max_buffered_bytes // 2**20}Mi"
    )
    return merged


def _services(service: str, router: Router) -> list[Object]:
    routers, exposed = common.labels(service, "router"), router.service
    http = {"name": "http", "port": exposed.port, "targetPort": "http"}
    public = named(
        "v1", "Service", service, spec={"type": exposed.type, "selector": routers, "ports": [http]}
    )
    public["metadata"]["annotations"] = exposed.annotations
    # Peers need each other's names before they are ready, and routers' while those stop.
    headless = {"clusterIP": "None", "publishNotReadyAddresses": True}
    admin = {"name": "admin", "port": ports.ROUTER_ADMIN}
    return [
        public,
        named(
            "v1",
            "Service",
            names.peers(service),
            spec={**headless, "selector": common.labels(service)},
        ),
        named(
            "v1",
            "Service",
            names.router(service),
            spec={**headless, "selector": routers, "ports": [admin]},
        ),
    ]


def inside(service: str, site: Site) -> Object:
    """An ingress rule for the service's own pods and the site's engine peers."""
    return {"from": [{"podSelector": {"matchLabels": common.labels(service)}}, *site.engine_peers]}


def policy(name: str, pods: Object, ingress: list[Object]) -> Object:
    """A NetworkPolicy that lets only `ingress` reach these pods."""
    spec = {"podSelector": pods, "ingress": ingress, "policyTypes": ["Ingress"]}
    return named("networking.k8s.io/v1", "NetworkPolicy", name, spec=spec)


def _network_policies(service: str, site: Site, pool: str) -> list[Object]:
    """The engines' key guards only HTTP. KV transfer, HCCL and vLLM's own sockets have none."""
    engines = {"matchLabels": common.labels(service), "matchExpressions": [_ENGINE_PODS]}
    routers = {"matchLabels": common.labels(service, "router")}
    public = {"ports": [{"port": ports.ROUTER_HTTP}]}
    draining = site.host_network_ingress(pool, ports.ROUTER_ADMIN)
    return [
        # Some engine ports are chosen at random, so none is singled out.
        policy(names.peers(service), engines, [inside(service, site)]),
        policy(names.router(service), routers, [inside(service, site), public, *draining]),
    ]


def objects(
    service: str,
    router: Router,
    drain_seconds: int,
    site: Site,
    pool: str,
    media: Media = _PUBLIC_MEDIA,
) -> list[Object]:
    """The router objects of a service. They hold no state, so they follow today's Helm values."""
    name = names.router(service)
    deployment = {
        "selector": {"matchLabels": common.labels(service, "router")},
        "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
        "revisionHistoryLimit": 1,
        "template": _router_pod(service, router, drain_seconds, site, media),
    }
    return [
        *(_network_policies(service, site, pool) if site.network_policy else []),
        *_services(service, router),
        named("v1", "ServiceAccount", name),
        named(
            f"{_RBAC}/v1",
            "Role",
            name,
            rules=[{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}],
        ),
        named(
            f"{_RBAC}/v1",
            "RoleBinding",
            name,
            roleRef={"apiGroup": _RBAC, "kind": "Role", "name": name},
            subjects=[{"kind": "ServiceAccount", "name": name}],
        ),
        named("apps/v1", "Deployment", name, spec=deployment),
    ]
