"""How `rollback` and `restart` change a service's spec."""

from typing import Final

from ascend_operator.api.base import API_VERSION, SERVICE_KIND, Object
from ascend_operator.api.roles import ROLES
from ascend_operator.cli.errors import CommandError
from ascend_runtime.kube import ApiError, Kube, path_of

# As in `kubectl rollout restart`. Like any change to a pod template, it starts a rollout.
RESTARTED_AT: Final = "kubectl.kubernetes.io/restartedAt"
PARTS: Final = (*ROLES, "router")


def annotations_of(spec: Object, part: str) -> Object:
    """The annotations in the pod template of a role or of the routers, made if there are none."""
    holder = spec
    for key in (part, "podTemplate", "metadata", "annotations"):
        holder[key] = holder.get(key) or {}
        holder = holder[key]
    return holder


def refuse_if_paused(service: Object) -> None:
    """A paused rollout would store the change and replace nothing."""
    if service["spec"].get("rollout", {}).get("paused"):
        name = service["metadata"]["name"]
        raise CommandError(f"{name}'s rollout is paused. Set spec.rollout.paused to false first.")


async def replace_spec(kube: Kube, service: Object, spec: Object, *, dry_run: bool = False) -> None:
    """Write the spec, unless someone else has edited it since `service` was read."""
    metadata = service["metadata"]
    path = path_of(API_VERSION, SERVICE_KIND, metadata["namespace"], metadata["name"])
    # Status changes often, so the generation is the guard, not the resource version.
    patch = [
        {"op": "test", "path": "/metadata/generation", "value": metadata["generation"]},
        {"op": "replace", "path": "/spec", "value": spec},
    ]
    options = {"fieldManager": "aisctl"} | ({"dryRun": "All"} if dry_run else {})
    try:
        await kube.call("PATCH", path, patch, "application/json-patch+json", **options)  # type: ignore[arg-type]
    except ApiError as error:
        edited = (await kube.call("GET", path))["metadata"]["generation"] != metadata["generation"]
        cause = "It was edited meanwhile. Try again." if edited else error
        raise CommandError(f"{metadata['name']} was not changed: {cause}") from error
