"""What a worker's exit means for its group: whom it ends, and whether it was a crash."""

import math
import time
from collections.abc import Callable, Sequence

from coordsvc.chaos.clock import until
from coordsvc.chaos.inject.worker import Worker
from coordsvc.chaos.record.history import History, Operation
from coordsvc.launch.groups import group_of
from coordsvc.launch.mates import TIME_TO_FOLLOW
from coordsvc_proto.net.environment import ENDED_WITH_GROUP

_NOTICES = ("preempt", "preempt-all")
_OUTAGES = ("kill", "kill-several", "kill-all", "pause", "cut", "cut-all", "blackhole")


async def end_mates(
    group: Sequence[Worker], stop_timeout: float, is_over: Callable[[], bool]
) -> None:
    """After the first exit, as `coordsvc run` does. Cancel it when they have all exited."""

    def dead() -> list[Worker]:
        return [each for each in group if each.returncode is not None and not each.done]

    if len(group) == 1:
        return
    await until(dead, math.inf)
    exited = time.monotonic()
    may_save = any(each.preempted and each.connection and each.connection.signal for each in group)

    def all_ended() -> bool:
        waited = time.monotonic() - exited
        # If the cause is not among the dead, it may still be printing its error.
        is_patient = may_save or all(each.followed_a_mate for each in dead())
        left = [each for each in group if each.alive and not each.done and not is_over()]
        for mate in left:
            if waited >= (stop_timeout if is_patient and not mate.paused else TIME_TO_FOLLOW):
                mate.kill_with_group()
        return not left

    await until(all_ended, math.inf)


def followed_a_mate(worker: Worker, started: float, history: History) -> bool:
    """Whether it failed after a mate had died or been struck, and before its group was back."""
    if history.group_size == 1 or not worker.returncode or worker.may_fail:
        return False
    if worker.returncode == ENDED_WITH_GROUP:
        return True
    mates = set(group_of(worker.task, history.group_size)) - {worker.task}
    who = (worker.task, worker.connection and worker.connection.incarnation)
    whole_at = started
    ends: dict[tuple[int, int | None], Operation] = {}  # The first of each incarnation.
    for each in reversed(history.operations):
        if each.kind in ("leave", "exit"):
            ends[each.task, each.incarnation] = each
        elif each.round is not None and (each.task, each.incarnation) == who:
            whole_at = each.start
            break
    # It may have taken long to exit after it had left, and have brought its mates down meanwhile.
    failed_at = ends[who].start if who in ends else math.inf
    deaths = (each for each in ends.values() if each.task in mates and not each.left_as_done)
    if any(whole_at <= each.start < failed_at for each in deaths):
        return True
    # A notice counts for the whole group, which may yet pass a round before it leaves.
    since = dict.fromkeys(_OUTAGES, whole_at) | dict.fromkeys(_NOTICES, started)
    return any(
        fault.start <= failed_at and (fault.end or math.inf) >= since[fault.kind]
        for fault in history.faults
        if fault.kind in since and mates.intersection(fault.tasks)
    )
