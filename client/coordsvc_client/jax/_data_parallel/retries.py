"""Stops a job whose step fails again and again.

The count is kept under a key, since a bad step may kill every worker that remembers it.
"""

import json
from typing import Any

from coordsvc_client import JobFailed, JobStatus
from coordsvc_client.jax._executor import resolved

_KEY = "coordsvc.jax/retries"
_PAUSE_KEY = "coordsvc.jax/last round left to a preemption"
_STEPS_REMEMBERED = 32


async def note_preemption(client: Any, rnd: Any) -> None:
    """This round runs no step, so the next one is no retry, even if every worker leaves."""
    await resolved(client.kv.set(_PAUSE_KEY, b"%d" % rnd.number, overwrite=True))


async def count_retry(client: Any, rnd: Any, allowed: int, cause: str) -> None:
    """Counts a round that runs its step once more. Raises `JobFailed` past `allowed`.

    Counts start afresh whenever the job gets further than it has ever been. Until then they add
    up, also across rollbacks to a checkpoint.
    """
    if await resolved(client.kv.try_get(_PAUSE_KEY)) == b"%d" % (rnd.number - 1):
        return
    record = json.loads(await resolved(client.kv.try_get(_KEY)) or '{"highest": -1}')
    highest = max(record["highest"], rnd.step, rnd.rolled_back_from or 0)
    counts = dict(record["counts"]) if highest == record["highest"] else {}
    counts[rnd.step] = count = counts.pop(rnd.step, 0) + 1
    record = {"highest": highest, "counts": list(counts.items())[-_STEPS_REMEMBERED:]}
    await resolved(client.kv.set(_KEY, json.dumps(record).encode(), overwrite=True))
    if count > allowed:
        await stop_job(client, f"step {highest} has failed again and again", allowed, cause)


async def stop_job(client: Any, what: str, allowed: int, cause: str) -> None:
    status: JobStatus = await resolved(client.status())
    tasks_by_error = {task.last_error: id_ for id_, task in status.tasks.items() if task.last_error}
    errors = [f"; task {id_}'s last error: {text}" for text, id_ in tasks_by_error.items()]
    reason = f"{what} (max_retries = {allowed}), lately because {cause}{''.join(errors[:4])}"
    await resolved(client.abort(reason))
    raise JobFailed(reason)
