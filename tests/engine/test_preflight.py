"""The device layer and the preflight's real probe, on the emulated NPU."""

import os
from pathlib import Path

import pytest
import vllm
from vllm_ascend.device import hardware

from ascend_runtime import contract, ops, pins
from ascend_runtime.device import chips, npu
from ascend_runtime.launch import phases, preflight
from ascend_runtime.launch.processes import LaunchError


@pytest.fixture
def check(tmp_path):
    def run(**variables):
        planned = {contract.VISIBLE_DEVICES: "0,1", contract.ACCELERATOR: "A2"}
        host = preflight.Host(driver=tmp_path, shared_memory=tmp_path)
        preflight.check([], {**os.environ, **planned, **variables}, host)

    return run


def test_chips_are_divided_as_upstream_divides_them():
    for name, kind in hardware._SOC_VERSION_TO_DEVICE_TYPE.items():
        assert chips.of_name(name) == kind.name.lstrip("_")
    for code in range(300):
        try:
            due = hardware.device_type_from_runtime_soc(code).name.lstrip("_")
        except RuntimeError:
            due = None
        # vllm-ascend knows the A6, which this project does not offer.
        assert chips.of_code(code) == (None if due == "A6" else due)


@pytest.mark.parametrize(
    ("file", "phase"),
    [
        ("v1/worker/gpu/model_runner.py", "Fetching weights"),
        ("model_executor/model_loader/weight_utils.py", "Loading weights"),
        ("model_executor/model_loader/default_loader.py", "Profiling and compiling"),
        ("v1/core/kv_cache_utils.py", "Warming up"),
        ("v1/worker/gpu/cudagraph_utils.py", "Capturing graphs"),
        ("v1/engine/core.py", "Starting the API server"),
    ],
)
def test_vllm_still_has_the_line_that_marks_a_phase(file, phase):
    source = (Path(vllm.__file__).parent / file).read_text()
    assert phase in map(phases.latest, source.splitlines())


def test_description_and_binding(monkeypatch):
    monkeypatch.setenv(contract.VISIBLE_DEVICES, "4,5")
    devices = npu.describe()
    assert (devices.chip, devices.memory_bytes) == ("A2", [64 << 30] * 2)
    assert devices.versions["vllm-ascend"] == pins.VLLM_ASCEND
    with pytest.raises(npu.DeviceError, match="Local rank 2 has no NPU"):
        npu.bind(2)


def test_a_pod_with_a_chosen_operator_passes(check, capsys):
    check(**{contract.SAMPLER: "AscendC"})
    assert "Preflight passed: 2 x Ascend910B1" in capsys.readouterr().out


def test_fewer_devices_than_ranks(check):
    with pytest.raises(LaunchError, match="sees 1 NPUs, and its ranks need 2"):
        check(ASCEND_VISIBLE_DEVICES="7")


def test_a_chosen_operator_that_does_not_load(check, tmp_path):
    (tmp_path / ops.LIBRARY).write_text("not a library")
    with pytest.raises(LaunchError, match=f"^{tmp_path / ops.LIBRARY} does not load"):
        check(**{contract.SAMPLER: "AscendC", ops.DIRECTORY_VARIABLE: str(tmp_path)})
