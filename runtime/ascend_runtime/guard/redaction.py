"""Takes a pod's secrets out of its output, which the operator copies to status and ConfigMaps."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Final

from .key import FILE_VARIABLE

# The names of the variables that come from a Secret, comma-separated.
SECRET_VARIABLES: Final = "AIS_SECRET_VARIABLES"
_SECRET_NAME = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)$", re.IGNORECASE)
# A shorter value would also match ordinary words and numbers.
_SHORTEST_SECRET = 8
_URL_CREDENTIALS = re.compile(rb"://[^\s/@]{1,512}@")
_LONGEST_PIECE = 1 << 16


class Redactor:
    """Replaces each secret value with the name of its variable."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        listed = variables.get(SECRET_VARIABLES, "").split(",")
        secrets = {
            name: os.fsencode(value)
            for name, value in variables.items()
            if name in listed or _SECRET_NAME.search(name)
        }
        if key_file := variables.get(FILE_VARIABLE):
            secrets["engine key"] = Path(key_file).read_bytes()
        # A value that was made from a file may have several lines, or end in a newline.
        lines = {
            line.strip(): os.fsencode(f"[{name}]")
            for name, value in secrets.items()
            for line in value.splitlines()
            if len(line.strip()) >= _SHORTEST_SECRET
        }
        # The longest goes first, since one secret may hold another.
        self._marks = sorted(lines.items(), key=lambda pair: -len(pair[0]))
        self._longest = max(map(len, lines), default=0)

    def redact(self, text: bytes) -> bytes:
        """Return the text without the pod's secrets, and without the credentials of any URL."""
        for secret, mark in self._marks:
            text = text.replace(secret, mark)
        return _URL_CREDENTIALS.sub(b"://[credentials]@", text)

    def lines(self, stream: IO[bytes]) -> Iterator[bytes]:
        """Yield a stream's redacted lines. A very long line comes in pieces."""
        held = b""
        while piece := stream.readline(_LONGEST_PIECE):
            text = self.redact(held + piece)
            # A secret may lie across the end of a piece.
            end = len(text) if piece.endswith(b"\n") else max(0, len(text) - self._longest)
            held = text[end:]
            if end:
                yield text[:end]
        if held:
            yield held
