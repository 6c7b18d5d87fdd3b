"""A job's writes, counted, so that a client that has seen more than the store holds is noticed.

Each answer carries a mark, which names the job's latest write, and a client shows its last mark
when it reconnects. A count alone would not do: a coordinator that starts from an old copy of the
store uses the same numbers again. So a mark also names the start that made the write.
"""

from collections.abc import Iterable, Iterator
from enum import Enum, auto

from coordsvc.core.persistence.records import RecordKey, SpanRecord
from coordsvc_proto import limits
from coordsvc_proto.checks import Invalid

_COUNT_BYTES = 8


class Verdict(Enum):
    STORED = auto()
    MISSING = auto()
    TOO_OLD_TO_TELL = auto()


class WriteMarks:
    def __init__(self, instance: str) -> None:
        self.mark = b""
        self._instance = instance
        self._spans: list[SpanRecord] = []

    def advance(self) -> Iterator[tuple[RecordKey, SpanRecord | None]]:
        """Counts a write, and yields what must be stored with it."""
        spans = self._spans
        first = count = spans[-1].last + 1 if spans else 1
        if spans and spans[-1].instance == self._instance:
            first = spans.pop().first
        self._append(SpanRecord(self._instance, first, count))
        yield ("span", first), spans[-1]
        while len(spans) > limits.MAX_REMEMBERED_STARTS:
            yield ("span", spans.pop(0).first), None

    def judge(self, mark: bytes) -> Verdict:
        if not mark:
            return Verdict.STORED
        if len(mark) <= _COUNT_BYTES:
            raise Invalid("the mark is not one of a coordinator's; send the last one unchanged")
        count = int.from_bytes(mark[:_COUNT_BYTES])
        for span in self._spans:
            if span.first <= count <= span.last and mark == _mark(span.instance, count):
                return Verdict.STORED
        return Verdict.TOO_OLD_TO_TELL if count < self._spans[0].first else Verdict.MISSING

    def restore(self, records: Iterable[SpanRecord]) -> None:
        for span in sorted(records, key=lambda span: span.first):
            self._append(span)

    def _append(self, span: SpanRecord) -> None:
        self._spans.append(span)
        self.mark = _mark(span.instance, span.last)


def _mark(instance: str, count: int) -> bytes:
    return count.to_bytes(_COUNT_BYTES) + instance.encode()
