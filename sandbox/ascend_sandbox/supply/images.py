"""What stands in for container images: folders of this machine, and their variables."""

import importlib.util
import os
import site
import sys
from dataclasses import dataclass
from pathlib import Path

from ascend_runtime import ops, pins
from ascend_sandbox.npu.settings import CHIPS
from ascend_sandbox.supply import kernels
from ascend_sandbox.supply.software import Engine

ENGINE_PACKAGES = ("ascend_runtime", "ascend_sandbox")
_CODE = "/opt/ascend-inference"
_OPERATORS = "/opt/ais-ops"
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
# The hub mirror answers only once it has fetched a whole file.
_PATIENT_HUB = {"HF_HUB_DOWNLOAD_TIMEOUT": "3600", "HF_HUB_ETAG_TIMEOUT": "3600"}


@dataclass(frozen=True)
class Image:
    """The folders, variables and user that a container of this image gets."""

    folders: dict[str, Path]  # mount point -> folder of this machine
    variables: dict[str, str]
    uid: int


def package_folder(name: str) -> Path:
    """Return the folder of an importable package."""
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


def engine_variables(engine: Engine, chip: str) -> dict[str, str]:
    """Return the variables that an engine's image sets."""
    return {
        "PATH": f"{engine.prefix / 'bin'}:{_SYSTEM_PATH}",
        "SOC_VERSION": CHIPS[chip].device_name.lower(),
        # Several engines share a few cores.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        # An emulated device survives a fork, which saves importing vLLM again per process.
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "VLLM_NO_USAGE_STATS": "1",
        "PYTHONNOUSERSITE": "1",
        # mooncake_master links against it, and a real image has it among the system's libraries.
        "LD_PRELOAD": str(engine.prefix / "lib/libibverbs.so.1"),
    }


def _operator_image() -> Image:
    """The Python that runs `aisctl`, which holds the operator's package."""
    needed = {
        Path(sys.prefix),
        Path(sys.base_prefix),
        Path(sys.executable).resolve().parent.parent,
        *(package_folder(name).parent for name in ("ascend_operator", "ascend_runtime", "kopf")),
    }
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{_SYSTEM_PATH}",
        "PYTHONUSERBASE": site.getuserbase(),
    }
    folders = {str(path): path for path in needed if not path.is_relative_to("/usr")}
    return Image(folders, variables | _PATIENT_HUB, uid=65532)


def _runtime_image(engine: Engine, chip: str) -> Image:
    folders = {f"{_CODE}/{name}": package_folder(name) for name in ENGINE_PACKAGES}
    variables = engine_variables(engine, chip) | _PATIENT_HUB | {"PYTHONPATH": _CODE}
    variables[ops.DIRECTORY_VARIABLE] = _OPERATORS
    if (built := kernels.folder()).is_dir():
        folders[_OPERATORS] = built
    return Image({str(engine.prefix): engine.prefix, **folders}, variables, uid=0)


def _stock_image(engine: Engine, chip: str) -> Image:
    """Upstream's image has neither our runtime nor our operators; the emulator is the node's."""
    emulator = {f"{_CODE}/ascend_sandbox": package_folder("ascend_sandbox")}
    variables = engine_variables(engine, chip) | _PATIENT_HUB | {"PYTHONPATH": _CODE}
    return Image({str(engine.prefix): engine.prefix, **emulator}, variables, uid=0)


def is_upstreams(reference: str) -> bool:
    """Whether this is vllm-ascend's image, of whichever release."""
    return os.path.basename(reference).startswith("vllm-ascend:v")


def resolve(reference: str, engine: Engine) -> Image | None:
    """From any registry: the project's two images, and upstream's of the pinned release."""
    name, _, tag = os.path.basename(reference.partition("@")[0]).partition(":")
    if name == "ascend-operator":
        return _operator_image()
    chip = tag.rpartition("-")[2].upper()
    if name == "ascend-runtime" and chip in CHIPS:
        return _runtime_image(engine, chip)
    stock_tags = {f"v{pins.VLLM_ASCEND}": "A2", f"v{pins.VLLM_ASCEND}-a3": "A3"}
    if name == "vllm-ascend" and tag in stock_tags:
        return _stock_image(engine, stock_tags[tag])
    return None
