"""Makes an engine ask for its service's key, through vLLM's `--middleware`.

vLLM's own `--api-key` guards a few path prefixes, and leaves `/invocations`, `/tokenize`, the
pooling routes and `/scale_elastic_ep` open. This lists what is open instead, so that a route
that a later release adds is closed.
"""

import json
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from .key import FILE_VARIABLE, HEADER, EngineKey

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[Message, Receive, Send], Awaitable[None]]

# The launchers of every release and Prometheus read these. None does work or changes anything.
_OPEN_PATHS = ("/health", "/load", "/metrics")
_HEADER = HEADER.encode()
_ADVICE = f"Send requests to the service's router, or give the engines' key in header {HEADER}."
_REFUSAL = json.dumps(
    {"error": {"message": _ADVICE, "type": "authentication_error", "code": "invalid_engine_key"}}
).encode()


class RequireKey:
    """An ASGI middleware."""

    def __init__(self, app: Application) -> None:
        self._app, self._key = app, EngineKey(Path(os.environ[FILE_VARIABLE]))

    def _lets_in(self, scope: Message) -> bool:
        if scope["type"] == "lifespan":
            return True
        if scope.get("method") == "GET" and scope["path"] in _OPEN_PATHS:
            return True
        return any(name == _HEADER and self._key.accepts(text) for name, text in scope["headers"])

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if self._lets_in(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [
                (b"content-type", b"application/json"),
                (b"content-length", b"%d" % len(_REFUSAL)),
            ]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": _REFUSAL})
