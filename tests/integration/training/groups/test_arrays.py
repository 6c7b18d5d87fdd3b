"""States and sums that span a group: their values, what is sent, and what is held."""

import pytest

EVERY_KIND = """
    import asyncio
    from coordsvc_client.jax._mesh.links import Link

    sent, send_some = [0], Link.send_some

    def counted(link, data):
        sent[0] += (count := send_some(link, data))
        return count

    Link.send_some = counted
    LARGE = np.arange(1 << 18, dtype=np.float32).reshape(512, 512)

    def first_state():
        grid = jax.make_mesh((2, 2), ("a", "b"))
        offset = LARGE * (TASK < 2)  # The second group must copy the first's.
        return {
            "rows": spread(offset, "x"),
            "columns": spread(offset, None, "x"),
            "replicated": spread(offset),
            "by device": jax.device_put(offset, jax.NamedSharding(grid, jax.P("b"))),
            "indivisible": spread(offset[:511, :511]),
            "fp8": spread(offset[:8, :3].astype(jnp.float8_e4m3fn) * 0, "x"),
            "keys": jax.jit(lambda: jax.random.split(jax.random.key(TASK // 2), 4),
                            out_shardings=zeros().sharding)(),
            "weak": jax.jit(lambda: 1.5, out_shardings=spread(LARGE).sharding)(),
            "empty": spread(np.zeros((0, 4)), None, "x"),
            "local": jnp.int32(TASK // 2),
            "python": TASK // 2,
        }

    SUMMED = ("rows", "columns", "replicated", "by device")
    one_more = jax.jit(lambda each: each + 1)

    async def step_fn(state, step):
        assert (step.members, step.rank, step.group_rank) == ((0, 2), TASK // 2, TASK % 2)
        assert step.shards(2) == range(step.rank, step.rank + 1)
        assert state["weak"].weak_type
        before = sent[0]
        totals = await step.sum({name: state[name] for name in SUMMED})
        share = len(SUMMED) * LARGE.nbytes / 2
        if step.index:
            assert share < sent[0] - before < 1.01 * share
        else:  # With the link's trial, and the first group's copy of its state.
            assert sent[0] < 1.05 * (share + (TASK < 2) * (share + LARGE.nbytes))
        assert all(totals[name].sharding == state[name].sharding for name in SUMMED)
        rest = await step.mean([state["indivisible"], zeros() == 0, step.rank, np.float64(2)])
        assert (whole(rest[1]).tolist(), *rest[2:]) == ([1] * 8, 0.5, 2)
        await step.commit()
        counts = {name: state[name] + 1 for name in ("local", "python")}
        return state | totals | counts | {"indivisible": one_more(rest[0])}

    def check(state):
        for name in SUMMED:
            assert (whole(state[name]) == 8 * LARGE).all(), name
        assert (whole(state["indivisible"]) == LARGE[:511, :511] + 3).all()
        keys = jax.random.key_data(jax.random.split(jax.random.key(0), 4))
        assert (whole(jax.random.key_data(state["keys"])) == keys).all()
        assert (state["local"], state["python"], state["weak"].weak_type) == (3, 3, True)

    async def main():
        saves = Checkpoints(os.environ["SAVES"])
        async with connect() as client, distributed(client, "gloo"):
            assert (jax.process_count(), jax.device_count()) == (2, 4)
            options = {"checkpoints": saves, "verify_every": 1, "on_divergence": "fail"}
            check(await train(client, first_state(), step_fn, 3, **options))
            otherwise = {"rows": spread(LARGE, None, "x"), "replicated": spread(LARGE, "x")}
            check(saves.restore(first_state() | otherwise)[0])
            print("all is well")

    asyncio.run(main())
"""


def test_every_kind_of_leaf_is_summed_copied_saved_and_restored(start, serve, tmp_path):
    for each in start(serve(), EVERY_KIND, size=4, SAVES=str(tmp_path)):
        assert "all is well" in each.succeeds()


HOLDS_ONLY_ITS_SHARDS = """
    import tracemalloc
    from coordsvc_client.jax._checkpoint.format.reading import Copy

    SHAPE, MIB = (8192, 4096), 1 << 20
    files, read_file = [], Copy.read_file
    Copy.read_file = lambda copy, name: files.append(len(data := read_file(copy, name))) or data

    def filled(value):
        by_columns = zeros().sharding.update(spec=jax.P(None, "x"))
        return jnp.full(SHAPE, value, "float32", device=by_columns)

    def peak_of(work):
        'What NumPy and Python hold, in parts of the state. A whole leaf on the host would be 1.'
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        return work(), (tracemalloc.get_traced_memory()[1] - before) / (128 * MIB)

    with connect_sync() as client, distributed(client, "gloo"):
        tracemalloc.start()
        saves, peaks = Checkpoints(os.environ["SAVES"]), {}

        def step_fn(state, step):
            peaks["copy"] = tracemalloc.get_traced_memory()[1] / (128 * MIB)
            total, peaks["sum"] = peak_of(lambda: step.sum(state))
            return jax.block_until_ready(total + 1)

        final = train_sync(client, filled(client.group + 1), step_fn, 1)
        del final
        print(peaks)
        assert max(peaks.values()) < 0.6

        with connect_sync(job=f"saving {client.group}", task_id=TASK % 2, num_tasks=2) as own:
            state, saves = filled(7), Checkpoints(os.environ["SAVES"] + f"/{client.group}")
            _, peak = peak_of(lambda: train_sync(own, state, lambda x, _: x, 1, checkpoints=saves))
        print(peak)
        assert 0.5 <= peak < 0.9
        files.clear()
        (restored, _), peak = peak_of(lambda: saves.restore(state))
        print(peak, files)
        assert (restored.min(), restored.max(), sum(files)) == (7, 7, 64 * MIB)
        assert peak < 0.9
"""


@pytest.mark.slow
def test_no_process_holds_or_reads_more_than_its_shards(start, serve, tmp_path):
    for each in start(serve(), HOLDS_ONLY_ITS_SHARDS, size=4, SAVES=str(tmp_path)):
        each.succeeds()


QUEUED_SUMS = """
    import asyncio

    async def main():
        async with connect() as client, distributed(client, "gloo"):
            tries = []

            async def step_fn(state, step):
                tries.append(step.index)
                if client.group == 1 and tries.count(step.index) == 1:
                    raise StepAborted("in the whole group")
                ones = zeros() + 1
                return state + sum(await asyncio.gather(*(step.sum(ones) for _ in range(3))))

            assert whole(await train(client, zeros(), step_fn, 10)).tolist() == [60] * 8
            assert tries == sorted([*range(10)] * 2)

    asyncio.run(main())
"""


@pytest.mark.slow
def test_sums_that_are_queued_behind_an_aborted_one(start, serve):
    for each in start(serve(), QUEUED_SUMS, size=4):
        each.succeeds()


HEALS = """
    with connect_sync() as client, distributed(client, "gloo"):
        def step_fn(state, step):
            wrong = (TASK, step.index) == (3, 1)  # In one process's shards alone.
            return counting(state, step) + spread(np.full(8, wrong, np.int32), "x")

        final = train_sync(client, zeros(), step_fn, 200, verify_every=1, on_divergence="heal")
        assert whole(final).tolist() == [1200] * 8
"""


@pytest.mark.slow
def test_a_group_is_healed_as_a_whole(start, serve):
    *_, first, second = workers = start(coordinator := serve(), HEALS, size=4)
    for each in workers:
        each.succeeds()
    assert "the state of task 2 differs from that of task 0" in first.err
    assert "differs" not in second.err
    assert "tasks 2-3 rejoined" in coordinator.process.err
