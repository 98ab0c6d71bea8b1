"""Write logs from a thread, so that a reader that is slow or gone stops no request."""

import atexit
import functools
import os
import select
import threading
from queue import SimpleQueue

_MOST_WAITING_BYTES = 4 * 2**20
_CLOSE_SECONDS = 1


class LogOutput:
    """Takes whole lines for a file descriptor. Those that find no room are dropped and counted."""

    def __init__(self, descriptor: int) -> None:
        self.dropped_lines = 0
        self._descriptor = descriptor
        self._waiting: SimpleQueue[bytes] = SimpleQueue()
        self._waiting_bytes = 0
        self._counting = threading.Lock()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def write(self, lines: bytes | str) -> None:
        """This also makes it a stream for `logging.StreamHandler`."""
        data = lines.encode(errors="backslashreplace") if isinstance(lines, str) else lines
        with self._counting:
            if self._waiting_bytes > _MOST_WAITING_BYTES:
                self.dropped_lines += data.count(b"\n")
            elif data:
                self._waiting_bytes += len(data)
                self._waiting.put(data)

    def close(self) -> None:
        """Give the last lines a moment to leave."""
        self._waiting.put(b"")
        self._thread.join(_CLOSE_SECONDS)

    def _keep_writing(self) -> None:
        while data := self._waiting.get():
            unwritten = self._write_all(data)
            with self._counting:
                self._waiting_bytes -= len(data)
                self.dropped_lines += unwritten.count(b"\n")

    def _write_all(self, data: bytes) -> bytes:
        """Returns what could not be written."""
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:
                break
        return data


@functools.cache
def standard_error() -> LogOutput:
    """The output of this process's own log."""
    output = LogOutput(2)
    atexit.register(output.close)
    return output
