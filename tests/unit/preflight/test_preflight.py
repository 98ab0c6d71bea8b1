"""Each failure of the preflight, on a pod made of files and a scripted device probe."""

import shutil
import sys
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest

from ascend_runtime import contract, pins
from ascend_runtime.device import chips
from ascend_runtime.device.description import Description
from ascend_runtime.launch import preflight
from ascend_runtime.launch.processes import LaunchError

TWO_A3 = Description("Ascend910_9391", "A3", 2, [64 << 30] * 2, {})
TRANSFERS = ['--kv-transfer-config={"kv_connector":"MooncakeConnectorV1"}']
FFN = {contract.FFN_RANKS: "1"}


class Pod:
    def __init__(self, root):
        self.root = root
        self.host = preflight.Host(root / "manager", root / "hccn.conf", root)
        self.transport = root / "mooncake" / "ascend_transport.so"
        self.transport.parent.mkdir()
        self.transport.write_bytes(b"\0AscendDirectTransport\0")
        for file in (self.host.driver, self.host.hccn, root / "mooncake" / "__init__.py"):
            file.touch()
        self.install("vllm", f"{pins.VLLM}+empty")
        self.install("vllm_ascend", pins.VLLM_ASCEND)
        self.probe_says(TWO_A3)

    def install(self, name, version):
        (folder := self.root / f"{name}-0.dist-info").mkdir(exist_ok=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    def probe_says(self, devices, then=""):
        code = "import os, sys, time\nfrom ascend_runtime.device.description import print_result\n"
        code += f"print_result({asdict(devices)})\n" if devices else ""
        self.host = replace(self.host, probe=[sys.executable, "-c", code + then])

    def check(self, command=(), **variables):
        planned = {contract.VISIBLE_DEVICES: "0,1", contract.ACCELERATOR: "A3"}
        preflight.check(command, planned | {"SOC_VERSION": "ascend910_9382"} | variables, self.host)

    def failure(self, command=(), **variables):
        with pytest.raises(LaunchError) as caught:
            self.check(command, **variables)
        assert "\n" not in str(caught.value)
        return str(caught.value)


@pytest.fixture
def pod(tmp_path, monkeypatch):
    made = Pod(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(preflight, "LOCAL_LIBRARIES", str(tmp_path / "local"))
    return made


def test_a_sound_pod_passes(pod, capsys):
    pod.check(TRANSFERS, **FFN)
    assert "Preflight passed: 2 x Ascend910_9391, 64 GiB each" in capsys.readouterr().out


def test_no_driver(pod):
    pod.host.driver.unlink()
    assert "The NPU driver is not in this pod" in pod.failure()


def test_default_shared_memory(pod, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    assert "has 64 MiB free, and the engine needs 256" in pod.failure()


@pytest.mark.parametrize("count", [0, 1, 3])
def test_other_devices_than_planned(pod, count):
    pod.probe_says(replace(TWO_A3, count=count))
    assert f"The pod sees {count} NPUs, and its ranks need 2" in pod.failure()


def test_node_of_another_chip_is_reported_before_the_operator_that_it_breaks(pod):
    pod.probe_says(replace(TWO_A3, soc="Ascend910B1", chip="A2"), "sys.exit(1)")
    assert "spec.accelerator is A3, and this node has Ascend910B1 (A2)" in pod.failure()


def test_image_of_another_chip(pod):
    assert "The image was built for ascend910b1" in pod.failure(SOC_VERSION="ascend910b1")


@pytest.mark.parametrize("feature", [FFN, {contract.SAMPLER: "AscendC"}])
@pytest.mark.parametrize("package", ["vllm", "vllm_ascend"])
def test_another_engine_matters_only_to_the_plugin(pod, package, feature):
    pod.install(package, "0.26.0")
    pod.check()
    assert "the image has 0.26.0" in pod.failure(**feature)


@pytest.mark.parametrize(
    ("rendered_for", "installed", "warns"),
    [
        (None, pins.VLLM_ASCEND, False),
        (None, "0.30.0rc2", True),
        ("0.30.0rc2", "0.30.0rc2+a3", False),
        ("0.30.0rc2", pins.VLLM_ASCEND, True),
    ],
)
def test_another_release_than_the_pod_was_rendered_for(pod, capsys, rendered_for, installed, warns):
    pod.install("vllm_ascend", installed)
    pod.check(**({contract.RELEASE: rendered_for} if rendered_for else {}))
    assert (f"Set spec.runtime.release to {installed}." in capsys.readouterr().out) == warns


def test_image_without_the_engine(pod):
    shutil.rmtree(pod.root / "vllm_ascend-0.dist-info")
    assert "The image has no vllm-ascend" in pod.failure()


def test_old_python(pod):
    pod.host = replace(pod.host, python=(3, 10))
    assert "has Python 3.10, and the launcher needs 3.11" in pod.failure()


def test_privileged_pod_that_can_open_other_pods_devices(pod):
    for name in ("davinci4", "davinci5", "davinci_manager"):
        (pod.root / name).touch()
    pod.check()
    (pod.root / "davinci10").touch()
    assert "can open 3 NPUs and asked for 2" in pod.failure()


def test_hccn_conf_matters_only_to_kv_transfer(pod):
    pod.host.hccn.unlink()
    pod.check()
    assert "hccn.conf, which is not in this pod" in pod.failure(TRANSFERS)


def test_no_mooncake(pod):
    shutil.rmtree(pod.transport.parent)
    assert "needs Mooncake, which the image lacks" in pod.failure(TRANSFERS)
    pool = (
        '{"kv_connector":"AscendStoreConnector","kv_connector_extra_config":{"backend":"mooncake"}}'
    )
    assert "needs Mooncake" in pod.failure([f"--kv-transfer-config={pool}"])


def test_mooncake_with_another_ascend_transport(pod):
    pod.transport.write_bytes(b"HcclTransport")
    assert "no Ascend direct transport" in pod.failure(TRANSFERS)


def test_transport_of_a_source_build_is_found_on_the_library_path(pod):
    pod.transport.rename(pod.root / "libascend_transport.so")
    assert "no Ascend direct transport" in pod.failure(TRANSFERS)
    pod.check(TRANSFERS, LD_LIBRARY_PATH=f"/nowhere:{pod.root}")


def test_only_chosen_operators_are_checked_and_their_fault_is_the_message(pod):
    fail = f"print('{contract.FATAL_PREFIX}' + ' '.join(sys.argv[1:])); sys.exit(1)"
    pod.probe_says(TWO_A3, f"if sys.argv[1:]: {fail}")
    pod.check(**{contract.AFD_CONNECTOR: "P2P"})
    both = {contract.SAMPLER: "AscendC", contract.AFD_CONNECTOR: "CAMP2P"}
    assert pod.failure(**both) == "sampler CAMP2P"


def test_operator_that_crashes(pod):
    pod.probe_says(TWO_A3, "os.kill(os.getpid(), 9)")
    assert "sampler ended: killed by SIGKILL" in pod.failure(**{contract.SAMPLER: "AscendC"})


def test_driver_that_does_not_load(pod):
    pod.probe_says(None, "raise ImportError('libascend_hal.so: no such file')")
    assert "cannot open the NPUs: ImportError: libascend_hal.so" in pod.failure()


def test_driver_that_hangs(pod):
    pod.probe_says(None, "time.sleep(600)")
    pod.host = replace(pod.host, probe_seconds=0.1)
    assert "The NPUs did not answer" in pod.failure()


def test_an_unknown_soc_is_no_chip():
    assert [chips.of_name(name) for name in ("ascend910a", "")] == [None, None]
    assert chips.of_code(100) is None
