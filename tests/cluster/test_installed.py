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

import openai
import psutil
import pytest

from ascend_sandbox.sandbox import Sandbox
from ascend_sandbox.supply import software
from tests.cluster import served
from tests.cluster.cluster import Cluster, run, until
from tests.support import shapes
from tests.support.marks import extended
from tests.support.oracle import Oracle

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet", "--system-certs"]
SANDBOX = f"{os.environ.get('AIS_SANDBOX', 'test')}-installed"
ENVIRONMENT = {**os.environ, "AIS_SANDBOX": SANDBOX}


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


def test_the_wheel_holds_the_recipes(from_wheel, tmp_path):
    name = "GLM-5.2-W8A8C8"
    config = shapes.write(name, tmp_path) / "config.json"
    options = ["--accelerator=A3", "--nodes=4", f"--model-config={config}"]
    result = run(from_wheel / "aisctl", "init", f"pvc://models/{name}", *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "glm-5.2-1p1d" in result.stderr


def assert_the_demo_showed_its_service(output):
    assert "Paris" in output
    assert re.search(r"split [1-9]\d* of \d+ steps", output)
    assert re.search(r"[1-9]\d* of \d+ graph replays held both micro-batches", output)
    assert re.search(r"demo +True +True +1/1 +1/1 +Serving", output)


def assert_the_printed_lines_work(output):
    url, body = re.search(r"curl (\S+) .*?-d '(.*?)'\n", output, re.DOTALL).groups()
    short = json.dumps(json.loads(body) | {"max_tokens": 2}).encode()
    with urllib.request.urlopen(
        urllib.request.Request(url, short, {"Content-Type": "application/json"})
    ) as reply:
        assert json.load(reply)["choices"][0]["message"]["content"]
    script = output[output.index("  eval") :]
    assert "Ready: True" in must("sh", "-ec", script, env=ENVIRONMENT, cwd="/")


def test_demo_from_a_git_url_replays_split_graphs_rightly_until_ctrl_c(repository, tmp_path):
    installed = install(tmp_path, f"ascend-inference-operator[sandbox] @ git+file://{repository}")
    demo = start_demo(installed, "--port=0")
    try:
        output = read_until(demo, "kubectl ais status")
        print(output)
        ours = processes_under(demo.pid)
        assert_the_demo_showed_its_service(output)
        assert_the_printed_lines_work(output)
        sockets = [each for process in still_running(ours) for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
        url = re.search(r"curl (\S+/v1)/", output)[1]
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        cluster = Cluster(Sandbox(SANDBOX))
        with contextlib.closing(Oracle(software.engine().python)) as oracle:
            served.assert_smollm2_serves(cluster, client, "demo", oracle, dbo=True, graphs=True)
    finally:
        demo.send_signal(signal.SIGINT)
    assert demo.wait() == 0
    assert len(ours) > 10 and still_running(ours) == []


@extended
def test_demo_once_from_a_wheel(from_wheel):
    demo = start_demo(from_wheel, "--once")
    output = read_until(demo, "First token")
    ours = processes_under(demo.pid)
    output += demo.stdout.read()
    assert demo.wait() == 0, output
    assert_the_demo_showed_its_service(output)
    assert len(ours) > 10 and still_running(ours) == []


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
