"""What a service has once: its routers, their access, its Services and its network policy."""

from collections.abc import Sequence
from typing import NamedTuple

from ascend_operator.api.base import Object
from ascend_operator.api.quantity import amount
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Router, RouterLimits, SecretKey
from ascend_operator.plan import names, ports
from ascend_operator.plan.command import escape
from ascend_operator.render import common, guard, http_route, limits, proxy
from ascend_operator.render.merge import merge
from ascend_operator.render.proxy import named
from ascend_runtime import contract

CONTAINER = "router"
# The program and its prefix index. Bodies and whole answers can each add maxBufferedBytes.
_OWN_MIB = 192
_KEYS_FOLDER = "/var/run/ascend-inference/api-keys"
_ENGINE_PODS = {"key": contract.INSTANCE_LABEL, "operator": "Exists"}


class Media(NamedTuple):
    """The hosts of spec.model.mediaHosts, and those of decode's --allowed-media-domains."""

    hosts: Sequence[str] = ()
    domains: Sequence[str] = ()


_PUBLIC_MEDIA = Media()


def _limit_flags(asked: RouterLimits) -> list[str]:
    """Only those that are set, so that an older image in `podTemplate` still starts."""
    changed = asked.model_dump(exclude_defaults=True, by_alias=False)
    return [f"--{name.replace('_', '-')}={value}" for name, value in changed.items()]


def _mount_keys(service: str, pod_spec: Object, keys: SecretKey) -> None:
    """The kubelet refreshes a mounted Secret, and never a variable."""
    secret = {"secretName": keys.name, "items": [{"key": keys.key, "path": "keys"}]}
    pod_spec["volumes"] = [{"name": "ais-api-keys", "secret": secret}]
    (container,) = pod_spec["containers"]
    container["volumeMounts"] = [
        {"name": "ais-api-keys", "mountPath": _KEYS_FOLDER, "readOnly": True}
    ]
    container["env"] = [
        *common.plain({contract.API_KEY_FILE: f"{_KEYS_FOLDER}/keys"}),
        *common.plain({contract.TRUSTED_GATEWAYS: names.trusted_gateways(service)}),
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


def _keep_within_limit(container: Object, default_request: str) -> None:
    """Kubernetes refuses a request above the limit, which `podTemplate` may have lowered."""
    resources = container["resources"]
    if resources.get("requests", {}).get("memory") == default_request:
        quantities = default_request, resources["limits"]["memory"]
        resources["requests"]["memory"] = min(quantities, key=lambda each: amount(each) or 0)


def _router_pod(
    service: str, router: Router, drain_seconds: int, site: Site, media: Media
) -> Object:
    flags = [f"--service={service}", *_limit_flags(router.limits), *_media_flags(media)]
    labels, account = common.labels(service, "router"), names.router(service)
    pod = proxy.pod(CONTAINER, flags, labels, account, drain_seconds, site)
    if router.api_key_secret:
        _mount_keys(service, pod["spec"], router.api_key_secret)
    buffered_mib = 2 * router.limits.max_buffered_bytes // 2**20
    needed = _own_container(pod)["resources"]["requests"]["memory"] = f"{_OWN_MIB + buffered_mib}Mi"
    merged: Object = merge(pod, router.pod_template)
    own = _own_container(merged)
    guard.mount_key(merged["spec"], own, service)
    if guard.knows_keys(own["image"], site):
        merged["metadata"].setdefault("annotations", {})[contract.GUARDED_ANNOTATION] = "true"
    # A quota on limits refuses a pod without them.
    limits.set_default(own, cpu="2", memory=f"{4096 + buffered_mib}Mi")
    _keep_within_limit(own, needed)
    return merged


def _services(service: str, router: Router) -> list[Object]:
    routers = common.labels(service, "router")
    # Peers need each other's names before they are ready, and routers' while those stop.
    headless = {"clusterIP": "None", "publishNotReadyAddresses": True}
    admin = {"name": "admin", "port": ports.ROUTER_ADMIN}
    return [
        proxy.public_service(service, router.service, routers),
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


def scaler_policy(service: str, site: Site) -> Object:
    """Lets the operator read the routers' load."""
    operator = {
        "namespaceSelector": {
            "matchLabels": {"kubernetes.io/metadata.name": site.operator_namespace}
        },
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "ascend-operator"}},
    }
    ingress = {"from": [operator], "ports": [{"port": ports.ROUTER_ADMIN}]}
    routers = {"matchLabels": common.labels(service, "router")}
    return policy(names.child(service, "scaler"), routers, [ingress])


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
    pod = _router_pod(service, router, drain_seconds, site, media)
    rights = [proxy.watching("pods"), proxy.watching("configmaps", names.trusted_gateways(service))]
    return [
        *(_network_policies(service, site, pool) if site.network_policy else []),
        *_services(service, router),
        *proxy.account(name, rights),
        proxy.deployment(name, common.labels(service, "router"), pod),
        *http_route.objects(service, router.service.port, router.parent_refs, router.hostnames),
    ]
