"""Check the multipart form of an audio request, and write it anew for the engine.

As with JSON, an engine gets only what the router has read, so no oddly spelt field slips by.
"""

import asyncio
import re
import secrets
from dataclasses import dataclass
from typing import NamedTuple

from aiohttp import BodyPartReader, MultipartReader, StreamReader
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http_exceptions import HttpProcessingError

from ascend_runtime.http.errors import RequestError
from ascend_runtime.router.protocol.json_body import parse_object, to_json
from ascend_runtime.router.protocol.requests import refuse_transfer_fields

_FIELD_NAME = re.compile(r"\w+(\[\])?", re.ASCII)
_MOST_FIELDS = 256
_READ_BYTES = 2**20


class _Part(NamedTuple):
    name: str
    value: list[bytes]
    is_file: bool


@dataclass(frozen=True)
class Form:
    """A form that is ready to be sent on."""

    boundary: bytes
    parts: list[_Part]
    model: str | None

    @property
    def content_type(self) -> bytes:
        return b"multipart/form-data; boundary=" + self.boundary

    @property
    def pieces(self) -> list[bytes]:
        return self.pieces_with({})

    def value(self, name: str) -> bytes:
        """Of several fields with this name, an engine reads the last."""
        return next((b"".join(p.value) for p in reversed(self.parts) if p.name == name), b"")

    def pieces_with(self, fields: dict[str, str]) -> list[bytes]:
        """The body, with these fields in place of any that have their names."""
        parts = [part for part in self.parts if part.name not in fields]
        parts += [_Part(name, [text.encode()], False) for name, text in fields.items()]
        pieces: list[bytes] = []
        for name, value, is_file in parts:
            # Engines tell an audio format by its content.
            filename = b'; filename="audio"' if is_file else b""
            disposition = b'Content-Disposition: form-data; name="%b"%b' % (name.encode(), filename)
            pieces += b"--%b\r\n%b\r\n\r\n" % (self.boundary, disposition), *value, b"\r\n"
        return [*pieces, b"--%b--\r\n" % self.boundary]


def _invalid(problem: str) -> RequestError:
    message = f"Send the body as multipart/form-data, with the audio in `file`: {problem}."
    return RequestError(400, "invalid_form", message)


async def parse_form(content_type: bytes, raw: bytearray) -> Form:
    """Read a form's fields, and refuse those that would arrange a transfer."""
    if not content_type.lower().startswith(b"multipart/form-data"):
        raise _invalid("its Content-Type is another")
    loop = asyncio.get_running_loop()
    stream = StreamReader(BaseProtocol(loop), limit=len(raw) + _READ_BYTES, loop=loop)
    stream.feed_data(bytes(raw))
    stream.feed_eof()
    try:
        return await _rewrite(
            MultipartReader({"Content-Type": content_type.decode("latin-1")}, stream)
        )
    except (ValueError, RuntimeError, AssertionError, HttpProcessingError) as error:
        # These are the ways in which aiohttp reports a malformed form.
        raise _invalid(str(error)[:200]) from None


async def _rewrite(reader: MultipartReader) -> Form:
    model = None
    parts: list[_Part] = []
    for _ in range(_MOST_FIELDS):
        if (part := await reader.next()) is None:
            return Form(secrets.token_hex(16).encode(), parts, model)
        if not isinstance(part, BodyPartReader) or not _FIELD_NAME.fullmatch(part.name or ""):
            raise _invalid("a part has no plain name")
        name, value = part.name or "", []
        while not part.at_eof():
            value.append(await part.read_chunk(_READ_BYTES))
            await asyncio.sleep(0)
        if name == "model":
            model = b"".join(value).decode()
        elif name == "vllm_xargs":
            refuse_transfer_fields({name: (extra := parse_object(b"".join(value)))})
            value = [to_json(extra)]
        else:
            refuse_transfer_fields({name: True})
        parts.append(_Part(name, value, part.filename is not None))
    raise _invalid(f"it has over {_MOST_FIELDS} fields")
