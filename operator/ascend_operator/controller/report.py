"""The status that a step leads to."""

from dataclasses import replace

from ascend_operator.api.base import Object
from ascend_operator.api.status import Download
from ascend_operator.controller.desired import Desired
from ascend_operator.controller.snapshot import S, ServiceSnapshot, Snapshot
from ascend_operator.lifecycle import conditions, downloads
from ascend_operator.lifecycle.causes import Cause, Reason, refusal_reason
from ascend_operator.lifecycle.conditions import Routing, Verdict
from ascend_operator.lifecycle.step import Step
from ascend_operator.plan import names


def routing(
    found: Snapshot[S], outdated: list[Object], refusal: Cause | None, blocked: Reason
) -> Routing:
    """The state of the routers, or of a gateway's pods, after the cluster's last `refusal`."""
    deployments = found.details("Deployment")
    awaited = [f"{item['kind']} {item['metadata']['name']}" for item in outdated]
    awaited += [f"Deployment {name}" for name, state in deployments.items() if not state.complete]
    failures = (state.failure for state in deployments.values() if state.failure)
    return Routing(
        pods=found.deployment_pods,
        exposed=found.get("Service", found.owner.name) is not None,
        awaited=next(iter(awaited), None),
        refusal=refusal,
        pods_refused=next((Cause(refusal_reason(why, blocked), why) for why in failures), None),
    )


def routed(found: Snapshot[S]) -> dict[str, Verdict]:
    """The Routed condition, which is there only with an HTTPRoute."""
    route = found.get("HTTPRoute", found.owner.name)
    return {"Routed": route.detail} if route else {}


def verdicts(
    service: ServiceSnapshot,
    accepted: Verdict,
    desired: Desired,
    step: Step,
    refusal: Cause | None,
    fetched: list[Download],
    *,
    is_asleep: bool,
) -> dict[str, Verdict]:
    """The conditions of a service that has a revision in force."""
    goal, is_suspended = replace(desired.goal, trial=step.trial), desired.controls.suspend
    routers = routing(service, desired.outdated, refusal, "RouterBlocked")
    template_of = desired.recorded.template_of
    ready = conditions.ready(
        step.instances, goal, template_of, routers, suspended=is_suspended, asleep=is_asleep
    )
    progressing = conditions.progressing(step.instances, goal, template_of)
    found = {"Accepted": accepted, "Ready": ready, "Progressing": progressing}
    if fetched:
        found |= downloads.verdicts(fetched, ready, progressing)
    found["RolledOut"] = conditions.rolled_out(accepted, found["Progressing"], routers)
    found |= conditions.engines_guarded(service.engine_pods) | routed(service)
    if desired.revision.kv_pool:
        master = service.get("Deployment", names.kv_pool(service.owner.name))
        is_up = bool(master and master.detail.ready_replicas)
        found["KvPoolReady"] = conditions.kv_pool_ready(master_is_ready=is_up)
    return found


def fields(service: ServiceSnapshot, desired: Desired, step: Step) -> Object:
    """The rest of its status that follows from the step."""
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
