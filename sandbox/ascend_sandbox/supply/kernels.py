"""The runtime's AscendC operators, built from the same sources for the emulator's CPU model."""

import re
import shutil
import tempfile
from pathlib import Path

from ascend_runtime import ops
from ascend_sandbox import npu
from ascend_sandbox.errors import SandboxError
from ascend_sandbox.supply import cache, compiler, software

MODEL = Path(npu.__file__).parent / "ascendc"
# Kernels give buffers new types, and a chip rounds after every operation.
MODEL_FLAGS = (f"-I{MODEL}", "-fno-strict-aliasing", "-ffp-contract=off")
_LAUNCH = re.compile(r"(\w+)<<<(.*?)>>>")


def sources() -> list[Path]:
    """Every file that decides what is built."""
    code = [path for root in (ops.SOURCES, MODEL) for path in sorted(root.rglob("*.*"))]
    return [Path(__file__), *code]


def folder() -> Path:
    """Absent until `ensure` has built it."""
    engine = software.engine().prefix.name.rpartition("-")[2]
    return cache.entry(f"kernels-{engine}", *sources())


def copy_sources(target: Path) -> Path:
    """Returns the copy of the entry points, in which only CANN's launch syntax is changed."""
    shutil.copytree(ops.SOURCES, target, copy_function=shutil.copyfile)
    entry_points = target / "kernels" / "launch.cpp"
    entry_points.write_text(_LAUNCH.sub(r"ascendc_model::Launch(\1, \2)", entry_points.read_text()))
    return entry_points


def _build(engine: software.Engine, target: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        copied = Path(name) / "csrc"
        kernels = Path(name) / "kernels.o"
        compiler.build_object(copy_sources(copied), kernels, "-O3", *MODEL_FLAGS)
        # As one file and unoptimised, because torch's headers take most of the time.
        binding = copied / "on_model.cpp"
        binding.write_text('#include "binding.cpp"\n#include "device_model.cpp"\n')
        compiler.build_library(
            [binding, kernels],
            target / ops.LIBRARY,
            *("-std=c++20", *MODEL_FLAGS, f"-I{copied}", f"-isystem{engine.prefix / 'include'}"),
            *(f"-L{engine.prefix / 'lib'}", "-lc10", "-ltorch_cpu"),
        )


def ensure(progress: cache.Progress) -> Path:
    """Only the opt-in features need a compiler, so a failure is reported and set-up goes on."""
    engine = software.ensure_engine(progress)

    def build(target: Path) -> None:
        progress("Compiling the AscendC operators for the CPU model")
        _build(engine, target)

    try:
        cache.ensure(folder(), build)
    except SandboxError as error:
        progress(f"The AscendC sampler and the CAMP2P connector will not start. {error}")
    return folder()
