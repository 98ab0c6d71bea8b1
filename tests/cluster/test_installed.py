"""The package as users install it, outside the checkout, and what it leaves behind."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest

from tests.cluster.cluster import run, until
from tests.support.marks import extended

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet", "--system-certs"]
ENVIRONMENT = {**os.environ, "AIS_SANDBOX": "test-installed"}


def must(*command, **options):
    result = run(*map(str, command), **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, requirement):
    must(*UV, "venv", f"--python={sys.executable}", folder)
    locked = ROOT / "requirements/dev.txt"
    must(
        *UV,
        "pip",
        "install",
        "--compile-bytecode",
        f"--python={folder}",
        "-c",
        locked,
        requirement,
        cwd=folder,
    )
    return folder / "bin"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed, so that uncommitted work is tested too."""
    copy = tmp_path_factory.mktemp("repository")
    for name in must("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in ("init", "add .", "commit -m test"):
        must(*git, *step.split(), cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    must(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=repository)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("from-wheel"), f"{wheel}[sandbox]")


def processes_under(pid):
    return psutil.Process(pid).children(recursive=True)


def still_running(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if alive(process)]


def start_demo(bin_folder, *arguments):
    command = [bin_folder / "aisctl", "demo", *arguments]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=ENVIRONMENT,
        cwd="/",
    )


def read_until(demo, mark):
    lines = []
    for line in demo.stdout:
        lines.append(line)
        if mark in line:
            return "".join(lines)
    raise AssertionError("".join(lines))


def test_without_the_extra_there_is_no_torch_and_validate_imports_little(wheel, tmp_path):
    installed = install(tmp_path, wheel)
    assert not list(tmp_path.glob("lib/*/site-packages/torch*"))
    result = run(
        installed / "kubectl-ais",
        "validate",
        ROOT / "examples/demo.yaml",
        env={"PYTHONPROFILEIMPORTTIME": "1"},
    )
    assert result.returncode == 0
    assert not re.search(
        r"\| +(kopf|kubernetes|aiohttp|huggingface_hub)$", result.stderr, re.MULTILINE
    )
    assert "[sandbox]" in run(installed / "aisctl", "demo").stderr


def test_demo_once_from_a_git_url(repository, tmp_path):
    installed = install(tmp_path, f"ascend-inference-operator[sandbox] @ git+file://{repository}")
    demo = start_demo(installed, "--once")
    output = read_until(demo, "First token")
    ours = processes_under(demo.pid)
    output += demo.stdout.read()
    assert demo.wait() == 0, output
    assert "Paris" in output
    assert re.search(r"split [1-9]\d* of \d+ steps", output)
    assert re.search(r"demo +True +True +1/1 +1/1 +Serving", output)
    assert len(ours) > 10 and still_running(ours) == []


@extended
def test_demo_from_a_wheel_serves_its_printed_lines_until_ctrl_c(from_wheel):
    demo = start_demo(from_wheel, "--port=0")
    try:
        output = read_until(demo, "kubectl ais status")
        ours = processes_under(demo.pid)
        url, body = re.search(r"curl (\S+) .*?-d '(.*?)'\n", output, re.DOTALL).groups()
        short = json.dumps(json.loads(body) | {"max_tokens": 2}).encode()
        with urllib.request.urlopen(
            urllib.request.Request(url, short, {"Content-Type": "application/json"})
        ) as reply:
            assert json.load(reply)["choices"][0]["message"]["content"]
        assert "Ready: True" in must(
            "sh", "-ec", output[output.index("  eval") :], env=ENVIRONMENT, cwd="/"
        )
        listening = {c.laddr.ip for p in ours for c in p.net_connections() if c.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
    finally:
        demo.send_signal(signal.SIGINT)
    assert demo.wait() == 0
    assert still_running(ours) == []


def test_killed_demo_leaves_nothing(from_wheel):
    demo = start_demo(from_wheel, "--once")
    read_until(demo, "helm install")
    ours = processes_under(demo.pid)
    demo.kill()
    demo.wait()
    until(lambda: not still_running(ours))


def test_missing_model_folder_ends_the_demo_in_one_message(from_wheel, tmp_path):
    result = run(
        from_wheel / "aisctl",
        "demo",
        "--once",
        f"--model=hostpath://{tmp_path}/absent",
        env=ENVIRONMENT,
    )
    assert result.returncode == 1
    assert re.fullmatch(r"aisctl: .*absent.*", result.stderr.splitlines()[-1])


def test_sandbox_up_and_down(from_wheel):
    aisctl = from_wheel / "aisctl"
    must(aisctl, "sandbox", "up", "--admit-only", env=ENVIRONMENT)
    try:
        script = (
            f'eval "$({aisctl} sandbox env)"; helm list -A; cat "$(dirname "$KUBECONFIG").lock"'
        )
        *releases, supervisor = must("sh", "-ec", script, env=ENVIRONMENT).splitlines()
        ours = [psutil.Process(int(supervisor)), *processes_under(int(supervisor))]
        assert "deployed" in releases[-1]
        assert "already running" in run(aisctl, "sandbox", "up", env=ENVIRONMENT).stderr
    finally:
        must(aisctl, "sandbox", "down", env=ENVIRONMENT)
    assert still_running(ours) == []
