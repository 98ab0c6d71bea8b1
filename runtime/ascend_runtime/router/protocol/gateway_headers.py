"""The headers by which a gateway and a router tell each other what no API has a field for."""

from typing import Final

# To a router: how many requests have reached the gateway for this service since its last call.
# Those that wait there, or give up, are load that the scaler would otherwise not see.
ARRIVALS: Final = b"x-ais-arrivals"
MOST_ARRIVALS: Final = 9999
# To a router: another service can answer, so the request should not wait for an instance.
HAS_ALTERNATIVE: Final = b"x-ais-has-alternative"

# From a router, with a 429: it has no room for any request, and has done no work on this one.
FULL: Final = b"x-ais-full"
# From a router: the real status of a refusal that goes out as a stream with status 200.
REFUSAL: Final = b"x-ais-refusal"


def line(name: bytes, value: int = 1) -> bytes:
    return b"%b: %d\r\n" % (name, value)


def arrivals_in(headers: dict[bytes, bytes]) -> int:
    """How many requests a call stands for. Without a valid count, that is the call itself."""
    given = headers.get(ARRIVALS)
    return int(given) if given and given.isdigit() and len(given) <= len(str(MOST_ARRIVALS)) else 1
