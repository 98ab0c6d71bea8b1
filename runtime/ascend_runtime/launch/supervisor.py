"""Runs a pod's engine processes as one: signals reach all, and the first to end ends all."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from ascend_runtime.guard.redaction import Redactor
from ascend_runtime.launch.causes import CauseFinder
from ascend_runtime.launch.health import Health
from ascend_runtime.launch.processes import LaunchError, Process

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SECONDS_TO_STOP_OTHERS = 10
# vLLM can stay up for good after its engine core has failed to start, as it does with EPLB.
_SECONDS_TO_EXIT_AFTER_A_FAILED_START = 20
# A starting engine can lose a SIGTERM, and would then hold its devices for the whole grace period.
_SECONDS_TO_STOP_A_START = 5
# The pod's grace period allows a little more than this after draining.
_SECONDS_TO_STOP_AFTER_DRAINING = 40
_POLL_SECONDS = 0.1


class _Child:
    def __init__(self, process: Process, prefix: str) -> None:
        self.name = process.name
        self._finder, self._redactor = CauseFinder(), Redactor(process.environment)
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
        for line in self._redactor.lines(self._handle.stdout):
            self._finder.read(line.decode(errors="replace"))
            os.write(sys.stdout.fileno(), prefix.encode() + line)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def kill_descendants(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._relay.join(timeout=2)

    def stuck_message(self) -> str | None:
        """Say why the start failed, if the process should have exited by now."""
        if time.monotonic() < self._finder.start_failed_at + _SECONDS_TO_EXIT_AFTER_A_FAILED_START:
            return None
        return f"{self.name} failed to start: {self._finder.cause() or 'see its log'}"

    def exit_message(self, code: int) -> str:
        """Say how the process ended, with the cause that its output gave."""
        how = (
            f"was killed by {signal.Signals(-code).name}"
            if code < 0
            else f"exited with code {code}"
        )
        cause = self._finder.cause() if code >= 0 else ""
        return f"{self.name} {how}: {cause}" if cause else f"{self.name} {how}"


class Supervisor:
    """Starts the pod's processes, relays their output and stops them together."""

    def __init__(self, health: Health, drain: Callable[[], None]) -> None:
        self._health, self._drain = health, drain
        self._running: dict[int, _Child] = {}
        self._failure: str | None = None
        self._kill_at = float("inf")

    def run(self, processes: list[Process]) -> None:
        """Return after a requested, clean stop; otherwise raise `LaunchError` with the cause."""
        for number in _STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        for process in processes:
            child = _Child(process, f"[{process.name}] " if len(processes) > 1 else "")
            self._running[child.pid] = child
        if self._health.stopping:
            self._signal_all(signal.SIGTERM)
        self._health.start(self._on_stall)
        while self._running:
            # As a container's first process, this also reaps orphans.
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid in self._running:
                self._on_exit(self._running.pop(pid), os.waitstatus_to_exitcode(status))
            elif time.monotonic() > self._kill_at:
                for child in self._running.values():
                    child.kill_descendants()
            elif not self._health.has_served:
                for child in self._running.values():
                    if message := child.stuck_message():
                        self._fail(message)
            if not pid:
                time.sleep(_POLL_SECONDS)
        if self._failure:
            raise LaunchError(self._failure)

    def _signal_all(self, number: int) -> None:
        for child in list(self._running.values()):
            child.signal(number)

    def _on_signal(self, number: int, _frame: object) -> None:
        def drain_and_pass_on() -> None:
            seconds = _SECONDS_TO_STOP_A_START
            if self._health.has_served:
                self._drain()
                seconds = _SECONDS_TO_STOP_AFTER_DRAINING
            self._kill_at = min(self._kill_at, time.monotonic() + seconds)
            self._signal_all(number)

        if not self._health.stopping:
            self._health.stopping = True
            threading.Thread(target=drain_and_pass_on, daemon=True).start()

    def _on_exit(self, ended: _Child, code: int) -> None:
        ended.kill_descendants()
        was_overdue = -code == signal.SIGKILL and time.monotonic() > self._kill_at
        if was_overdue:
            print(f"{ended.name} did not stop in time, and was killed", flush=True)
        elif not (self._health.stopping and (code == 0 or -code in _STOP_SIGNALS)):
            self._fail(ended.exit_message(code))

    def _on_stall(self, cause: str) -> None:
        # An engine that was told to stop closes its port first, and has its own deadline.
        if self._kill_at == float("inf"):
            self._fail(cause)

    def _fail(self, cause: str) -> None:
        if self._failure is None:
            self._failure, self._health.stopping = cause, True
            self._kill_at = time.monotonic() + _SECONDS_TO_STOP_OTHERS
            self._signal_all(signal.SIGTERM)
