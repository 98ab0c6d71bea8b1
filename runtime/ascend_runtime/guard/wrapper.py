"""Runs a launcher that may predate the guard: `python3 FOLDER (-m MODULE | PATH) ARGUMENT...`

A stored service keeps its image, and with it that image's launcher and plugin.
"""

import os
import runpy
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from . import fingerprint, kv_pool
from .pool_keys import Digests, UnreadableWeightsError
from .redaction import Redactor

_OUTPUT, _ERRORS = 1, 2
_FLUSH_SECONDS = 2
_PROBE_SECONDS = 1
# The launcher of every release reads these.
_PROBE_PORT_VARIABLE = "AIS_HEALTH_PORT"
_TERMINATION_LOG_FLAG = "--termination-log="


@contextmanager
def _redacted_output() -> Iterator[None]:
    redactor, log = Redactor(os.environ), os.dup(_OUTPUT)
    reading, writing = os.pipe()

    def relay() -> None:
        with open(reading, "rb") as source, open(log, "wb", closefd=False) as target:
            for line in redactor.lines(source):
                target.write(line)
                target.flush()

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    for stream in (_OUTPUT, _ERRORS):
        os.dup2(writing, stream)
    os.close(writing)
    try:
        yield
    finally:
        sys.stdout.flush()
        for stream in (_OUTPUT, _ERRORS):
            os.dup2(log, stream)
        thread.join(_FLUSH_SECONDS)


@contextmanager
def _redacted_termination_message(arguments: list[str]) -> Iterator[None]:
    """A released launcher knows only the secrets whose variables are named as such."""
    given = (word.partition("=")[2] for word in arguments if word.startswith(_TERMINATION_LOG_FLAG))
    file = Path(next(given, "/dev/termination-log"))
    try:
        yield
    except UnreadableWeightsError as error:
        print(error, file=sys.stderr)
        if file.exists():
            file.write_text(str(error))
        sys.exit(1)
    finally:
        if file.exists() and (message := file.read_bytes()):
            file.write_bytes(Redactor(os.environ).redact(message))


def _is_ready() -> bool:
    probe = HTTPConnection("127.0.0.1", int(os.environ[_PROBE_PORT_VARIABLE]), _PROBE_SECONDS)
    try:
        probe.request("GET", "/")
        return probe.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        probe.close()


@contextmanager
def _joined_kv_pool(launcher: list[str], arguments: list[str], digests: Digests) -> Iterator[None]:
    # A pod that only lends its devices is ready before its workers have joined.
    serves_http = "--headless" not in arguments
    with_cann = [sys.executable, *launcher, "--exec"]
    with kv_pool.joining(
        os.environ, digests, lambda: serves_http and _is_ready(), with_cann
    ) as variables:
        os.environ.update(variables)
        # An image whose tag gives no version may have a launcher that would do all this again.
        os.environ.pop(kv_pool.WEIGHTS_VARIABLE, None)
        yield


def main() -> None:
    """Let the engine import the guard, and run the launcher in this process."""
    folders = [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # A container's first process ignores signals that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    is_module = sys.argv[1] == "-m"
    end = 3 if is_module else 2
    launcher, arguments = sys.argv[1:end], sys.argv[end:]
    sys.argv = [launcher[-1], *arguments]
    with (
        _redacted_output(),
        _redacted_termination_message(arguments),
        _joined_kv_pool(launcher, arguments, digests := Digests()),
    ):
        os.environ.update(fingerprint.variables_for_engine(os.environ, digests))
        os.environ.pop(fingerprint.FOLDERS_VARIABLE, None)
        if is_module:
            runpy.run_module(launcher[-1], run_name="__main__")
        else:
            runpy.run_path(launcher[-1], run_name="__main__")
