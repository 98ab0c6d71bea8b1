"""Ending a rank that has lost its peers, wherever its main thread is stuck."""

import os
import sys
import threading

from ascend_runtime import contract

# Time for the engine to fail its requests and stop by itself.
_GRACE_SECONDS = 3


def report(cause: str) -> None:
    """Print the line from which the launcher takes the pod's termination message."""
    # `print` writes its line ending apart, and another thread's words could come before it.
    sys.stderr.write(f"\n{contract.FATAL_PREFIX}{cause}\n")
    sys.stderr.flush()


def end_process(cause: str) -> None:
    """Report the cause, and exit shortly if the process has not by then."""
    report(cause)
    timer = threading.Timer(_GRACE_SECONDS, os._exit, [1])
    timer.daemon = True
    timer.start()
