"""The commands of docs/tutorial.md, in one shell, against a real engine.

The same engine then shows `logs` and `bench` with an API key. `make demo` has a test of its own.
"""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ascend_sandbox.sandbox import Sandbox
from tests.cluster.cluster import AISCTL, Cluster, uids, until
from tests.support.router_pods import free_ports

TEXT = Path("docs/tutorial.md").read_text()
_END = "end of block:"


class Reader:
    """Types the tutorial's blocks into one bash, in order."""

    def __init__(self, folder, sandbox_name):
        ports = dict(zip(("8000", "8080"), map(str, free_ports(2)), strict=True))
        text = re.sub("8000|8080", lambda found: ports[found[0]], TEXT)
        self.blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"AIS_SANDBOX": sandbox_name, "PATH": path}
        environment |= {"KUBECACHEDIR": str(folder), "no_proxy": "127.0.0.1"}
        self.shell = subprocess.Popen(
            ["bash", "-e"],
            cwd=folder,
            env=environment,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def type(self, commands):
        self.shell.stdin.write(f"{{ {commands}\n}} </dev/null\necho; echo '{_END}'\n")
        self.shell.stdin.flush()
        output = ""
        while (line := self.shell.stdout.readline()) != f"{_END}\n":
            assert line and not line.startswith("failed:"), f"{commands}\n{output}"
            output += line
        print(commands, output)
        return output

    def block(self, words):
        assert words in self.blocks[0]
        return self.type(self.blocks.pop(0))


@pytest.fixture
def sandbox_name():
    name = f"{os.environ.get('AIS_SANDBOX', 'test')}-tutorial"
    yield name
    Sandbox(name).stop()


@pytest.fixture
def reader(tmp_path, sandbox_name):
    reading = Reader(tmp_path, sandbox_name)
    # A background job keeps the pipe open after the shell has failed.
    reading.type("trap 'echo; echo failed:' EXIT")
    yield reading
    os.killpg(reading.shell.pid, signal.SIGKILL)
    reading.shell.wait()


def test_the_tutorial(reader, sandbox_name, tmp_path):
    reader.block("sandbox up")
    cluster = Cluster(Sandbox(sandbox_name))
    reader.block("aisctl init")
    assert f"```yaml\n{(tmp_path / 'chat.yaml').read_text()}```" in TEXT
    assert "1 x A2, in 1 node" in reader.block("aisctl explain")
    reader.block("aisctl import")
    assert re.search(r"decode-0: Starting for \d", reader.block("kubectl apply"))
    engines = uids(cluster.pods("chat"))
    assert reader.block("aisctl logs").count("[chat-decode-0-e1-0] ") == 5
    # The imported manifest is the one that serves, too.
    assert "no change" in reader.type("aisctl diff imported.yaml")
    reader.block("sandbox forward")
    assert "Paris" in reader.block("ask()")

    assert "router: updated, for spec.router.limits" in reader.block("aisctl diff")
    until(lambda: "body_too_large" in reader.type("ask || true"))
    assert "chat goes back to revision 1" in reader.block("aisctl rollback")
    until(lambda: "Paris" in reader.type("ask || true"))
    assert uids(cluster.pods("chat")) == engines

    cluster.kubectl("create", "secret", "generic", "keys", "--from-literal=keys=one\ntwo\n")
    cluster.edit("chat", router={"apiKeySecret": {"name": "keys", "key": "keys"}})
    reader.type("aisctl wait chat")
    assert "chat takes 512" in cluster.aisctl("bench", "chat").stderr
    assert "TOK/S PER DEVICE" in reader.block("aisctl bench")
    run = json.loads((tmp_path / "run.json").read_text())
    found = [(p["concurrency"], p["completed"], p["outputTokens"]) for p in run["points"]]
    assert (run["devices"], found) == (1, [(1, 2, 8), (2, 2, 8)])
    assert all(0 < p["ttftMedianMs"] < 1000 * p["seconds"] for p in run["points"])
    assert (tmp_path / "run.svg").read_text().count("<circle") == 6
    replay_a_trace(cluster, tmp_path / "trace.jsonl")
    until(lambda: not cluster.labelled("ascend-inference.dev/bench"))

    assert "llm serves at" in reader.block("gateway.yaml")
    assert re.search(r'"text_completion".*"rate_limit_exceeded"', reader.block("attempt"))
    until(lambda: '"completion_tokens":' in cluster.aisctl("logs", "llm").stdout)

    log = cluster.aisctl("logs", "chat", "decode-0").stdout
    assert "POST /v1/completions" in log
    assert "GET /health" not in log
    follow_through_a_crash(cluster, tmp_path / "followed")
    reader.block("sandbox down")
    assert reader.blocks == []


def replay_a_trace(cluster, file):
    lengths = [(300, [1]), (300, [1]), (600, [1, 2])]
    rows = [
        {"timestamp": 4000 * at, "input_length": length, "output_length": 2, "hash_ids": ids}
        for at, (length, ids) in enumerate(lengths)
    ]
    file.write_text("\n".join(map(json.dumps, rows)))
    replayed = cluster.aisctl("bench", "chat", f"--trace={file}", "--speed=4", "-o", "json")
    assert "1 of 3 requests" in replayed.stderr
    (point,) = json.loads(replayed.stdout)["points"]
    assert (point["completed"], point["outputTokens"], point["seconds"] > 1) == (2, 4, True)
    (router,) = cluster.role("chat", "router")
    assert cluster.metrics(router, 9000)['ais_router_cached_tokens_total{counted_by="router"}'] > 0


def follow_through_a_crash(cluster, file):
    command = [AISCTL, "logs", "chat", "decode", "--follow"]
    environment = os.environ | cluster.sandbox.variables()
    with file.open("w") as output:
        following = subprocess.Popen(command, stdout=output, env=environment)
    try:
        until(lambda: "[chat-decode-0-e1-0] " in file.read_text())
        cluster.kill("EngineCore", cluster.pods("chat")[0])
        until(lambda: "[chat-decode-0-e2-0] " in file.read_text(), 300)
    finally:
        following.terminate()
        following.wait()
    assert "chat-decode-0-e1-0" not in cluster.kubectl("get", "pods")
    kept = cluster.aisctl("logs", "chat", "decode", "--previous", "--tail=20").stdout
    assert kept.count("[chat-decode-0-e1-0] ") == 20
    assert kept in file.read_text()
