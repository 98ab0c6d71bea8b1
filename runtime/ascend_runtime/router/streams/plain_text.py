"""Pass on events of plain text without parsing them, which most of a stream's events are.

A router sleeps between tokens and wakes with cold caches, so each step for a token counts. One
event is matched in full; those after it need only have the same bytes around their text and ids.
"""

import re

from ascend_runtime.router.streams.transcript import Transcript

_EVENT = re.compile(
    rb'(?P<start>data: \{(?:"(?:id|object|created|model)":(?:"[^"\\]*"|\d+),)*'
    rb'"choices":\[\{"index":0,(?P<chat>"delta":\{)?"(?P<field>content|reasoning|text)":")'
    rb'[^"\\]+(?P<after_text>"(?(chat)\}),"logprobs":null,"finish_reason":null'
    rb'(?:,"stop_reason":null)?)(?P<before_ids>(?:,"prompt_token_ids":null)?,"token_ids":)'
    # Releases of vLLM differ in the unused fields that follow.
    rb'(?:null|(?P<ids>\[[0-9,]+\]))(?P<tail>(?:,"\w+":null)*\}\](?:,"\w+":null)*\}\n\n)'
)
_QUOTE, _BACKSLASH = b'"\\'
_ID_BYTES = b"0123456789,"
_EVENTS_PER_RECORD = 64


class PlainText:
    """Takes plain events out of a submission's stream, and tells the transcript in batches."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript, self._hides_ids = transcript, transcript.hides_ids
        self._field = ""
        # An event is `start, text, middle, ids, end`, and none fits these first values.
        self._start = self._middle = self._end = self._client_end = b"\0"
        self._texts: list[bytes] = []
        self._ids: list[bytes] = []

    def take(self, event: bytes) -> bytes:
        """The event as the client gets it, or nothing unless it has the form of the last one."""
        before, _, after = event.partition(self._middle)
        text, ids = before.removeprefix(self._start), after.removesuffix(self._end)
        # Where `start` is not as expected, or more follows `end`, quotes are left over.
        if ids == after or _QUOTE in text or ids.strip(_ID_BYTES):
            return b""
        if not text or _BACKSLASH in text or (self._hides_ids and not ids):
            return b""
        self._texts.append(text)
        self._ids.append(ids)
        if len(self._texts) >= _EVENTS_PER_RECORD:
            self.flush()
        return before + self._client_end

    def pass_on(self, data: bytes) -> tuple[bytes, bytes]:
        """The leading plain events as the client gets them, and the data that has to be parsed."""
        if not self._transcript.allows_plain_text:
            return b"", data
        passed, at = [], 0
        for body in data.split(b"\n\n")[:-1]:
            event = body + b"\n\n"
            if not (taken := self.take(event) or self._learn(event)):
                break
            passed.append(taken)
            at += len(event)
        if rest := data[at:]:
            self.flush()
        return b"".join(passed), rest

    def flush(self) -> None:
        """Bring the transcript up to date."""
        if self._texts:
            self._transcript.record_text(self._field, self._texts, self._ids)
            self._texts, self._ids = [], []

    def _learn(self, event: bytes) -> bytes:
        """Take an event of a new form, if it is plain."""
        plain = _EVENT.fullmatch(event)
        if not plain or bool(plain["ids"]) != self._hides_ids:
            return b""
        self.flush()
        self._field, self._start = plain["field"].decode(), plain["start"]
        if self._hides_ids:
            self._middle, self._end = (
                plain["after_text"] + plain["before_ids"] + b"[",
                b"]" + plain["tail"],
            )
            self._client_end = plain["after_text"] + plain["tail"]
        else:
            self._middle, self._end = event[plain.start("after_text") : -2], b"\n\n"
            self._client_end = self._middle + self._end
        return self.take(event)
