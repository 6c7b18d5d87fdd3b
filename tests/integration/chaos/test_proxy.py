import asyncio
import os

import pytest

from coordsvc.chaos.clock import until
from coordsvc.chaos.inject.proxy import Proxy
from coordsvc_proto.net.address import Address
from tests.support.harness import PATIENCE

PING, DATA = b"\0\0\1\6" + bytes(6), b"\0\0\1\0" + bytes(6)


@pytest.fixture
async def link():
    """A proxy, and a function that connects through it and gives both ends."""
    accepted, writers = asyncio.Queue(), []
    server = await asyncio.start_server(lambda *ends: accepted.put_nowait(ends), "127.0.0.1", 0)
    proxy = Proxy()
    address = await proxy.route_to(Address(*server.sockets[0].getsockname()))

    async def connect(far_end=True):
        ends = [await asyncio.open_connection(*address)]
        ends += [await accepted.get()] if far_end else []
        writers.extend(writer for _, writer in ends)
        return ends

    yield proxy, connect
    proxy.close()
    for each in (server, *writers):
        each.close()
    await asyncio.gather(*(each.wait_closed() for each in writers), return_exceptions=True)


async def test_a_cut_resets_both_ends_and_refuses_more_until_it_heals(link):
    proxy, connect = link
    near, far = await connect()
    near[1].write(b"!")
    await far[0].readexactly(1)
    proxy.cut()
    for reader, _ in (near, far):
        with pytest.raises(ConnectionResetError):
            await reader.read()
    with pytest.raises(ConnectionResetError):
        await (await connect(far_end=False))[0][0].read()
    proxy.heal()
    near, far = await connect()
    near[1].write(b"again")
    assert await far[0].readexactly(5) == b"again"


async def test_a_black_hole_hides_even_a_close_and_loses_nothing(link):
    proxy, connect = link
    near, far = await connect()
    proxy.black_hole()
    reading = asyncio.create_task(far[0].read())
    near[1].write(b"last words")
    near[1].close()
    assert await until(lambda: any(len(end.backlog) == 2 for end in proxy.ends), PATIENCE)
    assert not reading.done()
    proxy.heal()
    assert await reading == b"last words"
    far[1].close()
    assert await until(lambda: not proxy.ends, PATIENCE)


async def test_a_delay_keeps_the_order_when_it_ends(link):
    proxy, connect = link
    near, far = await connect()
    proxy.slow_down(0.2)
    began = asyncio.get_running_loop().time()
    far[1].write(b"slow ")
    assert await until(lambda: proxy.hindered, PATIENCE)
    proxy.heal()
    far[1].write(b"quick")
    assert await near[0].readexactly(10) == b"slow quick"
    assert asyncio.get_running_loop().time() - began >= 0.19


async def test_a_held_ping_is_not_taken_for_an_answer(link):
    proxy, connect = link
    _, far = await connect()
    proxy.holds_replies = True
    far[1].write(PING)
    assert await until(lambda: proxy.hindered, PATIENCE)
    assert not proxy.holds_an_answer
    far[1].write(DATA)
    assert await until(lambda: proxy.holds_an_answer, PATIENCE)


async def test_one_direction_may_end_before_the_other(link):
    proxy, connect = link
    near, far = await connect()
    near[1].write_eof()
    assert await far[0].read() == b""
    far[1].write(b"reply")
    far[1].close()
    assert await near[0].read() == b"reply"
    assert await until(lambda: not proxy.ends, PATIENCE)


@pytest.mark.parametrize("stalled", [True, False])
async def test_a_stall_or_a_slow_reader_holds_up_the_sender_and_loses_nothing(link, stalled):
    proxy, connect = link
    near, far = await connect()
    if stalled:
        proxy.black_hole()
    near[1].write(sent := os.urandom(1 << 20) * 64)
    assert await until(lambda: not all(end._transport.is_reading() for end in proxy.ends), PATIENCE)
    assert near[1].transport.get_write_buffer_size()
    proxy.heal()
    assert await far[0].readexactly(len(sent)) == sent


async def test_a_black_hole_lets_no_new_connection_through_until_it_heals(link):
    proxy, connect = link
    proxy.black_hole()
    connecting = asyncio.create_task(connect())
    assert await until(lambda: proxy.hindered, PATIENCE)
    assert [end._dialling for end in proxy.ends] == [None]
    proxy.heal()
    assert len(await connecting) == 2
