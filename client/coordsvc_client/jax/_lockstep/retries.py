"""Says why a step is tried again."""

from collections.abc import Mapping

from coordsvc_client import Release
from coordsvc_client.jax._lockstep.ballots import Ballot


def why_aborted(release: Release, ballots: Mapping[int, Ballot], *, overdue: bool) -> str:
    if release.departed:
        cause = f"task {', '.join(map(str, release.departed[:8]))} dropped out"
        return f"{cause}, or was excluded after step_timeout" if overdue else cause
    said = {each: ballots[each].objection or "" for each in release.objected}
    # One member's trouble breaks its neighbours' connections, which explains nothing.
    telling = {why: each for each, why in said.items() if not why.startswith("the connection")}
    reasons = list(telling.items())[:2] or [(said[min(said)], min(said))]
    return ", and ".join(f"task {each} gave it up ({why})" for why, each in reasons)
