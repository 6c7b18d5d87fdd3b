"""One seeded run: a training job under random faults, and then without.

To replay a seed and read the coordinator's log: python -m tests.simulation.run SEED [groups]
"""

import logging
import sys
from asyncio import CancelledError
from collections import Counter
from contextlib import suppress

from coordsvc.chaos.check.checkers import violations
from coordsvc.core import Timing
from coordsvc_client import (
    BarrierMismatch,
    BarrierTimeout,
    CoordinationError,
    JobFinished,
    Preempted,
    Superseded,
    Unsynced,
)
from coordsvc_proto import admin
from tests.simulation.cluster import HEARTBEAT_TIMEOUT, Cluster, Worker
from tests.simulation.relay import Relay

FAULTS = (
    "kill",
    "kill and tell",
    "kill all",
    "duplicate",
    "pause",
    "cut",
    "lose requests",
    "lose replies",
    "partition one",
    "partition all",
    "preempt",
    "exclude",
    "crash coordinator",
    "crash before storing",
    "crash before sending",
)
RELAY_FAULTS = ("kill relay", "pause relay", "cut relay", "silence relay")
FEATURES = ("setup", "pairs", "side", "retry", "counter", "cancel", "watch", "end")
STEP_SECONDS = 1.0
TIME_TO_RECOVER = 2000.0


class Run:
    group_size = 1
    """A run that sets it must make `num_tasks` and `min_tasks` multiples of it."""

    def __init__(self, seed, steps=None, faults=None, tasks=None):
        timing = Timing(join_timeout=6.0, recovery_grace=3.0)
        # Encoding takes most of a run's time, so only some seeds pay for it.
        self.cluster = Cluster(seed, timing, latency=0.03, encode=seed % 10 == 0)
        self.random = chance = self.cluster.random
        self.num_tasks = tasks or chance.randint(1, 5)
        self.min_tasks = chance.randint(1, self.num_tasks)
        self.steps = steps or chance.randint(2, 6)
        self.timeout = chance.choice([2.0, 600.0, 600.0])
        self.policy = chance.choice(["fail", "fail", "exclude"])
        # Each run has only some kinds of fault and of call, so that rare mixes get their turn.
        self.kinds = chance.sample(FAULTS, chance.randint(1, len(FAULTS)))
        if seed % 5 == 4:
            self.cluster.relays = [Relay(self.cluster) for _ in range(chance.randint(1, 2))]
            self.kinds += chance.sample(RELAY_FAULTS, chance.randint(1, len(RELAY_FAULTS)))
        self.features = {feature for feature in FEATURES if chance.random() < 0.5}
        self.fault_count = chance.randint(1, 10) if faults is None else faults
        self.fired = Counter()
        self.problems = []
        self.saved = 0
        self.increments = []
        self.attempted_increments = 0
        self.current = {}
        self.running = 0
        self.faulty_until = self.steps * STEP_SECONDS * chance.uniform(1, 3)

    def play(self, sample_memory_every=None):
        """Returns the violations, by guarantee."""
        cluster, clock = self.cluster, self.cluster.clock
        empty = cluster.coordinator_size()
        for task_id in range(self.num_tasks):
            self.start_later(task_id, self.random.random())
        for _ in range(self.fault_count):
            clock.at(self.random.uniform(0, self.faulty_until), self.inject)
        end = self.faulty_until + TIME_TO_RECOVER + self.steps * STEP_SECONDS * 5
        while not self.is_over() and clock.now < end:
            clock.run_until(clock.now + (sample_memory_every or end), self.is_over)
            if sample_memory_every and cluster.core is not None:
                cluster.history.memory.append(cluster.coordinator_size())
        clock.run_until(max(clock.now, self.faulty_until) + 4 * HEARTBEAT_TIMEOUT)
        cluster.spare_the_coordinator()
        status = cluster.handle(admin.GetJobRequest("job"))
        cluster.history.job_state = getattr(status, "state", "")
        cluster.history.calm_since, cluster.history.must_finish = self.faulty_until, True
        if not sample_memory_every:
            cluster.handle(admin.DeleteJobRequest("job"))
            cluster.history.memory += [empty, cluster.coordinator_size()]
        self.check_the_program()
        self.check_the_relays()
        found = violations(cluster.history)
        cluster.close()
        return found | ({"the program": self.problems} if self.problems else {})

    def is_over(self):
        return not self.running

    def check_the_program(self):
        if self.cluster.history.job_state == "finished" and self.saved != self.steps:
            self.problems.append(f"the job finished at step {self.saved} of {self.steps}")
        if len(set(self.increments)) < len(self.increments):
            self.problems.append("an increment was lost")
        if max(self.increments, default=0) > self.attempted_increments:
            self.problems.append("an increment was counted twice")

    def check_the_relays(self):
        for relay in self.cluster.relays:
            self.problems += relay.problems
            if not self.running and relay.trunk is not None and relay.size:
                self.problems.append("a relay remembers clients that have gone")

    def start_later(self, task_id, delay):
        self.running += 1
        self.cluster.clock.after(delay, lambda: self.start(task_id))

    def start(self, task_id):
        launch_id = str(len(self.cluster.workers))
        worker = self.current[task_id] = Worker(
            self.cluster,
            task_id,
            **self.sizes(),
            metadata=launch_id.encode(),
            launch_id=launch_id,
        )
        worker.spawn(self.main(worker))

    def sizes(self):
        return {name: getattr(self, name) for name in ("num_tasks", "min_tasks", "group_size")}

    def end(self, worker, restart):
        worker.kill()
        self.running -= 1
        others = (each for each in self.cluster.workers if each.task_id == worker.task_id)
        if restart and not any(each.alive for each in others):
            self.start_later(worker.task_id, self.random.choice([0.1, 0.5, 2.0, 8.0]))

    async def main(self, worker):
        restart = True
        try:
            async with worker as client:
                await self.train(worker, client)
            restart = False
        except JobFinished:
            restart = False
        except (Superseded, Preempted, BarrierTimeout):
            pass
        except BarrierMismatch as error:
            # A task that goes on after a timeout is out of step with one that has yet to hear.
            if self.timeout > 100:
                self.problems.append(f"task {worker.task_id}: {error!r}")
        except Exception as error:
            self.problems.append(f"task {worker.task_id}: {error!r}")
        self.end(worker, restart)

    def step_held(self):
        return self.saved

    async def train(self, worker, client):
        waits = {"timeout": self.timeout, "on_timeout": self.policy}
        if "setup" in self.features:
            await client.barrier("data_ready", payload=b"%d" % client.incarnation)
        async for rnd in client.loop(self.steps, start=self.step_held, **waits):
            with rnd:
                if "end" in self.features and client.task_id not in rnd.sources:
                    # The round may begin before any source has heard the last release, and saved.
                    await worker.sleep(STEP_SECONDS / 4)
                    if rnd.step > self.saved:
                        await client.drop_out()
                        continue
                if rnd.step > self.saved:
                    self.problems.append(f"step {rnd.step} began with {self.saved} saved")
                await self.step(worker, client, rnd, waits)
        if self.saved != self.steps:
            self.problems.append(f"the loop ended with {self.saved} of {self.steps} steps saved")
        if "pairs" in self.features:
            with suppress(Unsynced):
                await client.barrier("after the loop", **waits)

    async def step(self, worker, client, rnd, waits):
        chance, faulty = self.random, self.cluster.clock.now < self.faulty_until
        if "watch" in self.features:
            watch = worker.spawn(self.watch(rnd))
            worker.after(STEP_SECONDS, watch.cancel)
        await worker.sleep(STEP_SECONDS * chance.random())
        if "counter" in self.features:
            self.attempted_increments += 1
            self.increments.append(await client.kv.increment("counter"))
        if "pairs" in self.features:
            pair = [each for each in range(self.num_tasks) if each // 2 == client.task_id // 2]
            for _ in range(2):
                with suppress(BarrierTimeout):
                    await client.barrier("pair", tasks=pair, payload=chance.randbytes(2), **waits)
        if "cancel" in self.features and faulty and chance.random() < 0.05:
            await self.give_up_the_round(worker, client, waits)
        votes_no = "retry" in self.features and faulty and chance.random() < 0.1
        name = f"end_loop {rnd.number}"
        vote = {"ok": not votes_no, "payload": chance.randbytes(2), **waits}
        if "end" in self.features and chance.random() < 0.85:
            await self.end_in_one_trip(worker, client, rnd, name, vote)
        elif not self.commit(worker, rnd, await client.barrier(name, **vote)):
            rnd.retry()
        elif "end" not in self.features:
            await client.barrier("checkpoint", **waits)

    def commit(self, worker, rnd, done):
        if "retry" in self.features and not done.ok:
            return False
        self.saved = max(self.saved, rnd.step + 1)
        if "side" in self.features:
            worker.spawn(self.upload(worker, rnd))
        return True

    async def end_in_one_trip(self, worker, client, rnd, name, vote):
        async def end():
            done = await rnd.end(name, retry_unless_ok="retry" in self.features, **vote)
            self.commit(worker, rnd, done)

        chance = self.random
        fickle = "cancel" in self.features and self.cluster.clock.now < self.faulty_until
        if fickle and chance.random() < 0.1:
            # About a round trip, so that it is sometimes crossed by the release.
            ending = worker.spawn(end())
            await worker.sleep(0.1 * chance.random())
            ending.step(CancelledError())
            if isinstance(ending.error, Exception):
                raise ending.error
            return
        await end()
        if chance.random() < 0.3:
            await worker.sleep(STEP_SECONDS * chance.random())
        if fickle and chance.random() < 0.05:
            await client.drop_out()

    async def give_up_the_round(self, worker, client, waits):
        if self.random.random() < 0.5:
            await client.drop_out()
            return
        # Nobody else calls it, and it is cancelled before it can be part of a mismatch.
        wait = worker.spawn(client.barrier("alone", tasks=[client.task_id], **waits))
        worker.after(0, lambda: wait.step(CancelledError()))
        await worker.sleep(0.001)

    async def watch(self, rnd):
        with suppress(CoordinationError):
            departed = await rnd.wait_departure()
            if not departed or not set(departed) <= set(rnd.members):
                self.problems.append(f"wait_departure of {rnd} returned {departed}")

    async def upload(self, worker, rnd):
        await worker.sleep(3 * STEP_SECONDS * self.random.random())
        payload = self.random.randbytes(2)
        with suppress(CoordinationError):
            try:
                await rnd.side_barrier("upload", payload=payload, timeout=self.timeout)
            except BarrierTimeout:
                await worker.sleep(STEP_SECONDS * self.random.random())
                await rnd.side_barrier("upload", payload=payload, timeout=None)

    def inject(self):
        alive = [each for each in self.current.values() if each.alive]
        if not alive:
            return
        kind, victim = self.random.choice(self.kinds), self.random.choice(alive)
        seconds = self.random.choice([0.1, 0.9, 1.5, HEARTBEAT_TIMEOUT + 0.5, 10.0])
        if getattr(self, kind.replace(" ", "_"))(victim, alive, seconds) is not False:
            self.fired[kind] += 1

    def kill(self, victim, alive, seconds):
        self.end(victim, restart=True)

    def kill_and_tell(self, victim, alive, seconds):
        self.end(victim, restart=True)
        report = admin.ReportExitRequest("job", victim.task_id, victim.session.hello.launch_id, "")
        self.cluster.clock.after(seconds / 10, lambda: self.cluster.handle(report))

    def kill_all(self, victim, alive, seconds):
        for each in alive:
            self.end(each, restart=True)

    def duplicate(self, victim, alive, seconds):
        self.pause(victim, alive, seconds)
        self.start_later(victim.task_id, 0)

    def pause(self, victim, alive, seconds):
        victim.pause()
        self.cluster.clock.after(seconds, victim.resume)

    def cut(self, victim, alive, seconds):
        victim.cut()

    def lose_requests(self, victim, alive, seconds):
        victim.go_silent(replies=False)

    def lose_replies(self, victim, alive, seconds):
        victim.go_silent(requests=False)

    def partition_one(self, victim, alive, seconds):
        victim.offline = True
        self.random.choice([victim.cut, victim.go_silent])()
        self.cluster.clock.after(seconds, lambda: setattr(victim, "offline", False))

    def partition_all(self, victim, alive, seconds):
        for each in alive:
            self.partition_one(each, alive, seconds)

    def preempt(self, victim, alive, seconds):
        victim.run(victim.incarnation.notify_preemption)

    def exclude(self, victim, alive, seconds):
        self.cluster.handle(admin.ExcludeTaskRequest("job", victim.task_id))

    def kill_relay(self, victim, alive, seconds):
        return self.strike_relay(victim, lambda relay: relay.restart_after(seconds))

    def pause_relay(self, victim, alive, seconds):
        return self.strike_relay(victim, lambda relay: relay.pause_for(seconds))

    def cut_relay(self, victim, alive, seconds):
        return self.strike_relay(victim, lambda relay: relay.trunk.cut())

    def silence_relay(self, victim, alive, seconds):
        return self.strike_relay(victim, lambda relay: relay.trunk.go_silent())

    def strike_relay(self, victim, strike):
        """It fires only on a relay that carries the victim."""
        relay = victim.stream and victim.stream.server
        if relay not in self.cluster.relays or relay.trunk is None or relay.paused:
            return False
        strike(relay)
        return True

    def crash_coordinator(self, victim, alive, seconds):
        if self.cluster.core is None:
            return False
        self.cluster.crash_coordinator()
        self.cluster.clock.after(seconds, self.cluster.start_coordinator)
        return True

    def crash_before_storing(self, victim, alive, seconds, stores=False):
        def restart_later():
            self.fired["crash before sending" if stores else "crash before storing"] += 1
            self.cluster.clock.after(seconds, self.cluster.start_coordinator)

        self.cluster.crash_at_the_next_write(stores=stores, then=restart_later)
        return False  # It has not fired yet.

    def crash_before_sending(self, victim, alive, seconds):
        return self.crash_before_storing(victim, alive, seconds, stores=True)


class GroupsRun(Run):
    """The same program and faults in a job with groups, which may start without its last ones."""

    def __init__(self, seed):
        super().__init__(seed)
        chance = self.random
        self.group_size, groups = chance.choice([2, 2, 3]), chance.randint(1, 3)
        at_the_start = chance.choice([groups, chance.randint(1, groups)])
        self.num_tasks = groups * self.group_size
        self.declared_tasks = at_the_start * self.group_size
        self.min_tasks = chance.randint(1, at_the_start) * self.group_size

    def sizes(self):
        return super().sizes() | {"num_tasks": self.declared_tasks, "max_tasks": self.num_tasks}

    def step_held(self):
        """Now and then a task is a step behind its mates."""
        behind = self.cluster.clock.now < self.faulty_until and self.random.random() < 0.2
        return max(self.saved - behind, 0)

    def start_later(self, task_id, delay):
        if task_id >= self.declared_tasks and task_id not in self.current:
            delay += self.random.uniform(0, self.faulty_until / 2)
        super().start_later(task_id, delay)


if __name__ == "__main__":
    logging.disable()
    run = (GroupsRun if sys.argv[2:] == ["groups"] else Run)(int(sys.argv[1]))
    found = run.play()
    print(f"{run.num_tasks} tasks (min {run.min_tasks}), {run.steps} steps, {sorted(run.features)}")
    print(f"timeout {run.timeout} ({run.policy}), faults {dict(run.fired)}")
    print(f"{len(run.cluster.relays)} relays, groups of {run.group_size}")
    print(*run.cluster.log, *(f"{name}: {found[name]}" for name in found), sep="\n")
    sys.exit(bool(found))
