"""Tell a whole answer from one that only looks it: engines report failures under status 200 too."""

import orjson

from ascend_runtime.kube import Object
from ascend_runtime.router.bodies import HANDED_BACK
from ascend_runtime.router.errors import EngineError, EngineRefusalError, HandedBackError


def failure_of(status: int, body: bytes) -> Exception:
    if 400 <= status < 500 and status not in (408, 429):
        return EngineRefusalError(status, body)
    return EngineError(f"status {status}: {body[:300]!r}")


def parse_answer(raw: bytes) -> Object:
    """Parse a response body or one event of a stream."""
    try:
        answer = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        raise EngineError(f"its answer is not JSON: {error}") from None
    if type(answer) is not dict:
        raise EngineError("its answer is not a JSON object")
    if error_report := answer.get("error"):
        code = error_report.get("code") if isinstance(error_report, dict) else None
        raise failure_of(code if isinstance(code, int) else 500, raw)
    return answer


def is_handed_back(choice: Object) -> bool:
    """Also raises if the engine gave the choice up."""
    if choice.get("finish_reason") in ("abort", "error"):
        raise EngineError(f"it ended the request with finish_reason {choice['finish_reason']}")
    return choice.get("stop_reason") == HANDED_BACK


def check_whole(raw: bytes) -> None:
    choices = parse_answer(raw).get("choices")
    if not choices:
        raise EngineError("its answer has no choices")
    if any(map(is_handed_back, choices)):
        raise HandedBackError


def hand_over_of(raw: bytes) -> Object:
    hand_over = parse_answer(raw).get("kv_transfer_params")
    if not hand_over or not isinstance(hand_over, dict):
        # Decode would hide this, by computing the prompt itself.
        raise EngineError("it returned no kv_transfer_params; check its --kv-transfer-config")
    return hand_over
