"""One seeded run of `train`: its real machine, driver and saver, on the real core and client."""

from coordsvc_client import CoordinationError, JobFinished, Preempted, Superseded
from coordsvc_client.jax import CheckpointError
from coordsvc_client.jax._checkpoint.saver import Saver
from coordsvc_client.jax._data_parallel.driver import StepDriver
from coordsvc_client.jax._lockstep.options import Options
from tests.simulation.run import FAULTS, Run
from tests.simulation.training.host import Executor, Storage
from tests.simulation.training.plane import (
    FailedAfterCommit,
    Network,
    Plane,
    weights_without_faults,
)

MANNERS = ("refuses", "stalls", "loses")
TRAINING_FAULTS = (*FAULTS, "preempt all", "fail a save", "break links", "fail after commit")
_SAVE_TIMEOUT = 20.0


class TrainingRun(Run):
    """Every kind of fault, for a while. The job must end with the weights of a run with none."""

    max_retries = 10**6
    may_give_up_with = "data_host"
    join, backlog_limit, compile_seconds = "blocking", 8, 0.0
    layouts = None

    def __init__(self, seed):
        super().__init__(seed)
        chance = self.random
        self.steps = chance.randint(3, 10)
        self.faulty_until = self.steps * chance.uniform(1, 4)
        self.cluster.relays.clear()
        self.kinds = chance.sample(TRAINING_FAULTS, chance.randint(1, len(TRAINING_FAULTS)))
        self.kinds += ["break links"] * chance.randrange(4)
        self.step_timeout = chance.choice([4.0, 15.0])
        self.save_every = chance.choice([None, 1, 2, 4])
        self.commits = chance.random() < 0.5
        self.open_ended = chance.random() < 0.4
        """Then a member stops the job at its last step."""
        self.verify_every = chance.choice([None, 1, 3, 100])
        self.on_divergence = chance.choice(["warn", "warn", "fail", "heal"])
        self.doomed = set()
        self.stop_recorded_in = None
        self.stop_is_known = False
        self.network, self.storage = Network(), Storage()
        self.finals = []
        self.attempts = []
        """The round of each call of the step function."""

    @property
    def expected(self):
        return weights_without_faults(self.steps)

    async def main(self, worker):
        restart = True
        try:
            async with worker as client:
                self.finals.append((await self.driver(worker, client).run()).tree())
                self.on_return()
            restart = False
        except JobFinished:
            restart = False
        except (Superseded, Preempted, CheckpointError, FailedAfterCommit):
            pass
        except Exception as error:
            if not self.is_expected(error):
                self.problems.append(f"task {worker.task_id}: {error!r}")
                restart = False
        self.end(worker, restart)

    def is_expected(self, error):
        return type(error) is CoordinationError and self.may_give_up_with in str(error)

    def new_driver(self, worker, client, options, executor, saver):
        return StepDriver(client, options, executor, Plane(worker, self.network, self), saver)

    def options(self):
        timeouts = (self.step_timeout, 2 * self.step_timeout)
        steps = None if self.open_ended else self.steps
        checks = (self.verify_every, self.on_divergence, None, self.join, self.layouts)
        return Options(steps, 0, self.save_every, *timeouts, self.max_retries, *checks)

    def driver(self, worker, client):
        options, executor, saver = self.options(), Executor(worker, self.problems), None
        if every := self.save_every:
            saver = Saver(client, self.storage, every, _SAVE_TIMEOUT, executor, options.stride)
        driver = self.new_driver(worker, client, options, executor, saver)
        record_stop = driver._keys.record_stop

        async def recording_stop(step):
            await record_stop(step)
            self.stop_recorded_in = self.stop_recorded_in or (await client.status(brief=True)).round

        driver._keys.record_stop = recording_stop
        return driver

    def on_step(self, plane):
        self.attempts.append(rnd := plane.round)
        if rnd.step >= self.steps:
            self.problems.append(f"task {plane.task_id} trained on past the stop")
        elif plane.state.tree() != self.expected[rnd.step]:
            self.problems.append(f"task {plane.task_id} ran step {rnd.step} on the wrong weights")
        # Once a job has started afresh after its stop, it must get there without being told again.
        self.stop_is_known |= rnd.cold and rnd.number > (self.stop_recorded_in or rnd.number)

    def on_stage(self, plane, stage, source):
        """A joiner has come to a stage of getting the state from that source."""

    def replayed(self, plane, weights):
        return weights

    def stops(self, rnd):
        due = self.open_ended and rnd.step == self.steps - 1 and not self.stop_is_known
        return due and rnd.rank == rnd.number % len(rnd.members)

    def result(self, plane, weights):
        if self.commits and plane.worker in self.doomed:
            self.fired["fail after commit"] += 1
            raise FailedAfterCommit
        return weights

    def is_over(self):
        return not self.running or bool(self.problems)

    def on_return(self):
        if self.save_every and self.steps not in self.storage.complete:
            self.problems.append("train returned without the final checkpoint")

    def check_the_program(self):
        expected = self.expected
        if set(self.finals) != {expected[-1]}:
            self.problems.append(f"the final weights are {self.finals}, not {expected[-1]}")
        for step, weights in self.storage.ever_saved:
            if [weights] != expected[step : step + 1]:
                self.problems.append(f"the checkpoint of step {step} has the wrong weights")

    def preempt_all(self, victim, alive, seconds):
        for each in alive:
            self.preempt(each, alive, seconds)

    def fail_a_save(self, victim, alive, seconds):
        self.storage.doomed_saves.append(lambda: self.fired.update(["fail a save"]))
        return False  # It has not fired yet.

    def fail_after_commit(self, victim, alive, seconds):
        self.doomed.update(self.random.choice([[victim], alive]))
        return False

    def break_links(self, victim, alive, seconds):
        if self.num_tasks == 1:
            return False
        pairs, _ = self.some_links(victim.task_id)
        self.network.faults.append(fault := (self.random.choice(MANNERS), pairs))
        self.cluster.clock.after(3 * seconds, lambda: self.network.faults.remove(fault))
        return True

    def some_links(self, task):
        """Callers and callees, and the fewest tasks without which none of those links is left."""
        others = [each for each in range(self.num_tasks) if each != task]
        peer, side = self.random.choice(others), range(self.random.randint(1, len(others)))
        across = {(a, b) for a in side for b in range(self.num_tasks) if b not in side}
        to, from_ = {(each, task) for each in others}, {(task, each) for each in others}
        return self.random.choice(
            [
                ({(task, peer)}, 1),
                ({(task, peer), (peer, task)}, 1),
                (to, 1),
                (from_, 1),
                (to | from_, 1),
                (across | {(b, a) for a, b in across}, min(len(side), self.num_tasks - len(side))),
            ]
        )


class BadLinksRun(TrainingRun):
    """Some links fail for good. The rest must finish, within `train`'s default of retries."""

    max_retries = 20

    def __init__(self, seed):
        super().__init__(seed)
        self.num_tasks, self.min_tasks = self.random.choice([2, 3, 4, 5, 8, 12]), 1
        self.fault_count, self.steps = 0, self.steps + 3
        pairs, self.fewest = self.some_links(self.random.randrange(self.num_tasks))
        self.manner = self.random.choice(MANNERS)
        if self.manner == "loses" and len({end for pair in pairs for end in pair}) > 2:
            # Pings do not show such loss, so the links are found one by one, each at some cost.
            self.fewest = 2 if self.fewest == 1 else self.num_tasks - 1
        self.began = began = self.random.choice([0, 3 * self.random.random()])
        self.cluster.clock.at(began, lambda: self.network.faults.append((self.manner, pairs)))

    def check_the_program(self):
        super().check_the_program()
        short = [x for x in self.attempts if len(x.members) < self.num_tasks - self.fewest]
        # Links that fail during the first copy may cut off the holders, of which one must stay.
        if short and not (self.began and short[0].step == 0):
            self.problems.append(
                f"a step ran with {len(short[0].members)} of {self.num_tasks} tasks, "
                f"where {self.fewest} had to give way"
            )


class PreemptionsRun(TrainingRun):
    """With checkpoints, notices alone make no step run twice."""

    max_retries = 20

    def __init__(self, seed):
        super().__init__(seed)
        self.kinds, self.save_every = ["preempt", "preempt all"], self.save_every or 100
        self.step_timeout = 15.0

    def check_the_program(self):
        super().check_the_program()
        steps = list({each.number: each.step for each in self.attempts}.values())
        if steps != sorted(steps):
            self.problems.append(f"a preemption lost a step: {steps}")


class HealingRun(TrainingRun):
    """Now and then one member of three or more gets a step wrong. Nothing may come of that."""

    may_give_up_with = "times running"

    def __init__(self, seed):
        super().__init__(seed)
        self.num_tasks, self.min_tasks = self.random.randint(3, 5), self.random.randint(1, 3)
        self.kinds, self.step_timeout = ["miscompute", "miscompute", "preempt", "fail a save"], 15.0
        self.verify_every, self.on_divergence = 1, "heal"
        self.wrong_in = set()

    def miscompute(self, victim, alive, seconds):
        self.doomed.add(victim)
        return False

    def result(self, plane, weights):
        rnd = plane.round
        if plane.worker not in self.doomed or len(rnd.members) < 3 or rnd.number in self.wrong_in:
            return weights
        self.wrong_in.add(rnd.number)
        self.fired["miscompute"] += 1
        if self.random.random() < 0.6:
            self.doomed.remove(plane.worker)
        return weights + 1
