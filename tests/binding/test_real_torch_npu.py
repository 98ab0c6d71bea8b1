"""The runtime and its binding on what the runtime image has: torch 2.13 and the real torch-npu.

CANN is absent. Its libraries find no device, and its compiler is played by the CPU model.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from ascend_runtime import ops, pins
from ascend_sandbox.supply import cache, kernels, real_torch_npu, software

BUILD = Path(ops.__file__).with_name("build.sh")
RUNTIME = Path(ops.__file__).parents[2]
ASCENDC_CMAKE = """
file(WRITE "{home}/soc" "${{SOC_VERSION}}")
function(ascendc_library name kind source)
  get_filename_component(entry_points "${{source}}" NAME)
  add_library(${{name}} ${{kind}} "{sources}/${{entry_points}}")
  target_compile_options(${{name}} PRIVATE -O0 {flags})
endfunction()
"""


@pytest.fixture(scope="module")
def real():
    return real_torch_npu.ensure(print)


def run(real, command, **variables):
    environment = {
        "PATH": f"{real.python.parent}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": str(real.cann / "lib64"),
        "PYTHONPATH": str(RUNTIME),
        "PYTHONNOUSERSITE": "1",
        **{name: str(value) for name, value in variables.items()},
    }
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def answer(real, program, **variables):
    result = run(real, [real.python, Path(__file__).with_name(program)], **variables)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


def build(real, folder):
    home = folder / "cann"
    scripts = home / "tools/tikcpp/ascendc_kernel_cmake"
    scripts.mkdir(parents=True)
    (home / "lib64").symlink_to(real.cann / "lib64")
    (home / "include").symlink_to(real.torch_npu / "include/third_party/acl/inc")
    sources = kernels.copy_sources(folder / "csrc").parent
    (scripts / "ascendc.cmake").write_text(
        ASCENDC_CMAKE.format(home=home, sources=sources, flags=" ".join(kernels.MODEL_FLAGS))
    )
    built = run(real, [BUILD, "Ascend910_9391", folder / "out"], ASCEND_HOME_PATH=home)
    assert built.returncode == 0, (built.stdout + built.stderr)[-6000:]


def test_binding_builds_loads_and_refuses_host_tensors(real):
    # Compiling takes a minute, so it is repeated only when one of its inputs changes.
    inputs = [Path(__file__), BUILD, BUILD.with_name("CMakeLists.txt"), *kernels.sources()]
    entry = cache.entry(f"binding-on-{real.prefix.name}", *inputs)
    built = cache.ensure(entry, lambda folder: build(real, folder))
    assert (built / "cann" / "soc").read_text() == "ascend910_9391"

    seen = answer(real, "load_operators.py", **{ops.DIRECTORY_VARIABLE: built / "out"})
    assert seen["versions"] == ["2.13.0", pins.TORCH_NPU]
    assert "logits is on cpu" in seen["top_k_top_p_"]
    assert "rows is on cpu" in seen["window_post"]
    assert "rows is on cpu" in seen["window_collect"]
    assert "This CANN's HCCL lacks HcclCommGetHandleWithName" in seen["open_windows"]
    assert "The sampler operator of" in seen["self-check"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage: build.sh SOC_VERSION OUT_DIR"),
        (["ascend310p1", "out"], "the operators are for A2"),
        (["ascend910b1", "out"], "Source CANN's set_env.sh"),
    ],
)
def test_build_refuses_bad_input(real, arguments, message):
    result = run(real, [BUILD, *arguments])
    assert result.returncode == 2
    assert message in result.stderr


def test_every_module_of_the_runtime_imports(real, tmp_path):
    # vLLM and what it needs are borrowed from the sandbox's engine, which has the same torch.
    (packages,) = software.ensure_engine(print).prefix.glob("lib/python3.12/site-packages")
    own = {path.name.partition("-")[0].lower() for path in real.torch_npu.parent.iterdir()}
    for path in packages.iterdir():
        name = path.name.partition("-")[0].lower()
        if name not in own:
            (tmp_path / path.name).symlink_to(path)

    seen = answer(real, "import_runtime.py", PYTHONPATH=f"{RUNTIME}:{tmp_path}", HOME=tmp_path)
    assert seen["torch_npu"] == str(real.torch_npu / "__init__.py")
    assert not seen["failures"], "\n".join(set(seen["failures"].values()))
    assert {"ascend_runtime.afd.camp2p", "ascend_runtime.afd.attention_runner"} <= set(
        seen["modules"]
    )
