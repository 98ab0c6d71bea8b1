"""The inspector, on folders and on a hub of the test's own on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from ascend_operator.api.spec import MAX_ADAPTERS, Spec
from ascend_operator.facts.model import ModelFacts
from ascend_operator.inspector.sources import InspectionError
from ascend_operator.inspector.summary import inspect
from ascend_operator.render import inspection
from tests.support import mock_hub
from tests.support.shapes import SHAPES

COMMIT, TOKEN = "c0" * 20, "s3cr3t-token"
INDEX, SHARD = "model.safetensors.index.json", "model-1.safetensors"
DOCUMENTS = {
    "config.json": SHAPES["DeepSeek-R1-W8A8"],
    INDEX: {"metadata": {"total_size": 7000}, "weight_map": {"a": SHARD, "b": SHARD}},
    "quant_model_description.json": {
        "model_quant_type": "W8A8_DYNAMIC",
        "model.layers.3.mlp.experts.0.up_proj.weight": "W4A8_DYNAMIC",
        "model.layers.3.mlp.experts.0.up_proj.weight_scale": "FLOAT",
        "model.layers.3.self_attn.o_proj.weight": "W8A8",
        "model.layers.3.self_attn.kv_b_proj.weight": "FLOAT",
    },
}
FILES = {name: json.dumps(content).encode() for name, content in DOCUMENTS.items()}
FILES |= {SHARD: bytes(5000), "consolidated.safetensors": bytes(5000)}


class Hub(BaseHTTPRequestHandler):
    """One private repository, org/model, by both hubs' protocols."""

    def _content(self, path, query):
        if "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(FILES[n]), "oid": n} for n in FILES]
            return json.dumps(tree).encode()
        if path.startswith("/api/models/"):
            siblings = [
                {"rfilename": name, **({} if self.server.sparse else {"size": len(FILES[name])})}
                for name in FILES
            ]
            return json.dumps({"id": "org/model", "sha": COMMIT, "siblings": siblings}).encode()
        if path.endswith("/commits"):
            return json.dumps({"Data": {"Commit": [{"Id": COMMIT}]}}).encode()
        if path.endswith("/repo/files"):
            listed = [{"Path": name, "Size": len(FILES[name])} for name in FILES]
            return json.dumps({"Data": {"Files": listed}}).encode()
        return FILES[query["FilePath"][0] if query else path.rpartition("/")[2]]

    def do_GET(self):
        url, status, content = urlsplit(self.path), 200, b""
        if "org/model" not in url.path or (self.server.sparse and f"/tree/{COMMIT}" in url.path):
            status = 404
        elif TOKEN not in self.headers.get("Authorization", "") + self.headers.get("Cookie", ""):
            status = 401
        else:
            self.server.paths.append(self.path)
            content = self._content(url.path, parse_qs(url.query))
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        # A sparse mirror gives sizes only in a branch's tree.
        server.paths, server.sparse = [], False
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        for name in [
            name for name in os.environ if "proxy" in name.lower() or name.startswith("HF_")
        ]:
            monkeypatch.delenv(name)
        for name in ("HF_ENDPOINT", "MODELSCOPE_DOMAIN"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        for name in ("HF_TOKEN", "MODELSCOPE_API_TOKEN"):
            monkeypatch.setenv(name, TOKEN)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        yield server
        server.shutdown()


def run(tmp_path, *words):
    output = tmp_path / "message"
    command = [sys.executable, "-m", "ascend_operator.inspector", f"--output={output}", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert TOKEN not in done.stdout + done.stderr
    return done.returncode, output.read_text()


def folder(tmp_path, **changes):
    for name, content in (FILES | changes).items():
        if content is not None:
            (tmp_path / name).write_bytes(content)
    return str(tmp_path)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_hub_model_is_pinned_and_its_weights_are_not_fetched(hub, tmp_path, sparse):
    hub.sparse = sparse
    status, message = run(tmp_path, "--model=hf://org/model@v1", "--draft=hf://org/model")
    facts = ModelFacts.model_validate_json(message)
    assert (status, facts.commit, facts.draft_commit) == (0, COMMIT, COMMIT)
    assert facts.weight_bytes == facts.draft.weight_bytes == 5000
    assert facts.has_weights
    assert len(message) < 4096
    assert "/revision/v1" in hub.paths[0]
    assert {p for p in hub.paths if "resolve" in p} == {
        f"/org/model/resolve/{COMMIT}/{n}" for n in DOCUMENTS
    }
    assert not (tmp_path / "home").exists()


def test_the_sandbox_fetches_from_a_sparse_mirror(hub, tmp_path, monkeypatch):
    hub.sparse = True
    monkeypatch.setenv("AIS_CACHE_DIR", str(tmp_path))
    fetch = "from ascend_sandbox.supply import models; print(models.ensure('org/model'))"
    fetched = Path(subprocess.check_output([sys.executable, "-c", fetch], text=True).strip())
    assert {file.name: file.read_bytes() for file in fetched.iterdir()} == FILES


def test_a_wrong_token_gives_one_line_without_it(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "wrong-one")
    status, message = run(tmp_path, "--model=hf://org/model")
    assert status == 1
    assert "401" in message
    assert "tokenSecret" in message
    assert "\n" not in message
    assert "wrong-one" not in message


def test_model_scope_gives_a_folders_facts_at_one_commit(hub, tmp_path):
    pinned = inspect(folder(tmp_path)).model_copy(update={"commit": COMMIT})
    assert inspect("modelscope://org/model@v1") == pinned
    resolving, *reading = hub.paths
    assert "Ref=v1" in resolving
    assert all(f"Revision={COMMIT}" in path and not path.endswith(SHARD) for path in reading)


def test_the_most_adapters_are_pinned_within_a_termination_message(hub, tmp_path):
    uris = [f"modelscope://org/model@v{number}" for number in range(MAX_ADAPTERS)]
    words = (f"--adapter={uri}" for uri in uris)
    status, message = run(tmp_path, f"--model={folder(tmp_path)}", *words)
    adapters = [{"name": str(number), "uri": uri} for number, uri in enumerate(uris)]
    model = {"uri": "pvc://models/base", "adapters": adapters}
    spec = Spec.model_validate({"accelerator": "A2", "model": model, "decode": {}})
    assert (status, len(message) <= 4096) == (0, True)
    assert inspection.facts_in(message, spec).adapter_commits == dict.fromkeys(uris, COMMIT)


def test_a_file_that_no_mirror_can_give_is_named(tmp_path, monkeypatch):
    with mock_hub.on_loopback() as mirror:
        mirror.repositories["org/model"], mirror.sizes = FILES, {SHARD: 51 * 10**9}
        for name, value in {"HF_ENDPOINT": mirror.url, "HF_HOME": str(tmp_path)}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        status, message = run(tmp_path, "--model=hf://org/model")
    assert status == 1
    assert f"{SHARD} of hf://org/model has 51.0 GB" in message and "over 50 GB" in message


def test_model_scope_failures_name_their_cause(hub, monkeypatch):
    with pytest.raises(InspectionError, match="404"):
        inspect("modelscope://org/absent")
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", f"{TOKEN}\nmore")
    with pytest.raises(InspectionError, match="Cannot get") as raised:
        inspect("modelscope://org/model")
    assert TOKEN not in str(raised.value)


def test_widths_come_from_the_description(tmp_path):
    slim = inspect(folder(tmp_path)).model_slim
    assert (slim.experts, slim.attention, slim.feed_forward) == (4, 12, 8)


@pytest.mark.parametrize(
    ("changes", "size", "present"),
    [
        ({}, 5000, True),
        ({SHARD: None}, 7000, False),
        ({SHARD: b"version https://git-lfs"}, 7000, False),
        ({INDEX: None, SHARD: None}, 5000, True),
        ({INDEX: None, SHARD: None, "consolidated.safetensors": None}, None, False),
    ],
)
def test_the_size_is_that_of_the_indexed_files(tmp_path, changes, size, present):
    facts = inspect(folder(tmp_path, **changes))
    assert (facts.weight_bytes, facts.has_weights) == (size, present)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "has no config.json"),
        (b'{\n"a": }', "line 2"),
        (b"[]", "no JSON object"),
        (b'{"temperature": 1}', "describes no model"),
        (b"version https://git-lfs.example/spec/v1", "git lfs pull"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, content, cause):
    with pytest.raises(InspectionError, match=cause):
        inspect(folder(tmp_path, **{"config.json": content}))


def test_a_config_saved_on_windows_is_read(tmp_path):
    saved = FILES["config.json"].decode().encode("utf-16")
    assert inspect(folder(tmp_path, **{"config.json": saved})).shape.layers == 61
