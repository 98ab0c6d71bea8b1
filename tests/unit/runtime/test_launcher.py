"""The launcher's planning and supervision, around small scripted processes."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from ascend_runtime import contract
from ascend_runtime.launch import phases, processes
from ascend_runtime.launch.causes import CauseFinder

VARIABLES = {
    contract.CONTRACT: "1",
    contract.ROLE: "decode",
    contract.POD_ADDRESS: "127.0.0.1",
    contract.PROCESSES: "2",
    contract.FIRST_RANK: "4",
    contract.HTTP_PORT: "8200",
    contract.VISIBLE_DEVICES: "0,1,2,3",
}
SUPERVISE = """
import sys
from ascend_runtime.launch import supervisor
from ascend_runtime.launch.health import Health
from ascend_runtime.launch.processes import LaunchError, Process

commands = [[sys.executable, "-uc", code] for code in sys.argv[1:]]
variables = {"HF_TOKEN": "hf_secret_value"}
planned = [Process(f"rank {n}", command, variables, None) for n, command in enumerate(commands)]
health = Health(planned, 0, 0)
if "failed to start" not in sys.argv[-1] and "never served" not in sys.argv[-1]:
    health.is_ready()
supervisor._SECONDS_TO_EXIT_AFTER_A_FAILED_START = 1
supervisor._SECONDS_TO_STOP_A_START = 0.2
try:
    supervisor.Supervisor(health, lambda: print("drained", flush=True)).run(planned)
except LaunchError as error:
    sys.exit(str(error))
"""
WAITS = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("stopped")))
print("up")
time.sleep(60)
"""


def test_each_rank_gets_its_port_devices_and_peers_address():
    command = ["vllm", "serve", "a=b c", "--data-parallel-address=localhost"]
    first, second = processes.plan(command, VARIABLES)
    resolved = f"--data-parallel-address={socket.gethostbyname('localhost')}"
    assert second.command == [*command[:3], resolved, "--port=8201", "--data-parallel-rank=5"]
    assert [p.environment[contract.VISIBLE_DEVICES] for p in (first, second)] == ["0,1", "2,3"]
    assert first.environment["HCCL_SOCKET_IFNAME"] == "lo"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({contract.CONTRACT: "2"}, "reads launcher contract 1, and the pod has 2"),
        ({contract.PROCESSES: "3"}, "4 devices cannot be shared among 3"),
        ({contract.POD_ADDRESS: "127.9.9.9"}, "No network interface has"),
        ({contract.POD_ADDRESS: "fd00::7"}, "is IPv6, and the engines listen on IPv4 only"),
        ({contract.HTTP_PORT: None}, "lacks AIS_HTTP_PORT"),
    ],
)
def test_bad_variables_are_named(change, message):
    with pytest.raises(processes.LaunchError, match=message):
        processes.plan(["vllm"], {k: v for k, v in (VARIABLES | change).items() if v})


def supervise(*children):
    command = [sys.executable, "-c", SUPERVISE, *children]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "raise MemoryError('NPU out of memory')",
            "rank 1 exited with code 1: MemoryError: NPU out of memory",
        ),
        ("import os; os.kill(os.getpid(), 9)", "rank 1 was killed by SIGKILL"),
        ("pass", "rank 1 exited with code 0"),
    ],
)
def test_first_to_end_ends_all_and_names_the_cause(code, message):
    launcher = supervise(WAITS, code)
    assert launcher.communicate()[1].strip() == message
    assert launcher.returncode == 1


def test_sigterm_drains_then_reaches_every_process():
    launcher = supervise(WAITS, WAITS)
    assert {launcher.stdout.readline() for _ in range(2)} == {"[rank 0] up\n", "[rank 1] up\n"}
    os.kill(launcher.pid, signal.SIGTERM)
    first, *rest = launcher.communicate()[0].splitlines()
    assert (first, sorted(rest), launcher.returncode) == (
        "drained",
        ["[rank 0] stopped", "[rank 1] stopped"],
        0,
    )


CORE = "(EngineCore pid=7) ERROR 12-25 09:43:05 [core.py:1346] "


def test_an_engine_that_fails_to_start_and_stays_up_ends_the_pod():
    lines = f"{CORE}EngineCore failed to start.\n{CORE}ValueError: no room"
    launcher = supervise(WAITS, f"print({lines!r}){WAITS}")
    assert launcher.communicate()[1].strip() == "rank 1 failed to start: ValueError: no room"


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (
            [
                f"{CORE}ValueError: no room",
                "(APIServer pid=1) RuntimeError: Engine core initialization failed.",
            ],
            "ValueError: no room",
        ),
        (
            [f"{CORE}KeyError: 1", f"{contract.FATAL_PREFIX}FFN rank 0 left", f"{CORE}OSError: x"],
            "FFN rank 0 left",
        ),
        (
            ["vllm serve: error: unrecognized arguments: -x"],
            "vllm serve: error: unrecognized arguments: -x",
        ),
        (["INFO 12-25 09:43:05 [logger.py:1] prompt: 'ValueError: typed by a user'"], ""),
    ],
)
def test_cause_is_the_root_and_not_its_consequence(lines, cause):
    finder = CauseFinder()
    for line in lines:
        finder.read(line + "\n")
    assert finder.cause() == cause


def test_the_phase_is_that_of_the_last_line_that_names_one():
    log = "Preflight passed: 2 x Ascend910B1, 64 GiB each\n"
    assert phases.latest(log) == "Starting the engine"
    # A progress bar redraws itself after a carriage return.
    log += "[decode rank 1] Starting to load model /m\rLoading safetensors checkpoint shards: 3%\nx"
    assert phases.latest(log) == "Loading weights"
    assert phases.latest("x") is None


def test_termination_message_holds_no_secret(tmp_path):
    (log := tmp_path / "log").touch()
    command = [sys.executable, "-m", "ascend_runtime.launch", f"--termination-log={log}", "vllm"]
    variables = {contract.CONTRACT: "hf_secret_value", "HF_TOKEN": "hf_secret_value"}
    assert subprocess.run(command, env=variables, check=False).returncode == 1
    assert "the pod has [HF_TOKEN]." in log.read_text()


def test_an_engine_that_never_served_and_ignores_sigterm_is_killed():
    deaf = "import signal, time\nsignal.signal(15, signal.SIG_IGN)\nprint('up')\ntime.sleep(300)"
    launcher = supervise(f"{deaf}  # never served")
    assert launcher.stdout.readline() == "up\n"
    os.kill(launcher.pid, signal.SIGTERM)
    said = launcher.communicate(timeout=60)[0]
    assert (said, launcher.returncode) == ("rank 0 did not stop in time, and was killed\n", 0)


def test_an_engine_that_closes_its_port_and_is_slow_to_exit_has_not_stalled():
    slow = (
        "import signal, sys, time\n"
        "signal.signal(15, lambda *_: (print('stopping'), sys.stdin.readline(), sys.exit()))\n"
        "print('up')\ntime.sleep(300)"
    )
    # The report of a stall comes once the engine has begun to stop, and before it exits.
    stalls = (
        "import os, signal\n"
        "def start(self, on_stall):\n"
        "    signal.signal(signal.SIGUSR1, lambda *_: print(on_stall('silent'), flush=True))\n"
        "Health.start = start\n"
    )
    script = SUPERVISE.replace("commands =", f"{stalls}commands =")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    launcher = subprocess.Popen([sys.executable, "-c", script, slow], **pipes)
    assert launcher.stdout.readline() == "up\n"
    launcher.terminate()
    assert [launcher.stdout.readline() for _ in range(2)] == ["drained\n", "stopping\n"]
    launcher.send_signal(signal.SIGUSR1)
    assert launcher.stdout.readline() == "None\n"
    launcher.communicate("\n")
    assert launcher.returncode == 0


def test_an_engines_log_holds_no_secret():
    launcher = supervise("import os; print('Bearer', os.environ['HF_TOKEN'])")
    assert launcher.communicate()[0] == "Bearer [HF_TOKEN]\n"
