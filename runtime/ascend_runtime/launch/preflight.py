"""What must hold before any weight loads. The first failure ends the pod, with its cause."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ascend_runtime import contract, pins
from ascend_runtime.device import chips
from ascend_runtime.device.description import Description, release, results_in
from ascend_runtime.launch.cann import LOCAL_LIBRARIES
from ascend_runtime.launch.causes import CauseFinder
from ascend_runtime.launch.processes import LaunchError, required

Variables = Mapping[str, str]

# The least with which upstream's guides run; a container's default is 64 MiB.
_SHARED_MEMORY_MIB = 256
_OLDEST_PYTHON = (3, 11)
_TRANSPORT = b"AscendDirectTransport"


@dataclass(frozen=True)
class Host:
    """Where the checks look."""

    driver: Path = Path("/dev/davinci_manager")
    hccn: Path = Path("/etc/hccn.conf")
    shared_memory: Path = Path("/dev/shm")
    probe: Sequence[str] = (sys.executable, "-m", "ascend_runtime.device")
    probe_seconds: float = 300
    python: tuple[int, int] = sys.version_info[:2]


def _check_python(host: Host) -> None:
    if host.python < _OLDEST_PYTHON:
        found, oldest = (".".join(map(str, version)) for version in (host.python, _OLDEST_PYTHON))
        raise LaunchError(
            f"The image has Python {found}, and the launcher needs {oldest} or later. "
            "Set spec.runtime.image to a newer one."
        )


def _check_driver(host: Host) -> None:
    if not host.driver.exists():
        raise LaunchError(
            f"The NPU driver is not in this pod: {host.driver} is missing. "
            "Install the driver and the Ascend container runtime on the node."
        )


def _check_device_files(host: Host, variables: Variables) -> None:
    """The ranks take devices 0 to n-1, which are the pod's own only if it can open no others."""
    (visible,) = required(variables, contract.VISIBLE_DEVICES)
    files = host.driver.parent.glob("davinci[0-9]*")
    usable, planned = sum(os.access(file, os.W_OK) for file in files), len(visible.split(","))
    if usable > planned:
        raise LaunchError(
            f"The pod can open {usable} NPUs and asked for {planned}, so its ranks would use "
            "other pods' NPUs. Remove `privileged` from the role's podTemplate."
        )


def _check_shared_memory(host: Host) -> None:
    folder = host.shared_memory
    free = shutil.disk_usage(folder).free >> 20 if folder.is_dir() else 0
    if free < _SHARED_MEMORY_MIB:
        raise LaunchError(
            f"{folder} has {free} MiB free, and the engine needs {_SHARED_MEMORY_MIB}. "
            "Enlarge the volume `shm` in the role's podTemplate, or remove it there."
        )


def check_versions() -> None:
    """Fail unless the image holds the pinned releases, which our plugin is written for."""
    for distribution, pinned in (("vllm", pins.VLLM), ("vllm-ascend", pins.VLLM_ASCEND)):
        if (found := release(distribution)) != pinned:
            raise LaunchError(
                f"An FFN role and the AscendC sampler need {distribution} {pinned}, and the image "
                f"has {found or 'none'}. Remove spec.runtime.image, to use the chart's."
            )


def _check_release(variables: Variables) -> None:
    """Another release may well run these flags, so this only warns."""
    expected, found = variables.get(contract.RELEASE, pins.VLLM_ASCEND), release("vllm-ascend")
    if found is None:
        raise LaunchError("The image has no vllm-ascend. Set spec.runtime.image to one that does.")
    if found != expected:
        print(
            f"Warning: the image has vllm-ascend {found}, and this pod was validated and rendered "
            f"for {expected}. Set spec.runtime.release to {found}.",
            flush=True,
        )


def _check_mooncake(host: Host, variables: Variables) -> None:
    if not host.hccn.is_file():
        raise LaunchError(
            f"KV transfer needs the node's {host.hccn}, which is not in this pod. "
            "Add it to the pool's hostMounts."
        )
    fix = "Set spec.runtime.image to one with mooncake-transfer-engine-npu."
    package = importlib.util.find_spec("mooncake")
    if package is None:
        raise LaunchError(f"KV transfer needs Mooncake, which the image lacks. {fix}")
    folders = [
        *(package.submodule_search_locations or ()),
        *variables.get("LD_LIBRARY_PATH", "").split(":"),
        LOCAL_LIBRARIES,
    ]
    found = (file for name in folders if name for file in Path(name).glob("*ascend_transport.so"))
    if not any(file.is_file() and _TRANSPORT in file.read_bytes() for file in found):
        raise LaunchError(f"The image's Mooncake has no Ascend direct transport. {fix}")


def _chosen_operators(variables: Variables) -> list[str]:
    chosen = {
        "sampler": variables.get(contract.SAMPLER) == "AscendC",
        "CAMP2P": variables.get(contract.AFD_CONNECTOR) == "CAMP2P",
    }
    return [name for name, used in chosen.items() if used]


def _probe(host: Host, variables: Variables) -> tuple[Description, str | None]:
    """The devices, and what is wrong with a chosen operator, if anything."""
    operators = _chosen_operators(variables)
    try:
        done = subprocess.run(
            [*host.probe, *operators],
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=host.probe_seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise LaunchError(
            f"The NPUs did not answer in {host.probe_seconds:g} s. Run npu-smi info on the node."
        ) from None
    cause = None
    if code := done.returncode:
        print(done.stdout, flush=True)
        finder = CauseFinder()
        for line in done.stdout.splitlines():
            finder.read(line)
        how = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
        cause = finder.cause() or f"The check of {' and '.join(operators) or 'NPUs'} ended: {how}."
    if not (described := results_in(done.stdout)):
        raise LaunchError(
            f"torch-npu cannot open the NPUs: {cause} "
            "Check that the node's driver suits the image's CANN."
        )
    return Description(**described[0]), cause


def _check_devices(devices: Description, variables: Variables) -> None:
    visible, accelerator = required(variables, contract.VISIBLE_DEVICES, contract.ACCELERATOR)
    if devices.count != (planned := len(visible.split(","))):
        raise LaunchError(
            f"The pod sees {devices.count} NPUs, and its ranks need {planned}. "
            "Check the node's device plugin and the pool's resourceName."
        )
    chip = f"{devices.soc} ({devices.chip or 'an unknown chip'})"
    if devices.chip != accelerator:
        raise LaunchError(
            f"spec.accelerator is {accelerator}, and this node has {chip}. "
            "Correct it, or the pool's nodeSelector."
        )
    if (built_for := variables.get("SOC_VERSION")) is None:
        print("The image sets no SOC_VERSION, so only vllm-ascend will check its chip.", flush=True)
    elif chips.of_name(built_for) != devices.chip:
        raise LaunchError(
            f"The image was built for {built_for}, and this node has {chip}. "
            f"Set spec.runtime.image to one for {accelerator}."
        )


def check(command: Sequence[str], variables: Variables, host: Host | None = None) -> None:
    """Run every check, and raise `LaunchError` for the first that fails."""
    host = host or Host()
    _check_python(host)
    _check_driver(host)
    _check_device_files(host, variables)
    _check_shared_memory(host)
    if contract.FFN_RANKS in variables or _chosen_operators(variables):
        check_versions()
    _check_release(variables)
    # A connector's name has a capital, and a KV pool's back end has none.
    transfers = (word.lower() for word in command if word.startswith("--kv-transfer-config"))
    if any("mooncake" in word for word in transfers):
        _check_mooncake(host, variables)
    devices, operator_fault = _probe(host, variables)
    # A wrong chip also breaks the operators, and is the better thing to report.
    _check_devices(devices, variables)
    if operator_fault:
        raise LaunchError(operator_fault)
    memory = min(devices.memory_bytes) / 2**30
    print(f"Preflight passed: {devices.count} x {devices.soc}, {memory:.0f} GiB each", flush=True)
