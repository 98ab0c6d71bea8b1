"""As much of the image recipes as runs without a container runtime."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import yaml

from ascend_runtime import pins
from ascend_runtime.device import chips

ROOT = Path(__file__).parents[3]
VALUES = yaml.safe_load((ROOT / "charts/ascend-operator/values.yaml").read_text())
DOCKER = f"DOCKER={Path(__file__).with_name('docker.sh')}"


def make(*arguments):
    command = ["make", "--silent", "--no-print-directory", "-f", "images.mk", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_the_list_is_what_the_chart_pulls():
    pulled = [VALUES["operatorImage"], *VALUES["runtimeImages"].values()]
    listed = make("image-list", "REGISTRY=r.example/x/").stdout.split()
    assert listed == [f"r.example/x/{image}" for image in pulled]


def test_each_chip_is_built_with_its_soc_on_the_pinned_base():
    _, *builds = make("images", "REGISTRY=r", DOCKER).stdout.splitlines()
    for build, (chip, image) in zip(builds, VALUES["runtimeImages"].items(), strict=True):
        options = dict(word.rpartition("=")[::2] for word in build.split())
        suffix = "" if chip == "A2" else f"-{chip.lower()}"
        assert options["--tag"] == f"r/{image}"
        assert options["--build-arg=BASE_TAG"] == f"v{pins.VLLM_ASCEND}{suffix}"
        assert chips.of_name(options["--build-arg=SOC"]) == chip


def test_operator_is_built_for_both_platforms_and_all_in_a_form_that_swr_takes():
    given = ("REGISTRY=r", DOCKER, "CHIPS=a3", "PLATFORMS=linux/arm64")
    operator, runtime = (set(line.split()) for line in make("images", *given).stdout.splitlines())
    assert "--platform=linux/amd64,linux/arm64" in operator
    assert "--platform=linux/arm64" in runtime
    output = "--output=type=image,push=true,oci-mediatypes=false"
    assert {"--provenance=false", "--sbom=false", output} <= operator & runtime


@pytest.mark.parametrize(
    ("given", "said"), [([], "Say where to push"), (["REGISTRY=r", "CHIPS=a4"], "CHIPS has a4")]
)
def test_bad_input_builds_nothing(given, said):
    result = make("images", DOCKER, *given)
    assert (result.returncode, result.stdout) == (2, "")
    assert said in result.stderr


def test_a_tag_is_pushed_once_and_never_holds_other_code(tmp_path, monkeypatch):
    monkeypatch.setenv("PUSHED", str(tmp_path / "pushed"))
    given = ("image-runtime-a2", "REGISTRY=r", DOCKER)
    assert "buildx build" in make(*given).stdout
    again = make(*given)
    assert (again.returncode, again.stdout) == (0, "")
    other = make(*given, "OPERATORS=no")
    assert (other.returncode, other.stdout) == (2, "")
    assert "holds other code" in other.stderr


def test_nothing_is_pushed_if_the_registry_cannot_say_what_a_tag_holds():
    result = make("image-operator", "REGISTRY=r", "DOCKER=false")
    assert result.returncode == 2
    assert "Could not ask the registry" in result.stderr


@pytest.mark.parametrize("recipe", ["operator", "runtime"])
def test_recipes_copy_only_what_the_context_allows_which_is_never_the_emulator(recipe):
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    allowed = {rule[1:] for rule in rules if rule.startswith("!")}
    lines = (ROOT / f"images/{recipe}.Dockerfile").read_text().splitlines()
    copied = {name for line in lines if line.startswith("COPY") for name in line.split()[1:-1]}
    assert "*" in rules
    assert "runtime/ascend_runtime" in copied
    assert copied <= allowed
    assert all((ROOT / name).exists() and not name.startswith("sandbox") for name in allowed)


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Runs the runtime's script in a bare Python, where the operators' build only speaks."""
    root = tmp_path_factory.mktemp("base")
    venv.create(root, symlinks=True)
    packages = root / f"lib/python3.{sys.version_info.minor}/site-packages"
    code = root / "code"
    shutil.copytree(ROOT / "runtime/ascend_runtime", code / "ascend_runtime")
    (code / "ascend_runtime/ops/build.sh").write_text('echo built "$@"; [ "$1" != ascend910b4 ]')

    def run(soc, base, operators="yes", vllm=pins.VLLM, master_status=0):
        (master := root / "bin/mooncake_master").write_text(f"#!/bin/sh\nexit {master_status}")
        master.chmod(0o755)
        for name, version in (("vllm", vllm), ("vllm_ascend", pins.VLLM_ASCEND)):
            (info := packages / f"{name}-0.dist-info").mkdir(exist_ok=True)
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        variables = {"PATH": f"{root}/bin:{os.defpath}", "SOC_VERSION": base, "AIS_OPS_DIR": "/ops"}
        command = ["bash", ROOT / "images/install-runtime.sh", code, soc, operators]
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize(
    ("soc", "operators", "has_operators"),
    [
        ("ascend910_9382", "yes", True),
        ("ascend910b1", "no", False),
        ("ascend950dt_9582", "yes", False),
        ("ascend310p1", "yes", False),
    ],
)
def test_what_each_chip_gets(install, soc, operators, has_operators):
    result = install(soc, soc, operators)
    assert result.returncode == 0, result.stderr
    assert (f"built {soc} /ops" in result.stdout) == has_operators


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (("", "ascend910b1"), "SOC is ''"),
        (("ascend910_9391", "ascend910b1"), "the base image is for 'ascend910b1'"),
        (("ascend910b1", "ascend910b1", "yes", "0.26.0"), "the image has 0.26.0"),
        (("ascend910b1", "ascend910b1", "yes", pins.VLLM, 127), "mooncake_master cannot start"),
        (("ascend910b4", "ascend910b1"), "OPERATORS=no leaves them out"),
    ],
)
def test_a_wrong_build_stops(install, given, said):
    result = install(*given)
    assert result.returncode == 2
    assert said in result.stderr
