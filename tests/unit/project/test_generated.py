"""Files that derive from the code say what the code says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from ascend_operator.api import crds
from ascend_runtime import pins
from ascend_sandbox.supply.software import LOCKS
from scripts import generate

FILES = generate.files()


@pytest.mark.parametrize("name", FILES)
def test_generated_file_is_current(name):
    assert (generate.ROOT / name).read_text() == FILES[name], "Run make generate"


def undescribed(schema, path):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        if not field.get("description"):
            yield f"{path}.{name}"
        yield from undescribed(field, f"{path}.{name}")


@pytest.mark.parametrize("definition", crds.definitions(), ids=lambda d: d["spec"]["names"]["kind"])
def test_every_field_is_explained(definition):
    assert (
        list(undescribed(definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"], "")) == []
    )


def test_sandbox_installs_the_pinned_releases():
    locked = (LOCKS / "engine.txt").read_text() + (LOCKS / "ascend.txt").read_text()
    found = dict(re.findall(r"^(vllm|vllm-ascend|torch-npu)==(\S+)", locked, re.MULTILINE))
    assert found == {
        "vllm": pins.VLLM,
        "vllm-ascend": pins.VLLM_ASCEND,
        "torch-npu": pins.TORCH_NPU,
    }


def test_demo_manifest_is_short():
    text = (generate.ROOT / "examples/demo.yaml").read_text()
    assert len(text.splitlines()) <= 20
    assert {"prefill", "decode", "ffn"} <= yaml.safe_load(text)["spec"].keys()


def _readme_manifests():
    return re.findall(r"```yaml\n(.*?)```", (generate.ROOT / "README.md").read_text(), re.S)


def test_the_readme_opens_with_a_manifest_that_is_accepted(tmp_path):
    (tmp_path / "first.yaml").write_text(_readme_manifests()[0])
    aisctl = Path(sys.executable).with_name("aisctl")
    subprocess.run([aisctl, "validate", tmp_path / "first.yaml"], check=True)


def test_the_readme_shows_the_manifest_that_the_demo_serves():
    _, shown = _readme_manifests()
    assert shown in (generate.ROOT / "examples/demo.yaml").read_text()


def test_docs_link_only_to_files_that_exist():
    pages = [generate.ROOT / "README.md", *(generate.ROOT / "docs").glob("*.md")]
    links = [
        (page, link)
        for page in pages
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
