"""The async client."""

import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, SupportsFloat

from coordsvc_client import _arguments as arguments
from coordsvc_client._barriers import Barriers, Loop, Start
from coordsvc_client._keys import KeyValueStore
from coordsvc_client._reporter import Reporter
from coordsvc_client._round import Round, TimeoutPolicy
from coordsvc_client._session.caller import Caller
from coordsvc_proto import checks
from coordsvc_proto import messages as m
from coordsvc_proto.membership import Release
from coordsvc_proto.status import JobStatus

if TYPE_CHECKING:
    from coordsvc_client._host.probe import Probe


class Incarnation:
    """Everything that one `connect` holds. The two kinds of client are views of it."""

    def __init__(self, caller: Caller, clock: Callable[[], float]) -> None:
        self.caller = caller
        self.barriers = Barriers(caller, clock)
        self.reporter = Reporter(caller.session)
        self.notice: float | None = None
        self.encrypted = False
        self.probe: Probe | None = None

    def notify_preemption(self) -> None:
        if self.notice is None:
            self.notice = time.time()
            self.caller.session.notify_preemption()


class ClientBase:
    """The part of a client that never waits."""

    def __init__(self, incarnation: Incarnation) -> None:
        self._incarnation = incarnation
        self._caller = incarnation.caller

    @property
    def task_id(self) -> int | None:
        """None for an observer."""
        return self._caller.session.hello.task_id

    @property
    def incarnation(self) -> int:
        """Counts this task's `connect`s from 1."""
        welcome = self._caller.session.welcome
        assert welcome is not None
        return welcome.incarnation

    @property
    def group_size(self) -> int:
        """How many tasks make a group. For an observer, the job's when it connected."""
        welcome = self._caller.session.welcome
        assert welcome is not None
        return welcome.group_size

    @property
    def group(self) -> int | None:
        """The number of this task's group, from 0. None for an observer."""
        return None if self.task_id is None else self.task_id // self.group_size

    @property
    def group_rank(self) -> int | None:
        """This task's position in its group, from 0. None for an observer."""
        return None if self.task_id is None else self.task_id % self.group_size

    @property
    def local_host(self) -> str:
        """This machine's IP address on its route to the coordinator: one to offer to peers."""
        return self._caller.session.local_host

    @property
    def encrypted(self) -> bool:
        """It reaches the coordinator over TLS, so connections to its peers should use that too."""
        welcome = self._caller.session.welcome
        relayed = welcome.relayed if welcome else None
        return self._incarnation.encrypted if relayed is None else relayed.encrypted

    @property
    def preemption_notice(self) -> float | None:
        """When the notice came, as `time.time()` gives it, or None."""
        return self._incarnation.notice

    def notify_preemption(self) -> None:
        """Says that this task is about to be stopped. Safe in a signal handler."""
        self._caller.check_process()
        self._incarnation.notify_preemption()

    def report(self, metrics: Mapping[str, SupportsFloat], *, step: int | None = None) -> None:
        """Sends scalars for `coordsvc status`. It waits for nothing, not even for JAX."""
        self._caller.check_process()
        with arguments.checked:
            self._incarnation.reporter.report(metrics, step)

    def _note_end_of_training(self) -> None:
        """Leaving now counts as done, whatever notice has come."""
        self._incarnation.barriers.loop_ran_to_end = True
        # A background call may have heard that the session is over, in the program's place.
        self._caller.told_of_end = False

    def __repr__(self) -> str:
        who = "observer" if self.task_id is None else f"task {self.task_id}"
        return f"<{type(self).__name__}: {who} of job {self._caller.session.hello.job!r}>"


class Client(ClientBase):
    """One incarnation of a task, or an observer. `connect` makes it.

    It may be used from any thread and any event loop.
    """

    def __init__(self, incarnation: Incarnation) -> None:
        super().__init__(incarnation)
        self._barriers = incarnation.barriers
        self.kv = KeyValueStore(incarnation.caller)

    async def begin_loop(
        self,
        *,
        step: int | None = None,
        timeout: float | None = 600,
        on_timeout: TimeoutPolicy = "fail",
        quorum_timeout: float | None = None,
    ) -> Round:
        """Waits for the next round, reporting the `step` that this task is about to run.

        `timeout` bounds the wait of synced tasks for each other, and `quorum_timeout` every other
        wait here. Cancelling it drops the task out.
        """
        with arguments.checked:
            request = _begin_request(step, timeout, on_timeout, quorum_timeout)
        return Round(await self._barriers.begin_loop(request))

    def loop(
        self,
        steps: int | None = None,
        *,
        start: Start = 0,
        timeout: float | None = 600,
        on_timeout: TimeoutPolicy = "fail",
        quorum_timeout: float | None = None,
    ) -> AsyncIterator[Round]:
        """Yields a round for each step below `steps`, calling `begin_loop` before each.

        `start` is the step of the state that this task holds or can restore, or a function that
        returns it. A function is asked again whenever the answer may have changed.
        """
        with arguments.checked:
            steps = arguments.optional_integer(steps, "steps")
            checks.count(steps, "steps", "MAX_STEP")
            template = _begin_request(None, timeout, on_timeout, quorum_timeout)
            return Loop(self._barriers, steps, start, template)

    async def barrier(
        self,
        name: str,
        *,
        tasks: Iterable[int] | None = None,
        ok: bool = True,
        payload: bytes | None = None,
        timeout: float | None = 600,
        on_timeout: TimeoutPolicy = "fail",
    ) -> Release:
        """Waits until every synced task in `tasks` is here, and gathers their votes and payloads.

        Before the first `begin_loop` it is a set-up barrier. Cancelling it drops the task out.
        """
        with arguments.checked:
            task_set = arguments.task_set(tasks)
            vote = arguments.vote(ok, payload, timeout, on_timeout)
        return await self._barriers.barrier(name, task_set, vote)

    async def drop_out(self) -> None:
        """Leaves the current round, so that the others go on. Takes effect even if cancelled."""
        await self._barriers.drop_out()

    async def abort(self, reason: str) -> None:
        """Fails the job: every client gets `JobFailed` with `reason`, this one at its next call."""
        answer = await self._caller.answer_to(m.Abort(checks.clip_error(str(reason))))
        if isinstance(answer, m.Error) and answer.code is m.ErrorCode.JOB_FAILED:
            self._caller.told_of_end = True
        else:
            self._caller.expect(answer, m.Done)

    async def wait_finished(self) -> None:
        """Returns when the job has finished, or raises `JobFailed`. Harmless to cancel."""
        await self._caller.call(m.WaitFinished(), m.Done)

    async def status(self, *, brief: bool = False) -> JobStatus:
        """What `coordsvc status` shows for this job.

        A `brief` one has the job's own fields, and in `tasks` only this group, without history.
        It costs the coordinator the same however large the job is.
        """
        with arguments.checked:
            request = m.GetStatus(arguments.truth(brief, "brief"))
        return await self._caller.call(request, JobStatus)


def _begin_request(
    step: int | None, timeout: float | None, on_timeout: str, quorum_timeout: float | None
) -> m.BeginLoop:
    return m.BeginLoop(
        arguments.optional_integer(step, "step"),
        arguments.seconds(timeout, "timeout"),
        arguments.timeout_policy(on_timeout),
        arguments.seconds(quorum_timeout, "quorum_timeout"),
    )
