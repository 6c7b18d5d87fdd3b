"""`train`'s data plane with integers for arrays, on a network whose links can fail one by one."""

from collections import Counter, deque

from coordsvc_client.jax import StepAborted
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._lockstep import events as on
from coordsvc_client.jax._mesh.port import Endpoint
from tests.simulation.training.feed import Feed, Follower

SHARDS = 6
_PRIME = 2**61 - 1
_POLL = 0.1
_CONNECT_TIMEOUT = 10.0


def gradient(weights, step, shard):
    return (weights + 7 * step + 1) * (shard + 3) ** 5 % _PRIME


def update(weights, total):
    return (31 * weights + total) % _PRIME


def weights_without_faults(steps):
    """Before each step, and after the last."""
    history = [0]
    for step in range(steps):
        total = sum(gradient(history[-1], step, shard) for shard in range(SHARDS))
        history.append(update(history[-1], total))
    return history


class Network:
    """A fault is on the connections that one task dials to another.

    refuses   they are reset, and new ones are refused
    stalls    nothing gets through, and nothing says so
    loses     new ones pass their trial, and then are reset in a sum
    """

    def __init__(self):
        self.planes = []
        self.faults = []
        """Each is a manner, and the pairs of caller and callee."""
        self.met = Counter()
        """How often each manner has got in a worker's way."""

    def fault_on(self, caller, callee, manners=("refuses", "stalls", "loses")):
        for manner, pairs in self.faults:
            if manner in manners and (caller, callee) in pairs:
                self.met[manner] += 1
                return manner
        return None


class Link:
    def __init__(self, sender, receiver):
        self.ends = (sender, receiver)
        self.tasks = (sender.task_id, receiver.task_id)
        self.on_the_wire = deque()
        self.sent = self.received = 0
        self.closed = self.reset = False

    @property
    def ended(self):
        return self.closed or self.reset or not all(each.worker.alive for each in self.ends)


class FailedAfterCommit(Exception):
    pass


class Plane:
    is_lent, stride = False, 1

    def __init__(self, worker, network, program):
        """`program` stands for what a user's step function decides."""
        self.worker, self.task_id = worker, worker.task_id
        self.state = Snapshot.of(0, 0)
        self.round = self.endpoint = None
        self._network, self._program = network, program
        self._random = worker.cluster.random
        self._outgoing = self._incoming = self._expected = None
        self._open_for = self._offer = self._proposed = None
        self._closed = False
        self.feed, self.follower, self._total = Feed(), None, None
        self.replay_seconds = 0.05

    def listen(self, secret):
        self.endpoint = Endpoint(self.task_id, "host", len(self._network.planes))
        self._network.planes.append(self)
        return self.endpoint

    def open_round(self, kept, timeout):
        rnd = self.round
        if self._outgoing and not (self._outgoing.tasks[1] == rnd.successor in kept):
            self._outgoing.closed, self._outgoing = True, None
        if self._incoming and not (self._incoming.tasks[0] == rnd.predecessor in kept):
            self._incoming.closed, self._incoming = True, None
        self._expected = None if self._incoming else (rnd.predecessor, rnd.number)
        self._open_for, self._offer = rnd.number, None

    def offer_state(self, snapshot):
        self._offer = self.state

    def end_round(self):
        self._open_for = self._offer = self._proposed = None

    def drop_ring(self):
        for link in filter(None, (self._outgoing, self._incoming)):
            link.closed = True
        self._outgoing = self._incoming = self._expected = None

    async def adopt(self):
        self.state, self._proposed = self._proposed, None

    async def take_digests(self):
        await self.worker.sleep(0.2 * self._random.random())
        return on.DigestsTaken(((self._proposed or self.state).tree(),), ["weights"])

    def close(self):
        self._closed = True
        self.end_round()
        self.drop_ring()
        self.close_feed()
        self.unfollow()

    async def dial(self, successor, timeout, news):
        if self._outgoing or successor.task_id == self.task_id:
            return {}
        if problems := await self.ping([successor], timeout, news):
            return problems
        peer = self._network.planes[successor.port]
        if peer._expected != (self.task_id, self.round.number):
            return {peer.task_id: "it was closed"}
        self._outgoing = peer._incoming = Link(self, peer)
        peer._expected = None
        return {}

    async def ping(self, peers, timeout, news, *, both_ways=False):
        waiting = {each.task_id: self._network.planes[each.port] for each in peers}
        problems = {}

        def all_have_answered():
            for task_id, peer in list(waiting.items()):
                found = {self.path_to(peer), both_ways and peer.path_to(self)}
                if "refuses" in found:
                    problems[task_id] = f"task {task_id} refused"
                if "refuses" in found or "stalls" not in found:
                    del waiting[task_id]
            return not waiting

        try:
            await self._until(all_have_answered, min(timeout, _CONNECT_TIMEOUT), news)
        except StepAborted as error:
            problems |= dict.fromkeys(waiting, str(error))
        return problems

    async def copy(self, provider, timeout, news):
        self._program.on_stage(self, "blocking copy", self._network.planes[provider.port])
        if isinstance(offer := await self._take_offer(provider, timeout, news), on.CopyFailed):
            return offer
        self.state = Snapshot.of(offer.tree(), offer.step)
        return on.Copied()

    async def compare(self, provider, timeout, news):
        self._program.on_stage(self, "comparison", self._network.planes[provider.port])
        if isinstance(offer := await self._take_offer(provider, timeout, news), on.CopyFailed):
            return offer
        return on.Compared(() if offer.tree() == self.state.tree() else ("weights",))

    def pass_on(self):
        self.feed.pass_on(self.round.step, self._total)

    def close_feed(self):
        self.feed.close()

    def follow(self, source):
        peer = self._network.planes[source.port]
        self.follower = Follower(self, peer, self._program.backlog_limit)
        self._program.on_stage(self, "call", peer)

    def unfollow(self):
        if self.follower:
            self.follower.hang_up()
        self.follower = None

    async def advance(self, request, allow_donation):
        follower, began = self.follower, self.worker.clock.now
        for _ in range(3):
            if follower.inbox or follower.ended:
                break
            await self.worker.sleep(_POLL)
        if not follower.inbox:
            return follower.ended or on.FeedIdle(follower.received)
        kind, step, value = follower.inbox.popleft()
        if kind == "state":
            self.state = Snapshot.of(value, step)
            return on.FeedCopied(step)
        in_round = self.round and self._open_for == self.round.number
        stage = "compilation" if request.compiles else "last replay" if in_round else "replay"
        self._program.on_stage(self, stage, follower.source)
        began = self.worker.clock.now
        if step != self.state.step:
            raise AssertionError(f"the totals of step {step} came for step {self.state.step}")
        await self._replay(value, request.compiles, allow_donation)
        behind = None if follower.ended else follower.latest - self.state.step
        return on.Replayed(behind, self.worker.clock.now - began)

    async def _replay(self, total, compiles, allow_donation):
        weights, step = self.state.tree(), self.state.step
        await self.worker.sleep(self._program.compile_seconds * compiles)
        if self._program.commits:
            await allow_donation()
            self.state.values[0] = "donated"
        await self.worker.sleep(self.replay_seconds * (0.5 + self._random.random()))
        self.state = Snapshot.of(self._program.replayed(self, update(weights, total)), step + 1)

    async def rehearse(self, members, rank):
        await self.worker.sleep(self._program.compile_seconds)

    async def _take_offer(self, provider, timeout, news):
        peer = self._network.planes[provider.port]

        def flows():
            path = self.path_to(peer)
            if path == "refuses" or peer._open_for != self.round.number:
                raise StepAborted("the connection broke")
            return not path and peer._offer is not None

        if problems := await self.ping([provider], timeout, news):
            return on.CopyFailed(problems[peer.task_id])
        try:
            for _ in range(self._random.randint(1, 5)):
                await self._until(flows, timeout, news)
        except StepAborted as error:
            return on.CopyFailed(str(error))
        if peer._offer.step != self.round.step:
            return on.CopyFailed("it holds another step")
        return peer._offer

    async def run_step(self, timeout, news, vote, snapshot):
        rnd, weights, size = self.round, self.state.tree(), len(self.round.members)
        outgoing, incoming, clock = self._outgoing, self._incoming, self.worker.clock
        self._program.on_step(self)
        self.feed.begin_attempt(snapshot)
        await self.worker.sleep(0.5 * self._random.random())
        shards = range(rnd.rank, SHARDS, size)
        total = passing = sum(gradient(weights, rnd.step, shard) for shard in shards)
        for _ in range(size - 1):
            if not self._send(outgoing, passing):
                return on.StepFailed("the connection broke")
            began = clock.now
            try:
                await self._until(lambda: self._can_receive(incoming), timeout, news)
            except StepAborted as error:
                starved_at = None if news() else incoming.received
                waited = clock.now - began
                return on.StepFailed(str(error), waited, outgoing.sent, starved_at, waited)
            incoming.received += 1
            total += (passing := incoming.on_the_wire.popleft())
        self._total = total
        ready = on.StepReady(self._program.stops(rnd), (SHARDS,))
        if self._program.commits:
            if cause := await vote(ready):
                return on.StepFailed(cause)
            self.state.values[0] = "donated"
        await self.worker.sleep(0.2 * self._random.random())
        result = self._program.result(self, update(weights, total))
        self._proposed = Snapshot.of(result, rnd.step + 1)
        return on.StepFinished(ready, 0.0)

    def path_to(self, peer):
        if not peer.worker.alive or peer._closed:
            return "refuses"
        fault = self._network.fault_on(self.task_id, peer.task_id, ("refuses", "stalls"))
        return fault or (peer.worker.paused and "stalls")

    def _send(self, link, value):
        """Values carry no label, so one that is left over from another step spoils a total."""
        if link.ended:
            return False
        link.sent += 1
        link.on_the_wire.append(value)
        return True

    def _can_receive(self, link):
        fault = self._network.fault_on(*link.tasks)
        link.reset |= fault == "refuses" or (fault == "loses" and bool(link.on_the_wire))
        if fault == "stalls":
            return False
        if link.reset or (link.ended and not link.on_the_wire):
            raise StepAborted("the connection broke")
        return bool(link.on_the_wire)

    async def _until(self, ready, timeout, news):
        deadline = self.worker.clock.now + timeout
        await self.worker.sleep(_POLL * self._random.random())
        while not ready():
            if (reason := news()) or self.worker.clock.now > deadline:
                raise StepAborted(reason or "the peer was silent")
            await self.worker.sleep(_POLL)
