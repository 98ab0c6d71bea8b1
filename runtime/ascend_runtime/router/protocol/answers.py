"""Tell a whole answer from one that only looks it: engines report failures under status 200 too."""

import orjson

from ascend_runtime.http.errors import CallError
from ascend_runtime.kube import Object
from ascend_runtime.router.errors import EngineRefusalError, RecomputeRequestedError

# The `stop_reason` with which decode hands a request back.
RECOMPUTED = "recomputed"


def failure_of(status: int, body: bytes) -> Exception:
    """The error for an engine's status: a verdict on the request, or a fault to be retried."""
    # A 401 is about the engines' key, which no client sends.
    if (400 <= status < 500 and status not in (401, 408, 429)) or status == 501:
        return EngineRefusalError(status, body)
    return CallError(f"status {status}: {body[:300]!r}")


def parse_answer(raw: bytes | bytearray) -> Object:
    """Parse a response body or one event of a stream, and raise the error that it reports."""
    try:
        answer = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        raise CallError(f"its answer is not JSON: {error}") from None
    if type(answer) is not dict:
        raise CallError("its answer is not a JSON object")
    if error_report := answer.get("error"):
        code = error_report.get("code") if isinstance(error_report, dict) else None
        raise failure_of(code if isinstance(code, int) else 500, bytes(raw))
    return answer


def is_handed_back(choice: Object) -> bool:
    """Whether decode asks for the choice to be recomputed. Raises if the engine gave it up."""
    if choice.get("finish_reason") in ("abort", "error"):
        raise CallError(f"it ended the request with finish_reason {choice['finish_reason']}")
    return choice.get("stop_reason") == RECOMPUTED


def parse_whole(raw: bytes | bytearray) -> Object:
    """Parse an unstreamed answer, and raise unless each of its choices is complete."""
    return check_whole(parse_answer(raw))


def check_whole(answer: Object) -> Object:
    """Return the answer if each of its choices is complete."""
    if not answer.get("choices"):
        raise CallError("its answer has no choices")
    if any(map(is_handed_back, answer["choices"])):
        raise RecomputeRequestedError
    return answer


def kv_transfer_params_of(answer: Object) -> Object:
    """What decode needs from prefill's answer in order to pull the KV cache."""
    params = answer.get("kv_transfer_params")
    if not isinstance(params, dict) or not params.get("do_remote_prefill"):
        # Decode would compute the prompt itself, which some settings do not survive.
        raise CallError("it returned no kv_transfer_params; check its --kv-transfer-config")
    return params
