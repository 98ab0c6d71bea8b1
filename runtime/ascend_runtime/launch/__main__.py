"""`python -m ascend_runtime.launch [--termination-log FILE] [--exec] ENGINE_COMMAND...`"""

import argparse
import os
import signal
import sys
from pathlib import Path

from ascend_runtime import contract
from ascend_runtime.guard import fingerprint, kv_pool
from ascend_runtime.guard.pool_keys import Digests, UnreadableWeightsError
from ascend_runtime.guard.redaction import Redactor
from ascend_runtime.launch import cann, drain, preflight, processes
from ascend_runtime.launch.health import Health
from ascend_runtime.launch.supervisor import Supervisor

_LONGEST_MESSAGE = 1000


def _run(command: list[str]) -> None:
    planned = processes.plan(command, os.environ)
    port, stall, routers, instance, seconds = processes.required(
        os.environ,
        contract.HEALTH_PORT,
        contract.STALL_SECONDS,
        contract.ROUTERS,
        contract.INSTANCE,
        contract.DRAIN_SECONDS,
    )
    preflight.check(command, os.environ)
    health = Health(planned, int(port), float(stall))
    serves_http = any(process.port for process in planned)
    digests = Digests()
    with kv_pool.joining(
        os.environ, digests, lambda: serves_http and health.has_served
    ) as variables:
        variables.update(fingerprint.variables_for_engine(os.environ, digests))
        for process in planned:
            process.environment.update(variables)
        Supervisor(health, lambda: drain.wait(routers, instance, float(seconds))).run(planned)


def _fit_for_status(cause: str) -> str:
    redacted = os.fsdecode(Redactor(os.environ).redact(os.fsencode(cause)))
    return " ".join(redacted.split())[:_LONGEST_MESSAGE]


def main() -> int:
    """Run the pod's engines, and write the cause of a failure as its termination message."""
    parser = argparse.ArgumentParser(prog="ascend_runtime.launch")
    parser.add_argument("--termination-log", type=Path, default=Path("/dev/termination-log"))
    parser.add_argument("--exec", action="store_true", help="only set up CANN, then run it")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    # A container's first process ignores signals that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        os.environ.update(cann.environment(os.environ))
        if arguments.exec:
            cann.execute(arguments.command)
        _run(arguments.command)
    except (processes.LaunchError, UnreadableWeightsError) as error:
        message = _fit_for_status(str(error))
        print(message, file=sys.stderr)
        if arguments.termination_log.exists():
            arguments.termination_log.write_text(message)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
