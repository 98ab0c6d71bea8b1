"""Changes, repair and scaling on a real API server, with nodes that only admit pods."""

import json
import signal

import pytest

from ascend_runtime import contract
from tests.cluster.cluster import condition, label, manifest, uids, until

SERVICE = {
    "accelerator": "A2",
    "model": {"uri": "pvc://models/Qwen3-8B", "maxLength": 4096},
    "prefill": {"replicas": 2},
    "decode": {"replicas": 2},
    "ffn": {},
}
SCALABLE = SERVICE | {"prefill": {}, "decode": {}}
OWNED = "pods,svc,deploy,sa,roles,rolebindings,netpol,pdb,controllerrevisions,air"


def start(cluster, spec=SERVICE, name="chat"):
    cluster.apply(manifest(name, spec))
    cluster.settle(name)
    return cluster.pods(name)


def wait_for_rollout(cluster, seconds):
    """The command that the docs give to pipelines."""
    command = ("kubectl", "wait", "ais/chat", "--for=condition=RolledOut", f"--timeout={seconds}s")
    return cluster.sandbox.run(*command).returncode == 0


def restarts(cluster, name="chat"):
    return {instance: record["restarts"] for instance, record in cluster.instances(name).items()}


def phases(cluster):
    return {instance: record["phase"] for instance, record in cluster.instances("chat").items()}


def replaced(cluster, before):
    now = uids(cluster.pods("chat"))
    return {label(pod, "instance") for pod in before if pod["metadata"]["uid"] not in now}


def fail(cluster, pod, message):
    (container,) = pod["status"]["containerStatuses"]
    ended = container | {
        "ready": False,
        "state": {"terminated": {"exitCode": 1, "message": message}},
    }
    patch = {"status": {"phase": "Failed", "containerStatuses": [ended]}}
    cluster.kubectl(
        "patch",
        "pod",
        pod["metadata"]["name"],
        "--subresource=status",
        "--type=merge",
        "-p",
        json.dumps(patch),
    )


def test_status_events_columns_and_deletion(cluster):
    start(cluster)
    assert wait_for_rollout(cluster, 120)
    assert cluster.kubectl("get", "ais", "--no-headers").split()[:7] == [
        "chat",
        "True",
        "True",
        "2/2",
        "2/2",
        "Serving",
        "Complete",
    ]
    assert {"Accepted", "Ready"} <= {
        e["reason"] for e in cluster.get("events", "--field-selector=involvedObject.name=chat")
    }
    tree = cluster.kubectl("ais", "status", "chat")
    assert "decode-1: Ready" in tree and "chat-ffn-1-e4-0 on a2-" in tree
    assert "ascendinferenceservice.ascend-inference.dev/chat" in cluster.kubectl("get", "all")

    engines = uids(cluster.pods("chat"))
    cluster.kubectl("label", "ais/chat", "team=search", "app.kubernetes.io/instance=argo")
    cluster.edit("chat", decode={"replicas": 3})
    cluster.wait("chat", "RolledOut", "Complete")
    labelled = cluster.get("pods,services", "-l", "team=search,!app.kubernetes.io/instance")
    roles = sorted(label(item, "role") or item["kind"] for item in labelled)
    assert roles == [*["Service"] * 3, "decode", "ffn", "router"]
    assert engines < uids(cluster.pods("chat"))
    assert "It has: chat" in cluster.aisctl("status", "caht").stderr
    assert len({item["kind"] for item in cluster.get(OWNED, "-l", contract.SERVICE_LABEL)}) == len(
        OWNED.split(",")
    )
    cluster.delete("chat")
    until(lambda: not cluster.get(OWNED, "-l", contract.SERVICE_LABEL))


def test_diff_foretells_which_role_a_change_replaces(cluster):
    before = start(cluster)
    changed = manifest(
        "chat",
        SERVICE
        | {"ffn": {"env": [{"name": "HCCL_BUFFSIZE", "value": "2048"}]}, "router": {"replicas": 2}},
    )
    assert cluster.aisctl("diff", "-", stdin=json.dumps(manifest("chat", SERVICE))).stdout.endswith(
        "no change\n"
    )
    assert cluster.aisctl("diff", "-", stdin=json.dumps(changed)).stdout.splitlines()[1:] == [
        "  decode: 2 instances replaced, for spec.ffn.env[HCCL_BUFFSIZE]",
        "  in place, restarting nothing: spec.router.replicas",
    ]
    cluster.apply(changed)
    cluster.settle("chat")
    assert replaced(cluster, before) == {"decode-0", "decode-1"}
    until(lambda: len(cluster.role("chat", "router")) == 2)


def test_bad_image_stalls_with_its_cause_and_its_correction_rolls_out(cluster):
    before = start(cluster)
    cluster.edit("chat", runtime={"image": "no-such-image:1"})
    assert "ErrImagePull" in cluster.wait("chat", "Progressing", "Stalled")["message"]
    assert not replaced(cluster, before)
    assert condition(cluster.get("ais", "chat"), "Ready")["reason"] == "Serving"
    assert not wait_for_rollout(cluster, 1)
    assert cluster.kubectl("get", "ais", "--no-headers").split()[6] == "Stalled"
    assert "ErrImagePull" in until(lambda: cluster.events("chat").get("Stalled"))

    # What is lost meanwhile comes back on the revision that works.
    prefill, decode = (
        next(p for p in cluster.role("chat", role) if uids([p]) < uids(before))
        for role in ("prefill", "decode")
    )
    cluster.kubectl("delete", "pod", decode["metadata"]["name"])
    until(lambda: restarts(cluster)["decode-0"] and phases(cluster)["decode-0"] == "Ready")
    assert uids([prefill]) < uids(cluster.pods("chat"))
    cluster.wait("chat", "Ready", "Serving")

    cluster.edit("chat", runtime={"image": "ascend-runtime:0.1.1-a2"})
    assert wait_for_rollout(cluster, 120)


def test_without_free_devices_a_failed_edit_gives_way_and_a_good_one_rolls_out(cluster):
    here = {"spec": {"nodeSelector": {"kubernetes.io/hostname": "a2-0"}}}
    whole_node = {"decode": {"parallelism": {"tensor": 8}, "podTemplate": here}}
    (first,) = start(cluster, {key: SERVICE[key] for key in ("accelerator", "model")} | whole_node)
    good = label(first, "revision")
    cluster.edit("chat", runtime={"image": "no-such-image:1"}, repair={"placementSeconds": 3})
    assert good in until(lambda: cluster.events("chat").get("RolledBack"))
    cluster.wait("chat", "Ready", "Serving")
    (back,) = cluster.pods("chat")
    assert label(back, "revision") == good and uids([back]) != uids([first])
    assert f"{good} was brought back" in cluster.wait("chat", "RolledOut", "Stalled")["message"]

    cluster.edit("chat", runtime=None, model={"maxLength": 2048}, repair=None)
    assert cluster.aisctl("wait", "chat", "--timeout=3m").returncode == 0


def test_pause_restart_and_suspend(cluster):
    before = start(cluster)
    cluster.edit("chat", rollout={"paused": True}, model={"maxLength": 2048})
    cluster.wait("chat", "Progressing", "Paused")
    assert cluster.aisctl("restart", "chat", "decode-1").returncode == 0
    until(lambda: cluster.instances("chat")["decode-1"]["restarts"] == 1)
    assert replaced(cluster, before) <= {"decode-1"}
    cluster.edit("chat", suspend=True)
    cluster.wait("chat", "Ready", "Suspended")
    until(lambda: not cluster.pods("chat"))
    cluster.edit("chat", suspend=False, rollout={"paused": False})
    cluster.settle("chat")


def test_failure_while_the_operator_is_down_restarts_the_instance_once(cluster):
    before = start(cluster)
    cluster.scale_operator(0)
    fail(cluster, cluster.role("chat", "ffn")[0], "ffn rank 0 was killed by SIGKILL")
    cluster.scale_operator(2)
    until(lambda: replaced(cluster, before))
    cluster.settle("chat")
    assert restarts(cluster) == {"prefill-0": 0, "prefill-1": 0, "decode-0": 1, "decode-1": 0}
    assert len(uids(before) - uids(cluster.pods("chat"))) == 2
    assert "killed by SIGKILL" in cluster.aisctl("status", "chat").stdout


def test_cap_keeps_the_failed_instance(cluster):
    before = start(cluster, SCALABLE | {"repair": {"maxRestarts": 0}})
    fail(cluster, cluster.role("chat", "decode")[0], "NPU out of memory")
    assert "kept for inspection" in cluster.wait("chat", "Ready", "OutOfMemory")["message"]
    assert not replaced(cluster, before)


def test_device_fault_restarts_its_holder(cluster):
    start(cluster)
    pod = cluster.role("chat", "ffn")[1]
    fault = {
        "npu_name": pod["metadata"]["annotations"]["huawei.com/AscendReal"],
        "fault_code": "80E01801",
        "fault_handling": "SeparateNPU",
    }
    report = {"DeviceInfo": {"DeviceList": {"huawei.com/Ascend910-Fault": json.dumps([fault])}}}
    where = ("-n", "kube-system", "configmap", f"mindx-dl-deviceinfo-{pod['spec']['nodeName']}")
    cluster.kubectl("create", *where, f"--from-literal=DeviceInfoCfg={json.dumps(report)}")
    cause = until(lambda: cluster.instances("chat")["decode-1"].get("lastFailure"))
    cluster.kubectl("delete", *where)
    assert "80E01801 (SeparateNPU)" in cause
    cluster.settle("chat")
    moved = [p for p in cluster.pods("chat") if label(p, "instance") == "decode-1"]
    assert pod["spec"]["nodeName"] not in {p["spec"]["nodeName"] for p in moved}
    assert {name for name, count in restarts(cluster).items() if count} == {"decode-1"}


def test_link_fault_moves_only_instances_that_use_the_network(cluster):
    here = {"podTemplate": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "a2-0"}}}}
    alone = {key: SERVICE[key] for key in ("accelerator", "model")} | {"decode": here}
    start(cluster, alone, "alone")
    start(cluster, alone | {"prefill": {}})
    down = ",".join(f"Ascend910-{number}" for number in range(8))
    held = cluster.role("chat", "prefill")[0]["spec"]["nodeName"]
    report = {"DeviceInfo": {"DeviceList": {"huawei.com/Ascend910-NetworkUnhealthy": down}}}
    where = ("-n", "kube-system", "configmap", "mindx-dl-deviceinfo-a2-0")
    cluster.kubectl("create", *where, f"--from-literal=DeviceInfoCfg={json.dumps(report)}")
    try:
        assert "kept off a2-0" in cluster.wait("chat", "Ready", "Unschedulable")["message"]
        assert "NetworkUnhealthy" in until(lambda: cluster.events("alone").get("DeviceDegraded"))
    finally:
        cluster.kubectl("delete", *where)
    cluster.settle("chat")
    assert restarts(cluster) == {"prefill-0": int(held == "a2-0"), "decode-0": 1}
    assert restarts(cluster, "alone") == {"decode-0": 0}


def test_failed_mount_is_shown_and_has_a_deadline(cluster, tmp_path):
    folder = tmp_path / "absent"
    pod = {
        "volumes": [{"name": "extra", "hostPath": {"path": str(folder), "type": "Directory"}}],
        "containers": [{"name": "engine", "volumeMounts": [{"name": "extra", "mountPath": "/x"}]}],
    }
    changes = {"decode": {"podTemplate": {"spec": pod}}, "timeouts": {"startupSeconds": 10}}
    cluster.apply(manifest("chat", SCALABLE | changes))
    cause = until(lambda: cluster.instances("chat").get("decode-0", {}).get("lastFailure"))
    assert "did not start in 10 s" in cause and "FailedMount" in cause
    folder.mkdir()
    cluster.settle("chat")


def test_budget_counts_instances(cluster):
    start(cluster)
    until(lambda: cluster.get("pdb", "chat-decode")["status"]["disruptionsAllowed"] == 1)
    cluster.scale_operator(0)
    try:
        assert cluster.evict(cluster.role("chat", "ffn")[0]).returncode == 0
        assert "disruption budget" in cluster.evict(cluster.role("chat", "decode")[1]).stderr
    finally:
        cluster.scale_operator(2)
    until(lambda: restarts(cluster)["decode-0"] == 1)


def test_kubectl_scale_and_an_hpa_drive_roles_within_their_ratio(cluster):
    start(cluster, SCALABLE | {"scaling": {"minPrefillPerDecode": 0.5}})

    def counts():
        status = cluster.get("ais", "chat")["status"]
        return status["prefill"], status["decode"]

    cluster.kubectl("scale", "air/chat-decode", "--replicas=3")
    until(lambda: counts() == ("2/2", "3/3"))
    cluster.kubectl("autoscale", "air/chat-prefill", "--min=4", "--max=4")
    until(lambda: counts() == ("4/4", "3/3"))
    cluster.kubectl("delete", "hpa", "chat-prefill")
    selector = cluster.get("air", "chat-decode")["status"]["selector"]
    assert len(cluster.get("pods", "-l", selector)) == 3
    cluster.edit("chat", decode={"replicas": 2})
    until(
        lambda: cluster.get("air", "chat-decode")["spec"]["replicas"] == 2 and counts()[1] == "2/2"
    )


def test_half_placed_rivals_do_not_hold_each_others_devices(cluster):
    # Each needs 12 of the 16 A2 devices. Each is given 8 while the scheduler is held back.
    decode = {"parallelism": {"data": 12, "expert": True}}
    spec = {
        "accelerator": "A2",
        "pool": "small",
        "model": {"uri": "pvc://models/DeepSeek-V2-Lite", "maxLength": 1024},
        "decode": decode,
    }
    for name in ("one", "two"):
        cluster.apply(manifest(name, spec | {"repair": {"placementSeconds": 900}, "suspend": True}))
        cluster.wait(name, "Ready", "Suspended")
    cluster.kubectl("cordon", "a2-1")
    cluster.edit("one", suspend=False)
    until(lambda: sum("nodeName" in pod["spec"] for pod in cluster.pods("one")) == 8)
    cluster.kill("kube-scheduler", number=signal.SIGSTOP)
    try:
        cluster.kubectl("uncordon", "a2-1")
        cluster.edit("two", suspend=False)
        for pod in until(lambda: len(found := cluster.pods("two")) == 12 and found)[:8]:
            binding = {
                "apiVersion": "v1",
                "kind": "Binding",
                "metadata": {"name": pod["metadata"]["name"]},
                "target": {"name": "a2-1"},
            }
            cluster.kubectl("create", "-f", "-", stdin=json.dumps(binding))
    finally:
        cluster.kill("kube-scheduler", number=signal.SIGCONT)
    for name in ("one", "two"):
        cluster.edit(name, repair={"placementSeconds": 2})
    until(lambda: any(condition(s, "Ready").get("status") == "True" for s in cluster.get("ais")))
    assert any(
        "gave its devices back" in cluster.instances(name)["decode-0"].get("lastFailure", "")
        for name in ("one", "two")
    )


def test_topology_key_keeps_a_service_in_one_domain(cluster):
    pods = start(cluster, SERVICE | {"accelerator": "A3", "topologyKey": "kubernetes.io/hostname"})
    assert len({pod["spec"]["nodeName"] for pod in pods}) == 1


def test_what_the_cluster_cannot_place_is_said(cluster):
    cluster.apply(manifest("elsewhere", SCALABLE | {"accelerator": "A5"}))
    assert (
        "no node has accelerator=huawei-npu"
        in cluster.wait("elsewhere", "Ready", "NoNodeFits")["message"]
    )
    cluster.apply(
        manifest("many", SERVICE | {"decode": {"replicas": 0}, "prefill": {"replicas": 17}})
    )
    assert (
        "Insufficient huawei.com/Ascend910"
        in cluster.wait("many", "Ready", "Unschedulable")["message"]
    )


def test_pool_without_its_scheduler_is_said(cluster):
    cluster.apply(manifest("chat", SERVICE | {"pool": "gangs"}))
    assert "Install Volcano" in cluster.wait("chat", "Ready", "SchedulerMissing")["message"]
    assert cluster.pods("chat") == []


def test_another_partys_broken_webhook_reaches_status_and_events(cluster):
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    hook = {
        "name": "policy.example.com",
        "clientConfig": {"service": {"namespace": "default", "name": "absent"}},
        "rules": [rule | {"resources": ["pods"]}],
        "objectSelector": {"matchLabels": {contract.ROLE_LABEL: "decode"}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    cluster.apply(kind | {"metadata": {"name": "broken"}, "webhooks": [hook]})
    try:
        cluster.apply(manifest("chat", SCALABLE))
        assert "policy.example.com" in cluster.wait("chat", "Ready", "PodBlocked")["message"]
        assert "policy.example.com" in cluster.events("chat")["PodBlocked"]
    finally:
        cluster.kubectl("delete", "mutatingwebhookconfiguration", "broken")


@pytest.mark.parametrize(
    ("reason", "block", "lift"),
    [
        (
            "PodSecurity",
            "label ns default pod-security.kubernetes.io/enforce=baseline",
            "label ns default pod-security.kubernetes.io/enforce-",
        ),
        (
            "QuotaExceeded",
            "create quota npus --hard=requests.huawei.com/Ascend910=0",
            "delete quota npus",
        ),
        (
            "QuotaExceeded",
            "create quota roles --hard=count/roles.rbac.authorization.k8s.io=0",
            "delete quota roles",
        ),
        ("RouterBlocked", "create service clusterip chat --tcp=80", "delete service chat"),
        (
            "RouterBlocked",
            "create rolebinding chat-router --clusterrole=view --user=someone",
            "delete rolebinding chat-router",
        ),
    ],
    ids=["pod-security", "device-quota", "role-quota", "service-taken", "binding-taken"],
)
def test_what_the_cluster_refuses_is_said_and_retried(cluster, reason, block, lift):
    cluster.kubectl(*block.split())
    try:
        cluster.apply(manifest("chat", SCALABLE))
        cluster.wait("chat", "Ready", reason)
        assert cluster.pods("chat") == []
    finally:
        cluster.kubectl(*lift.split())
    cluster.settle("chat")
