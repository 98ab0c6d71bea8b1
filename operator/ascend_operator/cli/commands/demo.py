"""`aisctl demo`: from nothing to a streamed chat answer, by the steps that an admin would take."""

import argparse
import contextlib
import json
import signal
import socket
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml
from prometheus_client.parser import text_string_to_metric_families

from ascend_operator.api.status import Status
from ascend_operator.cli.commands.sandbox import Progress, shell_setup
from ascend_operator.cli.errors import CommandError
from ascend_operator.facts import location
from ascend_operator.lifecycle import observed
from ascend_operator.plan import ports
from ascend_runtime import contract
from ascend_sandbox.cluster.layout import Settings
from ascend_sandbox.sandbox import Sandbox, bundled
from ascend_sandbox.supply import models

NAME = "demo"
_NEEDS_GIB = 7
_USUAL_PORT = 8000
_READY_SECONDS = 900
# Two at once, since DBO splits only steps that have two tokens or more.
_QUESTIONS = ("What is the capital of France, and what is it known for?", "Tell me a story.")
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _check_free(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        reason = "is in use" if "in use" in str(error) else "is not allowed"
        raise CommandError(
            f"Port {port} of 127.0.0.1 {reason}. Choose another with --port."
        ) from error


def _manifest(uri: str | None, progress: Progress) -> str:
    text = bundled("examples/demo.yaml").read_text()
    usual = yaml.safe_load(text)["spec"]["model"]["uri"]
    where = location.parse(uri or usual)
    if where is None or where.scheme not in ("hf", "hostpath"):
        raise CommandError(f"--model is {uri!r}. Give hf://org/name or hostpath:///folder.")
    if where.on_hub:
        progress(f"Fetching {where.source}")
        models.ensure(where.source, where.revision or "main")
    elif not Path(where.source).is_dir():
        raise CommandError(f"--model is {uri!r}, and there is no such folder on this machine.")
    return text.replace(usual, json.dumps(uri)) if uri else text


def _pods(sandbox: Sandbox) -> list[Any]:
    selector = f"--selector={contract.SERVICE_LABEL}={NAME}"
    return list(
        json.loads(sandbox.output("kubectl", "get", "pods", selector, "-o", "json"))["items"]
    )


def _wait_until_ready(sandbox: Sandbox, progress: Progress) -> None:
    told: set[str] = set()
    deadline = time.monotonic() + _READY_SECONDS
    while time.monotonic() < deadline:
        # One call, since each start of kubectl takes CPU from the engines.
        listing = json.loads(sandbox.output("kubectl", "get", "ais,pods", "-o", "json"))
        service, *pods = listing["items"]
        status = Status.model_validate(service.get("status", {}))
        accepted, ready = status.condition("Accepted"), status.condition("Ready")
        if accepted and accepted.reason in ("Refused", "InspectionFailed"):
            raise CommandError(accepted.message)
        if ready and ready.reason == "RouterBlocked":
            raise CommandError(ready.message)
        if failure := next((r.last_failure for r in status.instances if r.last_failure), None):
            hint = " The machine has probably run out of memory." if "SIGKILL" in failure else ""
            raise CommandError(f"{failure}{hint}")
        for pod in map(observed.pod, pods):
            step = f"{pod.name} {'is ready' if pod.ready else f'is starting on {pod.node}'}"
            step = step if pod.role else "Inspecting the model"
            if pod.node and step not in told:
                told.add(step)
                progress(step)
        if ready and ready.status == "True":
            return
        time.sleep(2)
    raise CommandError(
        f"The service was not ready after {_READY_SECONDS} s: {ready and ready.message}"
    )


def _chat(question: str) -> dict[str, Any]:
    return {"model": NAME, "messages": [{"role": "user", "content": question}], "max_tokens": 40}


def _stream(url: str, question: str) -> Iterator[str]:
    body = json.dumps(_chat(question) | {"stream": True, "temperature": 0}).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        with _direct.open(request, timeout=300) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise CommandError(f"The answer broke off: {chunk['error']['message']}")
                    yield chunk["choices"][0]["delta"].get("content") or ""
    except urllib.error.HTTPError as error:
        raise CommandError(f"The service answered {error.code}: {error.read().decode()}") from error
    except OSError as error:
        raise CommandError(f"The service did not answer: {error}") from error


def _show_answer(url: str, progress: Progress) -> None:
    progress(f"Asking: {_QUESTIONS[0]}")
    with ThreadPoolExecutor(1) as beside:
        other = beside.submit(lambda: "".join(_stream(url, _QUESTIONS[1])))
        pieces = filter(None, _stream(url, _QUESTIONS[0]))
        first = next(pieces, "")
        progress("First token")
        print(f"\n{first}", end="", flush=True)
        for piece in pieces:
            print(piece, end="", flush=True)
        print("\n")
        other.result()


def _show_overlap(sandbox: Sandbox) -> None:
    (ffn,) = (pod for pod in _pods(sandbox) if observed.pod(pod).role == "ffn")
    path = f"/api/v1/namespaces/default/pods/{ffn['metadata']['name']}:{ports.BY_ROLE['ffn'].http}"
    families = text_string_to_metric_families(
        sandbox.output("kubectl", "get", f"--raw={path}/proxy/metrics")
    )
    samples = [sample for family in families for sample in family.samples]

    def split_of_all(name: str) -> str:
        counts = {s.labels["split"]: s.value for s in samples if s.name == name}
        return f"{counts['true']:.0f} of {sum(counts.values()):.0f}"

    print(
        f"Dual-batch overlap split {split_of_all('ais_afd_steps_total')} steps (emulated NPU).\n"
        f"{split_of_all('ais_afd_graph_replays_total')} graph replays held both micro-batches.\n"
    )


def _serve(sandbox: Sandbox, manifest: str, port: int, progress: Progress, *, once: bool) -> None:
    sandbox.start(Settings(), progress, attached=True)
    progress("helm install ascend-operator")
    sandbox.install_operator(["--set=replicas=1"])
    progress(f"kubectl apply -f -\n\n{manifest}")
    sandbox.output("kubectl", "apply", "-f", "-", stdin=manifest)
    _wait_until_ready(sandbox, progress)
    with sandbox.forward(*sandbox.service_address(NAME), port) as port:
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        _show_answer(url, progress)
        _show_overlap(sandbox)
        for kind in ("ais", "pods"):
            print(f"$ kubectl get {kind}\n{sandbox.output('kubectl', 'get', kind)}")
        print(
            "Without --once it keeps serving, for these:"
            if once
            else "Serving until Ctrl-C. In another shell:"
        )
        print(
            f"  curl {url} -H 'Content-Type: application/json' \\\n    -d "
            f"'{json.dumps(_chat('Hello!'))}'"
        )
        print(f"  {shell_setup()}\n  kubectl get ais,pods\n  kubectl ais status {NAME}", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            while not once:
                sandbox.check_alive()
                time.sleep(0.5)


def run(arguments: argparse.Namespace) -> int:
    """Start a sandbox, serve the demo's manifest in it, and stop it again."""
    sandbox, progress = Sandbox(), Progress()
    port = arguments.port if arguments.port is not None else 0 if arguments.once else _USUAL_PORT
    sandbox.check_can_start(_NEEDS_GIB)
    _check_free(port)
    manifest = _manifest(arguments.model, progress)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        _serve(sandbox, manifest, port, progress, once=arguments.once)
    finally:
        sandbox.stop()
    print("The sandbox has stopped.", file=sys.stderr)
    return 0
