"""Deaths, joins, slow members and bad links, with the workers in this process."""

import asyncio
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from coordsvc_client import Preempted
from coordsvc_client.jax import Checkpoints
from coordsvc_client.jax._diloco import driver
from coordsvc_client.jax._diloco.plane import WindowPlane
from tests.integration.training.diloco.support import (
    Program,
    by_the_rule,
    descend,
    distance,
    first_params,
    first_state,
    start_all,
)
from tests.integration.training.team import bits, task_of, until


async def kill(worker):
    worker.cancel()
    await asyncio.wait([worker])


@pytest.mark.parametrize("index", [4, 6, 7], ids=["at the start", "in the average", "after it"])
async def test_a_death_costs_the_survivors_no_inner_step(team, index):
    """The victim's work in that window is lost whole, even if its delta had been averaged."""
    program, rule = Program(), {"sync_every": 4, "delay": 2, "alpha": 0.2}
    last_words = program.hold(2, index)
    *survivors, victim = start_all(team(3, min_tasks=2), program, 8, **rule)
    await last_words.reached.wait()
    await until(lambda: len(program.calls[0]) == len(program.calls[1]) == 8)
    await kill(victim)
    first, second = await asyncio.gather(*survivors)
    assert program.indices(0) == program.indices(1) == [*range(8)]
    assert bits(first) == bits(second)
    expected = by_the_rule(3, 8, **rule, absent=lambda task, at: task == 2 and at >= 4)
    assert distance(first, expected) < 1e-5 < distance(first, by_the_rule(3, 8, **rule))


async def test_survivors_go_on_from_the_middle_of_a_window(team):
    program = Program()
    holds = [program.hold(task, 5) for task in range(3)]
    job = team(3, min_tasks=2)

    async def inner_fn(params, velocity, step):
        await asyncio.sleep(0.1 * (step.world_size == 3 and step.index > 5))  # For the news.
        return await program(params, velocity, step)

    *survivors, victim = start_all(job, inner_fn, 200, sync_every=200)
    await asyncio.gather(*(each.reached.wait() for each in holds))
    await kill(victim)
    for each in holds:
        each.release()
    await asyncio.gather(*survivors)
    assert program.calls[1][5].members == (0, 1, 2)
    assert program.calls[1][-1] == (199, 199 * 3 + 1, (0, 1))
    assert program.indices(1) == [*range(200)]


class Tally:
    """A step adds one to the parameter of its batch, and 1 to a count in the local state."""

    BATCHES = 4096

    def __init__(self):
        self.program = Program(self._step)
        self.counts = {}
        """The first that each task saw."""
        self.seconds = dict.fromkeys(range(4), 0.02)

    @classmethod
    def state(cls):
        return {x: jnp.zeros(cls.BATCHES) for x in "ab"}, jnp.int32(0)

    async def __call__(self, params, count, step):
        if not step.replaying:
            self.counts.setdefault(task_of(step), int(count))
            await asyncio.sleep(self.seconds[task_of(step)])
        return await self.program(params, count, step)

    @staticmethod
    def _step(params, count, step):
        return _add_one(params, count, step.batch_index)


@jax.jit(donate_argnums=(0, 1))
def _add_one(params, count, batch):
    return jax.tree.map(lambda x: x.at[batch].add(1), params), count + 1


async def test_a_joiner_compiles_copies_and_replays_while_the_others_train(team, caplog):
    caplog.set_level(logging.INFO, "coordsvc_client.jax")
    tally, job = Tally(), team(2, max_tasks=3)
    program, may_compile = tally.program, asyncio.Event()
    options = {"sync_every": 10, "fragments": 2, "delay": 1, "compress": "int8"}

    async def inner_fn(params, count, step):
        if step.replaying:
            await may_compile.wait()
        elif step.index > 100 and len(program.calls[2]) < 10:
            await asyncio.sleep(0.5)  # Or a busy machine might let the job end first.
        return await tally(params, count, step)

    workers = [job.start(each, Tally.state(), inner_fn, 200, **options) for each in range(2)]
    await until(lambda: len(program.calls[0]) > 12)
    workers.append(job.start(2, Tally.state(), inner_fn, 200, **options))

    async def is_compiling():
        joiner = (await job.status()).tasks.get(2)
        return joiner and joiner.joining == "compiling"

    await until(is_compiling)
    goal = len(program.calls[0]) + 20
    await until(lambda: len(program.calls[0]) > goal)
    may_compile.set()
    await until(lambda: len(program.calls[2]) >= 10)
    tally.seconds = dict.fromkeys(range(3), 0)
    first, *others = await asyncio.gather(*workers)
    assert all(bits(each) == bits(first) for each in others)
    assert program.rehearsals == [2, 2]
    assert program.indices(0) == program.indices(1) == [*range(200)]
    assert len(set(program.batches())) == len(program.batches())
    assert 12 <= tally.counts[2] < program.indices(2)[0]  # It has a member's local state.
    assert "blocking copy" not in caplog.text
    assert "differ" not in caplog.text


async def test_a_slow_member_runs_fewer_steps_and_weighs_less(team):
    """Every batch of a window then has the same share in the model, but for its member's weight."""
    tally, outer = Tally(), optax.sgd(1.0)
    tally.seconds[1] = 0.1
    options = {"sync_every": 10, "pace": "adaptive", "outer_optimizer": outer}
    fast, slow = await asyncio.gather(*start_all(team(2), tally, 30, Tally.state, **options))
    assert bits(fast) == bits(slow)
    expected = np.zeros(Tally.BATCHES)
    for window in range(3):
        calls = tally.program.calls.values()
        runs = [[x.batch for x in each if x.index // 10 == window] for each in calls]
        for batches in runs:
            expected[batches] += len(batches) / sum(map(len, runs))
    assert len(tally.program.calls[1]) < len(tally.program.calls[0])
    np.testing.assert_allclose(fast["a"], expected, atol=1e-6)


async def test_a_broken_link_costs_only_the_average(team, network):
    def state():
        return jnp.zeros(200_000), ()

    def inner_fn(params, local_state, step):
        return params - step.batch_index, local_state

    program, outer = Program(inner_fn), optax.sgd(1.0)
    network.resets = lambda *ends: ends == (0, 1) and not network.fired
    options = {"sync_every": 4, "delay": 1, "outer_optimizer": outer}
    finals = await asyncio.gather(*start_all(team(3), program, 4, state, **options))
    assert network.fired
    assert all(program.indices(each) == [*range(4)] for each in range(3))
    np.testing.assert_allclose(finals, -sum(range(9)) / 3)


async def test_a_retried_average_does_not_carry_its_rounding_twice(team, monkeypatch):
    options = {"sync_every": 2, "compress": "int8"}
    [expected, _] = await asyncio.gather(*start_all(team(2), descend, 8, **options))
    await_average, failed = WindowPlane.await_average, []

    async def failing_once(plane, move):
        is_done = await await_average(plane, move)
        if is_done and plane.round.step == 2 and plane.round.rank and not failed:
            failed.append(plane.round)
            plane._averaging._reason = "the test says so"
            return False
        return is_done

    monkeypatch.setattr(WindowPlane, "await_average", failing_once)
    [final, _] = await asyncio.gather(*start_all(team(2), descend, 8, **options))
    assert failed
    assert bits(final) == bits(expected)


async def test_a_notice_cuts_a_window_short_and_the_state_is_saved(team, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "_SECONDS_AFTER_A_NOTICE", 0.05)
    checkpoints, job = Checkpoints(tmp_path, every=10**6), team(1)
    reached = asyncio.Event()

    async def inner_fn(params, velocity, step):
        if step.index >= 300:
            reached.set()
            await asyncio.sleep(0.2)
        return descend(params, velocity, step)

    worker = job.start(0, first_state(), inner_fn, 600, sync_every=300, checkpoints=checkpoints)
    await reached.wait()
    job.clients[0].notify_preemption()
    with pytest.raises(Preempted):
        await worker
    saved, step = checkpoints.restore({"params": first_params()})
    assert step == 300
    assert distance(saved["params"], by_the_rule(1, 300, 300)) < 1e-5
