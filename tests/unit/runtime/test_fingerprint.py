"""What changes the fingerprint of weights on a volume, and what does not."""

import json
import os

import pytest

from ascend_runtime.guard import fingerprint, pool_keys
from ascend_runtime.guard.pool_keys import Digests


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text('{"rope_theta": 1}')
    (tmp_path / "model.safetensors").write_text("old")
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    return tmp_path


def taken(model, scheme, digests=None):
    folders = json.dumps({"pvc": [], "hostpath": [], scheme: [str(model)]})
    variables = {fingerprint.FOLDERS_VARIABLE: folders}
    (value,) = fingerprint.variables_for_engine(variables, digests or Digests()).values()
    return value


@pytest.mark.parametrize("scheme", ["pvc", "hostpath"])
def test_only_files_that_the_engine_loads_count(model, scheme):
    seen = [taken(model, scheme)]
    for name in ("README.md", "pytorch_model.bin", ".partial.safetensors", "results.json"):
        (model / name).write_text("added")
    assert taken(model, scheme) == seen[0]
    for name, content in (("model.safetensors", "new"), ("config.json", '{"rope_theta": 2}')):
        (model / name).write_text(content)
        seen.append(taken(model, scheme))
    assert len(set(seen)) == 3


def test_another_nodes_copy_gives_the_same(model):
    first = taken(model, "hostpath")
    (model / "model.safetensors").write_text("old")
    assert taken(model, "hostpath") == first


def test_it_reads_no_file_that_a_kv_pools_seed_has_read(model):
    first, digests = taken(model, "hostpath"), Digests()
    pool_keys.seed("7", [str(model)], digests)
    (model / "model.safetensors").write_text("new")
    assert taken(model, "hostpath", digests) == first != taken(model, "hostpath")
