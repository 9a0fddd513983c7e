import asyncio

from encdb.server import turns


def test_turns_come_in_order_of_arrival():
    async def run():
        queue, order = turns.Turns(), []

        async def write(writer):
            assert await queue.wait(writer)
            order.append(writer)
            await asyncio.sleep(0)
            order.append(writer)
            queue.leave(writer)

        await asyncio.gather(*map(write, [b"a", b"b", b"c"]))
        return b"".join(order)

    assert asyncio.run(run()) == b"aabbcc"


def test_a_writer_that_asks_again_keeps_its_place(monkeypatch):
    monkeypatch.setattr(turns, "TURN_WAIT", 0.01)

    async def run():
        queue = turns.Turns()
        before = [await queue.wait(writer) for writer in (b"a", b"b", b"c", b"b")]
        queue.leave(b"a")
        return before, await queue.wait(b"c"), await queue.wait(b"b")

    assert asyncio.run(run()) == ([True, False, False, False], False, True)


def test_a_silent_writer_loses_its_turn():
    async def run():
        queue = turns.Turns(lease=0.01)
        return await queue.wait(b"a"), await queue.wait(b"b")

    assert asyncio.run(run()) == (True, True)
