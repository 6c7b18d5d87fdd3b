"""How long each task keeps the others waiting, in seconds a round."""

from collections.abc import Collection

from coordsvc.core.jobs.client import OpenCall

# One slow round moves the average by this share, so it reflects about the last ten.
_WEIGHT = 0.1


def note_lateness(released: Collection[OpenCall], *, ends_round: bool = False) -> None:
    """`released` are the synced tasks' calls, in the order of their arrival."""
    first = next(iter(released), None)
    if first is None:
        return
    for call in released:
        client = call.client
        client.late_in_round += call.arrived - first.arrived
        if ends_round:
            usual = client.late_in_round if client.lateness is None else client.lateness
            client.lateness = usual + _WEIGHT * (client.late_in_round - usual)
            client.late_in_round = 0.0
