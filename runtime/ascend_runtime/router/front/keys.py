"""The API keys that a router accepts: from a variable, or from a file that may change."""

import asyncio
import hashlib
import logging
from pathlib import Path
from typing import NoReturn

from ascend_runtime.http.errors import RequestError
from ascend_runtime.router.settings import Settings

_REREAD_SECONDS = 1

log = logging.getLogger(__name__)


def _digest(key: bytes) -> bytes:
    """Comparing digests takes a time that says nothing about the keys."""
    return hashlib.sha256(key).digest()


class ApiKeys:
    """Checks requests' keys. A file that holds no key lets nobody in."""

    def __init__(self, settings: Settings) -> None:
        self._file = Path(settings.api_key_file) if settings.api_key_file else None
        self._required = bool(self._file or settings.api_key)
        self._fixed = settings.api_key or ""
        self._digests: set[bytes] | None = None
        self._read()

    def check(self, headers: dict[bytes, bytes]) -> None:
        if not self._required:
            return
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = (token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key"))
        if not any(key and _digest(key) in (self._digests or ()) for key in given):
            message = (
                "Send one of this service's API keys, in the header "
                "`Authorization: Bearer <key>` or `x-api-key: <key>`."
            )
            raise RequestError(401, "invalid_api_key", message)

    async def follow_file(self) -> NoReturn:
        """Take up each change of the file. While it cannot be read, the last keys stay valid."""
        while True:
            await asyncio.sleep(_REREAD_SECONDS)
            try:
                self._read()
            except OSError as error:
                log.error("The API keys cannot be read, so the last ones stay valid: %s", error)

    def _read(self) -> None:
        text = self._file.read_text("utf-8-sig", "surrogateescape") if self._file else self._fixed
        keys = filter(None, map(str.strip, text.splitlines()))
        digests = {_digest(key.encode(errors="surrogateescape")) for key in keys}
        if self._file and digests != self._digests:
            level = logging.INFO if digests else logging.ERROR
            log.log(level, "Valid API keys in %s: %d", self._file, len(digests))
        self._digests = digests
