"""SIGKILL and SIGSTOP against real workers, with the checkers on what the workers saw."""

import json
import pickle
import random
import signal
from contextlib import suppress
from pathlib import Path

import pytest

import coordsvc_client
from coordsvc.chaos.checkers import violations
from coordsvc.chaos.history import History
from tests.processes.harness import eventually, process_state

WORKER = Path(__file__).with_name("loop_worker.py")
TASKS, VICTIM = 3, 0
FAULT_STEP, REJOIN_STEP = 2, 5

BEFORE_THE_LOOP = ["before set-up", "waiting at data_ready", "after set-up"]
IN_THE_LOOP = [
    "waiting at begin_loop",
    "in mid-step",
    "waiting at end_loop",
    "after end_loop",
    "in the middle of its save",
    "after its save",
    "waiting at checkpoint",
    "after checkpoint",
]
AFTER_THE_LOOP = ["after the loop", "after leaving"]
either_signal = pytest.mark.parametrize(
    "fault", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"]
)


class Job:
    def __init__(self, serve, python, directory):
        flags = ("--reconnect-grace", 0.5, "--heartbeat-timeout", 2, "--join-timeout", 2)
        self.coordinator = serve(*flags)
        self.history = History()
        self.steps = 8
        self.point = ""
        self._python = python
        self._directory = directory

    def start(self, task_id, fault=0):
        return self._python(
            WORKER,
            DIRECTORY=str(self._directory),
            STEPS=str(self.steps),
            POINT=self.point,
            SIGNAL=str(int(fault)),
            **self.coordinator.variables(task_id, TASKS),
        )

    def strike(self, point, fault):
        """Starts the job, and returns once the fault has been seen to fire."""
        self.point = point
        self.history.disturbed.add(VICTIM)
        self.victim = self.start(VICTIM, fault)
        self.peers = [self.start(task_id) for task_id in range(1, TASKS)]
        if point in AFTER_THE_LOOP:
            self.tell("back")
        self.victim.expect(f"fault {point}")
        if fault == signal.SIGKILL:
            assert self.victim.wait() == -signal.SIGKILL
            self.history.killed.add((VICTIM, 1))
        else:
            eventually(lambda: process_state(self.victim.pid) == "T")
        if point not in AFTER_THE_LOOP:
            self.tell("struck")

    def revive(self, fault):
        if fault == signal.SIGKILL:
            self.victim = self.start(VICTIM)
        else:
            self.victim.signal(signal.SIGCONT)

    def tell(self, key):
        with coordsvc_client.connect_sync(self.coordinator.address, job="job", observer=True) as us:
            us.kv.set(key, b"")

    def check(self, workers):
        """Returns the members of the last round that ran each step."""
        for worker in workers:
            worker.succeeds()
        final = json.loads((self._directory / f"{self.steps}.state").read_text())
        assert final == list(range(self.steps))
        for path in self._directory.glob("*.history"):
            self.history.operations += read_operations(path)
        self.history.job_is_over = self.coordinator.status().state == "finished"
        assert violations(self.history) == {}
        rounds = (each.round for each in self.history.operations if each.round)
        return {each.step: each.members for each in sorted(rounds, key=lambda each: each.number)}


def read_operations(path):
    latest = {}
    with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
        while True:
            operation = pickle.load(file)
            latest[operation.kind, operation.start] = operation
    return latest.values()


@pytest.fixture
def job(serve, python, tmp_path):
    return Job(serve, python, tmp_path)


@either_signal
@pytest.mark.parametrize("point", BEFORE_THE_LOOP)
def test_the_start_waits_for_the_victim(job, point, fault):
    job.strike(point, fault)
    lost = job.coordinator.await_task(VICTIM, state="lost")
    assert "disconnected or was silent for --heartbeat-timeout" in lost.last_error
    assert job.coordinator.status().round == 0
    job.tell("back")
    job.revive(fault)
    members = job.check([job.victim, *job.peers])
    assert set(members.values()) == {(0, 1, 2)}


def test_a_set_up_barrier_may_release_before_a_death_is_noticed(job):
    job.strike("waiting at data_ready", signal.SIGSTOP)
    job.coordinator.await_task(1, waiting_at="begin_loop")
    job.victim.signal(signal.SIGKILL)
    job.history.killed.add((VICTIM, 1))
    job.tell("back")
    job.revive(signal.SIGKILL)
    assert set(job.check([job.victim, *job.peers]).values()) == {(0, 1, 2)}


@either_signal
@pytest.mark.parametrize("point", IN_THE_LOOP)
def test_the_others_train_on_and_the_victim_rejoins(job, point, fault):
    job.strike(point, fault)
    job.coordinator.await_task(1, waiting_at="key back")
    assert job.coordinator.task(VICTIM).state == "lost"
    job.revive(fault)
    job.coordinator.await_task(VICTIM, state="unsynced", waiting_at="begin_loop")
    job.tell("back")
    members = job.check([job.victim, *job.peers])
    assert members[FAULT_STEP - 1] == members[REJOIN_STEP + 1] == (0, 1, 2)
    assert members[REJOIN_STEP - 1] == members[REJOIN_STEP] == (1, 2)


@either_signal
@pytest.mark.parametrize("point", AFTER_THE_LOOP)
def test_the_job_finishes_without_the_victim_which_never_trains_alone(job, point, fault):
    job.strike(point, fault)
    eventually(lambda: job.coordinator.status().state == "finished")
    job.revive(fault)
    job.check([job.victim, *job.peers])
    assert ("finished by the others" in job.victim.out) == (fault == signal.SIGKILL)


def test_a_frozen_worker_that_wakes_after_its_replacement_is_superseded(job):
    job.strike("in the middle of its save", signal.SIGSTOP)
    replacement = job.start(VICTIM)
    job.coordinator.await_task(VICTIM, incarnation=2)
    job.victim.signal(signal.SIGCONT)
    assert job.victim.wait() == 1
    assert "superseded" in job.victim.err
    job.tell("back")
    job.check([replacement, *job.peers])


def test_random_kills_of_one_or_all(job):
    chance = random.Random(7)
    job.steps = 300
    job.history.disturbed = set(range(TASKS))
    workers = [job.start(task_id) for task_id in range(TASKS)]
    for kill in range(12):
        for task_id in range(TASKS):
            job.coordinator.await_task(task_id, state="synced")
        job.history.memory.append(job.coordinator.resident_kib())
        victims = range(TASKS) if kill % 4 == 3 else [chance.randrange(TASKS)]
        incarnations = {each: job.coordinator.task(each).incarnation for each in victims}
        for task_id in victims:
            workers[task_id].signal(signal.SIGKILL)
        for task_id, incarnation in incarnations.items():
            assert workers[task_id].wait() == -signal.SIGKILL
            job.history.killed.add((task_id, incarnation))
            workers[task_id] = job.start(task_id)
        for task_id, incarnation in incarnations.items():
            job.coordinator.await_task(task_id, incarnation=incarnation + 1)
    assert len(job.history.killed) == 18
    job.tell("back")
    job.check(workers)


def test_a_task_says_why_it_waits_to_leave_when_the_coordinator_is_dead(coordinator, script):
    worker = script(
        """
        import coordsvc_client
        coordsvc_client._transport._QUIET_OUTAGE = 0
        with coordsvc_client.connect_sync(connect_timeout=600):
            print("connected")
            input()
        """,
        **coordinator.variables(),
    )
    worker.expect("connected")
    coordinator.process.signal(signal.SIGKILL)
    worker.expect("waiting for a coordinator")
    worker.go_on()
    worker.expect(r"task 0 is waiting to be recorded as done .* for at most \d+ s more")
