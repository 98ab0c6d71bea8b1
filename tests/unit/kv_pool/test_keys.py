"""The seed of a pool's keys follows the content of weights on a volume."""

import json
import os
import shutil
import socket

import pytest

from ascend_runtime import contract
from ascend_runtime.launch import kv_pool, pool_keys
from ascend_runtime.launch.processes import LaunchError

TENSOR_BYTES = 20_000


def write_shard(path, *fills):
    header = {
        f"layer.{n}": {"data_offsets": [n * TENSOR_BYTES, (n + 1) * TENSOR_BYTES]}
        for n in range(len(fills))
    }
    text = json.dumps(header | {"__metadata__": {}}).encode()
    tensors = b"".join(bytes([fill]) * TENSOR_BYTES for fill in fills)
    path.write_bytes(len(text).to_bytes(8, "little") + text + tensors)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(pool_keys, "_READ_WHOLE_BYTES", 1000)
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text('{"rope_theta": 1}')
    write_shard(folder / "model.safetensors", 1, 2, 3)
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
                contract.KV_POOL_CONFIG: str(config),
                contract.KV_POOL_SEED: given,
                contract.KV_POOL_WEIGHTS: json.dumps([str(model)]),
            }
            with kv_pool.joining(variables, lambda: True) as own:
                return own[contract.KV_POOL_SEED]

        yield now


def test_one_retrained_tensor_of_the_same_size_and_time_changes_it(model, seed):
    shard, seeds = model / "model.safetensors", {seed(), seed("8")}
    before = shard.stat()
    for fills in ((9, 2, 3), (1, 9, 3), (1, 2, 9)):
        write_shard(shard, *fills)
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


def test_a_broken_shard_is_named(model, seed):
    (model / "model.safetensors").write_bytes(b"<html>" * 1000)
    with pytest.raises(LaunchError, match=r"model\.safetensors is not a safetensors file"):
        seed()
