"""A round, as one of its members sees it."""

from collections.abc import Awaitable, Callable, Mapping
from types import TracebackType
from typing import Literal, Self

from coordsvc_client import _arguments as arguments
from coordsvc_client._errors import InvalidRequest, Unsynced
from coordsvc_client._session.caller import Caller
from coordsvc_proto import messages as m
from coordsvc_proto.checks import Invalid
from coordsvc_proto.membership import Membership, Release, make_release
from coordsvc_proto.taskset import TaskSet

TimeoutPolicy = Literal["fail", "exclude"]


class RoundState:
    """One round as this client took part in it."""

    def __init__(self, caller: Caller, news: m.RoundStarted, last: "RoundState | None") -> None:
        self.caller = caller
        self.news = news
        self.broken = False
        """It ended for this task in `Unsynced`, `drop_out()` or a cancelled wait."""
        self.retry = False
        self.following = news.step + 1
        """The step that its loop reports next, unless this one is retried."""
        self.ended = False
        """`end` has returned, and nobody has asked for the next round yet."""
        self.end: Callable[[RoundState, str, arguments.Vote, bool], Awaitable[Release]] | None = (
            None
        )
        """Set while this is the current round of a loop."""
        self.default_tasks: TaskSet | None = None
        self.membership: Membership = Membership.of(
            news, last.membership if last else None, caller.session.hello.task_id
        )

    @property
    def sources(self) -> TaskSet:
        return self.membership.sources(self.news, self.caller.session.hello.group_size)

    @property
    def next_step(self) -> int:
        return self.news.step if self.retry else self.following

    def check_not_ended(self, what: str) -> None:
        if self.ended:
            raise InvalidRequest(
                f"{what} comes after rnd.end(), which has ended round {self.news.number}; "
                "call it before that, or go on to the loop's next round"
            )


def not_in_loop(rnd: RoundState) -> InvalidRequest:
    return InvalidRequest(
        f"round {rnd.news.number} is not the current round of a client.loop; call end() inside "
        "that loop, or use client.barrier and client.begin_loop"
    )


class RoundBase:
    """The part of a round that never waits."""

    def __init__(self, state: RoundState) -> None:
        self._state = state

    @property
    def number(self) -> int:
        """Counts the job's rounds from 1, and never goes back: a fencing token."""
        return self._state.news.number

    @property
    def step(self) -> int:
        """The step to run."""
        return self._state.news.step

    @property
    def members(self) -> tuple[int, ...]:
        """The tasks in this round when it began, sorted."""
        return self._state.membership.ids

    @property
    def rank(self) -> int:
        """This task's position in `members`."""
        return self._state.membership.rank

    @property
    def world_size(self) -> int:
        """The number of `members`."""
        return len(self._state.membership.ids)

    @property
    def joined(self) -> tuple[int, ...]:
        """The members that were unsynced until this round. In a cold job, all of them."""
        return tuple(self._state.news.joined)

    @property
    def just_joined(self) -> bool:
        """This task is in `joined`."""
        return self.members[self.rank] in self._state.news.joined

    @property
    def departed(self) -> tuple[int, ...]:
        """Who dropped out of the last round. One that is back already is in `joined` too."""
        return tuple(self._state.news.departed)

    @property
    def sources(self) -> tuple[int, ...]:
        """The members whose state is current."""
        return tuple(self._state.sources) if self._state.news.joined else self.members

    @property
    def preempted(self) -> tuple[int, ...]:
        """The members that will leave after this round: the agreed point to save."""
        return tuple(self._state.news.preempted)

    @property
    def rolled_back_from(self) -> int | None:
        """The highest step that the job has reached, if work is being done again."""
        return self._state.news.rolled_back_from

    @property
    def metadata(self) -> Mapping[int, bytes]:
        """What each member gave to `connect`."""
        return self._state.membership.metadata

    def retry(self) -> None:
        """Makes `loop` run this step again. Every member must, so decide from a `Release`."""
        self._state.check_not_ended("rnd.retry()")
        self._state.retry = True

    def _lead_to(self, step: int) -> None:
        """For a round that makes several steps."""
        self._state.following = step

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        """Absorbs the `Unsynced` of this round, also inside an exception group."""
        key = self._state.caller.round_key(self.number)

        def is_ours(candidate: BaseException | None) -> bool:
            return isinstance(candidate, Unsynced) and candidate._round == key

        ours, rest = error if is_ours(error) else None, None
        if isinstance(error, BaseExceptionGroup):
            ours, rest = error.split(is_ours)
        if ours is None:
            return False
        self._state.broken = True
        if rest is not None:
            raise rest from rest.__cause__
        return True

    def __repr__(self) -> str:
        return f"<round {self.number}: step {self.step}, {self._state.membership.tasks}>"


class Round(RoundBase):
    """From one release of `begin_loop` to the next. Run its work inside `with rnd:`."""

    async def end(
        self,
        name: str = "end_loop",
        *,
        ok: bool = True,
        payload: bytes | None = None,
        retry_unless_ok: bool = False,
        timeout: float | None = 600,
        on_timeout: TimeoutPolicy = "fail",
    ) -> Release:
        """This round's last barrier, and the loop's next `begin_loop`, in one request.

        It reports the next step, or this one again after `retry()` or, with `retry_unless_ok`,
        if the release is not `ok`. Cancelling it drops the task out.
        """
        with arguments.checked:
            vote = arguments.vote(ok, payload, timeout, on_timeout)
            retry_unless_ok = arguments.truth(retry_unless_ok, "retry_unless_ok")
        if self._state.end is None:
            raise not_in_loop(self._state)
        return await self._state.end(self._state, name, vote, retry_unless_ok)

    async def wait_departure(self, *, known: int = 0) -> tuple[int, ...]:
        """Returns the members that have dropped out, as soon as they are more than `known`.

        Harmless to cancel.
        """
        with arguments.checked:
            if not 0 <= (known := arguments.integer(known, "known")) < self.world_size:
                raise Invalid(f"known must be from 0 to {self.world_size - 1}, not {known}")
        request = m.WaitDeparture(self.number, self.world_size - known)
        while True:  # An earlier release's coordinator answers at every departure.
            survivors = await self._state.caller.call(request, m.Survivors)
            if len(survivors.tasks) < request.world_size:
                return tuple(self._state.membership.tasks - survivors.tasks)

    async def side_barrier(
        self,
        name: str,
        *,
        ok: bool = True,
        payload: bytes | None = None,
        timeout: float | None = 600,
    ) -> Release:
        """Waits for this round's members that have stayed synced, without blocking the loop.

        The arrival stands if this call is cancelled or times out, or the task drops out. Calling
        again gives the release, even one that came in between.
        """
        with arguments.checked:
            request = m.SideBarrier(
                self.number,
                name,
                votes_no=not arguments.truth(ok, "ok"),
                payload=arguments.optional_data(payload, "payload"),
                timeout=arguments.seconds(timeout, "timeout"),
            )
        released = await self._state.caller.call(request, m.Released, self.number)
        self._state.caller.session.on_side_return(request)
        members = released.members or TaskSet()
        return make_release(released, tuple(members), self._state.membership.tasks - members)
