"""Runs a launcher that may predate the guard: `python3 FOLDER (-m MODULE | PATH) ARGUMENT...`

A stored service keeps its image, and with it that image's launcher and plugin.
"""

import os
import runpy
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .redaction import Redactor

_OUTPUT, _ERRORS = 1, 2
_FLUSH_SECONDS = 2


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


def main() -> None:
    """Let the engine import the guard, and run the launcher in this process."""
    folders = [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    with _redacted_output():
        if sys.argv[1] == "-m":
            del sys.argv[:2]
            runpy.run_module(sys.argv[0], run_name="__main__")
        else:
            del sys.argv[0]
            runpy.run_path(sys.argv[0], run_name="__main__")
