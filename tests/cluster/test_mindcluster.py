"""`aisctl doctor` and a first install, on nodes with MindCluster's defaults.

The tests run in order on one cluster, which starts without the operator.
"""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from ascend_operator.facts.pools import SUPERPOD_LABEL
from ascend_runtime import pins
from ascend_sandbox.cluster.layout import Settings
from ascend_sandbox.cluster.mindcluster.device_plugin import FAULTS_ANNOTATION, NPU_RESOURCE
from tests.cluster.cluster import Cluster, manifest, until
from tests.support import shapes

ROOT = Path(__file__).parents[2]
SMALL = {"accelerator": "A2", "model": {"uri": "pvc://models/Qwen3-8B"}, "decode": {}}
TWO_NODES = {
    "accelerator": "A3",
    "model": {"uri": "pvc://models/DeepSeek-V2-Lite", "maxLength": 1024},
    "decode": {"parallelism": {"data": 32, "expert": True}},
}
VALUES = {
    "scheduler": "volcano",
    "pools": {
        "a2": {"accelerator": "A2"},
        "a3": {"accelerator": "A3", "topologyKey": SUPERPOD_LABEL},
        "a3-superpod": {"accelerator": "A3", "policy": "chip2-node16-sp"},
    },
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    shapes.write_all(models)
    settings = Settings(nodes=("A2", *["A3"] * 4), admit_only=True, mindcluster=True)
    with Cluster.running("mindcluster", settings) as running:
        running.provide_models(models)
        yield running


def doctor(cluster, *arguments):
    result = cluster.aisctl("doctor", "-o", "json", *arguments)
    return result.returncode, json.loads(result.stdout)


def account(cluster, name, resources):
    """Return the option for a kubeconfig that may read these resources, and nothing else."""
    cluster.kubectl("create", "serviceaccount", name)
    cluster.kubectl("create", "clusterrole", name, "--verb=get,list", f"--resource={resources}")
    binding = (f"--clusterrole={name}", f"--serviceaccount=default:{name}")
    cluster.kubectl("create", "clusterrolebinding", name, *binding)
    config = json.loads(cluster.sandbox.files.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": cluster.kubectl("create", "token", name).strip()}
    (file := cluster.sandbox.files.folder / name).write_text(json.dumps(config))
    return f"--kubeconfig={file}"


def npu_pod(name, devices, policy=None, **spec):
    limits = {"limits": {NPU_RESOURCE: devices}}
    container = {"name": "main", "image": "ascend-operator:1", "command": ["sleep", "9999"]}
    annotations = {"huawei.com/schedule_policy": policy} if policy else {}
    scheduler = {"schedulerName": "volcano"} if policy else {}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 0,
            "containers": [container | {"resources": limits}],
            **scheduler,
            **spec,
        },
    }


def in_phase(cluster, name, phase):
    return until(lambda: (pod := cluster.get("pod", name))["status"]["phase"] == phase and pod)


def superpods_of(cluster, service):
    nodes = {node["metadata"]["name"]: node["metadata"]["labels"] for node in cluster.get("nodes")}
    return [nodes[pod["spec"]["nodeName"]][SUPERPOD_LABEL] for pod in cluster.pods(service)]


def remove(cluster, *services):
    cluster.delete(*services)
    until(lambda: not cluster.labelled("ascend-inference.dev/instance"))


def test_doctor_needs_no_operator_and_no_right_to_write(cluster):
    reader = account(cluster, "reader", "nodes,namespaces,configmaps,daemonsets,deployments")
    code, report = doctor(cluster, reader)
    assert (code, report["findings"], report["unseen"], report["values"]) == (0, [], [], VALUES)
    assert report["found"][1:] == [
        "Device plugin kube-system/ascend-device-plugin-daemonset, MindCluster 26.1, "
        "-volcanoType=true",
        "Scheduler volcano-system/volcano-scheduler, MindCluster 26.1",
        "Pool a2, nodes: 1, allocatable devices: 8 of 8",
        "Pool a3, nodes: 4, allocatable devices: 64 of 64, superpods: 2",
        "Operator not installed",
    ]


def test_doctor_says_what_it_may_not_see(cluster, tmp_path):
    partly = cluster.aisctl("doctor", account(cluster, "nodes-only", "nodes"))
    assert (partly.returncode, yaml.safe_load(partly.stdout)) == (0, VALUES)
    assert "lack of permission: DaemonSets in all namespaces; DaemonSets in kube" in partly.stderr
    code, report = doctor(cluster, account(cluster, "pods-only", "pods"))
    assert (code, report["values"]) == (2, None)
    assert "may list nodes" in report["findings"][0]["fix"]
    nowhere = cluster.aisctl("doctor", f"--kubeconfig={tmp_path}/absent")
    assert (nowhere.returncode, nowhere.stdout) == (2, "")


def test_only_volcano_gets_part_of_a_node_and_only_in_its_sizes(cluster):
    on_a3 = {"nodeSelector": {"kubernetes.io/hostname": "a3-0"}}
    cluster.apply(
        npu_pod("part", 1, **on_a3),
        npu_pod("odd", 3, "chip2-node16"),
        npu_pod("pair", 2, "chip2-node16", **on_a3),
        npu_pod("whole", 8, nodeSelector={"kubernetes.io/hostname": "a2-0"}),
    )
    rejected = in_phase(cluster, "part", "Failed")["status"]
    assert rejected["reason"] == "UnexpectedAdmissionError"
    assert "not get valid pod" in rejected["message"]
    held = in_phase(cluster, "pair", "Running")["metadata"]["annotations"]["huawei.com/AscendReal"]
    assert held == "Ascend910-14,Ascend910-15"
    assert "huawei.com/AscendReal" not in json.dumps(in_phase(cluster, "whole", "Running"))
    (unplaced,) = until(lambda: cluster.get("pod", "odd")["status"].get("conditions"))
    assert "takes no pod of 3 NPUs" in unplaced["message"]
    cluster.kubectl("delete", "pod", "part", "odd", "whole")


def test_fault_levels_decide_what_stays_allocatable(cluster):
    def allocatable():
        return cluster.get("node", "a3-0")["status"]["allocatable"][NPU_RESOURCE]

    faults = "0=SubHealthFault,1=NetworkUnhealthy,2=SeparateNPU,15=PreSeparateNPU"
    cluster.kubectl("annotate", "node", "a3-0", f"{FAULTS_ANNOTATION}={faults}")
    until(lambda: allocatable() == "15")
    cluster.kubectl("delete", "pod", "pair")
    until(lambda: allocatable() == "14")
    code, report = doctor(cluster)
    assert code == 0 and "a3-0 (14 of 16)" in report["findings"][0]["message"]
    (stored,) = cluster.get("configmaps", "-n", "kube-system", "-l", "mx-consumer-cim")
    lists = json.loads(stored["data"]["DeviceInfoCfg"])["DeviceInfo"]["DeviceList"]
    assert lists[f"{NPU_RESOURCE}-Unhealthy"] == "Ascend910-2,Ascend910-15"
    assert lists[f"{NPU_RESOURCE}-NetworkUnhealthy"] == "Ascend910-1"
    cluster.kubectl("annotate", "node", "a3-0", f"{FAULTS_ANNOTATION}-")
    until(lambda: allocatable() == "16")


def test_the_documented_commands_install_an_operator_whose_pods_start(cluster, tmp_path):
    page = (ROOT / "docs/install.md").read_text()
    commands = re.search(r"^aisctl doctor > .*\nhelm install (.*\\\n)*.*", page, re.MULTILINE)[0]
    (tmp_path / "charts").symlink_to(ROOT / "charts")
    cluster.sandbox.output("sh", "-ec", f"cd {shlex.quote(str(tmp_path))}\n{commands}")
    cluster.apply(manifest("small", SMALL | {"prefill": {}}), manifest("wide", TWO_NODES))
    cluster.settle("small", may_fail=False)
    cluster.settle("wide", may_fail=False)
    assert superpods_of(cluster, "wide") in (["0", "0"], ["1", "1"])
    code, report = doctor(cluster)
    assert (code, report["findings"]) == (0, [])


def test_a_second_instance_takes_the_other_superpod(cluster):
    cluster.edit("wide", decode={"replicas": 2})
    cluster.settle("wide", may_fail=False)
    assert superpods_of(cluster, "wide") in (["0", "0", "1", "1"], ["1", "1", "0", "0"])
    remove(cluster, "small", "wide")


def test_the_superpod_policy_finds_room_for_the_whole_instance(cluster):
    cluster.kubectl("cordon", "a3-1")
    cluster.apply(manifest("whole", TWO_NODES | {"pool": "a3-superpod"}))
    cluster.settle("whole", may_fail=False)
    assert superpods_of(cluster, "whole") == ["1", "1"]
    cluster.kubectl("uncordon", "a3-1")
    remove(cluster, "whole")


def test_a_quota_on_limits_admits_every_pod_and_container(cluster):
    cluster.kubectl("create", "quota", "team", "--hard=limits.cpu=99,limits.memory=999Gi")
    until(lambda: cluster.get("quota", "team")["status"].get("used"))
    stock = {"runtime": {"image": f"vllm-ascend:v{pins.VLLM_ASCEND}"}}
    cluster.apply(manifest("limited", SMALL | stock))
    cluster.settle("limited", may_fail=False)
    (engine,) = cluster.role("limited", "decode")
    assert engine["spec"]["initContainers"]
    assert engine["spec"]["containers"][0]["resources"]["limits"]["cpu"] == "8"
    remove(cluster, "limited")
    cluster.kubectl("delete", "quota", "team")


def test_with_no_values_experts_stay_in_one_superpod_and_their_faults_are_seen(cluster):
    cluster.install(replicas=1)
    cluster.kubectl("cordon", "a3-1", "a3-2", "a3-3")
    cluster.apply(manifest("plain", TWO_NODES))
    cluster.wait("plain", "Ready", "Unschedulable")
    cluster.kubectl("uncordon", "a3-2", "a3-3")
    until(lambda: "pod affinity" in json.dumps(cluster.pods("plain")))
    cluster.kubectl("uncordon", "a3-1")
    cluster.settle("plain", may_fail=False)
    assert superpods_of(cluster, "plain") == ["0", "0"]
    # Without Volcano, the device plugin does not say which devices a pod holds.
    assert "AscendReal" not in json.dumps(cluster.pods("plain"))
    cluster.kubectl("annotate", "node", "a3-0", f"{FAULTS_ANNOTATION}=3=SeparateNPU")
    failure = until(lambda: cluster.instances("plain")["decode-0"].get("lastFailure"))
    assert "Ascend910-3" in failure
    cluster.kubectl("annotate", "node", "a3-0", f"{FAULTS_ANNOTATION}-")
    remove(cluster, "plain")


def test_doctor_fails_an_install_that_leaves_volcano_out(cluster):
    result = cluster.aisctl("doctor")
    assert result.returncode == 1
    assert "Pool a2 of the installed operator does not use Volcano" in result.stderr
