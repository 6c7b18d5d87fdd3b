"""Arrivals that are taken together must mean what they would one at a time."""

import math
import random

import pytest

from coordsvc.core import Arrivals, Coordinator, Link, Malformed, Received, Timing
from coordsvc.core.barriers.settling import Barriers
from coordsvc.server import intake
from coordsvc_proto import admin, coordinator_pb2, limits, wire
from coordsvc_proto import messages as m
from coordsvc_proto.taskset import TaskSet
from tests.support.marks import slow

STREAM = 1
TASKS = 6
JOBS = ("a", "b")


def batch(*frames):
    return coordinator_pb2.ClientBatch(frames=frames).SerializeToString()


def arrival(slot, name="sync", **call):
    return {"slot": slot, "call": {"id": 1, "barrier": {"round": 1, "name": name}, **call}}


def shapes(*frames):
    return [
        list(event.calls[STREAM]) if isinstance(event, Arrivals) else type(event)
        for event in intake.events(STREAM, batch(*frames))
    ]


def test_a_run_ends_at_another_request_a_repeated_slot_or_any_other_frame():
    status = {"slot": 1, "call": {"id": 2, "get_status": {}}}
    frames = [
        arrival(0),
        arrival(1),
        arrival(2, "other"),
        arrival(3),
        arrival(3),
        status,
        arrival(4),
    ]
    assert shapes(*frames) == [[0, 1], [2], [3], [3], Received, [4]]


def test_a_long_run_is_cut_so_that_other_streams_get_their_turn():
    runs = shapes(*map(arrival, range(1000)))
    assert max(map(len, runs)) < 1000
    assert [slot for run in runs for slot in run] == list(range(1000))


@pytest.mark.parametrize(
    "fault",
    [
        {"id": 0},
        {"id": 2**64 - 1},
        {"waited": -1},
        {"waited": math.nan},
        {"waited": math.inf},
        {"acks": range(limits.MAX_OPEN_CALLS + 1)},
        {"name": ""},
    ],
)
def test_a_bad_call_in_a_run_fails_alone(fault):
    assert shapes(arrival(0), arrival(1, **fault), arrival(2)) == [[0], Malformed, [2]]


class Twins:
    """One core gets whole batches. The other gets single calls, and takes no short cut."""

    def __init__(self, monkeypatch):
        self.cores = [Coordinator(Timing(), "twin", 0.0, {}) for _ in range(2)]
        self.last_ids = dict.fromkeys(range(TASKS * len(JOBS)), 0)
        self.taken_together = self.released = 0
        self._monkeypatch = monkeypatch
        for slot in self.last_ids:
            job, task = divmod(slot, TASKS)
            self.send([(slot, m.Hello(JOBS[job], task, bytes([slot]) * 16, num_tasks=TASKS))])

    def status(self, core=0):
        return [self.cores[core].handle(admin.GetJobRequest(job), 0.0).reply for job in JOBS]

    def call(self, slot, request):
        call_id = self.last_ids[slot] = self.last_ids[slot] + 2  # A barrier may use the next, too.
        return slot, m.Call(call_id, request, (call_id - 2, call_id - 1))

    def send(self, messages):
        data = b"".join(wire.batch_entry(wire.serialize(m.ClientFrame(*each))) for each in messages)
        events = list(intake.events(STREAM, data))
        self.taken_together += len(messages) - len(events)
        together = self._answers(0, events)
        with self._monkeypatch.context() as patches:
            patches.setattr(Barriers, "take_routine", lambda _, calls, request: calls)
            singly = self._answers(1, [Received(Link(STREAM, at), each) for at, each in messages])
        assert together == singly
        assert self.status(0) == self.status(1)
        self.released += sum(isinstance(each, m.Released) for each in together.values())

    def _answers(self, core, events):
        sends = [send for event in events for send in self.cores[core].handle(event, 0.0).sends]
        return {to: send.body for send in sends for to in send.to}


@pytest.mark.parametrize("seeds", [12, *slow(40)])
def test_batches_give_the_answers_of_single_calls(monkeypatch, seeds):
    taken_together = released = 0
    for seed in range(seeds):
        chance, twins = random.Random(seed), Twins(monkeypatch)
        for _ in range(60):
            twins.send(random_messages(chance, twins))
        taken_together += twins.taken_together
        released += twins.released
    assert taken_together > 125 * seeds
    assert released > 12.5 * seeds


def random_messages(chance, twins):
    jobs = twins.status()
    number = chance.choice(jobs).round
    if chance.random() < 0.15:
        request = chance.choice([m.DropOut(), m.DropOut(), m.DropOut(), m.NotifyPreemption()])
        return [twins.call(chance.choice(list(twins.last_ids)), request)]
    request = chance.choice(
        [
            *[m.BeginLoop(timeout=5), m.Barrier(number, "sync")] * 4,
            m.BeginLoop(step=number, quorum_timeout=5),
            m.Barrier(number, "sync", begin_loop=m.BeginLoop(number + 1), step_unless_ok=number),
            m.Barrier(number, "sync", votes_no=True),
            m.Barrier(number, "sync", payload=b"x"),
            m.Barrier(number, "sync", TaskSet.of([0, 1, 2])),
            m.Barrier(number, "sync", timeout=0),
        ]
    )

    def turn(slot):
        """A release comes after the whole batch, as if those that it needs had come last."""
        task = jobs[slot // TASKS].tasks[slot % TASKS]
        free, synced = task.waiting_at is None, task.state == "synced"
        return (free, synced, not task.has_preemption_notice, chance.random())

    slots = [slot for slot in twins.last_ids if chance.random() < 0.9]
    if getattr(request, "timeout", None) == 0:
        slots = slots[:1]
    return [twins.call(slot, request) for slot in sorted(slots, key=turn)]
