"""The begin_loop barrier: the one place where tasks are admitted and rounds start."""

from collections import Counter
from dataclasses import replace

from coordsvc.core.barriers.base import Context, describe_groups
from coordsvc.core.barriers.lateness import note_lateness
from coordsvc.core.barriers.quorum import QuorumBarrier
from coordsvc.core.jobs.client import Client, OpenCall, Refusal
from coordsvc.core.timers import Timer
from coordsvc_proto.messages import BeginLoop, Error, ErrorCode, OnTimeout, RoundStarted, StepStale
from coordsvc_proto.taskset import TaskSet, group_of


class BeginLoopBarrier(QuorumBarrier):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "begin_loop", None)
        self.synced_waits: dict[int, OpenCall] = {}
        self._requests: dict[int, BeginLoop] = {}
        self._synced_steps: Counter[int] = Counter()
        self._unlimited: dict[int, OpenCall] = {}
        """Synced calls whose quorum_timeout has not started, as they wait only for each other."""
        self._straggler_timer: Timer | None = None

    def arrive(self, call: OpenCall, request: BeginLoop) -> None:
        client = call.client
        if client.notified and (client.listed_as_preempted or not client.synced):
            self.context.drop_out(client, "it was preempted")
            raise Refusal(self._preempted(client))
        if self._is_stale(request):
            self.context.ledger.reply([call], StepStale(self.context.roster.round.number))
            return
        if client.synced:
            self.arrive_together([call], request)
            return
        self.add(call)
        client.wait = call
        self._requests[client.id] = request
        if client.admitting_call:  # A resent call may have done some of its waiting synced.
            call.waited = min(call.waited, call.arrived - self._quorum_wait_began(client))
        self.limit(call, request.quorum_timeout)

    def arrive_together(self, calls: list[OpenCall], request: BeginLoop) -> None:
        """For synced tasks that wait nowhere, and are not due to leave."""
        self.add(*calls)
        for call in calls:
            client = call.client
            client.wait = self.synced_waits[client.id] = call
            client.quorum_wait_began = None
            self._requests[client.id] = request
            if request.quorum_timeout is not None:
                self._unlimited[client.id] = call
        if request.step is not None:
            self._synced_steps[request.step] += len(calls)

    def remove(self, call: OpenCall) -> None:
        super().remove(call)
        self._unlist_synced(call.client.id)
        del self._requests[call.client.id]

    def vacate(self) -> list[OpenCall]:
        for table in (self.synced_waits, self._requests, self._synced_steps, self._unlimited):
            table.clear()
        self._time_stragglers(False)
        return super().vacate()

    def on_drop(self, client: Client) -> None:
        """A task that drops out while it waits here goes on waiting, to be admitted again."""
        self._quorum_wait_began(client)
        if (call := self.waits.get(client.id)) is not None:
            if client.id in self._unlimited:
                self._start_quorum_timeout(call)
            self._unlist_synced(client.id)
            self.on_notice(client)
        if self.context.roster.cold:
            stale = [
                self.waits[id_] for id_, each in self._requests.items() if self._is_stale(each)
            ]
            self.context.ledger.reply(stale, StepStale(self.context.roster.round.number))
        self.touch()

    def on_notice(self, client: Client) -> None:
        if client.notified and not client.synced and client.id in self.waits:
            self.context.ledger.reply([self.waits[client.id]], self._preempted(client))

    def settle(self) -> None:
        roster = self.context.roster
        lacks_synced = len(self.synced_waits) < len(roster.synced)
        self._time_stragglers(lacks_synced and bool(self.synced_waits))
        if not self.waits:
            return
        if lacks_synced:
            self._fail([call for call in self.overdue.values() if not call.client.synced])
        elif len(self._synced_steps) > 1:
            if not roster.any_in_grace(self.synced_waits):
                self._fail_on_steps()
        elif self.has_quorum() if roster.cold else len(self.counted) >= roster.sizes.min_tasks:
            if not self.held_by_grace:
                self._release()
        else:
            while self._unlimited:
                self._start_quorum_timeout(self._unlimited.popitem()[1])
            self._fail(list(self.overdue.values()))

    def missing(self) -> TaskSet:
        return self._stragglers() or super().missing()

    def cause(self) -> str | None:
        roster = self.context.roster
        if roster.cold:
            return super().cause()
        if stragglers := self._stragglers():
            return f"{stragglers} to finish round {roster.round.number}"
        if (short := roster.sizes.min_tasks - len(self.counted)) > 0:
            return f"{short} more to make min_tasks = {roster.sizes.min_tasks}"
        return None

    def _stragglers(self) -> TaskSet:
        return TaskSet.of(self.context.roster.synced.keys() - self.synced_waits.keys())

    def _is_stale(self, request: BeginLoop) -> bool:
        """Was its step read before the last synced task's last chance to save?"""
        roster = self.context.roster
        return roster.cold and request.step_read_after_round not in (None, roster.round.number)

    def _unlist_synced(self, task_id: int) -> None:
        if self.synced_waits.pop(task_id, None) is None:
            return
        self._unlimited.pop(task_id, None)
        if (step := self._requests[task_id].step) is not None:
            self._synced_steps[step] -= 1
            if not self._synced_steps[step]:
                del self._synced_steps[step]
        if not self.synced_waits:
            self._time_stragglers(False)

    def _quorum_wait_began(self, client: Client) -> float:
        """Takes it to be now, unless it is known to be earlier."""
        if client.quorum_wait_began is None:
            client.quorum_wait_began = self.context.scope.world.now
        return client.quorum_wait_began

    def _start_quorum_timeout(self, call: OpenCall) -> None:
        self._quorum_wait_began(call.client)
        call.waited = 0.0
        self.limit(call, self._requests[call.client.id].quorum_timeout)

    def _time_stragglers(self, running: bool) -> None:
        if not running and self._straggler_timer is not None:
            self._straggler_timer.cancel()
            self._straggler_timer = None
        elif running and self._straggler_timer is None:
            first = self._requests[next(iter(self.synced_waits))]
            self._straggler_timer = self.context.scope.after(
                float("inf") if first.timeout is None else first.timeout,
                lambda: self._on_straggler_timeout(first.on_timeout),
            )

    def _on_straggler_timeout(self, policy: OnTimeout) -> None:
        self._straggler_timer = None
        self.touch()
        if not (stragglers := self._stragglers()):
            return
        if policy is OnTimeout.EXCLUDE and self.exclude_stragglers(stragglers, self.synced_waits):
            return
        error = self.timeout_error("raise timeout, or pass on_timeout='exclude'")
        error = replace(error, missing=stragglers)  # What a joiner lacks holds up nobody else.
        self.context.scope.log("barrier_timeout", error.message, warning=True)
        self.context.ledger.answer(self.synced_waits.values(), error, void_if_lost=True)

    def _fail(self, calls: list[OpenCall]) -> None:
        self.fail_overdue(calls, "start the missing tasks, or raise quorum_timeout")

    def _fail_on_steps(self) -> None:
        by_step: dict[int, list[int]] = {step: [] for step in sorted(self._synced_steps)}
        for task_id in self.synced_waits:
            if (step := self._requests[task_id].step) is not None:
                by_step[step].append(task_id)
        groups = [(f"step {step}", TaskSet.of(ids)) for step, ids in by_step.items()]
        error = Error(
            ErrorCode.BARRIER_MISMATCH,
            f"the synced tasks disagree on the step at 'begin_loop': {describe_groups(groups)}; "
            "decide on a retry from a Release, so that every member decides alike",
            waiting={self.name: TaskSet.of(self.synced_waits)},
        )
        self.context.scope.log("barrier_mismatch", error.message, warning=True)
        self.context.ledger.answer(self.synced_waits.values(), error, void_if_lost=True)

    def _release(self) -> None:
        roster, ledger = self.context.roster, self.context.ledger
        staying = list(self.synced_waits.values())
        joining = [call for call in self.counted.values() if call.client.synced_since is None]
        news = self._next_round(joining)
        members = (roster.round.members - news.departed) | news.joined
        self._log_round(news, members)
        self.note_release("begin_loop", rejoined=len(joining) if roster.round.number else 0)
        note_lateness(staying, ends_round=True)
        for call in joining:
            # Steps that are run again do not count, or a crash that follows each rollback at the
            # same step would be restarted for ever. A program that names no steps never repeats.
            names_steps = self._requests[call.client.id].step is not None
            highest = roster.round.highest_step if names_steps else 0
            roster.admit(call.client, call.id, max(news.step, highest))
        for call in self.vacate():
            call.client.quorum_wait_began = None
        for task_id in news.preempted:
            roster.clients[task_id].listed_as_preempted = True
            roster.save(roster.clients[task_id])
        roster.start_round(news.step, members)
        ledger.answer(staying, news, void_if_lost=True)
        if joining:
            metadata = {each.id: each.metadata for each in roster.synced.values() if each.metadata}
            whole = replace(news, members=members, metadata=metadata)
            ledger.answer(joining, whole, void_if_lost=True)

    def _next_round(self, joining: list[OpenCall]) -> RoundStarted:
        roster = self.context.roster
        last = roster.round
        sole_source = None
        if roster.cold:
            steps = self._steps_held()
            sole_source = max(steps, key=lambda id_: (steps[id_], -id_))
            step = steps[sole_source]
        else:
            step = next(iter(self._synced_steps), last.step + 1)
        rolled_back = step < last.highest_step and (bool(joining) or step < last.step)
        preempted = [id_ for id_, call in self.counted.items() if call.client.notified]
        return RoundStarted(
            number=last.number + 1,
            step=step,
            members=None,
            joined=TaskSet.of(call.client.id for call in joining),
            departed=roster.departed(),
            sole_source=sole_source,
            preempted=TaskSet.of(preempted),
            rolled_back_from=last.highest_step if rolled_back else None,
            metadata={c.client.id: c.client.metadata for c in joining if c.client.metadata},
        )

    def _steps_held(self) -> dict[int, int]:
        """By the task that would be a cold job's `sole_source` for that step."""
        return {id_: self._requests[id_].step or 0 for id_ in self.counted}

    def _log_round(self, news: RoundStarted, members: TaskSet) -> None:
        scope = self.context.scope
        where = f"round {news.number}, step {news.step}"
        if news.sole_source is not None:
            sources = TaskSet.of(group_of(news.sole_source, self.context.roster.sizes.group_size))
            scope.log("started", f"{where} starts with {members}, from the state of {sources}")
        elif news.joined:
            scope.log("rejoined", f"{news.joined} rejoined at begin_loop; {where} has {members}")
        elif news.departed:
            scope.log("left_out", f"{news.departed} left out; {where} has {members}")
        if news.step < self.context.roster.round.step:
            scope.log("rolled_back", f"rolled back from step {news.rolled_back_from}", warning=True)

    def _preempted(self, client: Client) -> Error:
        who = f"the group of {client}" if self.context.roster.sizes.group_size > 1 else client
        return Error(
            ErrorCode.PREEMPTED,
            f"{who} has had a preemption notice and is out of the job; exit, to be restarted",
        )
