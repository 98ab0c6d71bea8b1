"""What a request's headers say of its body."""

from ascend_runtime.http.errors import RequestError


def declared_size(headers: dict[bytes, bytes]) -> int:
    """The body's bytes, or 0 if it comes in chunks. A compressed one, of any size, is refused."""
    if headers.get(b"content-encoding", b"identity") != b"identity":
        message = "Send the body uncompressed, without a Content-Encoding header."
        raise RequestError(415, "unsupported_encoding", message)
    return int(headers.get(b"content-length", 0))
