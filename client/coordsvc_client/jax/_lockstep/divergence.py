"""Finds members that have drifted from the others: by their states, or by their `shards(n)`."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from coordsvc_client.jax._lockstep.ballots import Ballot, StateReport

_MOST_NAMED = 8


def whole_digest(leaf_digests: Sequence[int]) -> str:
    return hashlib.blake2b(repr(tuple(leaf_digests)).encode(), digest_size=16).hexdigest()


@dataclass(frozen=True)
class Verdict:
    camps: tuple[tuple[int, ...], ...]
    """The members that agree with each other. The first camp counts as right."""

    @classmethod
    def of(cls, reports: Mapping[int, StateReport]) -> "Verdict":
        by_digest: dict[str, list[int]] = {}
        for task_id, report in sorted(reports.items()):
            by_digest.setdefault(report.digest, []).append(task_id)

        def standing(camp: list[int]) -> tuple[int, int, int]:
            return -len(camp), *min((reports[each].synced_since, each) for each in camp)

        return cls(tuple(map(tuple, sorted(by_digest.values(), key=standing))))

    @property
    def outliers(self) -> set[int]:
        return {each for camp in self.camps[1:] for each in camp}

    @property
    def witnesses(self) -> list[int]:
        """Those that show each leaf's digest, so that the difference can be named."""
        return [camp[0] for camp in self.camps[:_MOST_NAMED]]

    def describe(self, step: int, shown: Mapping[int, StateReport], names: Sequence[str]) -> str:
        columns = zip(names, *(each.leaves for each in shown.values()), strict=False)
        leaves = [name for name, *digests in columns if len(set(digests)) > 1]
        return describe_difference(step, self.outliers, self.camps[0], leaves)


def describe_difference(
    step: int, wrong: Iterable[int], right: Iterable[int], leaves: Sequence[str]
) -> str:
    where = f", in {_some('the leaf', 'the leaves', [*map(repr, leaves)])}" if leaves else ""
    states = f"the state of {_tasks(wrong)} differs from that of {_tasks(right)}"
    return f"after step {step}, {states}{where}"


class ShardCounts:
    """A ballot gives its member's `n` only when they are news, so that it is usually empty."""

    def __init__(self) -> None:
        self._agreed: tuple[int, ...] | None = None

    def forget(self) -> None:
        """All do so when a member joins, which knows nothing yet."""
        self._agreed = None

    def news(self, own: tuple[int, ...]) -> tuple[int, ...] | None:
        return None if own == self._agreed else own

    def compare(self, members: Sequence[int], ballots: Mapping[int, Ballot]) -> str | None:
        """For a vote that nobody objected to. A member that did not call `shards` is ignored."""
        news = {each: said.shards for each, said in ballots.items() if said.shards is not None}
        if not news:
            return None
        by_counts: dict[tuple[int, ...] | None, list[int]] = {}
        for each in members:
            by_counts.setdefault(news.get(each, self._agreed), []).append(each)
        self._agreed = next(iter(by_counts)) if len(by_counts) == 1 else None
        said = [
            f"{_tasks(tasks)} passed {' and '.join(map(str, counts))}"
            for counts, tasks in by_counts.items()
            if counts
        ]
        if len(said) < 2:
            return None
        return (
            f"the members differ in step.shards(n) ({'; '.join(said[:_MOST_NAMED])}), so shards "
            "are skipped or counted twice; every member must pass the same n"
        )


def _tasks(task_ids: Iterable[int]) -> str:
    return _some("task", "tasks", [str(each) for each in sorted(task_ids)])


def _some(one: str, several: str, items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return f"{one if len(items) == 1 else several} {', '.join(items[:_MOST_NAMED])}{more}"
