"""Calls of `step_fn` that involve no other worker: a joiner's replays, and a spare's rehearsal."""

from collections import deque
from collections.abc import Iterable, Sequence

from coordsvc_client.jax._arrays.leaves import HostArray
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._data_parallel.attempt import Attempt, Hook, Vote
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._executor import Executor
from coordsvc_client.jax._lockstep.events import RoundBegan
from coordsvc_client.jax._mesh.links import WaitLimit
from coordsvc_client.jax._mesh.records import Record, Sum
from coordsvc_client.jax._mesh.ring import Disagreement, Ring
from coordsvc_client.jax._tracing import Tracer

_ONLY_TO_COMPILE = "this call of step_fn was only to compile it"
_MOST_COMPILATIONS = 4


class Replay(Attempt):
    replaying = True

    def __init__(self, record: Record, executor: Executor, vote: Vote, *, compiles: bool) -> None:
        """It takes the record's sums out, so that each is freed when `step_fn` is done with it."""
        members, sums = record.members, deque(record.sums)
        record.sums.clear()
        rnd = RoundBegan(0, record.step, members, record.rank, (), (), members, (), 0)
        self._playback = _Playback(sums, f"task {members[record.rank]}")
        self._compiles = compiles
        super().__init__(rnd, self._playback, WaitLimit(0), executor, Tracer(), vote)

    def shards(self, n: int) -> range:
        return range(min(n, self._compiles))

    def stop(self) -> None:
        pass

    def after_commit(self, hook: Hook) -> None:
        pass

    def upcoming_sums(self) -> Sequence[bytes]:
        return [each.label for each in self._playback.sums]


class Rehearsal(Replay):
    """It ends at its first sum, or at its commit."""

    def __init__(self, step: int, members: tuple[int, ...], rank: int, executor: Executor) -> None:
        async def refuse(_: object) -> str:
            return _ONLY_TO_COMPILE

        super().__init__(Record(step, members, rank, []), executor, refuse, compiles=True)

    def _before_waiting(self) -> None:
        self.give_up(_ONLY_TO_COMPILE)
        raise StepAborted(_ONLY_TO_COMPILE)


class Readiness:
    """Says whether the gradient is yet to be compiled for a state.

    A first step may change where leaves lie, or their dtypes, and `jit` then compiles again.
    """

    def __init__(self) -> None:
        self._compiled: list[tuple[int, object]] = []
        self._asked: tuple[int, object] = (0, None)
        self._is_settled = False

    def lacks(self, state: Snapshot) -> bool:
        if self._is_settled:
            return False
        self._asked = step, form = state.step, [*map(_form, state.values)]
        compiled_at = [at for at, each in self._compiled if each == form]
        self._is_settled = any(at != step for at in compiled_at)
        return not compiled_at

    def note(self) -> None:
        """A shard has been run on the state that was last asked about."""
        if not self._is_settled:
            self._compiled.append(self._asked)
            self._is_settled = len(self._compiled) >= _MOST_COMPILATIONS


def _form(value: object) -> object:
    traits = ("dtype", "weak_type", "sharding", "committed")
    return type(value), *(getattr(value, each, None) for each in traits)


class _Playback(Ring):
    """A ring of one, whose totals are those that a member got."""

    def __init__(self, sums: deque[Sum], member: str) -> None:
        super().__init__()
        self.sums = sums
        self._member = member

    def reduce(
        self,
        arrays: Iterable[object],
        divisor: int,
        label: tuple[int, bytes],
        limit: WaitLimit,
        progress: object = None,
    ) -> list[HostArray]:
        limit.check()
        if not self.sums or self.sums[0].label != label[1]:
            raise Disagreement(self._member, finished=not self.sums)
        return self.sums.popleft().totals

    def end_step(self, round_number: int, limit: WaitLimit) -> None:
        limit.check()
        if self.sums:
            raise StepAborted(f"it made {len(self.sums)} fewer sums than {self._member}")
