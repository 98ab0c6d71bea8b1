"""The HTTP client: framing at every split, and the reuse of connections."""

import asyncio
from unittest.mock import Mock

import pytest

from ascend_runtime.http.bulk import BulkScheduler
from ascend_runtime.http.connection import Connection
from ascend_runtime.http.errors import CallError

pytestmark = pytest.mark.asyncio

BODY = b"one\r\n0\r\n\r\ntwo and more"
SIZED = b"HTTP/1.1 200 OK\r\nContent-Length: 22\r\n\r\n" + BODY
CHUNKED = (
    b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
    b"A\r\none\r\n0\r\n\r\n\r\nc\r\ntwo and more\r\n0\r\n\r\n"
)


def connected():
    idle, transport = {}, Mock()
    transport.is_closing = lambda: transport.abort.called
    connection = Connection(idle, BulkScheduler())
    connection.connection_made(transport)
    return connection, idle, transport


async def answer(connection, *parts):
    sending = asyncio.create_task(connection.send([b"request"]))
    await asyncio.sleep(0)
    for part in parts:
        connection.data_received(part)
    await sending


@pytest.mark.parametrize("response", [SIZED, CHUNKED])
async def test_a_response_may_be_split_anywhere(response):
    connection, idle, _ = connected()
    splits = [(response[:at], response[at:]) for at in range(1, len(response))]
    for parts in (*splits, [bytes([byte]) for byte in response]):
        await answer(connection, *parts)
        assert (connection.status, await connection.read_all()) == (200, BODY)
        connection.close()
        assert idle.popitem()[0] is connection


@pytest.mark.parametrize("response", [SIZED, CHUNKED])
async def test_a_response_without_its_last_byte_is_an_error(response):
    connection, idle, _ = connected()
    await answer(connection, response[:-1])
    connection.connection_lost(None)
    with pytest.raises(CallError, match="ended early"):
        await connection.read_all()
    connection.close()
    assert not idle


@pytest.mark.parametrize("response", [b"SSH-2.0\r\n\r\n", CHUNKED.replace(b"A\r", b"?\r")])
async def test_a_malformed_response_is_an_error(response):
    connection, _, _ = connected()
    with pytest.raises(CallError, match="not valid HTTP"):
        await answer(connection, response)
        await connection.read_all()


async def test_a_released_stream_is_reused_only_after_its_end():
    connection, idle, _ = connected()
    await answer(connection, CHUNKED[:-5])
    await connection.stream_to(lambda data: True)
    connection.close()
    assert not idle
    connection.data_received(CHUNKED[-5:])
    assert connection in idle
    connection.connection_lost(None)
    assert not idle


@pytest.mark.parametrize(
    "response", [CHUNKED[:-5], SIZED.replace(b"OK", b"OK\r\nConnection: close")]
)
async def test_an_unfinished_or_closing_connection_is_not_reused(response):
    connection, idle, transport = connected()
    await answer(connection, response)
    connection.close()
    assert transport.abort.called
    assert not idle


async def test_a_large_read_lets_other_connections_go_first():
    connection, _, transport = connected()
    await answer(connection, b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n", b"x" * 1000)
    assert not transport.pause_reading.called
    connection.data_received(b"x" * 100_000)
    assert (transport.pause_reading.called, transport.resume_reading.called) == (True, False)
    await asyncio.sleep(0)
    assert transport.resume_reading.called
