"""Read a trace of Mooncake's format: one JSON object for each request, with lengths and no text."""

import lzma
import math
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Final

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ascend_operator.cli.errors import UnreadableError
from ascend_operator.cli.manifests import files

BLOCK_TOKENS: Final = 512
_LARGEST_FILE = 64 * 2**20
# Mooncake's traces stamp their arrivals in batches, this far apart.
_BATCH_MILLISECONDS = 3000
_FORMAT = "Give one JSON object a line, with timestamp, input_length, output_length and hash_ids."


class TracedRequest(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    # In milliseconds.
    timestamp: float
    input_length: int = Field(ge=1)
    output_length: int = Field(ge=1)
    # One for each block of the prompt. Two prompts share the blocks that have the same ids.
    hash_ids: list[int]


def _text(path: str) -> str:
    if not path.endswith(".xz"):
        return files.read_text(path, _LARGEST_FILE)
    try:
        with lzma.open(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
    except (OSError, EOFError, lzma.LZMAError, UnicodeDecodeError) as failure:
        raise UnreadableError(path, f"{failure}.", "Name a readable .xz file.") from None
    if len(text) > _LARGEST_FILE:
        raise UnreadableError(path, f"It exceeds {_LARGEST_FILE >> 20} MiB.", "Split it.")
    return text


def _request(line: str, source: str, number: int) -> TracedRequest:
    try:
        request = TracedRequest.model_validate_json(line)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        cause = ": ".join(map(str, (*error["loc"][:1], error["msg"])))
        raise UnreadableError(source, f"{cause}.", _FORMAT, number) from None
    if len(request.hash_ids) != (blocks := math.ceil(request.input_length / BLOCK_TOKENS)):
        cause = f"hash_ids has {len(request.hash_ids)} items, and input_length needs {blocks}."
        raise UnreadableError(source, cause, f"Give one id for each {BLOCK_TOKENS} tokens.", number)
    return request


def load(path: str) -> list[TracedRequest]:
    """The requests in order of arrival, from time 0. Those of one time stamp are spread evenly."""
    source, lines = files.name_of(path), enumerate(_text(path).split("\n"), start=1)
    requests = [_request(line, source, number) for number, line in lines if line.strip()]
    if not requests:
        raise UnreadableError(source, "It has no request.", _FORMAT)
    requests.sort(key=attrgetter("timestamp"))
    batches = {at: list(batch) for at, batch in groupby(requests, attrgetter("timestamp"))}
    first = requests[0].timestamp
    for at, next_at in pairwise([*batches, math.inf]):
        step = min(next_at - at, _BATCH_MILLISECONDS) / len(batches[at])
        for index, request in enumerate(batches[at]):
            request.timestamp = at - first + index * step
    return requests
