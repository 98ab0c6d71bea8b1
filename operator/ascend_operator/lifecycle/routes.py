"""What the Gateway API's controllers say of an HTTPRoute."""

from ascend_operator.api.base import Object
from ascend_operator.lifecycle.causes import one_line
from ascend_operator.lifecycle.conditions import Verdict


def routed(route: Object) -> Verdict:
    """The Routed condition of the route's owner. Ready does not follow it."""
    parents = route.get("status", {}).get("parents") or []
    for parent in parents:
        for found in parent.get("conditions", ()):
            if found["type"] in ("Accepted", "ResolvedRefs") and found["status"] == "False":
                message = (
                    f"{parent['parentRef']['name']}: {found.get('message') or found['reason']}"
                )
                return Verdict("False", found["reason"], one_line(message))
    answered = {parent["parentRef"]["name"] for parent in parents}
    for asked in route["spec"].get("parentRefs", ()):
        if asked["name"] not in answered:
            message = f"No controller has answered for {asked['name']}. Check that it exists."
            return Verdict("Unknown", "Pending", message)
    return Verdict("True", "Accepted")
