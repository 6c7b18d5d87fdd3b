"""Seeded runs of `train_diloco`: its real machines, driver and saver, on the real core and client.

To replay a seed and read both logs: python -m tests.simulation.diloco.runs SEED [KIND]
"""

import json
import logging
import sys
from collections import Counter, defaultdict

from coordsvc.chaos.record.history import ENDED, PEER_WAIT, Operation
from coordsvc_client.jax._diloco.driver import WindowDriver
from coordsvc_client.jax._diloco.options import DilocoOptions
from coordsvc_client.jax._lockstep import events as on
from tests.simulation.diloco.plane import WindowPlane
from tests.simulation.training.run import TRAINING_FAULTS, BadLinksRun, TrainingRun

FAULTS = tuple(each for each in TRAINING_FAULTS if each != "fail after commit")
STEP_SECONDS = 0.3


class MixedRun(TrainingRun):
    """Every kind of fault, for a while."""

    join = "background"

    def __init__(self, seed):
        super().__init__(seed)
        chance = self.random
        self.window, self.fragments = chance.choice([1, 3, 8]), chance.randint(1, 3)
        self.delay, self.pace = chance.randrange(self.window), chance.choice(["equal", "adaptive"])
        self.steps = chance.randint(4, 12) * self.window
        self.faulty_until = chance.uniform(1, 2) * (self.steps * STEP_SECONDS + 4)
        self.kinds = [each for each in self.kinds if each in FAULTS] or ["kill"]
        self.save_every = chance.choice([None, 1, 10])
        self.compile_seconds = chance.choice([0.0, 1.0, 3.0])
        self.slowness = defaultdict(lambda: chance.choice([1, 1, 1, 3]))
        self.states = {}
        """By round."""
        self.expected_next = {}
        """By worker: the inner step that it is at, for as long as it has stayed a member."""
        self.own_work = {}
        """By worker and fragment, the batches that it must not lose."""

    def options(self):
        common = super().options()
        own = {"steps": self.steps, "on_divergence": "warn", "verify_every": 2 * self.window}
        return DilocoOptions(
            **vars(common) | own,
            sync_every=self.window * self.fragments,
            fragments=self.fragments,
            delay=self.delay,
            pace=self.pace,
        )

    def new_driver(self, worker, client, options, executor, saver):
        plane = WindowPlane(worker, self.network, self, options, executor)
        driver = WindowDriver(client, options, executor, plane, saver)
        tell = driver._tell

        def telling(event):
            is_admitted = isinstance(event, on.RoundBegan) and worker.task_id not in event.sources
            if is_admitted or isinstance(event, on.Restored | on.FeedCopied):
                self.expected_next.pop(worker, None)
                self.own_work.pop(worker, None)
            return tell(event)

        driver._tell = telling
        return driver

    def on_stage(self, plane, stage, source):
        self.fired[stage] += 1

    def on_attempt(self, plane):
        self.attempts.append(rnd := plane.round)
        if self.states.setdefault(rnd.number, plane.state) != plane.state:
            self.problems.append(f"the members of round {rnd.number} hold different models")
        self.fired["a window goes on"] += self.expected_next.get(plane.worker, 0) > rnd.step

    def on_inner_step(self, plane, move):
        """Returns how long it takes."""
        worker, start = plane.worker, plane.round.step
        due = self.expected_next.get(worker)
        if not max(due or 0, start) <= move.index < start + self.window:
            self.problems.append(f"task {plane.task_id} repeats inner step {move.index}")
        self.check_no_skip(worker, move.index)
        self.fired["a step is skipped"] += move.index > max(due or 0, start)
        self.expected_next[worker] = move.index + 1
        work = self.own_work.setdefault(worker, defaultdict(list))
        for fragment in range(self.fragments):
            work[fragment].append(move.batch)
        return STEP_SECONDS * self.slowness[plane.task_id] * self.random.uniform(0.9, 1.1)

    def on_delta(self, plane, move, batches):
        done = tuple(self.own_work.get(plane.worker, {}).get(move.fragment, ()))
        if batches != done:
            self.problems.append(f"task {plane.task_id}'s delta has {batches}, and it ran {done}")
        if move.weight != len(batches):
            self.problems.append(f"a delta of {len(batches)} steps has the weight {move.weight}")

    def on_wait(self, plane, seconds):
        pass

    def on_adoption(self, plane):
        self.check_no_skip(plane.worker, plane.state.step)
        if work := self.own_work.get(plane.worker):
            self.expected_next[plane.worker] = plane.state.step
            work[plane.options.fragment_at(plane.round.step)].clear()
            work["windows"].append(plane.round.step)
        self.check(plane.state.tree())

    def may_skip(self, worker):
        return self.pace == "adaptive" or not self.own_work[worker]["windows"]

    def check_no_skip(self, worker, reached):
        if (due := self.expected_next.get(worker, reached)) < reached and not self.may_skip(worker):
            self.problems.append(f"task {worker.task_id} skips inner step {due}")

    def check(self, model):
        for batches in json.loads(model)[0]:
            if twice := [x for x, count in Counter(batches).items() if count > 1]:
                self.problems.append(f"batch {twice[0]} has entered the model twice")

    def check_the_program(self):
        # What a real worker's tracer would have recorded.
        wait = Operation(0, 1, "other", 0.0, 0.0, ENDED, PEER_WAIT + "window's average")
        self.cluster.history.operations.append(wait)
        if not self.finals:
            self.problems.append("nobody returned")
        if len(set(self.finals)) > 1:
            self.problems.append("members returned different models")
        for _, model in self.storage.ever_saved:
            self.check(model)


class NoFaultsRun(MixedRun):
    def __init__(self, seed):
        super().__init__(seed)
        self.fault_count, self.min_tasks, self.pace = 0, self.num_tasks, "equal"
        self.step_timeout = 15.0

    def on_inner_step(self, plane, move):
        if move.batch != move.index * self.num_tasks + plane.round.rank:
            self.problems.append(f"step {move.index} has the batch {move.batch}")
        self.fired["inner step"] += 1
        return super().on_inner_step(plane, move)

    def check_the_program(self):
        super().check_the_program()
        if self.fired["inner step"] != self.steps * self.num_tasks:
            self.problems.append(f"{self.fired['inner step']} inner steps were run")


class _Timed(MixedRun):
    """Windows are long beside a round trip, and the average has time enough."""

    longest_wait = 1.0

    def __init__(self, seed):
        super().__init__(seed)
        self.num_tasks, self.min_tasks = self.random.randint(3, 5), 1
        self.window, self.delay, self.steps = 20, self.random.choice([3, 8]), 160
        self.fault_count, self.step_timeout, self.save_every = 0, 60.0, None
        self.slowness = defaultdict(lambda: 1)

    def on_wait(self, plane, seconds):
        is_usual = self.slowness[plane.task_id] == 1 and self.own_work.get(plane.worker)
        if is_usual and is_usual["windows"][1:] and seconds > self.longest_wait:
            self.problems.append(f"task {plane.task_id} waited for {seconds:.1f} s")


class SlowMemberRun(_Timed):
    def __init__(self, seed):
        super().__init__(seed)
        self.min_tasks, self.pace = self.num_tasks, "adaptive"
        self.slowness[self.random.randrange(self.num_tasks)] = 3


class SharedPauseRun(_Timed):
    """At adaptive pace, all members evaluate in every other window, and none is the slower."""

    longest_wait = 1000

    def __init__(self, seed):
        super().__init__(seed)
        self.min_tasks, self.pace = self.num_tasks, "adaptive"

    def on_inner_step(self, plane, move):
        super().on_inner_step(plane, move)
        self.fired["pause of all"] += (pauses := move.index % 40 == 25)
        return STEP_SECONDS + 5 * pauses

    def may_skip(self, worker):
        return False


class LateMemberRun(_Timed):
    """At equal pace, a member's windows outlast `step_timeout`, and none of its steps does."""

    max_retries, longest_wait = 2, 1000

    def __init__(self, seed):
        super().__init__(seed)
        self.min_tasks, self.pace, self.step_timeout, self.steps = 2, "equal", 5.0, 80
        self.delay = self.random.choice([0, 2])  # The others wait for these steps at the vote.
        self.slowness[self.random.randrange(self.num_tasks)] = 5

    def check_the_program(self):
        super().check_the_program()
        if any(each.departed for each in self.attempts):
            self.problems.append("a member was excluded")


class RejoinRun(_Timed):
    """A worker is killed, and takes most of a window to compile, and another to replay."""

    def __init__(self, seed):
        super().__init__(seed)
        self.min_tasks, self.compile_seconds = self.num_tasks - 1, 5.0
        self.kill_at = self.random.randrange(45, 70)

    def on_inner_step(self, plane, move):
        if self.kill_at and move.index >= self.kill_at:
            self.kill_at, self.fired["kill"] = None, 1
            self.cluster.clock.after(0, lambda: self.end(plane.worker, restart=True))
        return super().on_inner_step(plane, move)

    def on_stage(self, plane, stage, source):
        super().on_stage(plane, stage, source)
        plane.replay_seconds = 2.0
        if stage == "blocking copy" and plane.round.step:
            self.problems.append("a joiner took a blocking copy")

    def check_the_program(self):
        super().check_the_program()
        if len(self.attempts[-1].members) < self.num_tasks:
            self.problems.append("the joiner never got in")


class ManyDeathsRun(_Timed):
    """One window outlasts more deaths than `max_retries`."""

    max_retries, longest_wait = 2, 1000

    def __init__(self, seed):
        super().__init__(seed)
        self.num_tasks, self.window, self.steps, self.compile_seconds = 5, 100, 200, 0.0
        self.pace, self.kills_at = "equal", [180, 165, 150, 135, 120]

    def on_inner_step(self, plane, move):
        if plane.task_id == 0 and self.kills_at and move.index >= self.kills_at[-1]:
            victim = self.current[1 + len(self.kills_at) % 4]
            self.kills_at.pop()
            self.fired["kill"] += 1
            self.cluster.clock.after(0, lambda: self.end(victim, restart=True))
        return super().on_inner_step(plane, move)


class DilocoBadLinksRun(MixedRun, BadLinksRun):
    """Some links fail for good. The rest must finish, within the default of retries."""


class PreemptionsRun(MixedRun):
    """A window is far longer than a notice. With checkpoints, no committed one may be lost."""

    max_retries = 20

    def __init__(self, seed):
        super().__init__(seed)
        self.kinds, self.save_every, self.step_timeout = ["preempt", "preempt all"], 1000, 200.0
        self.window, self.steps, self.faulty_until = 150, 450, 120.0
        self.slowness = defaultdict(lambda: 1)

    def preempt(self, victim, alive, seconds):
        super().preempt(victim, alive, seconds)
        self.cluster.clock.after(30, lambda: victim.alive and self.end(victim, restart=True))

    def check_the_program(self):
        super().check_the_program()
        steps = list({each.number: each.step for each in self.attempts}.values())
        if steps != sorted(steps):
            self.problems.append(f"a preemption lost a window: {steps}")


KINDS = {
    "mixed": MixedRun,
    "no-faults": NoFaultsRun,
    "slow-member": SlowMemberRun,
    "shared-pause": SharedPauseRun,
    "late-member": LateMemberRun,
    "rejoin": RejoinRun,
    "many-deaths": ManyDeathsRun,
    "bad-links": DilocoBadLinksRun,
    "preemptions": PreemptionsRun,
}

if __name__ == "__main__":
    run = KINDS[(*sys.argv[2:], "mixed")[0]](int(sys.argv[1]))
    logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO)
    found = run.play()
    print(f"{run.num_tasks} tasks (min {run.min_tasks}), {run.options()}")
    print(f"faults {dict(run.fired)}, on links {run.network.faults}")
    print(*(f"{each.time:8.2f} {each.message}" for each in run.cluster.history.events), sep="\n")
    print(*(f"{name}: {found[name]}" for name in found), sep="\n")
    sys.exit(bool(found))
