"""Events of plain text are passed on unparsed. Parsing every event is the oracle."""

import random
from itertools import accumulate

import pytest

from ascend_runtime.http.errors import CallError
from ascend_runtime.router.protocol.requests import inference_of
from ascend_runtime.router.streams.continuation import Continuation
from ascend_runtime.router.streams.plain_text import PlainText
from ascend_runtime.router.streams.replay import Replay
from tests.support.router_rig import CHAT, COMPLETIONS, event, events_in

HEAD = {"id": "cmpl-1", "created": 1, "model": "scripted"}
TEXTS = [" word", "世界", "", "\n", 'a "quote"', "\\", ',"token_ids":[7]', "}]}", "data: [DONE]"]


def token(path, text, ids, field="content", **more):
    """With the fields and the order that vLLM gives."""
    choice = {"index": 0, **({"delta": {field: text}} if path == CHAT else {"text": text})}
    choice |= {"logprobs": None, "finish_reason": None}
    if path == COMPLETIONS:
        choice |= {"stop_reason": None, "prompt_token_ids": None}
        choice |= {"token_ids": ids, "weight_versions": None}
    unused = {"kv_transfer_params": None} if path == COMPLETIONS else {}
    return event(HEAD | {"choices": [choice | {"token_ids": ids} | more]} | unused)


def transcript_for(path, kind):
    prompt = {"messages": [{"role": "user", "content": "hi"}]} if path == CHAT else {"prompt": "hi"}
    return kind(inference_of(path, prompt | {"stream": True, "seed": 1}, 1))


def relay(transcript, reads, unparsed):
    """The client's chunks, and how many of them were not parsed."""
    chunks, passed, plain = [], 0, PlainText(transcript)
    for data in reads:
        if unparsed:
            alone = transcript.allows_plain_text and plain.take(data)
            events, data = (alone, b"") if alone else plain.pass_on(data)
            chunks += events_in(events)
            passed += events.count(b"\n\n")
        if data:
            transcript.feed(data, chunks)
    plain.flush()
    return chunks, passed


def state_of(transcript):
    return {
        name: vars(value) if name in ("_echo", "_prompt_ids") else value
        for name, value in vars(transcript).items()
    }


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("kind", [Continuation, Replay])
def test_the_client_and_a_later_move_see_no_difference(path, kind):
    pick, passed = random.Random(0), 0
    for _ in range(100):
        with_ids = kind is Continuation or pick.random() < 0.2
        events = [
            token(
                path,
                pick.choice(TEXTS + [" word"] * 9),
                pick.sample(range(999), pick.choice([0, 1, 1, 1, 2, 3])) if with_ids else None,
                pick.choice(["content", "reasoning"]),
            )
            for _ in range(12)
        ]
        stream, ends = b"".join(events), list(accumulate(map(len, events)))
        cuts = sorted(pick.sample(range(len(stream)), 2) + pick.sample(ends, 6))
        reads = [token(path, "first", [1], prompt_token_ids=[1, 2])]
        reads += [stream[start:end] for start, end in zip([0, *cuts], cuts, strict=False)]
        ours, oracle = transcript_for(path, kind), transcript_for(path, kind)
        chunks, count = relay(ours, reads, unparsed=True)
        assert chunks == relay(oracle, reads, unparsed=False)[0]
        assert state_of(ours) == state_of(oracle)
        passed += count
    assert passed > 200


def test_a_failure_between_plain_events_is_noticed():
    text = token(CHAT, " word", None)
    reads = [text, text + event({"error": {"code": 500}}) + text]
    with pytest.raises(CallError):
        relay(transcript_for(CHAT, Replay), reads, unparsed=True)


def test_a_replayed_stream_repeats_no_text():
    transcript, reads = transcript_for(CHAT, Replay), [token(CHAT, text, None) for text in "abc"]
    relay(transcript, reads[:2], unparsed=True)
    transcript.begin_again()
    assert relay(transcript, reads, unparsed=True) == (events_in(reads[2]), 0)
