"""Finds the bad links in what members have reported, and chooses who gives way.

Every member works on the same release, so all come to the same answer.
"""

from collections.abc import Collection, Mapping, Sequence

from coordsvc_client.jax._lockstep.ballots import Ballot

# Enough to tell a bad worker from its neighbour, and the smaller side of a partition.
_PEERS_PINGED = 8


def peers_to_ping(members: Sequence[int], rank: int) -> tuple[int, ...]:
    """The successor, and others spread evenly around the ring. In a small job, all."""
    size = len(members)
    count = min(size - 1, _PEERS_PINGED)
    return tuple(members[(rank + 1 + turn * (size - 1) // count) % size] for turn in range(count))


def who_gives_way(
    members: Sequence[int], unreachable: Mapping[int, Collection[int]], holders: Collection[int]
) -> dict[int, list[int]]:
    """Those that must leave so that the rest can form a ring, each with the peers that it failed.

    `unreachable` has the outcome of each member's pings. The worker that fails most goes first.
    On a tie that is one without the state, then one that others could not call, then the highest.
    The last of the `holders` of the state always stays.
    """
    tried = {(me, peer) for at, me in enumerate(members) for peer in peers_to_ping(members, at)}
    failed = {(me, peer) for me, peers in unreachable.items() for peer in peers}
    tests: dict[int, list[tuple[int, int]]] = {each: [] for each in members}
    for pair in tried | failed:
        for end in pair:
            tests[end].append(pair)
    leaving: dict[int, list[int]] = {}

    def live(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return [pair for pair in pairs if leaving.keys().isdisjoint(pair)]

    while True:
        ring = [each for each in members if each not in leaving]
        broken = failed.intersection(zip(ring, ring[1:] + ring[:1], strict=True))
        ends = {end for pair in failed for end in pair} - leaving.keys()
        faults = {each: [pair for pair in live(tests[each]) if pair in failed] for each in ends}
        suspects = {end for pair in broken for end in pair}
        # Or the smaller side of a partition would leave two at a time, each time at a retry's cost.
        suspects |= {each for each in ends if 2 * len(faults[each]) > len(live(tests[each]))}
        if len(staying := set(holders) - leaving.keys()) == 1:
            suspects -= staying
        if not suspects:
            break
        blame = [
            (len(faults[x]), x not in holders, sum(pair[1] == x for pair in faults[x]), x)
            for x in suspects
        ]
        worst = max(blame)[-1]
        leaving[worst] = sorted({end for pair in faults[worst] for end in pair} - {worst})
    # One that went early may have failed only peers that had to go as well.
    for each in reversed(list(leaving)):
        if all({*pair} - {each} <= leaving.keys() for pair in tests[each] if pair in failed):
            del leaving[each]
    return leaving


def lossy_links(members: Sequence[int], ballots: Mapping[int, Ballot]) -> list[tuple[int, int]]:
    """The ring's links on which data was lost in a failed step, as sender and receiver.

    One failure ends every member's sum, so errors do not show where it began. Counts do: only on
    the bad link has the receiver waited in vain for bytes that were sent.
    """
    if any(each.late for each in ballots.values()):
        return []  # Its bytes were sent after the wait for them had ended.
    found = []
    for at, receiver in enumerate(members):
        sender = members[at - 1]
        if receiver in ballots and (starved_at := ballots[receiver].starved_at) is not None:
            # With no count, the sender has sent everything, or has tried to.
            sent = ballots.get(sender, Ballot()).sent
            if sent is None or sent > starved_at:
                found.append((sender, receiver))
    return found


def repeat_offenders(
    lossy: Sequence[tuple[int, int]], ballots: Mapping[int, Ballot]
) -> dict[int, list[int]]:
    """Who gives way for links that connect and then lose data, each with the peers at their ends.

    One loss is only a retry. After that, a link costs the end that has been in more of them.
    """
    blame = {end: 0 for link in lossy for end in link}
    for end in blame:
        blame[end] = ballots.get(end, Ballot()).strikes + sum(end in link for link in lossy)
    leaving: dict[int, list[int]] = {}
    for link in lossy:
        worst = max(reversed(link), key=blame.__getitem__)
        if leaving.keys().isdisjoint(link) and ballots.get(worst, Ballot()).strikes:
            leaving[worst] = sorted(
                {end for each in lossy if worst in each for end in each} - {worst}
            )
    return leaving
