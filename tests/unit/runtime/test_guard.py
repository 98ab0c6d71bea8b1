"""The engines' key and the redaction of a pod's output, with today's launcher and released ones."""

import io
import os
import signal
import subprocess
import sys
import tarfile
import time

import pytest

from ascend_runtime.guard import export, key, redaction
from ascend_runtime.guard.middleware import RequireKey
from ascend_runtime.guard.redaction import Redactor
from tests.support.released import RELEASED


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    (file := tmp_path / "key").write_text("first-engine-key\n")
    monkeypatch.setenv(key.FILE_VARIABLE, str(file))
    monkeypatch.setattr(key, "_REREAD_SECONDS", 0)
    return file


async def reaches_the_engine(method, path, headers=(), kind="http"):
    reached, sent = [], []

    async def engine(scope, _receive, _send):
        reached.append(scope)

    async def send(message):
        sent.append(message)

    scope = {"type": kind, "path": path, "headers": headers} | (
        {"method": method} if method else {}
    )
    await RequireKey(engine)(scope, None, send)
    assert reached or sent[0].get("status") == 401 or sent == [{"type": "websocket.close"}]
    return bool(reached)


@pytest.mark.asyncio
async def test_only_probes_and_metrics_need_no_key(key_file):
    for path in ("/health", "/load", "/metrics"):
        assert await reaches_the_engine("GET", path)
        assert not await reaches_the_engine("POST", path)
    for path in ("/invocations", "/v1/models", "/metrics/../tokenize", "/a_later_route"):
        for method in ("GET", "POST", "OPTIONS"):
            assert not await reaches_the_engine(method, path)
    assert not await reaches_the_engine(None, "/v1/realtime", kind="websocket")
    for given, is_valid in ((b"first-engine-key", True), (b"first", False), (b"", False)):
        headers = [(key.HEADER.encode(), given)]
        assert await reaches_the_engine("POST", "/invocations", headers) == is_valid


def test_a_new_key_fails_no_call_whichever_side_sees_it_first(key_file, tmp_path):
    (late_file := tmp_path / "late").write_text(key_file.read_text())
    early, late = key.EngineKey(key_file), key.EngineKey(late_file)
    key_file.write_text("second")
    assert early.accepts(late.header_value())
    assert late.accepts(early.header_value())
    late_file.write_text("second")
    os.utime(late_file, (time.time() - key.OVERLAP_SECONDS,) * 2)
    assert not late.accepts(b"first-engine-key")
    assert late.header_value() == b"second"


def test_an_empty_key_lets_nobody_in(key_file):
    key_file.write_text("\n")
    assert not key.EngineKey(key_file).accepts(b"")


def test_every_kind_of_secret_is_taken_out(key_file):
    redactor = Redactor(
        {
            "HF_TOKEN": "hf_0123456789\n",
            "DATABASE": "first line of it\nsecond line of it",
            "MAX_TOKEN": "8",
            redaction.SECRET_VARIABLES: "DATABASE",
            key.FILE_VARIABLE: str(key_file),
        }
    )
    said = b"8 hf_0123456789, second line of it, first-engine-key, http://me:pw@proxy/a@b"
    assert redactor.redact(said) == (
        b"8 [HF_TOKEN], [DATABASE], [engine key], http://[credentials]@proxy/a@b"
    )


@pytest.mark.parametrize("before", range(2**16 - 14, 2**16 + 1, 7))
def test_a_secret_across_the_pieces_of_a_long_line_is_taken_out(before):
    stream = io.BytesIO(b"." * before + b"hf_0123456789 and no newline")
    pieces = Redactor({"HF_TOKEN": "hf_0123456789"}).lines(stream)
    assert b"".join(pieces) == b"." * before + b"[HF_TOKEN] and no newline"


LAUNCHER = """
import os, sys
from ascend_runtime.launch import health, processes, supervisor

planned = [processes.Process("rank", sys.argv[1:], dict(os.environ), None)]
supervisor.Supervisor(health.Health(planned, 0, 0), print).run(planned)
print("ended with", os.environ["HF_TOKEN"])
"""
ENGINE = """
import os, time, ascend_runtime, ais_guard.middleware
print(ascend_runtime.__file__, os.environ["HF_TOKEN"], flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize("commit", RELEASED)
@pytest.mark.parametrize("is_stock_image", [False, True])
def test_a_released_launcher_runs_with_the_guard_and_its_own_plugin(
    commit, is_stock_image, tmp_path
):
    archive = subprocess.check_output(["git", "archive", commit, "runtime"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(tmp_path)
    image = tmp_path / "runtime"
    (image / ("__main__.py" if is_stock_image else "launcher.py")).write_text(LAUNCHER)
    export.export(guard := tmp_path / "guard")
    python, launcher = [sys.executable, "-S"], [image] if is_stock_image else ["-m", "launcher"]
    pod = subprocess.Popen(
        [*python, guard, *launcher, *python, "-c", ENGINE],
        env={"PYTHONPATH": str(image), "HF_TOKEN": "hf_0123456789"},
        stdout=subprocess.PIPE,
        text=True,
    )
    assert pod.stdout.readline() == f"{image}/ascend_runtime/__init__.py [HF_TOKEN]\n"
    pod.send_signal(signal.SIGTERM)
    assert (pod.communicate()[0], pod.returncode) == ("ended with [HF_TOKEN]\n", 0)
