"""Streams and events.

Work runs as soon as it is queued, so they delay nothing. They do keep track of what is ordered
after what, which graph capture and the race check go by.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, Final

from ascend_sandbox.npu import waits


class GraphError(RuntimeError):
    """A use of graphs that a device would refuse, hang on or get wrong without a word."""


def _merge(clock: dict["Stream", int], other: dict["Stream", int]) -> None:
    for stream, number in list(other.items()):
        clock[stream] = max(number, clock.get(stream, 0))


class Event:
    """A point in a stream's work, which other streams and the host can wait for."""

    def __init__(self, *_args: Any, **_options: Any) -> None:
        self.stream: Stream | None = None
        self.clock: dict[Stream, int] = {}
        self.capture: Any = None
        self._replay: Any = None

    def record(self, stream: "Stream | None" = None) -> None:
        self.stream = stream = stream or current_stream()
        self.clock, self.capture = dict(stream.clock), stream.capture
        self._replay, self._recorded_at = stalled.get(stream), time.monotonic()

    def wait(self, stream: "Stream | None" = None) -> None:
        (stream or current_stream()).wait_event(self)

    def synchronize(self) -> None:
        if self.stream is not None:
            host_waits("Event.synchronize", self.stream if not self.query() else None)
            _merge(ended, self.clock)

    def query(self) -> bool:
        captured = self.capture is not None and self.capture.is_open
        return not captured and all(self._replay is not each for each in stalled.values())

    def elapsed_time(self, end: "Event") -> float:
        """In milliseconds of the host's time, since the host does the device's work."""
        return 1000 * (end._recorded_at - self._recorded_at)


class Stream:
    """A queue of device work."""

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device = device
        self.npu_stream = id(self)
        # The recording that takes this stream's work, while it is captured or updates a graph.
        self.capture: Any = None
        # For each stream, how much of its work comes before whatever is queued here next.
        self.clock: dict[Stream, int] = {}
        _streams.add(self)

    def __enter__(self) -> None:
        self._outer = current_stream()
        set_stream(self)

    def __exit__(self, *_exception: object) -> None:
        set_stream(self._outer)

    def tick(self) -> int:
        """Count one more piece of work on this stream, and return its number."""
        number = self.clock[self] = self.clock.get(self, 0) + 1
        return number

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        _merge(self.clock, event.clock)
        if self.capture is None and event.capture is not None and event.capture.is_open:
            event.capture.take(self)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())

    def synchronize(self) -> None:
        host_waits("Stream.synchronize", self)


_streams: weakref.WeakSet[Stream] = weakref.WeakSet()
DEFAULT_STREAM: Final = Stream()
# For each stream, how much of its work the host knows to have ended.
ended: Final[dict[Stream, int]] = {}
# The replays that stand at an external event until the host records it, and the work behind each.
stalled: Final[dict[Stream, list[Iterator[None]]]] = {}


class _Selection(threading.local):
    stream = DEFAULT_STREAM


selected: Final = _Selection()


def current_stream(device: Any = None) -> Stream:
    """Return the stream that takes this thread's work."""
    return selected.stream


def set_stream(stream: Stream) -> None:
    """Send this thread's work to a stream."""
    selected.stream = stream


@contextlib.contextmanager
def use_stream(stream: Stream | None) -> Iterator[None]:
    """Send this thread's work to a stream for the length of a block."""
    previous = selected.stream
    set_stream(stream or previous)
    try:
        yield
    finally:
        set_stream(previous)


def check_not_stalled(stream: Stream | None, call: str) -> None:
    """Raise if the stream stands in a replay, since the call would then never end."""
    if stream in stalled:
        del stalled[stream]
        raise GraphError(f"{call} comes behind a replay that waits for an event never recorded")


def host_waits(call: str, stream: Stream | None) -> None:
    """Count a wait of the host for a stream, or for work that has ended if there is none."""
    check_not_stalled(stream, call)
    if stream is not None and stream.capture is not None:
        raise GraphError(f"{call} makes the host wait for the device during capture")
    waits.note(call)
    if stream is not None:
        _merge(ended, stream.clock)


def synchronize(device: Any = None) -> None:
    """Wait for every stream."""
    for stream in list(stalled):
        check_not_stalled(stream, "synchronize")
    host_waits("synchronize", selected.stream)
    for stream in list(_streams):
        _merge(ended, stream.clock)
