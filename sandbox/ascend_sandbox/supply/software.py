"""The control plane's programs, and the sandbox's stand-in for the runtime image."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ascend_sandbox.errors import SandboxError
from ascend_sandbox.npu import schemas
from ascend_sandbox.supply import cache, conda

LOCKS = Path(__file__).parent / "locks"
_TOOLS_LOCK = LOCKS / "tools.conda.jsonl"
_ENGINE_CONDA_LOCK = LOCKS / "engine.conda.jsonl"
_ENGINE_LOCK = LOCKS / "engine.txt"
_ASCEND_LOCK = LOCKS / "ascend.txt"
# vllm-ascend's own switch for a build without CANN. The emulator sets the chip per pod.
_ASCEND_BUILD = {"COMPILE_CUSTOM_KERNELS": "0", "SOC_VERSION": "ascend910b1"}


@dataclass(frozen=True)
class Engine:
    """Python, CPU torch, official vLLM, unedited vllm-ascend and Mooncake."""

    prefix: Path

    @property
    def python(self) -> Path:
        return self.prefix / "bin" / "python"

    @property
    def schemas(self) -> Path:
        """Has a cache entry of its own, which lies in the prefix so that pods see it."""
        entry = cache.entry("schemas", _ASCEND_LOCK, Path(schemas.__file__))
        return self.prefix / "share" / entry.name / "schemas.json"


def tools_folder() -> Path:
    """Return where the control plane's programs are, or will be."""
    return cache.entry("tools", _TOOLS_LOCK) / "bin"


def ensure_tools(progress: cache.Progress) -> Path:
    """Install the control plane's programs, unless the cache has them."""

    def build(prefix: Path) -> None:
        progress("Installing etcd, Kubernetes, kubectl and Helm")
        conda.install(_TOOLS_LOCK, prefix)

    return cache.ensure(tools_folder().parent, build, needs_gib=1.5) / "bin"


def engine() -> Engine:
    """Return where the engine is, or will be."""
    return Engine(cache.entry("engine", _ENGINE_CONDA_LOCK, _ENGINE_LOCK, _ASCEND_LOCK))


def ensure_engine(progress: cache.Progress) -> Engine:
    """Install the engine, unless the cache has it."""
    target = engine()

    def save_schemas(wheel: Path, sdist: Path) -> None:
        schemas.extract(wheel, sdist).save(target.schemas)

    def read_schemas_again(_folder: Path) -> None:
        progress("Reading torch-npu's operator schemas")
        with _ascend_releases(target) as releases:
            save_schemas(*releases)

    def build(prefix: Path) -> None:
        progress("Installing Python and CPU torch")
        conda.install(_ENGINE_CONDA_LOCK, prefix)
        progress("Installing vLLM and Mooncake (the longest step)")
        _pip(target, "install", "--no-compile", "--require-hashes", "-r", str(_ENGINE_LOCK))
        progress("Installing vllm-ascend, and reading torch-npu's operator schemas")
        with _ascend_releases(target) as (wheel, sdist):
            _pip(target, "install", "--no-compile", str(sdist))
            cache.ensure(target.schemas.parent, lambda _: save_schemas(wheel, sdist))
        progress("Compiling bytecode, since pods see these files read-only")
        # Some packages ship templates that are not Python, so the status means nothing.
        subprocess.run(
            [
                target.python,
                "-I",
                "-m",
                "compileall",
                "-qq",
                "-j0",
                "-x",
                "/tests/",
                prefix / "lib",
            ],
            capture_output=True,
            check=False,
        )

    cache.ensure(target.prefix, build, needs_gib=6)
    cache.ensure(target.schemas.parent, read_schemas_again)
    return target


@contextlib.contextmanager
def _ascend_releases(target: Engine) -> Iterator[tuple[Path, Path]]:
    with tempfile.TemporaryDirectory(dir=target.prefix) as downloads:
        # vllm-ascend's wheels are built for one chip, and lack the source of its operators.
        wanted = ("--no-binary=vllm-ascend", "--require-hashes", f"-r{_ASCEND_LOCK}")
        _pip(target, "download", *wanted, "-d", downloads)
        (wheel,) = Path(downloads).glob("torch_npu-*.whl")
        (sdist,) = Path(downloads).glob("vllm_ascend-*.tar.gz")
        yield wheel, sdist


def _pip(target: Engine, *arguments: str) -> None:
    command = [str(target.python), "-I", "-m", "pip", *arguments]
    # These settings would send packages elsewhere, or skip those found outside the prefix.
    environment = {k: v for k, v in os.environ.items() if k not in ("PIP_USER", "PIP_TARGET")}
    result = subprocess.run(
        [*command, "--no-deps", "--no-build-isolation", "--no-cache-dir", "--quiet"],
        env=environment | _ASCEND_BUILD | {"PIP_REQUIRE_VIRTUALENV": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode:
        raise SandboxError(f"pip {arguments[0]} failed:\n{result.stderr.strip()[-2000:]}")
