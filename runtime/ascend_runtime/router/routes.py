"""Every route that the router serves. The engines' other routes stay closed to clients."""

from dataclasses import dataclass
from enum import Enum, auto

from ascend_runtime.router.dialects.messages import Messages, TokenCount
from ascend_runtime.router.dialects.openai import Dialect
from ascend_runtime.router.dialects.responses import Responses
from ascend_runtime.router.protocol.inference import CHAT, COMPLETIONS

HEALTH = "/health"


class RouteKind(Enum):
    """What a route's requests need of the engines."""

    # Through prefill and decode.
    GENERATION = auto()
    # To any rank, since no model runs.
    ANY_RANK = auto()
    # To one rank that can compute a prompt.
    POOLING = auto()
    # As a multipart form, to one decode rank that can compute a prompt.
    AUDIO = auto()


@dataclass(frozen=True, slots=True)
class Route:
    """One row of the table."""

    path: str
    kind: RouteKind
    dialect: type[Dialect] = Dialect
    # Where engines are asked, if the dialect is translated.
    engine_path: str | None = None
    method: bytes = b"POST"


_TABLE = (
    Route(CHAT, RouteKind.GENERATION),
    Route(COMPLETIONS, RouteKind.GENERATION),
    Route("/v1/responses", RouteKind.GENERATION, Responses, CHAT),
    Route("/v1/messages", RouteKind.GENERATION, Messages, CHAT),
    Route("/v1/messages/count_tokens", RouteKind.ANY_RANK, TokenCount, "/tokenize"),
    Route("/v1/models", RouteKind.ANY_RANK, method=b"GET"),
    Route("/tokenize", RouteKind.ANY_RANK),
    Route("/detokenize", RouteKind.ANY_RANK),
    Route("/v1/embeddings", RouteKind.POOLING),
    Route("/v2/embed", RouteKind.POOLING),
    Route("/pooling", RouteKind.POOLING),
    Route("/classify", RouteKind.POOLING),
    Route("/score", RouteKind.POOLING),
    Route("/v1/score", RouteKind.POOLING),
    Route("/rerank", RouteKind.POOLING),
    Route("/v1/rerank", RouteKind.POOLING),
    Route("/v2/rerank", RouteKind.POOLING),
    Route("/v1/audio/transcriptions", RouteKind.AUDIO),
    Route("/v1/audio/translations", RouteKind.AUDIO),
)

ROUTES = {route.path.encode(): route for route in _TABLE}
LISTING = ", ".join([*(f"{r.method.decode()} {r.path}" for r in _TABLE), f"GET {HEALTH}"])
