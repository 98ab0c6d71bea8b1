"""Writes that the cluster will not take. A person may have to act, so they reach status."""

from typing import Self

from ascend_operator.api.base import GATEWAY_KIND, OWNER_LABELS, Object
from ascend_operator.controller.kinds import KINDS
from ascend_operator.lifecycle.causes import Cause, Reason, one_line, refusal_reason
from ascend_operator.render.objects import Owner
from ascend_runtime.kube import ApiError


class RefusedError(Exception):
    """The API server, or a webhook behind it, refused a write."""

    def __init__(self, message: str, reason: Reason = "WriteRefused") -> None:
        super().__init__(one_line(message))
        self.reason = reason

    @classmethod
    def answering(cls, kind: str, name: str, error: Exception) -> Self:
        """The refusal that an error answer, or the lack of any, amounts to."""
        if not isinstance(error, ApiError):
            return cls(f"{kind} {name} got no answer in time; an admission webhook may be hanging")
        if error.status == 404 and (absent := KINDS[kind].optional):
            message = f"{kind} {name} cannot be created, as the cluster has no such kind."
            return cls(f"{message} {absent.message}", absent.reason)
        reason = refusal_reason(str(error), "WriteRefused")
        return cls(f"{kind} {name} was refused: {error}", reason)

    def cause(self, otherwise: Reason) -> Cause:
        """The cause for status. `otherwise` is its reason if nothing more exact is known."""
        return Cause(otherwise if self.reason == "WriteRefused" else self.reason, str(self))


class NameTakenError(RefusedError):
    """Something else has the name of one of the service's objects."""

    @classmethod
    def by(cls, controller: Object, kind: str, name: str, owner: Owner) -> Self:
        """The refusal for an object with this controller reference, which may be empty."""
        ours = "gateway" if owner.kind == GATEWAY_KIND else "service"
        if controller.get("kind") not in OWNER_LABELS:
            advice = f"something else. Remove it, or rename the {ours}"
        elif (controller["kind"], controller["name"]) == (owner.kind, owner.name):
            advice = f"an earlier {ours} of this name, and has yet to go with it"
        else:
            advice = f"the {controller['kind']} {controller['name']}. Give this one another name"
        return cls(f"{kind} {name} exists and belongs to {advice}.")
