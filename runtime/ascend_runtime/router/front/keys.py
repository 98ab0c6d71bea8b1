"""The API keys that a router accepts: from a variable, or from a file that may change."""

import asyncio
import hashlib
import logging
from pathlib import Path
from typing import NoReturn

from ascend_runtime import contract
from ascend_runtime.http.errors import RequestError
from ascend_runtime.router.front.gateway_keys import TrustedGateways
from ascend_runtime.router.settings import Settings

_REREAD_SECONDS = 1

log = logging.getLogger(__name__)


def _digest(key: bytes) -> bytes:
    """Comparing digests takes a time that says nothing about the keys."""
    return hashlib.sha256(key).digest()


def key_digests(text: str, source: object) -> set[bytes]:
    """The keys in a file's text, which has one on each line. A line may be a `#` comment."""
    found = set()
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if not line or line.startswith("#"):
            continue
        if len(line.split()) > 1:
            log.error(
                "Line %d of %s has a space, so it is no key. Put a label on a line of its own, "
                "after a #.",
                number,
                source,
            )
        else:
            found.add(_digest(line.encode(errors="surrogateescape")))
    return found


def offered_digests(headers: dict[bytes, bytes]) -> list[bytes]:
    """The keys that a request gives, as a bearer token and in `x-api-key`."""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    given = (token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key"))
    return [_digest(key) for key in given if key]


class ApiKeys:
    """Checks requests' keys. A file that holds no key lets nobody in."""

    def __init__(self, settings: Settings, gateways: TrustedGateways | None = None) -> None:
        self._gateways = gateways or TrustedGateways()
        self._file = Path(settings.api_key_file) if settings.api_key_file else None
        self._required = bool(self._file or settings.api_key)
        self._fixed = settings.api_key or ""
        self._text: str | None = None
        self._digests: set[bytes] = set()
        self._read()

    def check(self, headers: dict[bytes, bytes]) -> bool:
        """Raise without a valid key, or say whether the caller may be a gateway.

        A service without keys cannot tell a gateway from its other callers.
        """
        if not self._required or self._gateways.accepts(headers.get(b"authorization", b"")):
            return True
        if self._digests.isdisjoint(offered_digests(headers)):
            message = (
                "Send one of this service's API keys, in the header "
                "`Authorization: Bearer <key>` or `x-api-key: <key>`."
            )
            raise RequestError(401, "invalid_api_key", message)
        return False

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
        if text == self._text:
            return
        self._text, self._digests = text, key_digests(text, self._file or contract.API_KEY)
        if self._file:
            level = logging.INFO if self._digests else logging.ERROR
            log.log(level, "Valid API keys in %s: %d", self._file, len(self._digests))
