"""What the guard adds to the launcher of a released image, which really runs here."""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile

import pytest

from ascend_runtime import contract
from ascend_runtime.guard import export, kv_pool, redaction
from tests.support.released import RELEASED
from tests.unit.runtime.test_launcher import VARIABLES

# It stands in for a master that links CANN.
MASTER = f"""#!{sys.executable} -S
import os, signal, socket, sys
assert os.environ["FROM_CANN"]
port = next(word for word in sys.argv if word.startswith("--rpc_port=")).partition("=")[2]
listener = socket.create_server(("127.0.0.1", int(port)))
while True:
    listener.accept()[0].sendall(b"master")
"""
POOL_CLIENT = """
import json, os, socket
file = os.environ["MOONCAKE_CONFIG_PATH"]
host, port = json.load(open(file))["master_server_address"].split(":")
answer = socket.create_connection((host, int(port))).recv(6).decode()
print("joined", answer, os.environ["PYTHONHASHSEED"], os.path.dirname(file))
"""


@pytest.fixture(params=RELEASED)
def run_pod(request, tmp_path):
    """Runs an engine to its end, and gives the pod's log and its termination message."""
    archive = subprocess.check_output(["git", "archive", request.param, "runtime"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(tmp_path)
    # This machine has no NPU, and its CANN is in another folder.
    launcher = tmp_path / "runtime/ascend_runtime/launch"
    (launcher / "preflight.py").write_text("check = lambda *_: None")
    cann = launcher / "cann.py"
    cann.write_text(cann.read_text().replace("/usr/local/Ascend/ascend-toolkit", str(tmp_path)))
    (tmp_path / "set_env.sh").write_text("export FROM_CANN=1")
    (master := tmp_path / "mooncake_master").write_text(MASTER)
    master.chmod(0o755)
    export.export(guard := tmp_path / "guard")
    (message := tmp_path / "message").touch()
    python = [sys.executable, "-S"]
    command = [*python, guard, "-m", "ascend_runtime.launch", f"--termination-log={message}"]
    own = {
        "PATH": f"{tmp_path}:{os.defpath}",
        "PYTHONPATH": str(tmp_path / "runtime"),
        contract.PROCESSES: "1",
        contract.HEALTH_PORT: "0",
        contract.STALL_SECONDS: "0",
        contract.DRAIN_SECONDS: "0",
        contract.ROUTERS: "unused:1",
        contract.INSTANCE: "decode-0/1",
    }

    def run(engine, variables):
        done = subprocess.run(
            [*command, *python, "-c", engine, "--headless"],
            env=VARIABLES | own | variables,
            stdout=subprocess.PIPE,
            text=True,
            timeout=120,
            check=False,
        )
        return done.stdout, message.read_text()

    return run


def test_its_engine_starts_without_the_master_and_under_its_weights_own_seed(run_pod, tmp_path):
    (model := tmp_path / "model").mkdir()
    seeds = {"7"}
    with socket.socket() as absent:
        absent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{absent.getsockname()[1]}"
        (config := tmp_path / "pool.json").write_text(
            json.dumps({"master_server_address": address})
        )
        variables = {
            kv_pool.CONFIG_VARIABLE: str(config),
            kv_pool.SEED_VARIABLE: "7",
            kv_pool.WEIGHTS_VARIABLE: json.dumps([str(model)]),
        }
        for weights in ("old", "new"):
            (model / "model.safetensors").write_text(weights)
            log, _ = run_pod(POOL_CLIENT, variables)
            assert "joined master" in log
            seed, scratch = log.partition("joined master")[2].split()[:2]
            shutil.rmtree(scratch)
            seeds.add(seed)
    assert len(seeds) == 3


def test_its_termination_message_holds_no_secret(run_pod):
    engine = "import os; raise OSError('no ' + os.environ['DSN'] + ' by http://me:pw@proxy')"
    _, message = run_pod(engine, {"DSN": "0123456789", redaction.SECRET_VARIABLES: "DSN"})
    assert message.endswith("no [DSN] by http://[credentials]@proxy")
