"""The control link: ordered messages over TCP, and the deadline that every peer must keep.

It is apart from the data link because HCCL blocks a stream, not the host, and
may hang where TCP reports an error. So a lost peer is found even while idle.
"""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator

from ascend_runtime.afd import messages
from ascend_runtime.afd.messages import Failure, Goodbye, Heartbeat, Message
from ascend_runtime.afd.settings import AfdError
from ascend_runtime.contract import PEER_VANISHED

_LONGEST_MESSAGE = 1 << 20
_HEARTBEATS_PER_TIMEOUT = 8
# A peer's own account of a failure is clearer than the broken data link that it leaves.
_WAIT_FOR_CAUSE_SECONDS = 0.5


class Peer:
    def __init__(self, name: str, connection: socket.socket, timeout: float) -> None:
        self.name = name
        self.inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout)
        self._connection, self._lines = connection, connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        # The reading side reports a broken connection, with the better cause.
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(messages.encode(message))

    def read(self) -> Message:
        try:
            line = self._lines.readline(_LONGEST_MESSAGE)
        except TimeoutError:
            raise AfdError(f"has not answered for {self._connection.gettimeout():g} s") from None
        except OSError:
            line = b""
        if not line:
            raise AfdError(f"{PEER_VANISHED}; it was probably killed")
        return messages.decode(line)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()


class Control:
    """One rank's links to its peers. The first failure, here or there, is told to all."""

    def __init__(
        self,
        name: str,
        timeout: float,
        on_failure: Callable[[str], None],
        *,
        outlives_peers: bool,
    ) -> None:
        self.name = name
        self.peers: list[Peer] = []
        self.failure: str | None = None
        # When the open transaction last advanced; None between transactions.
        self.progress_at: float | None = None
        self._timeout, self._on_failure, self._outlives_peers = timeout, on_failure, outlives_peers
        self._failed, self._closed = threading.Event(), threading.Event()
        self._first_failure = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._start(self._keep_time)

    def _start(self, work: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=work, name="afd-control", daemon=True))
        self._threads[-1].start()

    def add(self, peer: Peer) -> None:
        self.peers.append(peer)
        self._start(lambda: self._listen(peer))

    def _listen(self, peer: Peer) -> None:
        while True:
            try:
                message = peer.read()
            except AfdError as error:
                return self.fail(f"{peer.name} {error}")
            if isinstance(message, Failure):
                return self.fail(message.cause)
            if isinstance(message, Goodbye) and not self._outlives_peers:
                return self.fail(f"{peer.name} was stopped")
            if not isinstance(message, Heartbeat):
                peer.inbox.put(message)
            if isinstance(message, Goodbye):
                return None

    def _keep_time(self) -> None:
        while not self._closed.wait(self._timeout / _HEARTBEATS_PER_TIMEOUT):
            for peer in self.peers:
                peer.send(Heartbeat())
            since = self.progress_at
            if since is not None and time.monotonic() - since > self._timeout:
                others = " and ".join(peer.name for peer in self.peers)
                self.fail(f"A step of {self.name} with {others} stalled for {self._timeout:g} s")

    def fail(self, cause: str) -> None:
        with self._first_failure:
            if self.failure is not None or self._closed.is_set():
                return
            self.failure = " ".join(cause.split())
        for peer in self.peers:
            peer.send(Failure(self.failure))
            peer.inbox.put(Failure(self.failure))
        self._on_failure(self.failure)
        self._failed.set()

    def check(self) -> None:
        if self.failure is not None:
            raise AfdError(self.failure)

    def receive(self, peer: Peer, timeout: float | None = None) -> Message | None:
        self.check()
        try:
            message = peer.inbox.get(timeout=timeout)
        except queue.Empty:
            return None
        self.check()
        return message

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Turn any error into this rank's failure, and raise the first cause known."""
        try:
            yield
        except Exception as error:
            if isinstance(error, AfdError):
                self.fail(str(error))
            elif not self._failed.wait(_WAIT_FOR_CAUSE_SECONDS):
                self.fail(f"{self.name} failed: {type(error).__name__}: {error}")
            self.progress_at = None
            raise AfdError(self.failure or str(error)) from error

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        for peer in self.peers:
            if self.failure is None:
                peer.send(Goodbye())
            peer.close()
        for thread in self._threads:
            thread.join()
