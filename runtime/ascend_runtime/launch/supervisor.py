"""Runs a pod's engine processes as one: signals reach all, and the first to end ends all."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

from ascend_runtime.launch.causes import CauseFinder
from ascend_runtime.launch.processes import LaunchError, Process

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SECONDS_TO_STOP_OTHERS = 10
_LONGEST_LINE = 1 << 16


class _Child:
    def __init__(self, process: Process, prefix: str) -> None:
        self.name = process.name
        self._finder = CauseFinder()
        try:
            self._handle = subprocess.Popen(
                process.command,
                env=process.environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        except OSError as error:
            raise LaunchError(
                f"Cannot start {process.command[0]}: {error.strerror}. Check spec.runtime.image."
            ) from None
        self.pid = self._handle.pid
        self._relay = threading.Thread(target=self._relay_output, args=[prefix], daemon=True)
        self._relay.start()

    def _relay_output(self, prefix: str) -> None:
        assert self._handle.stdout is not None
        while line := self._handle.stdout.readline(_LONGEST_LINE):
            self._finder.read(line.decode(errors="replace"))
            os.write(sys.stdout.fileno(), prefix.encode() + line)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def kill_descendants(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._relay.join(timeout=2)

    def epitaph(self, code: int) -> str:
        how = (
            f"was killed by {signal.Signals(-code).name}"
            if code < 0
            else f"exited with code {code}"
        )
        cause = self._finder.cause() if code >= 0 else ""
        return f"{self.name} {how}: {cause}" if cause else f"{self.name} {how}"


def supervise(processes: list[Process]) -> None:
    """Return after a requested, clean stop; otherwise raise `LaunchError` with the cause."""
    running: dict[int, _Child] = {}
    asked_to_stop = False

    def pass_on(number: int, _frame: object) -> None:
        nonlocal asked_to_stop
        asked_to_stop = True
        for child in running.values():
            child.signal(number)

    for number in _STOP_SIGNALS:
        signal.signal(number, pass_on)
    for process in processes:
        if not asked_to_stop:
            child = _Child(process, f"[{process.name}] " if len(processes) > 1 else "")
            running[child.pid] = child

    failure, kill_at = None, float("inf")
    while running:
        # As a container's first process, this also reaps orphans.
        pid, status = os.waitpid(-1, os.WNOHANG if failure else 0)
        if pid not in running:
            if time.monotonic() > kill_at:
                for child in running.values():
                    child.kill_descendants()
            time.sleep(0.05)
            continue
        ended, code = running.pop(pid), os.waitstatus_to_exitcode(status)
        clean = asked_to_stop and (code == 0 or -code in _STOP_SIGNALS)
        ended.kill_descendants()
        if not clean and failure is None:
            failure, kill_at = ended.epitaph(code), time.monotonic() + _SECONDS_TO_STOP_OTHERS
            for child in running.values():
                child.signal(signal.SIGTERM)
    if failure:
        raise LaunchError(failure)
