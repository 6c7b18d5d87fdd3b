"""The relay's targets on seeded inputs, and proof that they find faults."""

import pytest

from coordsvc.relay.batching import BatchingPolicy
from coordsvc.relay.switchboard import Switchboard
from tests.integration.fuzz.targets import run_seeds


def test_no_bytes_harm_the_other_tasks_of_a_relay():
    heard = run_seeds("relay_bytes", range(30))
    assert heard.keys() >= {"INVALID_ARGUMENT", "INVALID_REQUEST", "Goodbye"}


def test_no_sequence_of_frames_harms_the_other_tasks_of_a_relay():
    heard = run_seeds("relay_frames", range(30))
    assert heard.keys() >= {"Released", "KeyValues", "UNSYNCED", "INVALID_REQUEST"}


def test_a_task_that_is_never_forgotten_is_found(monkeypatch):
    monkeypatch.setattr(BatchingPolicy, "on_gone", lambda policy, slot: None)
    with pytest.raises(AssertionError, match="has kept"):
        run_seeds("relay_frames", range(30))


def test_a_task_that_ends_the_shared_stream_is_found(monkeypatch):
    from_below = Switchboard.from_below

    def garbling_empty_frames(self, line, frame, now):
        if frame.WhichOneof("body") is None:
            self.batch.add(b"\xff", now)
        from_below(self, line, frame, now)

    monkeypatch.setattr(Switchboard, "from_below", garbling_empty_frames)
    with pytest.raises(AssertionError, match="ended the stream"):
        run_seeds("relay_frames", range(30))
