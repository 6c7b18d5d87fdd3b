"""Stands in for relays and the tasks behind them: ADDRESS TASKS TASKS_A_STREAM.

Each stream has a connection of its own. It sends the frames that real clients would, in one message
a barrier, and checks every answer. It never reconnects, so a refused or dropped stream is fatal.
"""

import asyncio
import gc
import os
import random
import sys
import time
from collections import deque
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass
from typing import Any

import grpc
import uvloop

from benchmarks.passages import passages
from benchmarks.programs.orders import await_start, die, orders
from benchmarks.sockets import own_traffic
from benchmarks.systems import PATIENCE, Workload
from coordsvc_proto import coordinator_pb2 as pb

_OPTIONS = (("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0))
_NOBODY = -1


@dataclass(slots=True)
class Task:
    id: int
    last_call: int = 0
    unacknowledged: tuple[int, ...] = ()


def begin_loop(step: int | None) -> pb.Call:
    return pb.Call(begin_loop=pb.BeginLoop(step=step, timeout=PATIENCE))


def end_loop(round_number: int) -> pb.Call:
    return pb.Call(barrier=pb.Barrier(round=round_number, name="end_loop", timeout=PATIENCE))


def end_round(round_number: int) -> pb.Call:
    """What `rnd.end(retry_unless_ok=True)` sends. A round's step is one below its number."""
    call = end_loop(round_number)
    call.barrier.begin_loop.CopyFrom(begin_loop(round_number).begin_loop)
    call.barrier.step_unless_ok = round_number - 1
    return call


def call_of_each(tasks: dict[int, Task], call: pb.Call) -> bytes:
    """Joined messages are one message, so a single frame can be filled in again and again."""
    batch = pb.ClientBatch()
    frame = batch.frames.add(call=call)
    call, acks, parts = frame.call, frame.call.acks, []
    two = call.barrier.HasField("begin_loop")
    for slot, task in tasks.items():
        acks[:] = task.unacknowledged
        frame.slot = slot
        call.id = first = task.last_call + 1
        task.unacknowledged = (first, first + 1) if two else (first,)
        task.last_call = first + two
        call.waited = random.random() / 1000
        parts.append(batch.SerializeToString())
    return b"".join(parts)


class Stream:
    def __init__(self, address: str, ids: range, job_size: int) -> None:
        self._channel = grpc.aio.insecure_channel(f"ipv4:{address}", _OPTIONS)
        self._call: Any = self._channel.stream_stream("/coordsvc.v1.Coordinator/Session")()
        self._ids = ids
        self._job_size = job_size
        self._tasks = {slot: Task(id_) for slot, id_ in enumerate(ids)}
        self._last_slot = len(ids) - 1
        self._round = 0
        self._unread: deque[pb.ServerFrame] = deque()
        self.times: list[float] = []

    async def join(self) -> None:
        await self._greet(self._tasks)
        await self._call.write(call_of_each(self._tasks, begin_loop(0)))
        await self._hear_round(joiners=self._job_size)

    async def run(self, uses: range, workload: Workload) -> None:
        self.times = [time.monotonic()]
        for use in uses:
            # A prime stride spreads the restarts over the streams.
            restarter = use * 7919 % self._job_size if workload is Workload.CHURN else _NOBODY
            joiner = await self._restart(restarter) if restarter in self._ids else {}
            synced = {slot: task for slot, task in self._tasks.items() if slot not in joiner}
            request = end_round if workload is Workload.END else end_loop
            await self._call.write(call_of_each(synced, request(self._round)))
            departed = [] if restarter == _NOBODY else [restarter, restarter + 1]
            for frame in await self._hear(synced, "released", back=workload is Workload.END):
                assert frame.released.departed.bounds == departed, frame
            if workload in (Workload.LOOP, Workload.CHURN):
                await self._call.write(call_of_each(synced, begin_loop(self._round)))
            if workload is not Workload.BARRIER:
                await self._hear_round(joiners=len(departed) // 2)
            self.times.append(time.monotonic())

    async def _restart(self, task_id: int) -> dict[int, Task]:
        """Its connection closes, and a new incarnation waits to be admitted."""
        old = next(slot for slot, task in self._tasks.items() if task.id == task_id)
        del self._tasks[old]
        self._last_slot += 1
        joiner = {self._last_slot: Task(task_id)}
        self._tasks |= joiner
        await self._send([pb.ClientFrame(slot=old, detach=pb.Detach())])
        await self._greet(joiner)
        await self._call.write(call_of_each(joiner, begin_loop(0)))
        return joiner

    async def _greet(self, tasks: dict[int, Task]) -> None:
        common: dict[str, Any] = {"job": "bench", "attempt": 1, "num_tasks": self._job_size}
        await self._send(
            pb.ClientFrame(slot=slot, hello=pb.Hello(task_id=x.id, nonce=os.urandom(16), **common))
            for slot, x in tasks.items()
        )
        await self._hear(tasks, "welcome")

    async def _send(self, frames: Iterable[pb.ClientFrame]) -> None:
        await self._call.write(pb.ClientBatch(frames=frames).SerializeToString())

    async def _hear_round(self, joiners: int) -> None:
        self._round += 1
        for frame in await self._hear(self._tasks, "round_started"):
            news = frame.round_started
            assert (news.number, news.step) == (self._round, self._round - 1), news
            assert sum(news.joined.bounds[1::2]) - sum(news.joined.bounds[::2]) == joiners, news

    async def _hear(self, tasks: dict[int, Task], body: str, back: int = 0) -> list[pb.ServerFrame]:
        """Each of them must get one answer of that kind, to its last call or one `back` from it."""
        frames: list[pb.ServerFrame] = []
        answered: list[tuple[int, int]] = []
        while len(answered) < len(tasks):
            while not self._unread:
                message = await self._call.read()
                assert isinstance(message, bytes), "a stream ended"
                self._unread += pb.ServerBatch.FromString(message).frames
            frames.append(frame := self._unread.popleft())
            assert frame.WhichOneof("body") == body, " ".join(str(frame).split())[-200:]
            answered += zip(frame.slots, frame.call_ids, strict=True)
        assert sorted(answered) == [(slot, task.last_call - back) for slot, task in tasks.items()]
        return frames


async def together(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    try:
        await asyncio.gather(*work)
    except Exception as error:
        die(error)


async def main(address: str, size: int, tasks_a_stream: int) -> None:
    await_start()
    blocks = [range(size)[at : at + tasks_a_stream] for at in range(0, size, tasks_a_stream)]
    streams = [Stream(address, ids, size) for ids in blocks]
    await together(each.join() for each in streams)
    gc.freeze()
    for uses, workload in orders(
        # `_hear` has seen to it that a stream's times stand for all of its tasks.
        passages=lambda: [x._replace(tasks=size) for x in passages([y.times for y in streams])],
        attempts=lambda: size,
        traffic=own_traffic,
    ):
        await together(each.run(uses, workload) for each in streams)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], *map(int, sys.argv[2:])))
