"""Who can get in

[Security](security.md) explains these.
"""

import re
from collections.abc import Iterator

from ascend_operator.admission.findings import Findings, Rule, quote
from ascend_operator.api.base import Object
from ascend_operator.api.spec import Router
from ascend_operator.engines import images
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import engine_pod, guard, router
from ascend_runtime import pins

OPEN = Rule(
    "router-open",
    "A router that is reached from outside the cluster has either keys or `allowAnonymous`.",
)
OLD_ROUTER = Rule("router-version", "The router's image is of a version that has the engines' key.")
UNKNOWN_ROUTER = Rule(
    "router-version-unknown", "The tag of the router's image gives its version.", "warning"
)
RUST_SERVER = Rule("engine-server", "Engines run vLLM's Python server, which can ask for a key.")
MEDIA_HOST = Rule("media-host", "Each of `mediaHosts` is a host, with or without a port.")
MEDIA_VARIABLE = Rule(
    "media-variable", "No engine has a variable for fetching media, as routers do that.", "warning"
)

_HOST = re.compile(r"([\w-]+(\.[\w-]+)*\.?|\[[0-9a-fA-F:.]+\])(:(?P<port>[1-9]\d{0,4}))?", re.ASCII)
_HIGHEST_PORT = 65535
_MEDIA_VARIABLES = {
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "Remove it. The router checks each redirect's address.",
    "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB": "Set spec.router.limits.maxMediaBytes.",
    **{
        f"VLLM_{kind}_FETCH_TIMEOUT": "Set spec.router.limits.mediaSeconds."
        for kind in ("IMAGE", "AUDIO", "VIDEO")
    },
}


def _objects(value: object) -> Iterator[tuple[int, Object]]:
    """Another rule reports a podTemplate of the wrong shape."""
    items = value if isinstance(value, list) else []
    return ((index, item) for index, item in enumerate(items) if isinstance(item, dict))


def _pod_spec(template: Object) -> Object:
    found = template.get("spec")
    return found if isinstance(found, dict) else {}


def _own_containers(template: Object, role: str, name: str) -> Iterator[tuple[str, Object]]:
    for index, container in _objects(_pod_spec(template).get("containers")):
        if container.get("name") == name:
            yield f"spec.{role}.podTemplate.spec.containers[{index}]", container


def _ways_in(asked: Router) -> Iterator[tuple[str, str]]:
    """Each field that lets a client outside the cluster reach the router, and how."""
    if asked.service.type != "ClusterIP":
        yield "spec.router.service.type", f"A {asked.service.type} Service"
    if asked.parent_refs:
        yield "spec.router.parentRefs", "An HTTPRoute"
    if _pod_spec(asked.pod_template).get("hostNetwork"):
        yield "spec.router.podTemplate.spec.hostNetwork", "The node's network"
    for path, container in _own_containers(asked.pod_template, "router", router.CONTAINER):
        for index, port in _objects(container.get("ports")):
            if port.get("hostPort"):
                yield f"{path}.ports[{index}].hostPort", "A host port"


def _keys(asked: Router) -> Findings:
    if asked.api_key_secret and asked.allow_anonymous:
        message = "With apiKeySecret, every client needs a key."
        yield OPEN.at("spec.router.allowAnonymous", message, "Remove one of the two.")
    if not (asked.api_key_secret or asked.allow_anonymous):
        fix = "Set spec.router.apiKeySecret or, if that is meant, spec.router.allowAnonymous."
        for field, way in _ways_in(asked):
            yield OPEN.at(field, f"{way} opens the model to anyone who reaches it.", fix)


def _router_image(service: ResolvedService) -> Findings:
    template = service.spec.router.pod_template
    for path, container in _own_containers(template, "router", router.CONTAINER):
        image = container.get("image")
        if isinstance(image, str) and not guard.knows_keys(image, service.site):
            is_old = images.version_in_tag(image) == guard.KEYLESS_VERSION
            yield (OLD_ROUTER if is_old else UNKNOWN_ROUTER).at(
                f"{path}.image",
                f"{quote(image)} {'does' if is_old else 'may'} not send the engines' key, so the "
                "engines could ask for none.",
                f"Remove it, or build it from this release with a tag such as {pins.VERSION}-mine.",
            )


def _variables(service: ResolvedService) -> Iterator[tuple[str, Object]]:
    for role, engine in service.spec.engines().items():
        for index, variable in enumerate(engine.env):
            yield f"spec.{role}.env[{index}]", variable.dump()
        for path, container in _own_containers(engine.pod_template, role, engine_pod.CONTAINER):
            for index, given in _objects(container.get("env")):
                if isinstance(given.get("name"), str):
                    yield f"{path}.env[{index}]", given


def check(service: ResolvedService) -> Findings:
    """Check the router's keys, what would keep engines from their own, and media hosts."""
    yield from _keys(service.spec.router)
    yield from _router_image(service)
    for field, variable in _variables(service):
        if guard.uses_rust_server(variable):
            message = "vLLM's Rust server would answer anyone who reaches the engine's port."
            yield RUST_SERVER.at(field, message, "Remove it.")
        elif fix := _MEDIA_VARIABLES.get(variable["name"]):
            yield MEDIA_VARIABLE.at(field, "Engines fetch no media, so it has no effect.", fix)
    for index, entry in enumerate(service.spec.model.media_hosts):
        found = _HOST.fullmatch(entry)
        if not found or int(found["port"] or 0) > _HIGHEST_PORT:
            yield MEDIA_HOST.at(
                f"spec.model.mediaHosts[{index}]",
                "It is no host. A scheme, a path, a password and a wildcard have no place in it.",
                "Write it as the URLs do, such as minio.storage.svc or minio.storage.svc:9000.",
            )
