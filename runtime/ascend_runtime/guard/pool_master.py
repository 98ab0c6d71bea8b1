"""Lets engines start while their KV pool has no master.

Mooncake's client needs a master to start, but rejoins a new one by itself. So while the pool's
master is away, the engines' configuration names a relay in this pod, which leads to a master of
the pod's own. When the pool's is back, the stand-in ends and the relay leads there.
"""

import asyncio
import contextlib
import json
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

_LOOPBACK = "127.0.0.1"
_ADDRESS_KEY = "master_server_address"
_LOOK_SECONDS = 1
_CONNECT_SECONDS = 3
_HOLD_SECONDS = 1
# A pod that serves no HTTP cannot tell when its workers have joined.
_JOIN_SECONDS = 300

Address = tuple[str, int]


def _free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as listener:
        port: int = listener.getsockname()[1]
        return port


async def _answers(address: Address) -> bool:
    """A proxy, such as a mesh's sidecar, takes any connection and drops it if it leads nowhere."""
    try:
        reader, writer = await asyncio.wait_for(asyncio.open_connection(*address), _CONNECT_SECONDS)
    except OSError:
        return False
    try:
        return bool(await asyncio.wait_for(reader.read(1), _HOLD_SECONDS))
    except TimeoutError:
        # A master waits for its client to speak.
        return True
    except OSError:
        return False
    finally:
        writer.close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


class MasterWatch:
    """Keeps a copy of the store's configuration that names a master which answers."""

    def __init__(self, given: Path, copy: Path, with_cann: Sequence[str] = ()) -> None:
        self._with_cann = with_cann
        self._config, self._copy = json.loads(given.read_text()), copy
        host, _, port = self._config[_ADDRESS_KEY].rpartition(":")
        self._master: Address = host, int(port)
        self._relayed_to, self._relayed = self._master, set[asyncio.StreamWriter]()
        self._stand_in: subprocess.Popen[bytes] | None = None
        self._name(self._master)

    def start(self, have_joined: Callable[[], bool]) -> None:
        """Watch in a thread, and return after the first look."""
        looked = threading.Event()

        def run() -> None:
            try:
                asyncio.run(self._watch(have_joined, looked))
            finally:
                looked.set()

        threading.Thread(target=run, daemon=True).start()
        looked.wait()

    def stop(self) -> None:
        """End the stand-in, if there is one."""
        if stand_in := self._stand_in:
            self._stand_in = None
            stand_in.kill()
            stand_in.wait()

    def _name(self, master: Address) -> None:
        draft = self._copy.with_suffix(".new")
        draft.write_text(json.dumps(self._config | {_ADDRESS_KEY: f"{master[0]}:{master[1]}"}))
        draft.replace(self._copy)

    def _lead_to(self, master: Address) -> None:
        """Two masters would hand out the same memory, so no connection to the last one stays."""
        self._relayed_to = master
        for client in self._relayed:
            client.transport.abort()

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._relayed.add(writer)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.wait_for(
                asyncio.open_connection(*self._relayed_to), _CONNECT_SECONDS
            )
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
        self._relayed.remove(writer)

    async def _start_stand_in(self) -> None:
        address = _LOOPBACK, _free_port()
        command = ["mooncake_master", f"--rpc_address={_LOOPBACK}", f"--rpc_port={address[1]}"]
        command += [f"--metrics_host={_LOOPBACK}", f"--metrics_port={_free_port()}"]
        # Mooncake 0.3.11 lacks one of these flags.
        command += ["--undefok=metrics_host", "--minloglevel=2"]
        print("The KV pool's master does not answer. Starting without the pool.", flush=True)
        self._stand_in = stand_in = subprocess.Popen([*self._with_cann, *command])
        while stand_in.poll() is None and not await _answers(address):
            await asyncio.sleep(0.1)
        self._lead_to(address)

    async def _watch(self, have_joined: Callable[[], bool], looked: threading.Event) -> None:
        relay = await asyncio.start_server(self._relay, _LOOPBACK, 0)
        last_missed, is_starting, was_relayed = 0.0, True, False
        while is_starting or self._stand_in:
            # Loading takes long, and the master can go at any time before the workers join.
            is_starting = is_starting and not have_joined()
            if await _answers(self._master):
                self._name(self._master)
                has_settled = not is_starting or time.monotonic() > last_missed + _JOIN_SECONDS
                if self._stand_in and has_settled:
                    self.stop()
                    self._lead_to(self._master)
                    print("The KV pool's master answers. Joining the pool.", flush=True)
            elif is_starting:
                if self._stand_in is None:
                    await self._start_stand_in()
                last_missed, was_relayed = time.monotonic(), True
                self._name(relay.sockets[0].getsockname())
            looked.set()
            await asyncio.sleep(_LOOK_SECONDS)
        if was_relayed:
            await relay.serve_forever()
        relay.close()
