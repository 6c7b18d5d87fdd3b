"""One job, and every change in the life of its clients: connect, lose, return, leave."""

import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from coordsvc.core.barriers.settling import Barriers
from coordsvc.core.barriers.watches import Watchers
from coordsvc.core.events import Link
from coordsvc.core.jobs import admission
from coordsvc.core.jobs.client import Client, Refusal
from coordsvc.core.jobs.keys import Keys
from coordsvc.core.jobs.ledger import Ledger
from coordsvc.core.jobs.roster import Roster
from coordsvc.core.memory import CLIENT_BYTES
from coordsvc.core.persistence.records import JobRecord, Presence, Sizes
from coordsvc.core.persistence.write_marks import Verdict
from coordsvc.core.timers import Timer
from coordsvc.core.world import Scope
from coordsvc_proto import checks, limits
from coordsvc_proto.messages import Done, Error, ErrorCode, Hello, Leave, LeaveReason, Welcome

_PRESENCE_AFTER = {
    LeaveReason.DONE: Presence.DONE,
    LeaveReason.PREEMPTED: Presence.LEFT,
    LeaveReason.FAILED: Presence.FAILED,
}
CANCELLED_ITS_WAIT = "it cancelled its wait at a barrier"
_LEFT = Error(ErrorCode.LEFT, "this client has left the job; connect again to take part")


class Job:
    def __init__(self, scope: Scope, record: JobRecord, expire: Callable[[], None]) -> None:
        self.scope = scope
        self.record = record
        self.roster = Roster(scope)
        self.roster.sizes = record.sizes
        self.ledger = Ledger(scope)
        self.keys = Keys(scope, self.ledger)
        self.barriers = Barriers(scope, self.roster, self.ledger)
        self.finish_watchers = Watchers()
        self._observers: dict[bytes, Client] = {}
        self._tally: Counter[str] = Counter()
        self._expire = expire
        self._expiry: Timer | None = None

    @property
    def state(self) -> str:
        if self.record.failure is not None:
            return "failed"
        if self.record.finished:
            return "finished"
        return "cold" if self.roster.cold else "running"

    @property
    def over(self) -> bool:
        return self.record.finished or self.record.failure is not None

    def end_error(self) -> Error:
        """Why a job that is over takes no more part in anything."""
        job, remedy = self.scope.job, f"To run it again, {self._how_to_free()}"
        if self.record.failure is None:
            return Error(ErrorCode.JOB_FINISHED, f"job {job!r} has finished. {remedy}")
        return Error(ErrorCode.JOB_FAILED, f"job {job!r} failed: {self.record.failure}. {remedy}")

    def connect(self, link: Link, hello: Hello) -> None:
        if self.record.failure is not None:
            raise Refusal(self.end_error())
        if hello.job_uid:
            self._check_mark(hello)
        if hello.task_id is None:
            known = self._observers.get(hello.nonce)
        else:
            known = self.roster.clients.get(hello.task_id)
        if known is not None and known.nonce == hello.nonce:
            client = self._resume(known, hello)
        elif hello.job_uid or (known is not None and hello.nonce in known.replaced_nonces):
            raise Refusal(_superseded(known))
        elif self.record.finished:
            raise Refusal(self.end_error())
        elif hello.task_id is None:
            client = self._add_observer(hello)
        else:
            client = self._add_task(hello, hello.task_id, known)
        client.link, client.attempt = link, hello.attempt
        self.scope.world.links.add(link, self.scope.job, client)
        group_size = self.record.sizes.group_size
        welcome = Welcome(self.record.uid, client.incarnation, group_size=group_size)
        self.scope.send(welcome, [(link, 0)])

    def disconnect(self, client: Client, grace: float, cause: str) -> None:
        client.link = None
        self.roster.in_grace[client.id] = None
        client.grace = self.scope.after(grace, lambda: self.lose(client, cause))

    def lose(self, client: Client, cause: str) -> None:
        self.scope.log("lost", f"{client} lost: {cause}", client.id, warning=True)
        client.last_error = f"lost: {cause}"
        self._end_grace(client)
        for call in client.barrier_waits():
            self.ledger.withdraw(call)
        self.keys.withdraw_waits(client)
        self.ledger.void_answers(client)
        self._set_presence(client, Presence.LOST)
        self.barriers.exclude(client, "it was lost")  # It may reconnect, and yet be stuck.
        if not client.recoverable:
            self.fail(f"{client} is not recoverable, and was lost: {cause}")

    def on_exit(self, client: Client, cause: str) -> None:
        """A launcher saw its process end."""
        if client.presence is Presence.PRESENT:
            # The process may have been a wrapper, so its client must not go on unawares.
            self._dismiss(client, Error(ErrorCode.SUPERSEDED, f"its launcher saw {client} exit"))
            self.lose(client, cause)
        elif client.presence is Presence.LOST:
            client.last_error = f"lost: {cause}"
            self.roster.save(client)

    def leave(self, client: Client, request: Leave) -> None:
        presence = _PRESENCE_AFTER[request.reason]
        if presence is Presence.FAILED:
            client.last_error = request.error
            self.scope.log("failed", f"{client} failed: {request.error}", client.id, warning=True)
        else:
            self.scope.log("left", f"{client} left, {request.reason.name.lower()}", client.id)
        last_round = request.last_round
        was_source = last_round is not None and client.synced_ever_since(last_round)
        self._retire(client, presence, _LEFT, "it left")
        if presence is Presence.DONE:
            self.roster.note_done(client)
            if was_source and last_round is not None:
                self.barriers.drop_joiners_left_alone(last_round)
        elif presence is Presence.FAILED and not client.recoverable:
            self.fail(f"{client} is not recoverable, and failed: {request.error}")
        elif client.is_observer and not client.recoverable:
            # A task's restart would fail the job, but an observer's looks like any new observer.
            self.fail(f"{client} is not recoverable, and was preempted")

    def fail(self, reason: str) -> None:
        if not self.over:
            self._update(replace(self.record, failure=checks.clip_error(reason)))
            self.scope.log("job_failed", f"failed: {reason}", warning=True)
            self.disband(self.end_error())

    def disband(self, error: Error) -> None:
        """Sends every client away."""
        clients = list(self.roster.clients.values())
        self.scope.world.dismiss([each.link for each in clients if each.link is not None], error)
        for client in clients:
            client.link = None
            self.ledger.keep_only(client, ())
        for client in clients:
            if client.presence is Presence.PRESENT:
                self._end_grace(client)
                self._set_presence(client, Presence.LEFT)
                if client.synced:
                    self.roster.drop(client, "the job is over")
        self._time_expiry(False)

    def settle(self) -> None:
        if self.record.failure is None:
            self.barriers.settle(self._is_complete)
            if not self.record.finished and self._is_complete():
                self._finish()
        self._time_expiry(not self._tally["present"])

    def adopt(self, client: Client) -> None:
        """Lists a client, new or restored."""
        self.roster.clients[client.id] = client
        if client.is_observer:
            self._observers[client.nonce] = client
        self._count(client, +1)

    def _check_mark(self, hello: Hello) -> None:
        verdict = self.scope.write_marks.judge(hello.mark)
        if verdict is Verdict.MISSING:
            # The others may have acted on the lost writes too, so nobody can go on.
            who = "an observer" if hello.task_id is None else f"task {hello.task_id}"
            self.fail(
                f"the coordinator's store has lost writes that {who} had seen, as it does when "
                "an older copy is put back, or a disk loses what it had reported as written"
            )
            raise Refusal(self.end_error())
        if verdict is Verdict.TOO_OLD_TO_TELL:
            message = (
                "this client has been away for more restarts of the coordinator than the limit "
                f"MAX_REMEMBERED_STARTS = {limits.MAX_REMEMBERED_STARTS}; connect again"
            )
            raise Refusal(Error(ErrorCode.SUPERSEDED, message))

    def _resume(self, client: Client, hello: Hello) -> Client:
        if client.presence not in (Presence.PRESENT, Presence.LOST):
            raise Refusal(_LEFT)
        moved = Error(ErrorCode.SUPERSEDED, f"{client} has reconnected on another stream")
        if hello.attempt <= client.attempt:
            raise Refusal(moved)
        self._dismiss(client, moved)
        wait = client.wait
        self.ledger.keep_only(client, set(hello.open_calls))
        if client.wait is not wait:
            # Its Cancel is yet to come. Until then, the others would take it for a straggler.
            self.barriers.drop_out(client, CANCELLED_ITS_WAIT)
        self._end_grace(client)
        if client.presence is Presence.LOST:
            self._set_presence(client, Presence.PRESENT)
            self.scope.log("reconnected", f"{client} is back, {client.state}", client.id)
            self.barriers.setup.on_return(client)
        return client

    def _add_task(self, hello: Hello, task_id: int, old: Client | None) -> Client:
        declares = self.record.sizes == Sizes()
        sizes = admission.declared_sizes(hello, task_id) if declares else self.record.sizes
        admission.check_fit(hello, task_id, sizes, self._how_to_free())
        checks.within(
            "MAX_JOB_METADATA_BYTES",
            self._tally["metadata"] + len(hello.metadata) - (len(old.metadata) if old else 0),
            "the total in bytes of the job's metadata",
            "store the data under keys",
        )
        growth = len(hello.metadata) - (len(old.metadata) if old else -CLIENT_BYTES)
        self.scope.account.check_room(growth, f"task {task_id}")
        if declares:
            self._update(replace(self.record, sizes=sizes))
            self.roster.sizes = sizes
            # They depend on the sizes, and until now only observers, who use none, have come.
            self.barriers = Barriers(self.scope, self.roster, self.ledger)
        client = _new_client(task_id, old.incarnation + 1 if old else 1, hello)
        if old is not None:
            self._replace(old, client)
        self.adopt(client)
        self.roster.save(client)
        self.scope.log("joined", f"{client} joined as incarnation {client.incarnation}", task_id)
        return client

    def _replace(self, old: Client, new: Client) -> None:
        if not old.recoverable and old.presence is not Presence.DONE:
            self.fail(f"{old} is not recoverable, and restarted")
            raise Refusal(self.end_error())
        self._retire(old, old.presence, _superseded(new), "it restarted")
        self._count(old, -1)
        new.replaced_nonces = (*old.replaced_nonces, old.nonce)[-limits.MAX_REPLACED_NONCES :]
        new.last_error, new.reports = old.last_error, old.reports
        for mate in self.roster.mates(old):
            if mate.absence and not mate.deserted:
                mate.deserted = True
                self.roster.save(mate)

    def _add_observer(self, hello: Hello) -> Client:
        if len(self._observers) >= limits.MAX_OBSERVERS:
            absent = (c for c in self._observers.values() if c.presence is not Presence.PRESENT)
            if (oldest := next(absent, None)) is not None:
                self.ledger.keep_only(oldest, ())
                self._count(oldest, -1)
                self.scope.account.add(-oldest.reports.size if oldest.reports else 0)
                del self._observers[oldest.nonce], self.roster.clients[oldest.id]
                self.scope.store(("client", oldest.id), None)
        count = len(self._observers) + 1
        checks.within("MAX_OBSERVERS", count, "the number of observers", "connect fewer")
        self.scope.account.check_room(CLIENT_BYTES, "another observer")
        seen = self.record.observers_seen + 1
        self._update(replace(self.record, observers_seen=seen))
        client = _new_client(-seen, seen, replace(hello, metadata=b""))
        self.adopt(client)
        self.roster.save(client)
        self.scope.log("joined", f"{client} joined")
        return client

    def _retire(self, client: Client, presence: Presence, last_word: Error, because: str) -> None:
        self._dismiss(client, last_word)
        self._end_grace(client)
        self.ledger.keep_only(client, ())
        self._set_presence(client, presence)
        self.barriers.drop_out(client, because)

    def _dismiss(self, client: Client, error: Error) -> None:
        if client.link is not None:
            self.scope.world.dismiss([client.link], error)
            client.link = None

    def _end_grace(self, client: Client) -> None:
        if client.grace is not None:
            client.grace.cancel()
            client.grace = None
            del self.roster.in_grace[client.id]
            self.barriers.on_grace_end(client)

    def _set_presence(self, client: Client, presence: Presence) -> None:
        self._count(client, -1)
        client.mark_absent(self.scope.world.now)
        client.presence = presence
        self._count(client, +1)
        self.roster.save(client)

    def _count(self, client: Client, sign: int) -> None:
        self.barriers.roll_calls.on_change(client)
        self._tally["metadata"] += sign * len(client.metadata)
        self.scope.account.add(sign * (CLIENT_BYTES + len(client.metadata)))
        if client.presence is Presence.PRESENT:
            self._tally["present"] += sign
            self._tally["present tasks"] += sign * (not client.is_observer)
        elif client.presence is Presence.DONE:
            self._tally["done"] += sign * (0 <= client.id < self.record.sizes.num_tasks)

    def _is_complete(self) -> bool:
        if self.roster.round.number:
            return self.roster.cold and self.roster.round.member_done
        all_done = 0 < self._tally["done"] == self.record.sizes.num_tasks
        return all_done and not self._tally["present tasks"]

    def _finish(self) -> None:
        self._update(replace(self.record, finished=True))
        self.scope.log("job_finished", "finished")
        self.ledger.reply(self.finish_watchers.calls, Done())
        waits = [call for client in self.roster.clients.values() for call in client.calls.values()]
        self.ledger.reply(waits, self.end_error())

    def _time_expiry(self, running: bool) -> None:
        if running and self._expiry is None:
            self._expiry = self.scope.after(self.scope.world.timing.job_ttl, self._expire)
        elif not running and self._expiry is not None:
            self._expiry.cancel()
            self._expiry = None

    def _update(self, record: JobRecord) -> None:
        self.record = record
        self.scope.store(("job",), record)

    def _how_to_free(self) -> str:
        job = self.scope.job
        argument = f"-- {shlex.quote(job)}" if job.startswith("-") else shlex.quote(job)
        return f"choose another job name, or free this one with: coordsvc delete {argument}"


def _new_client(client_id: int, incarnation: int, hello: Hello) -> Client:
    recoverable = not hello.unrecoverable
    return Client(client_id, incarnation, hello.nonce, recoverable, hello.metadata, hello.launch_id)


def _superseded(successor: Client | None) -> Error:
    if successor is None:
        return Error(
            ErrorCode.SUPERSEDED,
            "the job no longer knows this client: a lost observer makes room for new ones at the "
            f"limit MAX_OBSERVERS = {limits.MAX_OBSERVERS:,}; connect again",
        )
    return Error(
        ErrorCode.SUPERSEDED,
        f"another process has connected as {successor} (incarnation {successor.incarnation}); "
        "exit, and check that no two workers share a task id",
    )
