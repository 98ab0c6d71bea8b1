"""What the HTTP server and client do with a socket themselves, beside the event loop."""

import asyncio
import http.client
import socket

import pytest

from ascend_runtime.http.bulk import BulkScheduler
from ascend_runtime.http.client import Endpoint, HttpClient
from ascend_runtime.http.errors import UnreachableError
from ascend_runtime.http.server import Server

pytestmark = pytest.mark.asyncio


async def test_chunks_that_outrun_a_client_arrive_whole_and_in_order():
    tokens, written = [b"%d," % number * 999 for number in range(6000)], asyncio.Event()

    async def handler(request):
        request.stream(b"", b"", last=False)
        for number, token in enumerate(tokens):
            request.client.write_chunk(token)
            if request.client.is_behind:
                written.set()
            # From then on the client reads, so the kernel has room while the transport has bytes.
            if number % 50 == 0:
                await asyncio.sleep(0.001)
        request.stream(b"", b"", last=True)

    server = Server(handler, BulkScheduler(), 60)
    async with await asyncio.get_running_loop().create_server(server.accept, "127.0.0.1") as port:
        client = http.client.HTTPConnection(*port.sockets[0].getsockname(), timeout=20)
        client.request("GET", "/")
        await asyncio.wait_for(written.wait(), 20)
        body = await asyncio.to_thread(lambda: client.getresponse().read())
        client.close()
        await server.close()
    assert body == b"".join(tokens)


async def test_no_chunk_reaches_a_later_connection_with_the_same_descriptor():
    server = Server(None, BulkScheduler(), 60)
    ours, theirs = socket.socketpair()
    descriptor = ours.fileno()
    _, client = await asyncio.get_running_loop().connect_accepted_socket(server.accept, ours)
    client.abort()
    await server.close()
    later = socket.socketpair()
    (receiver,) = (end for end in later if end.fileno() != descriptor)
    client.write_chunk(b"secret")
    with pytest.raises(BlockingIOError):
        receiver.recv(100, socket.MSG_DONTWAIT)
    for end in (theirs, *later):
        end.close()


@pytest.mark.parametrize("is_served", [True, False])
async def test_a_handshake_that_takes_a_while_is_awaited(is_served):
    """A listener whose backlog is full drops the first SYN, and the second comes after 1 s."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        address, engines = listener.getsockname(), HttpClient(BulkScheduler())
        with socket.create_connection(address):
            connecting = asyncio.create_task(engines.connect(Endpoint(*address)))
            await asyncio.sleep(0.05)
            assert not connecting.done()
            if is_served:
                listener.accept()[0].close()
                (await connecting).abort()
            else:
                listener.close()
                with pytest.raises(UnreachableError, match="refused"):
                    await connecting
