"""The requests that only JAX's front end sends, at random, through the real core."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from coordsvc.core import Coordinator, Link, Received, Tick, Timing
from coordsvc.core.xla_requests import RollCall, SignOff, StandingGetKey, ThreadedBarrier
from coordsvc_proto import admin
from coordsvc_proto import messages as m
from coordsvc_proto.taskset import TaskSet

TASKS = 3
SETS = [None, None, None, TaskSet.of([0, 1]), TaskSet.of([1, 2])]
TIMEOUTS = [0, 5, 100, 100]


@dataclass(eq=False)
class Process:
    id: int
    link: Link
    last_call: int = 0
    waits: dict = field(default_factory=dict)
    acks: list = field(default_factory=list)
    passes: Counter = field(default_factory=Counter)
    signed_off: bool = False


class Run:
    """Knows only what the processes are told, and what it has done to them."""

    def __init__(self, seed, seen):
        self.random, self.seen = random.Random(seed), seen
        self.now, self.slots = 0.0, 0
        self.core = Coordinator(Timing(join_timeout=30), "run", self.now, {})
        self.processes = {}
        self.synced = set()

    def submit(self, event):
        effects = self.core.handle(event, self.now)
        for send in effects.sends:
            linked = {each.link: each for each in self.processes.values()}
            to = [(linked[link], call_id) for link, call_id in send.to if link in linked]
            if isinstance(send.body, m.Goodbye):
                for process, _ in to:
                    self.forget(process.id)
            elif not isinstance(send.body, m.Welcome):
                if isinstance(send.body, m.Released | m.RoundStarted):
                    assert len(to) == len(send.to), "a dead process passed"
                self.hear(send.body, to)
        return effects.reply

    def hear(self, body, to):
        # It raises if a call is answered twice.
        requests = [process.waits.pop(call_id) for process, call_id in to]
        for process, call_id in to:
            process.acks.append(call_id)
        if not isinstance(body, m.Released | m.RoundStarted):
            return
        assert not any(process.signed_off for process, _ in to), "it passed after its shutdown"
        ids = {process.id for process, _ in to}
        if isinstance(body, m.RoundStarted):
            assert ids >= self.synced or ids == set(body.joined)
            self.synced |= ids
            return
        ((kind, name, tasks),) = {(type(each), each.name, each.tasks) for each in requests}
        wanted = set(tasks or range(TASKS))
        if kind is RollCall:
            assert ids == set(body.members) == set(body.payloads) == wanted & self.counted()
            self.seen["roll call"] += 1
            return
        for process, _ in to:
            process.passes[name] += 1
        if body.replayed:
            self.seen["replay"] += 1
        elif body.members is None:
            assert ids == wanted & self.synced
            self.seen["in a round"] += 1
        else:
            assert ids == set(body.members)
            assert not self.synced
            assert len({each.occurrence for each in requests}) == 1
            self.seen["set-up"] += 1

    def counted(self):
        return self.synced or {id_ for id_, each in self.processes.items() if not each.signed_off}

    def forget(self, task_id):
        self.processes.pop(task_id, None)
        self.synced.discard(task_id)

    def call(self, process, request):
        process.last_call += 1
        process.waits[process.last_call] = request
        acks, process.acks = tuple(process.acks), []
        self.submit(Received(process.link, m.Call(process.last_call, request, acks)))

    def start(self, task_id):
        self.slots += 1
        self.forget(task_id)
        process = self.processes[task_id] = Process(task_id, Link(1, self.slots))
        nonce = self.slots.to_bytes(m.NONCE_BYTES)
        hello = m.Hello("jax", task_id, nonce, num_tasks=TASKS, launch_id="jax")
        self.submit(Received(process.link, hello))
        if task_id in self.processes:
            self.call(process, StandingGetKey("notice", wait=True))

    def pass_time(self, seconds):
        self.now += seconds
        self.submit(Tick())

    def act(self):
        choose, task_id = self.random.choice, self.random.randrange(TASKS)
        process, timeout = self.processes.get(task_id), choose(TIMEOUTS)
        weights = {"barrier": 40, "begin": 15, "roll": 15, "time": 6, "cancel": 4, "status": 2}
        weights |= {"kill": 2, "restart": 2, "sign off": 2, "exclude": 1}
        (action,) = self.random.choices(list(weights), list(weights.values()))
        if action == "time":
            self.pass_time(choose([1, 10, 40]))
        elif process is None or action == "restart":
            self.start(task_id)
        elif action == "kill" or (process.signed_off and self.random.random() < 0.2):
            self.forget(task_id)
            self.submit(admin.ReportExitRequest("jax", task_id, "jax", "it was killed"))
        elif action == "status" or process.signed_off:
            self.submit(admin.GetJobRequest("jax"))
        elif action == "barrier":
            name = choose("aab")
            barrier = ThreadedBarrier(name, choose(SETS), process.passes[name], timeout=timeout)
            self.call(process, barrier)
        elif action == "begin":
            self.call(process, m.BeginLoop(timeout=timeout, quorum_timeout=timeout))
        elif action == "roll":
            self.call(process, RollCall("roll", choose(SETS), payload=b"here"))
        elif action == "cancel":
            self.call(process, m.Cancel(choose([*process.waits, process.last_call])))
        elif action == "exclude":
            self.synced.discard(task_id)
            self.submit(admin.ExcludeTaskRequest("jax", task_id))
        else:
            process.signed_off = True
            self.synced.discard(task_id)
            self.call(process, SignOff())

    def open_waits(self):
        return [
            (process, request)
            for process in self.processes.values()
            for request in process.waits.values()
            if not process.signed_off and not isinstance(request, StandingGetKey)
        ]

    def wind_down(self):
        """A roll call has no timeout, and ends when the others come. Every other wait has one."""
        self.pass_time(3 * max(TIMEOUTS))
        waits = self.open_waits()
        assert all(isinstance(request, RollCall) for _, request in waits)
        for request in dict.fromkeys(request for _, request in waits):
            waiting = {process.id for process, each in waits if each == request}
            for task_id in sorted(set(request.tasks or range(TASKS)) & self.counted() - waiting):
                self.call(self.processes[task_id], request)
        assert not self.open_waits()
        assert not self.submit(admin.GetJobRequest("jax")).waits


@pytest.mark.parametrize("first_seed", [0, 100])
def test_processes_agree_and_every_wait_ends(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + 40):
        run = Run(seed, seen)
        run.start(0)
        try:
            for _ in range(150):
                run.act()
            run.wind_down()
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    assert seen.keys() == {"roll call", "replay", "in a round", "set-up"}
