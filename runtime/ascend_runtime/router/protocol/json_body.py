"""Read and write the JSON of a client's body, within a bound on memory."""

import orjson

from ascend_runtime.http.errors import RequestError
from ascend_runtime.kube import Object

# Parsed, a value of two bytes can take a hundred.
_MOST_VALUES, _MOST_FIELDS = 2_000_000, 256


def parse_object(raw: bytes | bytearray) -> Object:
    """Parse a client's body, which must be one JSON object of a bounded size."""
    if len(raw) > _MOST_VALUES and sum(map(raw.count, b",[{")) > _MOST_VALUES:
        message = f"The body has over {_MOST_VALUES} commas and brackets. Split the request."
        raise RequestError(413, "body_too_large", message)
    try:
        body = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        raise RequestError(400, "invalid_json", f"Send the body as JSON: {error}.") from None
    if not isinstance(body, dict):
        raise RequestError(400, "invalid_json", "Send the body as one JSON object.")
    if len(body) > _MOST_FIELDS:
        message = f"The body has over {_MOST_FIELDS} fields. Send only those of the API."
        raise RequestError(413, "body_too_large", message)
    return body


def to_json(value: object) -> bytes:
    """Serialise part of a client's body, for keeping."""
    try:
        # orjson's own result holds on to several times the memory that it needs.
        return bytes(memoryview(orjson.dumps(value)))
    except orjson.JSONEncodeError as error:
        raise RequestError(400, "invalid_json", f"Send simpler JSON: {error}.") from None
