"""Workers whose processes live on while the job goes on without them."""

import logging
from collections.abc import Mapping

from coordsvc.launch.mates import TIME_TO_FOLLOW
from coordsvc.launch.plan import Plan
from coordsvc.launch.remote_job import RemoteJob
from coordsvc.launch.run import Run
from coordsvc_proto.admin import Absence

_log = logging.getLogger("coordsvc.launcher")

_SINCE = {
    "failed": "its task failed",
    "lost": "it was lost",
    "excluded": "it was excluded, and has made no call since",
}


class Hangs:
    def __init__(self, job: RemoteJob, runs: Mapping[int, Run], plan: Plan) -> None:
        self._job = job
        self._runs = runs
        self._plan = plan
        self._kept: set[str] = set()
        self._warned = False

    def suspects(self) -> list[tuple[Run, Absence]]:
        """As of the last check-in."""
        return [
            (run, absence)
            for task_id, absence in self._job.absences.items()
            if (run := self._runs.get(task_id)) and run.launch_id == absence.launch_id
            if self._plan.hang_timeout and not run.stopped_because
        ]

    def stop_the_overdue(self) -> None:
        timeout = self._plan.hang_timeout
        if timeout and self._job.is_first_release and not self._warned:
            self._warned = True
            _log.warning("this coordinator cannot say which workers hang; upgrade it")
        kept = set()
        for run, absence in self.suspects():
            run.was_lost |= absence.kind == "lost"
            if absence.kind == "deserted":  # Its group waits for it, and has lost its state anyway.
                self.stop(run, absence)
                continue
            if absence.seconds < timeout:
                continue
            if absence.kind == "failed" or self._job.state != "cold":
                self.stop(run, absence)
                continue
            kept.add(run.launch_id)
            if run.launch_id not in self._kept:
                _log.warning(
                    "%s is %s, and is kept while the job is cold, since it may hold the only state",
                    *(run.label, absence.kind),
                )
        self._kept = kept

    def stop(self, run: Run, absence: Absence) -> None:
        since, stop_timeout = _SINCE.get(absence.kind, absence.kind), self._plan.stop_timeout
        because = f"it still ran {absence.seconds:.0f} s after {since}"
        if absence.kind == "deserted":
            because = "it was out of the job, and a mate in its group had restarted without it"
            run.was_deserted, stop_timeout = True, min(stop_timeout, TIME_TO_FOLLOW)
        _log.warning(
            "stopping %s, as %s (see --hang-timeout); its Python stacks follow", run.label, because
        )
        run.failed_first = absence.kind == "failed"
        run.stop(because, stop_timeout, with_stacks=True)
