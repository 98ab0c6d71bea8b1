"""`aisctl sandbox`."""

import argparse
import shlex
import sys
import time
from pathlib import Path

from ascend_operator.cli.errors import CommandError
from ascend_sandbox import run as emulated
from ascend_sandbox.cluster.layout import Settings
from ascend_sandbox.sandbox import Sandbox


class Progress:
    """Prints each step to standard error, with the seconds since the start."""

    def __init__(self) -> None:
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def __call__(self, step: str) -> None:
        print(f"[{self.seconds:4.0f} s] {step}", file=sys.stderr, flush=True)


def shell_setup() -> str:
    """With a path, since `make demo` puts no aisctl on the user's."""
    beside_python = Path(sys.executable).with_name("aisctl")
    aisctl = shlex.quote(str(beside_python)) if beside_python.exists() else "aisctl"
    return f'eval "$({aisctl} sandbox env)"'


def _running() -> Sandbox:
    sandbox = Sandbox()
    if not sandbox.is_running():
        raise CommandError("No sandbox is running. Start one with: aisctl sandbox up")
    return sandbox


def up(arguments: argparse.Namespace) -> int:
    """Start a sandbox in the background."""
    sandbox, progress = Sandbox(), Progress()
    sandbox.check_can_start()
    settings = Settings(
        tuple(arguments.nodes), arguments.admit_only, arguments.api_port, arguments.mindcluster
    )
    try:
        sandbox.start(settings, progress, attached=False)
        if not arguments.no_operator:
            progress("Installing the operator with Helm")
            scheduler = ["--set=scheduler=volcano"] if arguments.mindcluster else []
            sandbox.install_operator([*scheduler, *(f"--values={f}" for f in arguments.values)])
    except BaseException:
        sandbox.stop()
        raise
    progress("The sandbox is up")
    print(shell_setup())
    return 0


def down(_arguments: argparse.Namespace) -> int:
    """Stop the sandbox."""
    print("The sandbox has stopped." if Sandbox().stop() else "No sandbox is running.")
    return 0


def env(_arguments: argparse.Namespace) -> int:
    """Print the variables that point kubectl and Helm at the sandbox."""
    for name, value in _running().variables().items():
        print(f"export {name}={shlex.quote(value)}")
    return 0


def forward(arguments: argparse.Namespace) -> int:
    """Make a Service reachable on loopback, until interrupted."""
    sandbox = _running()
    address = sandbox.service_address(arguments.service, arguments.namespace)
    with sandbox.forward(*address, arguments.port) as port:
        print(f"Forwarding http://127.0.0.1:{port} to {arguments.service}", flush=True)
        while True:
            sandbox.check_alive()
            time.sleep(0.5)


def run(arguments: argparse.Namespace) -> int:
    """Run one command on an emulated NPU."""
    return emulated.run(arguments.command, chip=arguments.chip, progress=Progress())
