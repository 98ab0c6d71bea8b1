"""The seed of a pool's keys follows the content of weights on a volume."""

import json
import os
import shutil
import socket

import pytest

from ascend_runtime.guard import kv_pool
from ascend_runtime.guard.pool_keys import Digests

SHARD_BYTES = 1 << 20


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text('{"rope_theta": 1}')
    (folder / "model.safetensors").write_bytes(bytes(SHARD_BYTES))
    return folder


@pytest.fixture
def seed(model, tmp_path, monkeypatch):
    """Gives the seed that the launcher would hand to the engines now."""
    monkeypatch.setattr(kv_pool, "_SCRATCH", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as master:
        config = tmp_path / "mooncake.json"
        address = f"127.0.0.1:{master.getsockname()[1]}"
        config.write_text(json.dumps({"master_server_address": address}))

        def now(given="7"):
            variables = {
                kv_pool.CONFIG_VARIABLE: str(config),
                kv_pool.SEED_VARIABLE: given,
                kv_pool.WEIGHTS_VARIABLE: json.dumps([str(model)]),
            }
            with kv_pool.joining(variables, Digests(), lambda: True) as own:
                return own[kv_pool.SEED_VARIABLE]

        yield now


def test_one_other_byte_in_a_file_of_the_same_size_and_time_changes_it(model, seed):
    shard, seeds = model / "model.safetensors", {seed(), seed("8")}
    before = shard.stat()
    for place in (0, SHARD_BYTES // 3, SHARD_BYTES - 1):
        shard.write_bytes(bytes(place) + b"x" + bytes(SHARD_BYTES - place - 1))
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
        seeds.add(seed())
    (model / "config.json").write_text('{"rope_theta": 2}')
    seeds.add(seed())
    assert len(seeds) == 6
    assert all(0 <= int(each) < 2**32 for each in seeds)


def test_another_nodes_copy_gives_the_same(model, seed, tmp_path):
    first = seed()
    shutil.copytree(model.rename(tmp_path / "original"), model, copy_function=shutil.copyfile)
    os.utime(model / "model.safetensors", (0, 0))
    (model / ".cache").mkdir()
    (model / ".cache/log").write_text("fetched today")
    assert seed() == first
