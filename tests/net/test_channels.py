import asyncio
import os
import socket
import time

import pytest
from aiohttp import web

from gossipfl.errors import PeerError
from gossipfl.net import client
from gossipfl.net.channel import MAX_FRAME_BYTES
from gossipfl.net.transport import Endpoint, Target
from gossipfl.protocol.messages import MAX_MESSAGE_BYTES
from tests.net.helpers import HOST, LIMIT, Node, identity, nodes, run, until


def test_empty_and_large_messages_arrive_whole_over_one_reused_connection():
    async def scenario(stack):
        a, b = await nodes(stack, {}, {})
        piece = a.meter.piece_bytes
        sizes = (0, 1, piece - 1, piece, piece + 1, 3 * MAX_FRAME_BYTES, 0)
        for data in map(os.urandom, sizes):
            assert await a.ask(b.target, data) == data
        assert b.callers == [(a.identity.id, a.endpoint)]
        assert sum(sizes) < a.meter.bytes_sent < sum(sizes) + 100

    run(scenario)


def test_both_directions_stream_at_once_beyond_what_buffers_hold():
    ours, theirs, heard = os.urandom(24 * 2**20), os.urandom(24 * 2**20), []

    async def swap(channel, data):
        return (await asyncio.gather(channel.send(data), channel.receive(LIMIT)))[1]

    async def handler(channel, _):
        heard.append(await swap(channel, theirs) == ours)

    async def scenario(stack):
        a, b = await nodes(stack, {}, {"handler": handler})
        async with a.client.open(b.target) as channel:
            await channel.send(b"begin")
            assert (await swap(channel, ours) == theirs) is True
        await until(lambda: heard)
        assert heard == [True]

    run(scenario)


def test_a_peer_that_drops_during_a_large_transfer_gives_one_error_and_no_flood_of_log_lines(caplog):
    async def handler(channel, _):
        await asyncio.sleep(0.02)
        channel.abort("the power is cut")

    async def scenario(stack):
        a, b = await nodes(stack, {}, {"handler": handler})
        with pytest.raises(PeerError):
            async with a.client.open(b.target) as channel:
                await channel.send(b"begin")
                await channel.send(bytes(2**28))
        assert 0 < a.meter.bytes_sent < 2**28

    run(scenario)
    assert [record.message for record in caplog.records] == []


def test_a_message_over_the_limit_is_refused_and_the_next_conversation_is_clean():
    async def scenario(stack):
        a, b = await nodes(stack, {}, {})
        assert await a.ask(b.target, bytes(1000), limit=1000) == bytes(1000)
        with pytest.raises(PeerError, match="1,000,000 bytes where the limit is 1,000"):
            await a.ask(b.target, bytes(10**6), limit=1000)
        with pytest.raises(PeerError):
            await a.ask(b.target, bytes(MAX_MESSAGE_BYTES + 1))
        assert await a.ask(b.target) == b"hello"
        assert list(map(len, b.received)) == [1000, 10**6, 5]

    run(scenario)


def test_a_silent_peer_times_out_while_others_are_served():
    async def handler(channel, data):
        await (channel.receive(LIMIT) if data == b"stall" else channel.send(data))

    async def scenario(stack):
        a, b, c = await nodes(stack, {"timeout": 0.3}, {"handler": handler}, {})
        stalled = asyncio.ensure_future(a.ask(b.target, b"stall"))
        await until(lambda: b.received)
        assert await c.ask(b.target) == b"hello"
        with pytest.raises(PeerError, match=r"silent for 0\.3 s"):
            await stalled

    run(scenario)


def test_sending_to_a_peer_that_has_stopped_reading_times_out():
    async def scenario(stack):
        async def handler(_channel, _data):
            await over.wait()

        over = asyncio.Event()
        a, b = await nodes(stack, {"timeout": 0.3}, {"handler": handler})
        stack.callback(over.set)
        with pytest.raises(PeerError, match="silent"):
            async with a.client.open(b.target) as channel:
                for _ in range(200):
                    await channel.send(bytes(2**20))

    run(scenario)


TEN = (10).to_bytes(8, "big")


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        ([TEN + b"half"], "silent"),
        ([TEN + b"half", None], "closed"),
        ([TEN + b"half", b"and too much"], "more than it announced"),
        ([TEN, b""], "closed"),
        ([b"\0"], "without its length"),
    ],
    ids=["stops half-way", "hangs up half-way", "sends too much", "sends nothing", "sends no length"],
)
def test_a_broken_message_is_never_handed_on(frames, reason):
    async def misbehave(request):
        websocket = web.WebSocketResponse()
        await websocket.prepare(request)
        await websocket.receive()
        for frame in frames:
            await (websocket.close() if frame is None else websocket.send_bytes(frame))
        await websocket.receive()
        return websocket

    async def scenario(stack):
        runner, listener = web.ServerRunner(web.Server(misbehave)), socket.create_server((HOST, 0))
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, ssl_context=identity().credentials.server).start()
        node = Node(stack, timeout=0.3 if reason == "silent" else 20)
        with pytest.raises(PeerError, match=reason):
            await node.ask(Target("", (Endpoint(*listener.getsockname()),)))

    run(scenario)


def test_a_server_that_closes_ends_its_conversations_and_frees_its_port():
    async def scenario(stack):
        a, b = await nodes(stack, {}, {"handler": lambda channel, _: channel.receive(LIMIT)})
        waiting = asyncio.ensure_future(a.ask(b.target))
        await until(lambda: b.received)
        await b.server.close()
        with pytest.raises(PeerError, match=r"closed|broke"):
            await waiting
        socket.create_server(b.endpoint).close()

    run(scenario)


def test_an_aborted_channel_fails_with_the_reason_and_is_not_reused():
    async def scenario(stack):
        a, b = await nodes(stack, {}, {})
        async with a.client.open(b.target) as channel:
            asyncio.get_running_loop().call_soon(channel.abort, "it is lost")
            with pytest.raises(PeerError, match="it is lost"):
                await channel.receive(LIMIT)
            with pytest.raises(PeerError, match="it is lost"):
                await channel.send(b"more")
        assert await a.ask(b.target) == b"hello"

    run(scenario)


def test_a_good_address_is_found_beside_a_closed_a_silent_and_a_wrong_one():
    async def scenario(stack):
        a, b, c = await nodes(stack, {}, {}, {})
        closed, silent = (
            stack.enter_context(socket.socket()),
            stack.enter_context(socket.create_server((HOST, 0))),
        )
        closed.bind((HOST, 0))
        bad = (Endpoint(*closed.getsockname()), Endpoint(*silent.getsockname()), c.endpoint)
        assert await a.ask(Target(b.identity.id, (*bad, b.endpoint))) == b"hello"
        assert (b.received, c.received) == ([b"hello"], [])

    run(scenario)


def test_an_unreachable_peer_is_explained(monkeypatch):
    monkeypatch.setattr(client, "HANDSHAKE_SECONDS", 0.3)

    async def scenario(stack):
        node, port = Node(stack), stack.enter_context(socket.socket())
        port.bind((HOST, 0))
        target = Target("ab", (Endpoint(*port.getsockname()),))
        with pytest.raises(PeerError, match=f"cannot connect to {target.endpoints[0]}"):
            await node.ask(target)
        port.listen()
        with pytest.raises(PeerError, match="did not answer"):
            await node.ask(target)
        with pytest.raises(PeerError, match="no address"):
            await node.ask(Target("ab", ()))

    run(scenario)


def test_a_remembered_address_serves_when_none_is_advertised():
    async def scenario(stack):
        a, b = await nodes(stack, {}, {})
        a.client.remember(b.identity.id, b.endpoint)
        assert await a.ask(Target(b.identity.id, ())) == b"hello"

    run(scenario)


def test_the_bandwidth_limit_holds_for_all_channels_together():
    async def scenario(stack):
        a, b, c = await nodes(stack, {"rate": 400_000}, {}, {})
        began = time.monotonic()
        await asyncio.gather(a.ask(b.target, bytes(100_000)), a.ask(c.target, bytes(100_000)))
        assert time.monotonic() - began > 0.4

    run(scenario)
