"""Where a request, in the form that engines get, names media."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ascend_runtime.kube import Object

_KINDS = {"image_url": "image", "audio_url": "audio", "video_url": "video"}
# vLLM fetches a URL whose scheme begins with "http". It reads `data:` and `file:` itself.
_NEVER_FETCHED = re.compile(r"(?!http)[a-z][a-z0-9+.-]{0,31}:", re.IGNORECASE | re.ASCII)
# A batch of conversations is a list of lists of messages.
_MOST_LISTS = 2
_CONTAINERS = frozenset({dict, list})


class Reference(NamedTuple):
    """A URL in a body, with the place that its bytes will take."""

    url: str
    kind: str
    holder: Any
    key: str | int


def content_parts(body: Object) -> list[Object]:
    """Messages, documents to score and inputs to embed all keep their parts in `content`."""
    found: list[Object] = []
    values = [value for value in body.values() if type(value) in _CONTAINERS]
    for _ in range(_MOST_LISTS + 1):
        outer, values = values, []
        for value in outer:
            if type(value) is dict:
                if type(content := value.get("content")) is list:
                    found += (part for part in content if type(part) is dict)
            # A list of token ids may be long, and holds nothing else.
            elif type(value) is list and value and type(value[0]) is not int:
                values += value
    return found


def _places(path: str, body: Object, parts: list[Object]) -> Iterator[tuple[str, Any, str | int]]:
    if path == "/v2/embed" and isinstance(images := body.get("images"), list):
        yield from (("image", images, index) for index in range(len(images)))
    for part in parts:
        # vLLM also takes a part without a type, or with a type that its fields belie.
        for field in _KINDS.keys() & part.keys():
            if not isinstance(part[field], dict):
                yield _KINDS[field], part, field
            elif "url" in part[field]:
                yield _KINDS[field], part[field], "url"


def references(path: str, body: Object) -> list[Reference]:
    """Every URL that an engine might fetch."""
    parts = content_parts(body)
    if not parts and "images" not in body:
        return []
    return [
        Reference(url, kind, holder, key)
        for kind, holder, key in _places(path, body, parts)
        if (url := holder[key]) and isinstance(url, str) and not _NEVER_FETCHED.match(url)
    ]
