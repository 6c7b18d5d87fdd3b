"""A job with every kind of record, and every field set somewhere."""

from dataclasses import fields, is_dataclass
from pathlib import Path

from coordsvc.core import Write
from coordsvc.core.persistence import records as r
from coordsvc_proto import messages as m
from coordsvc_proto.taskset import NO_TASKS, TaskSet

# Both hold WRITES, as saved in format 1. Every later release must read them, so never remake them.
SAVED_FILE = Path(__file__).with_name("format-1.db")
SAVED_ENTRY = Path(__file__).with_name("format-1.entry")

JOB = 'naïve "job"\x00/1'
_PAIR = TaskSet.of([0, 1])
_TIMEOUT = m.Error(m.ErrorCode.BARRIER_TIMEOUT, "too slow", _PAIR, TaskSet.of([2]))
_RELEASED = m.Released(_PAIR, NO_TASKS, TaskSet.of([1]), {0: b"", 1: b"\x00\xff"})
_ROUND = m.RoundStarted(7, 41, _PAIR, _PAIR, NO_TASKS, 0, TaskSet.of([1]), 2**62, {0: b"host"})

RECORDS = {
    ("span", 1): r.SpanRecord("0123456789abcdef", 1, 90),
    ("job",): r.JobRecord("0123456789abcdef-1", r.Sizes(3, 2, 4), observers_seen=1),
    ("round",): r.RoundRecord(7, 41, 2**62, TaskSet.below(3), member_done=True),
    ("client", 0): r.ClientRecord(0, 1, bytes(16), True, b"host", "", synced_since=1),
    ("client", 1): r.ClientRecord(
        *(1, 3, b"n" * 16, False, b"", "launch", (b"a" * 16, b"b" * 16), "lost: killed"),
        *(r.Presence.PRESENT, 7, 12, "it restarted", True, True, 1 << 70 | 1, 4),
    ),
    ("client", 2): r.ClientRecord(2, 1, b"o" * 16, True, b"", "", (), "", r.Presence.DONE),
    ("client", -1): r.ClientRecord(-1, 1, b"p" * 16, True, b"", "", presence=r.Presence.LOST),
    ("answer", 5): r.AnswerRecord(5, _ROUND, True, ((1, 3, 12), (0, 1, 2**64 - 1))),
    ("answer", 6): r.AnswerRecord(6, m.Done(), False, ((-1, 1, 1),)),
    ("key", "lr"): r.KeyRecord("lr", b"0.001"),
    ("key", "0"): r.KeyRecord("0", b""),
    ("setup", 0): r.SetupRecord(0, "ready", None, 0, _RELEASED),
    ("setup", 1): r.SetupRecord(1, "ready", _PAIR, 2, _RELEASED),
    ("side", 7, "upload", 0): r.SideArrivalRecord(0, 1, m.SideBarrier(7, "upload"), None),
    ("side", 7, "log", 1): r.SideArrivalRecord(1, 3, m.SideBarrier(7, "log", True, b"", 1e9), 13),
    ("missed timeout", 1): r.OutcomeRecord("missed timeout", 1, ("sync", None), _TIMEOUT, _PAIR),
    ("missed timeout", 2): r.OutcomeRecord("missed timeout", 2, ("sync", _PAIR), _TIMEOUT, _PAIR),
    ("missed timeout", 1, 0): r.ToldRecord("missed timeout", 1, 0),
    ("side release", 1): r.OutcomeRecord("side release", 1, (0, "upload"), _RELEASED, _PAIR),
    ("side release", 1, 1): r.ToldRecord("side release", 1, 1),
}
_ENDED = {
    "finished": r.JobRecord("0123456789abcdef-2", finished=True),
    "failed": r.JobRecord("0123456789abcdef-3", failure="aborted: bad data"),
}
WRITES = [
    *(Write(JOB, key, record) for key, record in RECORDS.items()),
    *(Write(name, ("job",), record) for name, record in _ENDED.items()),
    *(Write(name, ("span", 1), r.SpanRecord("0123456789abcdef", 1, 2)) for name in _ENDED),
]

# With the fields that have been added to format 1 since those were saved.
ADDED_WRITES = [
    Write("groups", ("job",), r.JobRecord("0123456789abcdef-4", r.Sizes(4, 2, 6, 2))),
    Write("groups", ("client", 3), r.ClientRecord(3, 1, bytes(16), True, b"", "", excluded=True)),
    Write("groups", ("client", 2), r.ClientRecord(2, 1, bytes(16), True, b"", "", deserted=True)),
]


def contents(jobs):
    """For comparing, in any order. A client's record is equal only to itself."""
    return {job: sorted(map(_text, records)) for job, records in jobs.items() if records}


def _text(value):
    if is_dataclass(value):
        parts = (f"{each.name}={_text(getattr(value, each.name))}" for each in fields(value))
        return f"{type(value).__name__}({', '.join(parts)})"
    return repr(sorted(value.items()) if isinstance(value, dict) else value)


def contents_after(writes):
    jobs = {}
    for job, _, record in writes:
        jobs.setdefault(job, []).append(record)
    return contents(jobs)


def put(job, key, value=b"value"):
    return Write(job, ("key", key), r.KeyRecord(key, value))
