"""`python -m ascend_runtime.launch [--termination-log FILE] ENGINE_COMMAND...`"""

import argparse
import os
import signal
import sys
from pathlib import Path

from ascend_runtime.launch import processes, supervisor

_LONGEST_MESSAGE = 1000


def main() -> int:
    parser = argparse.ArgumentParser(prog="ascend_runtime.launch")
    parser.add_argument("--termination-log", type=Path, default=Path("/dev/termination-log"))
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    # A container's first process ignores signals that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        supervisor.supervise(processes.plan(arguments.command, os.environ))
    except processes.LaunchError as error:
        message = " ".join(str(error).split())[:_LONGEST_MESSAGE]
        print(message, file=sys.stderr)
        if arguments.termination_log.exists():
            arguments.termination_log.write_text(message)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
