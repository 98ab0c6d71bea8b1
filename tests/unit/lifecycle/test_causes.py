"""What status makes of pod states, events, refusals and device reports."""

import json

import pytest

from ascend_operator.api.status import Status
from ascend_operator.lifecycle import capacity, causes, conditions, devices, observed
from ascend_operator.lifecycle.conditions import Routing, Verdict
from tests.unit.lifecycle.world import World


def pod(spec=None, **status):
    metadata = {"name": "quota-bot-decode-0", "uid": "u"}
    return observed.pod({"metadata": metadata, "spec": spec or {}, "status": status})


def ended(name="engine", **state):
    return {"name": name, "state": {"terminated": state}}


def crashed(message):
    return {"containerStatuses": [ended(exitCode=1, message=message)]}


def conditions_of(**statuses):
    return [{"type": kind, "status": str(holds)} for kind, holds in statuses.items()]


NOT_ADMITTED = {
    "phase": "Failed",
    "reason": "UnexpectedAdmissionError",
    "message": "Allocate failed due to rpc error: not get valid pod, which is unexpected",
}


@pytest.mark.parametrize(
    ("status", "cause", "reason"),
    [
        (
            {"containerStatuses": [ended(exitCode=137, reason="OOMKilled")]},
            "raise its memory limit",
            "OutOfMemory",
        ),
        (crashed("NPU out of memory.\n  Tried"), "memory. Tried", "OutOfMemory"),
        (crashed("RuntimeError: device type mismatch"), "mismatch", "InstanceFailed"),
        (crashed("exceeded quota: Unschedulable ErrImagePull"), "quota", "InstanceFailed"),
        (
            {"phase": "Failed", "reason": "Evicted", "message": "low on disk"},
            "Evicted: low on disk",
            "InstanceFailed",
        ),
        (
            {"initContainerStatuses": [ended("fetch", exitCode=2)]},
            "container fetch: exited with code 2",
            "InstanceFailed",
        ),
        # The pod still runs, for its sidecar.
        (
            {"phase": "Running", "containerStatuses": [{"state": {}}, ended(exitCode=0)]},
            "code 0",
            "InstanceFailed",
        ),
        (NOT_ADMITTED, "Set the Helm value scheduler=volcano", "DeviceAllocationFailed"),
    ],
)
def test_ending_keeps_its_own_reason_into_status(status, cause, reason):
    world = World(None, 1)
    world.pods[world.pod_of("decode-0")] = pod(**status)._replace(
        name=world.pod_of("decode-0"), instance="decode-0", epoch=1
    )
    world.reconcile()
    verdict = world.readiness()
    assert verdict.reason == reason and cause in verdict.message


def test_a_new_scheduler_is_reached_by_a_rollout_and_not_by_deleting_the_service():
    advice = pod(**NOT_ADMITTED).ending
    assert "aisctl restart" in advice and "delete" not in advice


def test_volcano_is_not_advised_to_a_pod_that_it_placed():
    assert "volcanoType" not in pod({"schedulerName": "volcano"}, **NOT_ADMITTED).ending


def test_finished_init_container_and_routine_waits_are_no_trouble():
    starting = pod(
        initContainerStatuses=[ended(exitCode=0)],
        containerStatuses=[{"state": {"waiting": {"reason": "PodInitializing"}}}],
    )
    assert (starting.ending, starting.trouble) == (None, None)


def test_native_sidecar_that_exits_has_not_ended_its_pod():
    found = pod(
        {"initContainers": [{"name": "proxy", "restartPolicy": "Always"}]},
        initContainerStatuses=[ended("proxy", exitCode=1)],
        containerStatuses=[{"name": "engine", "ready": True, "state": {"running": {}}}],
        conditions=conditions_of(Ready=False, ContainersReady=False),
    )
    assert (found.ending, found.unready_reason) == (None, "SidecarNotReady")


@pytest.mark.parametrize(
    ("engine_ready", "reason"), [(True, "NodeLost"), (False, "InstanceUnready")]
)
def test_silent_node_is_told_from_a_failing_probe(engine_ready, reason):
    found = pod(
        containerStatuses=[{"ready": engine_ready}],
        conditions=conditions_of(Ready=False, ContainersReady=engine_ready),
    )
    assert found.unready_reason == reason


@pytest.mark.parametrize(("scheduled", "placed_at"), [("True", 60), ("False", 0)])
def test_a_pod_is_placed_when_it_was_scheduled(scheduled, placed_at):
    since = {"lastTransitionTime": "1970-01-01T00:01:00Z"}
    found = pod(conditions=[{"type": "PodScheduled", "status": scheduled, **since}])
    assert found.placed_at == placed_at


@pytest.mark.parametrize(
    ("history", "shown"),
    [
        (["FailedScheduling", "FailedMount"], "FailedMount: text"),
        (["Pulling", "FailedCreatePodSandBox"], "FailedCreatePodSandBox: text"),
        (["FailedMount", "Pulling"], None),
        (["FailedScheduling"], None),
    ],
)
def test_last_warning_is_shown_while_it_still_applies(history, shown):
    events = [
        {
            "involvedObject": {"uid": "u"},
            "type": "Normal" if reason == "Pulling" else "Warning",
            "reason": reason,
            "message": "text",
            "lastTimestamp": f"2026-01-01T00:00:0{second}Z",
        }
        for second, reason in enumerate(history)
    ]
    assert observed.last_warnings(reversed(events)).get("u") == shown


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ('pods "a" is forbidden: exceeded quota: npus, requested: 1', "QuotaExceeded"),
        ('Error creating: pods "a" is forbidden: failed quota: q: must specify', "QuotaExceeded"),
        ('pods "quota-bot" is forbidden: violates PodSecurity "baseline:latest"', "PodSecurity"),
        ('pods "quota-bot" is forbidden: no PriorityClass with name quota', "PodBlocked"),
        ('admission webhook "quota" denied the request: exceeded quota: of ours', "PodBlocked"),
    ],
)
def test_refusal_is_known_by_its_admission_plugin(answer, reason):
    assert causes.refusal_reason(answer, "PodBlocked") == reason


def report(**lists):
    named = {f"huawei.com/Ascend910-{key}": value for key, value in lists.items()}
    return {"data": {"DeviceInfoCfg": json.dumps({"DeviceInfo": {"DeviceList": named}})}}


@pytest.mark.parametrize(
    ("kind", "level", "listed_as", "stops_alone", "stops_with_peers"),
    [
        ("CardUnhealthy", "SeparateNPU", "Unhealthy", True, True),
        ("CardUnhealthy", "RestartNPU", "Unhealthy", True, True),
        ("CardUnhealthy", "SubHealthFault", "Recovering", False, False),
        # The plugin lists it as unhealthy unless Volcano has named its holder.
        ("CardUnhealthy", "PreSeparateNPU", "Unhealthy", False, False),
        ("CardNetworkUnhealthy", "PreSeparateNPU", "NetworkUnhealthy", False, True),
        ("CardNetworkUnhealthy", "SubHealthFault", "NetworkUnhealthy", False, False),
        ("CardUnhealthy", "NotHandleFault", "Unhealthy", True, True),
        ("CardUnhealthy", "NotHandleFault", "NetworkUnhealthy", False, True),
    ],
)
def test_fault_levels(kind, level, listed_as, stops_alone, stops_with_peers):
    entry = {"npu_name": "A-0", "fault_code": "C", "fault_type": kind, "fault_handling": level}
    (fault,) = devices.faults_in(report(Fault=json.dumps([entry]), **{listed_as: "A-0"}))
    assert fault.stops(uses_network=False) == stops_alone
    assert fault.stops(uses_network=True) == stops_with_peers


@pytest.mark.parametrize("raw", [{}, {"data": {"DeviceInfoCfg": "{"}}, report(Fault="[1]")])
def test_unreadable_device_report(raw):
    with pytest.raises(ValueError):
        devices.faults_in(raw)


@pytest.mark.parametrize(
    ("requests", "cause"),
    [
        ({"npu": "8", "memory": "1000G", "cpu": "500000u"}, None),
        ({"npu": "9"}, "has 8"),
        ({"memory": "1.5Ti"}, "has 1Ti"),
        ({"x": "500m"}, "has 0"),
    ],
)
def test_capacity(requests, cause):
    nodes = [
        capacity.Node({"chip": chip}, {}, {"npu": count, "memory": "1Ti", "cpu": "1"})
        for chip, count in (("a2", "8"), ("a3", "16"))
    ]
    spec = {"nodeSelector": {"chip": "a2"}, "containers": [{"resources": {"requests": requests}}]}
    found = capacity.why_no_node_fits(spec, nodes)
    assert cause in found if cause else found is None


ROUTER = observed.Pod("router", "u", "router", ready=True)
ACCEPTED, COMPLETE = Verdict("True", "Accepted"), Verdict("False", "Complete")


@pytest.mark.parametrize(
    ("accepted", "progress", "routing", "expected"),
    [
        (ACCEPTED, COMPLETE, Routing([ROUTER]), ("True", "Complete")),
        (Verdict("False", "Refused"), COMPLETE, Routing([ROUTER]), ("False", "Refused")),
        (ACCEPTED, Verdict("False", "Stalled"), Routing([ROUTER]), ("False", "Stalled")),
        (ACCEPTED, Verdict("False", "Paused"), Routing([ROUTER]), ("False", "Paused")),
        (ACCEPTED, COMPLETE, Routing([ROUTER], awaited="Deployment"), ("False", "RollingOut")),
        (
            ACCEPTED,
            COMPLETE,
            Routing(
                [ROUTER, ROUTER._replace(ready=False, trouble="no image")], awaited="Deployment"
            ),
            ("False", "Stalled"),
        ),
    ],
)
def test_rolled_out_holds_only_when_all_is_done(accepted, progress, routing, expected):
    assert conditions.rolled_out(accepted, progress, routing)[:2] == expected


def test_stall_names_the_new_instance_as_new():
    world = World(max_surge=1, max_unavailable=0)
    world.revision, world.broken = "p1 bad k1", {"badk1"}
    world.settle()
    verdict = conditions.progressing(world.records, world.goal, world.template_of)
    assert (world.readiness().reason, verdict.reason) == ("Serving", "Stalled")
    assert "the new instance decode-2: " in verdict.message


@pytest.mark.parametrize("part", ["repair", "rollout", "scaling"])
def test_status_of_a_later_release_is_read(part):
    controls = {"repair": {"maxRestarts": 3}, "rollout": {"maxSurge": 2}, "scaling": {}}
    controls[part]["addedLater"] = 1
    read = Status.model_validate({"controls": controls}).controls
    assert (read.repair.max_restarts, read.rollout.max_surge) == (3, 2)
