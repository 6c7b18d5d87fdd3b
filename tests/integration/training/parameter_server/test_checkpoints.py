"""Checkpoints that each server writes its part of."""

import asyncio
import shutil
import uuid

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from coordsvc_client import InvalidRequest, Preempted
from coordsvc_client.jax import CheckpointError, Checkpoints, Table
from coordsvc_client.jax._checkpoint.store import joint
from coordsvc_client.jax._parameter_server.arrays.archive import Archive
from coordsvc_client.jax._parameter_server.protocol import placement
from coordsvc_client.jax._parameter_server.worker import Primaries
from tests.integration.training.checkpoints.support import Bucket, flip, save
from tests.integration.training.parameter_server.support import (
    count_index,
    counters,
    saved,
    violations,
)
from tests.integration.training.team import until
from tests.support.harness import eventually
from tests.support.marks import slow

WIDTH = 30


async def count(tasks, steps, checkpoints, ran=None):
    def grad_fn(params, step):
        if ran is not None:
            ran.append(step.index)
        return count_index(params, step)

    params, options = counters(WIDTH)
    return await tasks.run(
        params, grad_fn, steps, round_steps=4, checkpoints=checkpoints, **options
    )


@pytest.mark.parametrize("place", ["a disk", "a URL", "uploads", *slow("uploads alone")])
async def test_saves_come_at_the_first_round_s_end_at_which_they_are_due(job, tmp_path, place):
    directory = f"memory://{uuid.uuid4()}" if place == "a URL" else tmp_path / "run"
    hooks = Bucket(tmp_path / "bucket").hooks() if "uploads" in place else {}
    hooks = {"upload_fn": hooks["upload_fn"]} if place == "uploads alone" else hooks
    checkpoints, ran = Checkpoints(directory, every=5, keep=3, **hooks), []
    await count(job(2, 2), 18, checkpoints)
    assert checkpoints.all_steps() == [12, 16, 18]
    assert violations(*saved(checkpoints, WIDTH, 12)) == []
    await count(job(3, 1), 21, checkpoints, ran)
    assert ran == [18, 19, 20]
    assert violations(*saved(checkpoints, WIDTH)) == []
    assert not list(tmp_path.glob("run/drafts/*"))


@pytest.mark.parametrize("servers", [(2, 3, 1), *slow((1, 4, 2))])
async def test_another_number_of_servers_goes_on_to_the_same_state(
    job, tmp_path, monkeypatch, servers
):
    async def grad_fn(params, step):
        ids = jax.random.randint(step.key(), [20], 0, 101)
        step.push_rows("t", ids, (await step.lookup("t", ids) + 1).astype("bfloat16"))
        return jax.tree.map(np.cos, params)

    async def final(directory, plan):
        for each, steps in plan:
            saving = Checkpoints(directory)
            await job(each, 1).run(params, grad_fn, steps, checkpoints=saving, **options)
        saving.export(directory / "export")
        with ocp.CheckpointManager(directory / "export") as manager:
            return manager.restore(9, args=ocp.args.StandardRestore())

    monkeypatch.setattr(placement, "_BLOCK_BYTES", 50)
    params = {"w": np.arange(3, dtype="f"), "b": np.float32(1)}
    options = {"optimizer": optax.adam(0.1), "tables": {"t": Table(101, 3, dtype="bfloat16")}}
    whole = await final(tmp_path / "whole", [(2, 9)])
    assert whole["tables"]["t"].shape == whole["table_optimizers"]["t"][0]["mu"].shape == (101, 3)
    parts = await final(tmp_path / "parts", zip(servers, (3, 6, 9), strict=True))
    assert parts.pop("updates") == whole.pop("updates")
    # Each placement compiles to another program, which may round otherwise.
    jax.tree.map(lambda x, y: np.testing.assert_allclose(*np.float32([x, y]), 1e-5), parts, whole)


async def test_an_index_that_only_some_shards_had_is_finished_by_other_servers(
    job, tmp_path, monkeypatch
):
    """Twice over, the worker reaches one shard, and then all are preempted."""

    async def half_push(primaries, index, versions, gradients):
        if index != 5:
            return await push(primaries, index, versions, gradients)
        ask = primaries._ask
        primaries._ask = lambda requests, *kinds: ask({shard: requests[shard]}, *kinds)
        await push(primaries, index, versions, gradients)
        for client in tasks.clients.values():
            client.notify_preemption()
        raise ZeroDivisionError

    (params, options), push = counters(WIDTH), Primaries.push
    options["optimizer"] = optax.chain(optax.scale_by_schedule(lambda _: 1), options["optimizer"])
    options["checkpoints"] = checkpoints = Checkpoints(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Primaries, "push", half_push)
        for servers, shard in ((2, 0), (3, 2)):  # noqa: B007
            shutil.rmtree(tmp_path / "drafts", ignore_errors=True)
            started = (tasks := job(servers, 1)).start_all(params, count_index, 9, **options)
            ends = await asyncio.gather(*started, return_exceptions=True)
            assert [type(each) for each in ends] == [*[Preempted] * servers, ZeroDivisionError]
            step, ragged, _ = saved(checkpoints, WIDTH)
            assert (step, {each[5].item() for each in ragged.values()}) == (5, {0, 1})
    await job(2, 1).run(params, count_index, 9, **options)
    assert violations(*saved(checkpoints, WIDTH)) == []
    like = {"optimizer": options["optimizer"].init(params)}
    assert checkpoints.restore(like)[0]["optimizer"][0].count == 9


async def test_damage_leads_to_the_checkpoint_before_and_never_to_the_start(job, tmp_path, caplog):
    checkpoints, ran = Checkpoints(tmp_path, every=4, keep=2), []
    await count(job(2, 1), 8, checkpoints)
    flip(next(tmp_path.glob("step-8/*/arrays/tables.rows/c.1.0")))
    [result, *_] = await count(job(2, 1), 9, checkpoints, ran)
    assert (ran[0], violations(9, result)) == (4, [])
    assert "the checkpoint of step 8 cannot be used" in caplog.text
    for chunk in tmp_path.glob("step-*/*/arrays/params.a/c.0"):
        flip(chunk)
    params, options = counters(WIDTH)
    for task in job(2, 1).start_all(params, count_index, 9, checkpoints=checkpoints, **options):
        with pytest.raises(CheckpointError, match="There is no earlier one"):
            await task


async def test_servers_that_do_not_share_the_directory_are_told_before_any_step(
    job, tmp_path, monkeypatch
):
    monkeypatch.setattr(joint, "_TIME_TO_APPEAR", 0)
    (params, options), tasks = counters(1), job(2, 1)
    places = [Checkpoints(tmp_path / str(each)) for each in range(3)]
    for task in [
        tasks.start(x, params, print, 1, checkpoints=places[x], **options) for x in range(3)
    ]:
        with pytest.raises(CheckpointError, match="that save together do not all see the same"):
            await task


async def test_a_checkpoint_of_train_is_refused(job, tmp_path):
    save(Checkpoints(tmp_path), 1)
    with pytest.raises(InvalidRequest, match="the checkpoint of step 1 has the leaf 'root'"):
        await count(job(1, 1), 2, Checkpoints(tmp_path))


async def test_a_run_starts_from_a_manager_s_parameters_and_tables(job, tmp_path):
    await count(job(1, 1), 6, earlier := Checkpoints(tmp_path / "earlier"))
    earlier.export(tmp_path / "manager")
    checkpoints, ran = Checkpoints(tmp_path / "run", initial=tmp_path / "manager"), []
    await count(job(2, 1), 8, checkpoints, ran)
    assert (ran, violations(*saved(checkpoints, WIDTH))) == ([6, 7], [])


async def test_a_notice_cuts_on_round_short_and_the_job_that_resumes_runs_it_again(job, tmp_path):
    async def on_round(params, view):
        seen.append(view.step)
        if len(seen) == 1:
            for client in tasks.clients.values():
                client.notify_preemption()
            await until(checkpoints.all_steps)

    (params, options), tasks, seen = counters(8), job(2, 1), []
    checkpoints = Checkpoints(tmp_path)
    options |= {"on_round": on_round, "round_steps": 4, "checkpoints": checkpoints}
    for task in tasks.start_all(params, count_index, 8, **options):
        with pytest.raises(Preempted):
            await task
    assert checkpoints.all_steps() == [4]
    await job(1, 1).run(params, count_index, 8, **options)
    assert seen == [4, 4, 8]


async def test_a_preempted_server_saves_alone_if_the_other_writer_is_lost(
    job, tmp_path, monkeypatch
):
    def write_part(archive, name, step, shards, write=Archive.write_part):
        if list(shards) == [1]:
            loop.call_soon_threadsafe(started[1].cancel)
            eventually(started[1].done)
        return write(archive, name, step, shards)

    async def grad_fn(params, step):
        if step.index == 3:
            tasks.clients[0].notify_preemption()
            await until(started[0].done)
        return count_index(params, step)

    monkeypatch.setattr(Archive, "write_part", write_part)
    (params, options), tasks, loop = counters(WIDTH), job(2, 1), asyncio.get_running_loop()
    started = tasks.start_all(params, grad_fn, 9, checkpoints=Checkpoints(tmp_path), **options)
    with pytest.raises(Preempted):
        await started[0]
    assert started[1].cancelled()
    step, *state = saved(Checkpoints(tmp_path), WIDTH)
    assert (step, violations(3, *state)) == (3, [])


async def test_tasks_that_all_fail_after_the_end_get_the_parameters_again(job, tmp_path):
    async def and_then_fail(client, *arguments, **options):
        await train(client, *arguments, **options)
        raise ZeroDivisionError

    tasks = job(2, 1)
    train, tasks.train = tasks.train, and_then_fail
    params, options = counters(2)
    options["checkpoints"] = Checkpoints(tmp_path)
    for task in tasks.start_all(params, count_index, 2, **options):
        with pytest.raises(ZeroDivisionError):
            await task
    tasks.train = train
    assert [violations(2, x) for x in await tasks.run(params, print, 2, **options)] == [[]] * 3
