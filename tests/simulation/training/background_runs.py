"""Runs under `join="background"`, which last long enough for a joiner to catch up."""

from collections import Counter
from itertools import pairwise

from tests.simulation.training.run import BadLinksRun, HealingRun, PreemptionsRun, TrainingRun

STAGES = ("call", "copy", "compilation", "replay", "last replay", "comparison")
STRIKES = (
    "kill the source",
    "preempt the source",
    "freeze the source",
    "freeze the joiner",
    "preempt the joiner",
    "kill the members",
    "retry a step",
)


class _Background(TrainingRun):
    join = "background"

    def __init__(self, seed):
        super().__init__(seed)
        self.steps += self.random.randint(10, 30)
        self.faulty_until += self.steps / 2
        self.backlog_limit = self.random.choice([3, 8, 100])
        self.compile_seconds = self.random.choice([0.0, 1.0, 6.0])
        self.blocking_copies = []

    def on_stage(self, plane, stage, source):
        self.fired[stage] += 1
        if stage == "blocking copy" and not plane.round.cold:
            self.blocking_copies.append(plane.round)
        following = [x for x in self.network.planes if x.worker.alive and x.follower]
        self.fired["several join at once"] += len(following) > 1

    def on_step(self, plane):
        super().on_step(plane)
        joiners = [x for x in self.network.planes if x.worker.alive and x.follower]
        self.fired["the job ends meanwhile"] += bool(joiners) and plane.round.step == self.steps - 1


class MixedRun(_Background):
    pass


class BackgroundBadLinksRun(_Background, BadLinksRun):
    pass


class BackgroundHealingRun(_Background, HealingRun):
    pass


class BackgroundPreemptionsRun(_Background, PreemptionsRun):
    pass


class _Rejoining(_Background):
    """Early on, one or two workers are killed, and enough are left."""

    def __init__(self, seed):
        super().__init__(seed)
        self.num_tasks, self.min_tasks = self.random.randint(3, 5), 1
        self.fault_count, self.step_timeout = 0, 15.0
        self.victims = self.random.sample(range(self.num_tasks), self.random.randint(1, 2))
        self._doomed_tasks = list(self.victims)

    def on_step(self, plane):
        super().on_step(plane)
        while plane.round.step and self._doomed_tasks:
            worker = self.current[self._doomed_tasks.pop()]
            self.cluster.clock.after(0, lambda worker=worker: self.end(worker, restart=True))


class StagesRun(_Rejoining):
    """One fault strikes when a joiner is at a chosen stage. The seed goes through every pair."""

    def __init__(self, seed):
        super().__init__(seed)
        self.steps += 20
        self.stage = STAGES[seed % len(STAGES)]
        self.strike = STRIKES[seed // len(STAGES) % len(STRIKES)]

    def on_stage(self, plane, stage, source):
        super().on_stage(plane, stage, source)
        if stage == self.stage and not self.fired[self.strike, stage]:
            self.fired[self.strike, stage] += 1
            self.cluster.clock.after(0, lambda: self._strike(plane.worker, source.worker))

    def _strike(self, joiner, source):
        alive = [each for each in self.current.values() if each.alive]
        members = [each for each in alive if each is not joiner]
        verb, _, whom = self.strike.split()
        others = [each for each in members if each is not source] or [source]
        chosen = {"source": [source], "joiner": [joiner], "members": members, "step": others[:1]}
        act = {"kill": self.kill, "preempt": self.preempt, "freeze": self.pause}
        seconds = self.random.choice([2.0, 30.0])
        for victim in chosen[whom]:
            if victim.alive:
                act.get(verb, self.exclude)(victim, alive, seconds)


class CalmRun(_Rejoining):
    """Nothing else goes wrong, but that a joiner may freeze. No member may wait for it."""

    def __init__(self, seed):
        super().__init__(seed)
        self.steps += 70
        self.backlog_limit = self.random.choice([8, 100])
        self.compile_seconds = 6.0
        self.freezes_at = self.random.choice([None, "call", "copy", "compilation"])
        self.began = {}

    def on_stage(self, plane, stage, source):
        super().on_stage(plane, stage, source)
        if stage == self.freezes_at:
            self.freezes_at = None
            self.fired["freeze the joiner"] += 1
            self.cluster.clock.after(0, lambda: self.pause(plane.worker, (), 12.0))

    def on_step(self, plane):
        super().on_step(plane)
        self.began.setdefault(plane.round.step, self.cluster.clock.now)

    def check_the_program(self):
        super().check_the_program()
        times = list(self.began.values())[3:]
        if (longest := max(b - a for a, b in pairwise(times))) > 4:
            self.problems.append(f"a step took {longest:.1f} s")
        if self.blocking_copies:
            self.problems.append(f"a joiner took a blocking copy in {self.blocking_copies[0]}")
        if len(self.attempts[-1].members) < self.num_tasks:
            self.problems.append("a joiner never got in")


class UnfitRun(_Rejoining):
    """The joiners are too slow ever to gain, or replay wrongly. They must get in all the same."""

    def __init__(self, seed):
        super().__init__(seed)
        self.steps += 130
        self.flaw = ("too slow", "replays wrongly")[seed % 2]
        self.copies = Counter()

    def on_stage(self, plane, stage, source):
        super().on_stage(plane, stage, source)
        if self.flaw == "too slow":
            plane.replay_seconds = 2.5
        if stage == "blocking copy" and not plane.round.cold:
            self.fired[self.flaw] += 1
            self.copies[plane.task_id] += 1

    def replayed(self, plane, weights):
        return weights + (self.flaw == "replays wrongly")

    def check_the_program(self):
        super().check_the_program()
        if self.copies != Counter(self.victims):
            self.problems.append(f"{self.victims} should fall back once, and {self.copies} did")
