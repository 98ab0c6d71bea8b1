"""The key that a service's routers, launchers and engines share. It is a mounted Secret."""

import hmac
import os
import time
from pathlib import Path
from typing import Final

FILE_VARIABLE: Final = "AIS_ENGINE_KEY_FILE"
# The API server's proxy removes an Authorization header, and clients' own keys travel in that one.
HEADER: Final = "x-ais-engine-key"
# Each node refreshes a mounted Secret in its own time, usually within two minutes.
OVERLAP_SECONDS: Final = 600
_REREAD_SECONDS = 1


class EngineKey:
    """Follows the file. A replaced key is sent and accepted for a while, beside the new one."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._current = file.read_bytes().split()
        self._former: list[bytes] = []
        self._former_until = 0.0
        self._read_at = time.monotonic()

    @classmethod
    def of_pod(cls) -> "EngineKey | None":
        """The key that the operator has mounted, or None in a process that was run by hand."""
        return cls(Path(file)) if (file := os.environ.get(FILE_VARIABLE)) else None

    def header_value(self) -> bytes:
        """What a caller sends in `HEADER`."""
        return b" ".join(self._valid())

    def header_line(self) -> bytes:
        """The same, as a line of a request's head."""
        return b"%b: %b\r\n" % (HEADER.encode(), self.header_value())

    def accepts(self, header_value: bytes) -> bool:
        """Whether a caller's `HEADER` holds a valid key. An empty file lets nobody in."""
        valid = self._valid()
        return any(
            hmac.compare_digest(given, key) for given in header_value.split() for key in valid
        )

    def _valid(self) -> list[bytes]:
        if time.monotonic() >= self._read_at + _REREAD_SECONDS:
            self._reread()
        return self._current + self._former if time.time() < self._former_until else self._current

    def _reread(self) -> None:
        self._read_at = time.monotonic()
        try:
            latest, changed_at = self._file.read_bytes().split(), self._file.stat().st_mtime
        except OSError:
            # The kubelet is moving the volume's link, and the next read will succeed.
            return
        if latest != self._current:
            self._former, self._former_until = self._current, changed_at + OVERLAP_SECONDS
            self._current = latest
