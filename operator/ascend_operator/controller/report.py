"""The status that a step leads to."""

from collections.abc import Mapping
from dataclasses import replace

from ascend_operator.api.base import Object
from ascend_operator.api.status import Download
from ascend_operator.controller.desired import Desired
from ascend_operator.controller.effects import WHOLE_SERVICE
from ascend_operator.controller.kinds import DeploymentState
from ascend_operator.controller.snapshot import ServiceSnapshot
from ascend_operator.lifecycle import conditions, downloads
from ascend_operator.lifecycle.causes import Cause, Reason, refusal_reason
from ascend_operator.lifecycle.conditions import Routing, Verdict
from ascend_operator.lifecycle.rollout import TemplateOf
from ascend_operator.lifecycle.step import Step
from ascend_operator.plan import names


def progress(
    outdated: list[Object], deployments: Mapping[str, DeploymentState], blocked: Reason
) -> tuple[str | None, Cause | None]:
    """The first object that is not yet as rendered, and why a Deployment cannot create pods."""
    awaited = [f"{item['kind']} {item['metadata']['name']}" for item in outdated]
    awaited += [f"Deployment {name}" for name, state in deployments.items() if not state.complete]
    failures = (state.failure for state in deployments.values() if state.failure)
    causes = (Cause(refusal_reason(failure, blocked), failure) for failure in failures)
    return next(iter(awaited), None), next(causes, None)


def routing(service: ServiceSnapshot, desired: Desired, refused: Mapping[str, Cause]) -> Routing:
    """The state of the routers, given what the cluster last `refused`."""
    awaited, failure = progress(desired.outdated, service.details("Deployment"), "RouterBlocked")
    return Routing(
        pods=service.deployment_pods,
        exposed=service.get("Service", service.owner.name) is not None,
        awaited=awaited,
        refusal=refused.get(WHOLE_SERVICE),
        pods_refused=failure,
    )


def verdicts(
    service: ServiceSnapshot,
    accepted: Verdict,
    desired: Desired,
    step: Step,
    template_of: TemplateOf,
    routers: Routing,
    fetched: list[Download],
    *,
    is_asleep: bool,
) -> dict[str, Verdict]:
    """The conditions of a service that has a revision in force."""
    goal, is_suspended = replace(desired.goal, trial=step.trial), desired.controls.suspend
    ready = conditions.ready(
        step.instances, goal, template_of, routers, suspended=is_suspended, asleep=is_asleep
    )
    progressing = conditions.progressing(step.instances, goal, template_of)
    found = {"Accepted": accepted, "Ready": ready, "Progressing": progressing}
    if fetched:
        found |= downloads.verdicts(fetched, ready, progressing)
    found["RolledOut"] = conditions.rolled_out(accepted, found["Progressing"], routers)
    found |= conditions.engines_guarded(service.engine_pods)
    if route := service.get("HTTPRoute", service.owner.name):
        found["Routed"] = route.detail
    if desired.revision.kv_pool:
        master = service.get("Deployment", names.kv_pool(service.owner.name))
        is_up = bool(master and master.detail.ready_replicas)
        found["KvPoolReady"] = conditions.kv_pool_ready(master_is_ready=is_up)
    return found


def fields(
    service: ServiceSnapshot, desired: Desired, step: Step, fetched: list[Download]
) -> Object:
    """The rest of its status."""
    owner, revision, replicas = service.owner, desired.revision, desired.asked
    counts = {
        role: f"{conditions.count(step.instances, role, 'Ready')}/{wanted}"
        for role, wanted in desired.goal.replicas.items()
    }
    if step.served_revision != revision.name:
        # A role that the edit removes may yet have to come back.
        replicas = (service.status.replicas or {}) | replicas
    return {
        "revision": revision.name,
        "served_revision": step.served_revision,
        "trial": step.trial if step.trial.in_place or step.trial.failures else None,
        "controls": desired.controls,
        "replicas": replicas,
        "url": f"http://{owner.name}.{owner.namespace}.svc:{revision.port}/v1",
        "prefill": counts.get("prefill"),
        "decode": counts["decode"],
        "instances": step.instances,
        "downloads": fetched or None,
        "last_epoch": step.last_epoch,
    }


def unaccepted(accepted: Verdict) -> dict[str, Verdict]:
    """The conditions that follow from a spec that is not accepted."""
    return {"Accepted": accepted, "RolledOut": conditions.not_accepted(accepted)}


def without_revision(service: ServiceSnapshot, accepted: Verdict) -> dict[str, Verdict]:
    """Pods whose revision is gone go on serving, while it is built again."""
    waiting = conditions.not_accepted(accepted)
    ready = waiting._replace(status="Unknown") if service.engine_pods else waiting
    return unaccepted(accepted) | {"Ready": ready}


def malformed(service: ServiceSnapshot) -> dict[str, Verdict]:
    """The ObjectsReadable condition, which is there only while one is not."""
    if not service.malformed:
        return {}
    (kind, name), problem = min(service.malformed.items())
    message = f"{kind} {name} has this service's label, and is ignored. Delete it: {problem}"
    return {"ObjectsReadable": Verdict("False", "MalformedObject", message)}
