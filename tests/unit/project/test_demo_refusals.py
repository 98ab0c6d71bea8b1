"""What stops the demo says so in one line, before anything is started."""

import os
import resource
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ascend_sandbox import memory

DEMO = [sys.executable, "-m", "ascend_operator.cli.main", "demo"]
# Other tests may be running, and these must get past the memory check.
WITH_MEMORY = "from ascend_sandbox import memory; memory.available_gib = lambda: 99"
ROOMY_DEMO = [
    sys.executable,
    "-c",
    f"{WITH_MEMORY}; from ascend_operator.cli.main import main; exit(main())",
    "demo",
]


@pytest.fixture
def refusal(tmp_path):
    def last_line(command, variables=None, **options):
        environment = {**os.environ, "AIS_CACHE_DIR": str(tmp_path), **(variables or {})}
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=False, **options
        )
        (message,) = (line for line in result.stderr.splitlines() if not line.startswith("["))
        assert result.returncode == 1
        assert not (tmp_path / "sandboxes").exists()
        return message

    return last_line


def test_busy_port(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = refusal([*ROOMY_DEMO, f"--port={port}"])
    assert message == f"aisctl: Port {port} of 127.0.0.1 is in use. Choose another with --port."


def test_blocked_user_namespaces(refusal):
    # A process whose user has no mapping may not make a further namespace.
    block = (
        "import os, sys; from ascend_sandbox.isolation import linux; "
        "linux.unshare(linux.NEW_USER); os.execv(sys.argv[1], sys.argv[1:])"
    )
    assert "needs unprivileged user namespaces" in refusal([sys.executable, "-c", block, *DEMO])


def test_too_little_memory(refusal):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))

    assert "needs 7 GiB of free memory" in refusal(DEMO, preexec_fn=limit)


def test_memory_limit_of_a_parent_cgroup(tmp_path):
    for name, text in {
        "proc/meminfo": f"MemAvailable: {64 << 20} kB",
        "proc/self/cgroup": "0::/outer/inner",
        "sys/fs/cgroup/outer/inner/memory.max": "max",
        "sys/fs/cgroup/outer/memory.max": str(4 << 30),
        "sys/fs/cgroup/outer/memory.stat": f"anon {1 << 30}",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available_gib(tmp_path) == 3


def test_model_that_the_hub_lacks(refusal):
    class EmptyHub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        message = refusal([*ROOMY_DEMO, "--once", "--model=hf://some/model"], endpoint)
        hub.shutdown()
    assert "does not serve some/model@main (404). Check the name" in message


def test_unreachable_hub_and_no_cached_model(refusal):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{not_listening.getsockname()[1]}"}
        assert "the hub cannot be reached" in refusal([*ROOMY_DEMO, "--once"], endpoint)
