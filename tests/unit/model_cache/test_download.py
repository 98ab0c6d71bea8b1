"""The download pod's program, with both hubs' own clients, against a hub on loopback."""

import copy
import io
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import pytest

from ascend_operator.inspector.sources import InspectionError, wanted
from ascend_operator.model_cache import download, store
from tests.cluster.cluster import until
from tests.support import mock_hub

TOKEN, WEIGHTS = "s3cr3t-token", "model.safetensors"
FILES = {
    "config.json": b"{}",
    "1_Pooling/config.json": b"[]",
    WEIGHTS: random.Random(0).randbytes(4 << 20),
}
URIS = {
    "hf": f"hf://org/model@{mock_hub.COMMIT}",
    "modelscope": f"modelscope://org/model@{mock_hub.COMMIT}",
}
on_both_hubs = pytest.mark.parametrize("uri", URIS.values(), ids=URIS)


@pytest.fixture
def hub():
    with mock_hub.on_loopback() as running:
        running.repositories["org/model"], running.token = FILES, TOKEN
        yield running


class Cache:
    def __init__(self, folder, hub):
        self.root, self._message = folder / "cache", folder / "message"
        self.root.mkdir()
        self.variables = {"HOME": str(folder), "HF_ENDPOINT": hub.url, "MODELSCOPE_DOMAIN": hub.url}
        self.variables |= {"HF_TOKEN": TOKEN, "MODELSCOPE_API_TOKEN": TOKEN}

    def start(self, *words):
        options = [f"--root={self.root}", f"--output={self._message}"]
        return subprocess.Popen(
            [sys.executable, "-m", "ascend_operator.model_cache", *words, *options],
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *words):
        process = self.start(*words)
        output, _ = process.communicate()
        assert TOKEN not in output and "Traceback" not in output
        return process.returncode, "".join(output.splitlines()[-1:])

    def files(self, uri):
        folder = store.Copy(self.root, uri).folder
        found = (path for path in folder.rglob("*") if path.is_file() and path.name != store.INDEX)
        return {str(path.relative_to(folder)): path.read_bytes() for path in found}


@pytest.fixture
def cache(tmp_path, hub):
    return Cache(tmp_path, hub)


@on_both_hubs
def test_two_downloads_at_once_fetch_each_file_once_and_a_third_needs_no_hub(cache, hub, uri):
    hub.hold(WEIGHTS)
    both, waiting = [cache.start("download", uri) for _ in range(2)], cache.start("await", uri)
    until(lambda: hub.fetched["org/model", WEIGHTS])
    assert cache.run("check", uri)[0] == 1
    assert cache.run("remove", uri) == (0, "[]")
    assert waiting.poll() is None
    hub.release.set()
    assert [process.wait() for process in (*both, waiting)] == [0, 0, 0]
    assert (cache.files(uri), hub.fetched) == (FILES, hub.once_each("org/model"))
    hub.is_down, total = True, sum(map(len, FILES.values()))
    assert cache.run("download", uri) == (0, f"{total} of {total} bytes")


@on_both_hubs
def test_a_killed_download_goes_on_from_the_files_that_it_has(cache, hub, uri):
    kill_with_only_the_weights_missing(cache, hub, uri)
    assert WEIGHTS not in cache.files(uri)
    assert [entry["complete"] for entry in json.loads(cache.run("list")[1])] == [False]
    assert cache.run("download", uri)[0] == 0
    assert cache.files(uri) == FILES
    assert hub.fetched == hub.once_each("org/model") | {("org/model", WEIGHTS): 2}
    assert store.size_of(cache.root / "partial") == 0


def test_damage_is_noticed_and_only_that_file_is_fetched_again(cache, hub):
    uri = URIS["hf"]
    cache.run("download", uri)
    folder = store.Copy(cache.root, uri).folder
    (folder / WEIGHTS).write_bytes(bytes(len(FILES[WEIGHTS])))
    # A restored volume has other times on sound files.
    for name in FILES:
        os.utime(folder / name, (0, 0))
    status, message = cache.run("check", uri)
    assert (status, "has changed" in message) == (1, True)
    assert cache.run("download", uri)[0] == cache.run("check", uri)[0] == 0
    assert cache.files(uri) == FILES
    assert hub.fetched == hub.once_each("org/model") | {("org/model", WEIGHTS): 2}


@pytest.mark.parametrize(
    ("hub_name", "fault", "said"),
    [
        ("hf", {"token": "another"}, "set spec.model.tokenSecret"),
        ("modelscope", {"token": "another"}, "set spec.model.tokenSecret"),
        ("hf", {"is_gated": True}, "Accept its terms"),
        ("hf", {"repositories": {}}, "Check the URI"),
        ("hf", {"corrupt": {WEIGHTS}}, "not what the hub lists"),
        ("modelscope", {"corrupt": {WEIGHTS}}, "not what the hub lists"),
        ("hf", {"repositories": {"org/model": {"../../x": b"1"}}}, "Check the mirror"),
    ],
)
def test_a_failure_is_one_line_with_its_fix_and_leaves_no_weights(
    cache, hub, hub_name, fault, said
):
    vars(hub).update(fault)
    status, message = cache.run("download", URIS[hub_name])
    assert (status, said in message) == (1, True), message
    assert WEIGHTS not in cache.files(URIS[hub_name])
    assert "corrupt" in fault or not hub.fetched


def kill_with_only_the_weights_missing(cache, hub, uri):
    hub.hold(WEIGHTS)
    killed = cache.start("download", uri)
    until(lambda: len(store.Copy(cache.root, uri).index()[0]) == len(FILES) - 1)
    until(lambda: hub.fetched["org/model", WEIGHTS])
    killed.kill()
    killed.wait()
    hub.release.set()


@pytest.mark.parametrize("uri", ["hf://org/model@main", "modelscope://org/model@master"])
def test_a_branch_that_moves_during_a_download_gives_one_commits_files(cache, hub, uri):
    kill_with_only_the_weights_missing(cache, hub, uri)
    moved = {"config.json": b"[]", WEIGHTS: FILES[WEIGHTS][::-1]}
    hub.push("org/model", "d1" * 20, moved)
    assert cache.run("download", uri)[0] == 0
    assert cache.files(uri) == moved


@on_both_hubs
def test_a_commit_is_fetched_after_its_branch_has_moved(cache, hub, uri):
    hub.push("org/model", "d1" * 20, {"config.json": b"[]"})
    assert cache.run("download", uri)[0] == 0
    assert cache.files(uri) == FILES


def test_weights_outlast_an_emptied_index(cache, hub):
    uri = URIS["hf"]
    cache.run("download", uri)
    (store.Copy(cache.root, uri).folder / store.INDEX).write_bytes(b"")
    assert cache.run("download", uri)[0] == cache.run("check", uri)[0] == 0
    assert (cache.files(uri), hub.fetched["org/model", WEIGHTS]) == (FILES, 1)


def test_a_listing_asks_only_a_sparse_mirror_about_each_file_and_waits_out_a_limit(cache, hub):
    hub.repositories["org/other"] = FILES
    assert cache.run("download", URIS["hf"])[0] == 0
    # The client itself asks once before it fetches a file.
    assert sorted(hub.asked_about) == sorted(FILES)
    hub.is_sparse, hub.busy_once_at = True, WEIGHTS
    assert cache.run("download", "hf://org/other@main")[0] == 0
    assert (hub.busy_once_at, cache.files("hf://org/other@main")) == (None, FILES)


def test_a_whole_copy_waits_for_no_other_download_and_a_waiter_shows_its_progress(cache, hub):
    base, adapter = URIS["hf"], f"hf://org/sql@{mock_hub.COMMIT}"
    hub.repositories["org/sql"] = {"adapter.safetensors": bytes(1000)}
    total = sum(map(len, FILES.values()))
    cache.run("download", base)
    hub.hold("adapter.safetensors")
    writer = cache.start("download", base, adapter)
    until(lambda: hub.fetched["org/sql", "adapter.safetensors"])
    waiter = cache.start("download", adapter)
    assert cache.start("download", base).communicate(timeout=60)[0].endswith(f"{total} bytes\n")
    assert waiter.stdout.readline().endswith(" of 1000 bytes\n")
    hub.release.set()
    assert [writer.wait(), waiter.wait()] == [0, 0]


def test_space_that_another_download_needs_is_not_free(cache, hub, monkeypatch):
    for name, value in cache.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "umask", lambda _mask: 0)
    # Either model fits alone.
    monkeypatch.setattr(shutil, "disk_usage", lambda _path: SimpleNamespace(free=5 << 20))
    hub.repositories["org/other"], other = FILES, f"modelscope://org/other@{mock_hub.COMMIT}"
    hub.hold(WEIGHTS)
    first = cache.start("download", URIS["hf"])
    until(lambda: hub.fetched["org/model", WEIGHTS])
    with pytest.raises(InspectionError, match=r"needs 4.2 MB.* for other downloads.*cache prune"):
        download.download(cache.root, [other])
    assert not hub.fetched["org/other", WEIGHTS]
    first.kill()
    first.wait()
    hub.release.set()
    download.download(cache.root, [other])
    assert cache.files(other) == FILES


@pytest.mark.parametrize("mode", [0o777, 0o775, 0o755])
def test_whoever_may_write_to_the_cache_may_write_to_its_folders_and_locks(cache, mode):
    cache.root.chmod(mode)
    cache.run("download", URIS["hf"])
    paths = list(cache.root.rglob("*"))
    assert {path.stat().st_mode & 0o777 for path in paths if path.is_dir()} == {mode}
    assert {path.stat().st_mode & 0o777 for path in cache.root.glob("locks/*")} == {mode & 0o666}
    # The user who finds a whole copy may have no right to its lock.
    shutil.rmtree(cache.root / "locks")
    assert cache.run("download", URIS["hf"])[0] == 0
    assert not list(cache.root.glob("locks/*"))


def test_the_first_releases_cache_opens_whole_and_its_pods_read_todays(cache, hub, tmp_path):
    archive = subprocess.check_output(["git", "archive", "85f838e", "operator", "runtime"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(tmp_path / "released")
    released = copy.copy(cache)
    code = os.pathsep.join(str(tmp_path / "released" / part) for part in ("operator", "runtime"))
    released.variables = cache.variables | {"PYTHONPATH": code}
    stored, begun = [URIS["hf"], "modelscope://org/model@v1"], URIS["modelscope"]
    assert released.run("download", *stored)[0] == 0
    assert not (cache.root / "locks/space").exists()
    (cache.root / "compiled" / ("a" * 16)).mkdir(parents=True)
    hub.fetched.clear()
    kill_with_only_the_weights_missing(released, hub, begun)

    hub.is_down = True
    assert cache.run("check", *stored)[0] == cache.run("download", *stored)[0] == 0
    assert cache.run("list") == released.run("list")
    hub.is_down = False
    assert cache.run("download", begun)[0] == released.run("check", begun, *stored)[0] == 0
    assert [cache.files(uri) for uri in (*stored, begun)] == [FILES] * 3
    assert hub.fetched == hub.once_each("org/model") | {("org/model", WEIGHTS): 2}


def test_weights_for_other_runtimes_are_left_out():
    needed = [
        WEIGHTS,
        "tokenizer.model",
        "2_Dense/pytorch_model.bin",
        "optional/quarot.safetensors",
    ]
    others = ["pytorch_model.bin", "onnx/config.json", "original/consolidated.00.pth", "q4.gguf"]
    assert wanted(needed + others) == needed
    assert wanted(["pytorch_model.bin"]) == ["pytorch_model.bin"]
