"""Tell the service's other routers what this one sends, so that they balance as one.

Hints go by UDP to the admin port's number. Nothing waits for them, and each gives a load whole
and not as a change, so one that is lost costs a moment's balance.
"""

import asyncio
import logging
import secrets
import socket
import time
from contextlib import suppress
from itertools import zip_longest
from typing import Annotated, NamedTuple, NoReturn

import msgspec

from ascend_runtime import contract
from ascend_runtime.kube import Object
from ascend_runtime.router.fleet.balancer import Balancer
from ascend_runtime.router.fleet.ranks import Fleet, Rank
from ascend_runtime.router.fleet.tolls import Toll
from ascend_runtime.router.protocol.prefix import BLOCK_SIZES, Prefix
from ascend_runtime.router.settings import Settings

_REPEAT_SECONDS, _FORGET_SECONDS = 1, 3
# With the hashes of the longest prompt, this many still fit in one packet.
_LOADS_IN_A_HINT = 6
_HINTS_IN_A_PASS = 64

_Tokens = Annotated[int, msgspec.Meta(ge=0)]
_Hashes = Annotated[list[int], msgspec.Meta(max_length=len(BLOCK_SIZES))]

log = logging.getLogger(__name__)


class Hint(msgspec.Struct, array_like=True):
    """One datagram. A later release may add fields at its end."""

    sender: int
    # A rank's address, with the tokens that it owes and holds for the sender.
    loads: list[tuple[str, _Tokens, _Tokens]]
    # A rank's address, with the prompt that it was just sent, and the toll of its cached prefix.
    prompt: tuple[str, _Hashes, Toll | None] | None


_HINTS = msgspec.msgpack.Decoder(Hint)


class _Load(NamedTuple):
    owed: int = 0
    held: int = 0
    heard_at: float = 0


def _admin_port(pod: Object, default: int) -> int:
    ports = (port for each in pod["spec"]["containers"] for port in each.get("ports", ()))
    return next((port["containerPort"] for port in ports if port.get("name") == "admin"), default)


class Peers:
    """Takes hints only from the addresses of the service's router pods."""

    def __init__(self, settings: Settings, fleet: Fleet, balancer: Balancer) -> None:
        # When each other router was last heard.
        self.heard: dict[int, float] = {}
        self._settings, self._fleet, self._balancer = settings, fleet, balancer
        self._loop = asyncio.get_running_loop()
        self._id = secrets.randbits(32)
        self._socket: socket.socket | None = None
        self._addresses: set[tuple[str, int]] = set()
        # A router finds its own pod among the others by getting its own hint.
        self._own_address: tuple[str, int] | None = None
        self._loads: dict[tuple[int, Rank], _Load] = {}
        self._changed: dict[Rank, None] = {}
        self._prompts: list[tuple[str, list[int], Toll | None]] = []
        fleet.listeners.append(self._find_routers)
        balancer.on_change, balancer.on_prompt = self._note_change, self._note_prompt

    async def run(self) -> NoReturn:
        """Repeat this router's loads, and forget those that their router no longer repeats."""
        try:
            while True:
                await asyncio.sleep(_REPEAT_SECONDS)
                ranks = self._fleet.by_address.values()
                self._changed |= {rank: None for rank in ranks if any(rank.own_load)}
                self._send()
                stale = time.monotonic() - _FORGET_SECONDS
                self.heard = {sender: at for sender, at in self.heard.items() if at > stale}
                self._balancer.router_number = sum(sender < self._id for sender in self.heard)
                for key in [key for key, load in self._loads.items() if load.heard_at <= stale]:
                    self._set_load(*key, _Load())
        finally:
            if self._socket:
                self._loop.remove_reader(self._socket)
                self._socket.close()
                self._socket = None

    def _find_routers(self, pods: dict[str, Object]) -> None:
        self._addresses = {
            (host, _admin_port(pod, self._settings.admin_port))
            for pod in pods.values()
            if pod["metadata"].get("labels", {}).get(contract.ROLE_LABEL) == "router"
            and pod.get("status", {}).get("phase") not in ("Failed", "Succeeded")
            and (host := pod.get("status", {}).get("podIP"))
        } - {self._own_address}
        if self._addresses and not self._socket:
            self._listen(socket.AF_INET6 if ":" in min(self._addresses)[0] else socket.AF_INET)

    def _listen(self, family: socket.AddressFamily) -> None:
        plug = socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        try:
            plug.bind((self._settings.host, self._settings.admin_port))
        except OSError as error:
            plug.close()
            return log.error("This router balances alone, as it has no port for hints: %s", error)
        self._socket = plug
        self._loop.add_reader(plug, self._receive, plug)

    def _note_change(self, rank: Rank) -> None:
        if self._addresses:
            if not self._changed:
                self._loop.call_soon(self._send)
            self._changed[rank] = None

    def _note_prompt(self, rank: Rank, prefix: Prefix, toll: Toll | None) -> None:
        self._note_change(rank)
        if self._addresses and prefix.size:
            self._prompts.append((rank.address, prefix.hashes, toll))

    def _send(self) -> None:
        loads = [(rank.address, *rank.own_load) for rank in self._changed]
        starts = range(0, max(len(loads), 1), _LOADS_IN_A_HINT)
        batches = [loads[start : start + _LOADS_IN_A_HINT] for start in starts]
        prompts, self._prompts, self._changed = self._prompts, [], {}
        if not self._socket:
            return
        for batch, prompt in zip_longest(batches, prompts):
            datagram = msgspec.msgpack.encode(Hint(self._id, batch or [], prompt))
            for address in self._addresses:
                with suppress(OSError):
                    self._socket.sendto(datagram, address)

    def _receive(self, plug: socket.socket) -> None:
        with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
            for _ in range(_HINTS_IN_A_PASS):
                datagram, (host, port, *_) = plug.recvfrom(2048)
                if (host, port) in self._addresses:
                    self._take(_HINTS.decode(datagram), (host, port))

    def _take(self, hint: Hint, source: tuple[str, int]) -> None:
        if hint.sender == self._id:
            self._own_address = source
            return self._addresses.discard(source)
        now = self.heard[hint.sender] = time.monotonic()
        ranks = self._fleet.by_address
        for address, owed, held in hint.loads:
            if rank := ranks.get(address):
                self._set_load(hint.sender, rank, _Load(owed, held, now))
        if hint.prompt and (rank := ranks.get(hint.prompt[0])):
            self._balancer.remember(rank, *hint.prompt[1:])

    def _set_load(self, sender: int, rank: Rank, load: _Load) -> None:
        before = self._loads.pop((sender, rank), _Load())
        more_owed, more_held = load.owed - before.owed, load.held - before.held
        rank.owed += more_owed
        rank.peers_owed += more_owed
        rank.held += more_held
        rank.peers_held += more_held
        if load.owed or load.held:
            self._loads[sender, rank] = load
