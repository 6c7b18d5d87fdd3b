"""The data plane of one process of a group. It moves only its own pieces of each array."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import jax

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arrays.digests import leaf_digests
from coordsvc_client.jax._arrays.leaves import HostArray
from coordsvc_client.jax._arrays.snapshot import Snapshot, leaf_names
from coordsvc_client.jax._arrays.spanning import Pieces, layout_of, spans
from coordsvc_client.jax._data_parallel.attempt import Attempt
from coordsvc_client.jax._data_parallel.data_plane import DataPlane
from coordsvc_client.jax._data_parallel.groups import agreement
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._group.mates import Mates
from coordsvc_client.jax._lockstep import events as on
from coordsvc_client.jax._lockstep.plane import TakeSnapshot
from coordsvc_client.jax._mesh.departures import News
from coordsvc_client.jax._mesh.links import WaitLimit
from coordsvc_client.jax._mesh.port import Endpoint
from coordsvc_client.jax._mesh.ring import Disagreement, Ring


class _GroupAttempt(Attempt):
    async def reduce(self, tree: Any, *, mean: bool) -> Any:
        values, structure = jax.tree.flatten(tree)
        if not any(map(_is_spanning_array, values)):
            return await super().reduce(tree, mean=mean)
        pieces = Pieces(values, _names_in(structure), divide=True)
        del tree, values
        totals = await super().reduce(pieces.take(), mean=mean)
        return jax.tree.unflatten(structure, pieces.joined(jax.tree.leaves(totals)))


class GroupPlane(DataPlane):
    _attempt = _GroupAttempt

    def __init__(self, *arguments: Any, mates: Mates, background: bool) -> None:
        super().__init__(*arguments, ring=_GroupRing(mates), background=background)
        self._mates = mates
        self._layouts = [*map(layout_of, self.state.values)]
        self._must_compile_digests = False
        self._received: tuple[Pieces, Snapshot] | None = None

    def offer_state(self, snapshot: TakeSnapshot) -> None:
        assert self._offer is not None
        if self.round.joined:
            self._offer.give(_in_pieces(self.state, divide=True)[1])

    async def copy(self, provider: Endpoint, timeout: float, news: News) -> on.Event:
        """The state stays as it is until `settle_copy`."""
        pieces, like = _in_pieces(self.state, divide=True)
        try:
            receive = partial(self._copy_from, provider, like, WaitLimit(timeout, news))
            self._received = (pieces, await self._executor.offload(receive))
        except StepAborted as error:
            return on.CopyFailed(str(error))
        return on.Copied()

    async def settle_copy(self, *, keep: bool) -> None:
        assert self._received is not None
        (pieces, copy), self._received = self._received, None
        if keep:
            values = await self._executor.offload(partial(pieces.joined, copy.values))
            dtypes = {pieces.owners[at]: dtype for at, dtype in copy.initial_dtypes.items()}
            self.state = replace(self.state, step=copy.step, values=values, initial_dtypes=dtypes)

    def _digests_of(self, state: Snapshot) -> list[int]:
        pieces, own = _in_pieces(state, divide=False)
        by_leaf = groupby(zip(pieces.owners, leaf_digests(own), strict=True), lambda x: x[0])
        return [agreement.combined([digest for _, digest in each]) for _, each in by_leaf]

    async def _begin(self, attempt: Attempt) -> None:
        def begin() -> None:
            with _in_all_or_none(self._mates, "start"):
                attempt.limit.check()

        await self._executor.offload(begin)

    async def _propose(self, attempt: Attempt) -> Snapshot:
        proposed = await super()._propose(attempt)
        for index, value in enumerate(proposed.values):
            if (layout := layout_of(value)) != self._layouts[index]:
                raise InvalidRequest(
                    f"the leaf {proposed.names()[index]!r} began as {self._layouts[index]}, and "
                    f"step_fn has made it {layout}, so a group that restarts could not copy it; "
                    "shard the initial state as steps leave it, or give the update out_shardings"
                )
        return proposed


class _GroupRing(Ring):
    """Each call ends alike in every process of the group."""

    def __init__(self, mates: Mates) -> None:
        super().__init__()
        self._mates = mates
        self._aborted: WaitLimit | None = None
        """That of the last attempt whose abort all have agreed on."""

    def reduce(
        self, arrays: Any, divisor: int, label: Any, limit: WaitLimit, progress: Any = None
    ) -> list[HostArray]:
        with self._alike("sum", limit):
            return super().reduce(arrays, divisor, label, limit, progress)

    def end_step(self, round_number: int, limit: WaitLimit) -> None:
        with self._alike("end", limit):
            super().end_step(round_number, limit)

    @contextmanager
    def _alike(self, place: str, limit: WaitLimit) -> Iterator[None]:
        """Sums that were queued behind an aborted one may be cancelled in only some processes."""
        if limit is self._aborted:
            raise StepAborted("an earlier sum was aborted")
        try:
            with _in_all_or_none(self._mates, place):
                yield
        except (StepAborted, Disagreement):
            self._aborted = limit
            raise

    def can_end_step_at_once(self) -> bool:
        return False


@contextmanager
def _in_all_or_none(mates: Mates, place: str) -> Iterator[None]:
    """If the block is aborted in any process, it is in all."""

    def gather(problem: str | None) -> list[str | None]:
        words = mates.gather(agreement.TOPIC, (place, problem)) or []
        return agreement.same_place([each[:2] for each in words])

    try:
        yield
    except (StepAborted, Disagreement) as error:
        gather(str(error) if isinstance(error, StepAborted) else f"{error.peer} summed otherwise")
        raise
    if problem := next(filter(None, gather(None)), None):
        raise StepAborted(problem)


def _in_pieces(state: Snapshot, *, divide: bool) -> tuple[Pieces, Snapshot]:
    pieces = Pieces(state.values, state.names(), divide=divide)
    owned = enumerate(pieces.owners)
    dtypes = {at: state.initial_dtypes[x] for at, x in owned if x in state.initial_dtypes}
    return pieces, replace(Snapshot.of(pieces.take(), state.step), initial_dtypes=dtypes)


def _is_spanning_array(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and spans(value)


@lru_cache(maxsize=64)
def _names_in(structure: Any) -> list[str]:
    return leaf_names(structure.unflatten(range(structure.num_leaves)))
