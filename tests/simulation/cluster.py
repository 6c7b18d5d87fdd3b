"""The real core and the real client, joined by a network that only exists in virtual time."""

import gc
import math
import random
import types
from collections import deque

from coordsvc.chaos.record.history import Event, History
from coordsvc.chaos.record.recorder import Recorder
from coordsvc.core import Coordinator, Link, Malformed, Received, StreamClosed, Tick, Timing
from coordsvc.server import intake
from coordsvc.store import MemoryStore
from coordsvc_client import Client, _lifetime
from coordsvc_client._client import Incarnation
from coordsvc_client._host.blocking import run_blocking
from coordsvc_client._host.tracing import watch
from coordsvc_client._session.caller import Caller
from coordsvc_client._session.state import Session
from coordsvc_proto import wire
from coordsvc_proto.messages import ClientFrame, Error, ErrorCode, Hello, ServerFrame
from coordsvc_proto.net.backoff import Outage
from tests.simulation.kernel import Clock, Process, Waiter

HEARTBEAT_TIMEOUT = 4.0


class Cluster:
    def __init__(self, seed=0, timing=None, latency=0.0, encode=True):
        self.random = random.Random(seed)
        self.clock = Clock()
        self.timing = timing or Timing()
        self.latency = latency
        self.encode = encode
        self.store = MemoryStore()
        self.history = History()
        self.log = []
        self.writes = 0
        self.workers = []
        self.streams = {}
        self.relays = []
        self.core = None
        self._streams_opened = 0
        self._starts = 0
        self._doom = None
        self._alarm = math.inf
        self.start_coordinator()

    def start_coordinator(self):
        self._starts += 1
        stored = run_blocking(self.store.load())
        self.core = Coordinator(self.timing, f"start{self._starts}", self.clock.now, stored)
        self._alarm = math.inf
        self.handle(Tick())

    def crash_coordinator(self):
        """What it has stored stays; what it had yet to get onto the wire is lost."""
        self.core = None
        for stream in list(self.streams.values()):
            stream.cut()

    def crash_at_the_next_write(self, *, stores, then):
        """Just before it, or just after it, with its answers reaching only some clients."""
        self._doom = types.SimpleNamespace(stores=stores, then=then)

    def spare_the_coordinator(self):
        self._doom = None

    def handle(self, event):
        if self.core is None:
            return None
        effects = self.core.handle(event, self.clock.now)
        if effects.writes:
            self.writes += 1
            doom, self._doom = self._doom, None
            if doom is None or doom.stores:
                run_blocking(self.store.write(effects.writes))
            if doom is not None:
                return self._crash_in_mid_write(doom, effects)
        self._note(effects)
        self._send(effects)
        if (deadline := self.core.next_deadline()) < self._alarm:
            self._alarm = deadline
            self.clock.at(deadline, self._ring)
        return effects.reply

    def over_the_wire(self, frame):
        return (wire.parse(type(frame), wire.serialize(frame)) if self.encode else frame).body

    def open_stream(self, client, server=None):
        """Each end is a worker, a relay or, by default for the server, the coordinator."""
        self._streams_opened += 1
        server = server or self
        stream = Stream(self, client, server, self._streams_opened)
        server.streams[stream.number] = stream
        return stream

    def run(self, action):
        action()

    def on_message(self, stream, message):
        """From a worker it is one plain value, and from a relay a `ClientBatch`."""
        if isinstance(message, bytes):
            for event in intake.events(stream.number, message):
                assert not isinstance(event, Malformed), event
                self.handle(event)
        else:
            body = self.over_the_wire(ClientFrame(0, message))
            self.handle(Received(Link(stream.number, 0), body))

    def on_stream_closed(self, stream):
        self.handle(StreamClosed(stream.number))

    def delay(self):
        return self.random.expovariate(1 / self.latency) if self.latency else 0.0

    def coordinator_size(self):
        """How many references the core and its store hold. The few sweepable timers aside."""
        seen, queue, size = set(), deque([self.core, self.store]), 0
        while queue:
            for each in gc.get_referents(queue.popleft()):
                size += 1
                opaque = isinstance(each, type | types.ModuleType | str | bytes | int | float)
                if id(each) not in seen and not opaque:
                    seen.add(id(each))
                    is_function = isinstance(each, types.FunctionType)
                    queue.append(each.__closure__ if is_function else each)
        return size

    def close(self):
        for worker in self.workers:
            worker.recording = False
            worker.discard()

    def _note(self, effects):
        self.log += [line.text for line in effects.log]
        self.history.events += [
            Event(self.clock.now, line.event, line.text, line.task_id) for line in effects.log
        ]

    def _send(self, effects):
        for send in effects.sends:
            body = self.over_the_wire(ServerFrame((), (), send.body))
            recipients = {}
            for link, call_id in send.to:
                recipients.setdefault(link.stream, []).append((link.slot, call_id))
            for number, pairs in recipients.items():
                if number in self.streams:
                    slots, call_ids = zip(*pairs, strict=True)
                    self.streams[number].to_client(ServerFrame(slots, call_ids, body, send.mark))

    def _crash_in_mid_write(self, doom, effects):
        self.core = None
        if doom.stores:
            self._note(effects)
            self._send(effects)
        for stream in list(self.streams.values()):
            stream.cut(lets_replies_arrive=self.random.random() < 0.5)
        doom.then()

    def _ring(self):
        if self._alarm <= self.clock.now:
            self._alarm = math.inf
            self.handle(Tick())


class Stream:
    """Delivers in order, each way, until a fault. Each end hears of its closing separately."""

    def __init__(self, cluster, client, server, number):
        self.number = number
        self.server = server
        self._cluster = cluster
        self._client = client
        self.loses_requests = self.loses_replies = False
        self._last_up = self._last_down = 0.0

    def to_server(self, message):
        def arrive():
            if not self.loses_requests and self.number in self.server.streams:
                self.server.on_message(self, message)

        self._upstream(lambda: self.server.run(arrive))

    def to_client(self, frame):
        def arrive():
            if not self.loses_replies:
                self._client.run(lambda: self._client.on_frame(self, frame))

        self._downstream(arrive)

    def close_from_client(self):
        """Behind what has been sent already, as when a process exits."""
        self._upstream(lambda: self.loses_requests or self._server_notices())

    def cut(self, lets_replies_arrive=False):
        self.loses_requests = True
        self.loses_replies |= not lets_replies_arrive
        self._upstream(self._server_notices)
        self._downstream(self._client_notices)

    def go_silent(self, *, requests=True, replies=True):
        """Only unanswered pings end it."""
        self.loses_requests |= requests
        self.loses_replies |= replies
        clock, chance = self._cluster.clock, self._cluster.random
        clock.after(HEARTBEAT_TIMEOUT, self._server_notices)
        clock.after(HEARTBEAT_TIMEOUT * chance.uniform(0.2, 1.5), self._client_notices)

    def _upstream(self, action):
        self._last_up = max(self._last_up, self._cluster.clock.now + self._cluster.delay())
        self._cluster.clock.at(self._last_up, action)

    def _downstream(self, action):
        self._last_down = max(self._last_down, self._cluster.clock.now + self._cluster.delay())
        self._cluster.clock.at(self._last_down, action)

    def _server_notices(self):
        def notice():
            if self.server.streams.pop(self.number, None):
                self.server.on_stream_closed(self)

        self.server.run(notice)

    def _client_notices(self):
        self._client.run(lambda: self._client.on_closed(self))


class Worker(Process):
    """A process with one client. It is that client's transport, and its `connect` block."""

    def __init__(self, cluster, task_id, job="job", connect_timeout=600, **hello):
        super().__init__(cluster.clock)
        cluster.workers.append(self)
        self.cluster = cluster
        self.task_id = task_id
        self.session = Session(
            Hello(job, task_id, cluster.random.randbytes(16), **hello), self.clock
        )
        self.session.wake = self._wake
        self.incarnation = Incarnation(Caller(self.session, lambda: Waiter(self)), self.clock)
        self.client = None
        self.stream = None
        self.offline = False
        self.recording = True
        self._connect_timeout = connect_timeout
        self._outage = None
        self._silent_relay = None
        self._recorder = None
        self._waking = False
        self._pauses = 0

    async def __aenter__(self):
        await _lifetime.enter(self.incarnation, self)
        self.client = Client(self.incarnation)
        if self.task_id is not None:
            who = (self.task_id, self.client.incarnation)
            size = self.cluster.history.group_size = self.client.group_size
            self._recorder = Recorder(*who, self.clock, self._record, size)
            watch(self.incarnation.caller, self._recorder)
        return self.client

    async def __aexit__(self, kind, error, traceback):
        if self.alive:
            await _lifetime.leave(self.incarnation, self, error)

    def kill(self):
        super().kill()
        if self._recorder is not None:
            self._recorder.exited()
        self._hang_up()

    def pause(self):
        self.paused = True
        self._pauses += 1
        pause = self._pauses

        def pings_time_out():
            if self.paused and pause == self._pauses and self.stream is not None:
                self.stream.cut()

        self.clock.after(HEARTBEAT_TIMEOUT, pings_time_out)

    def cut(self):
        if self.stream is not None:
            self.stream.cut()

    def go_silent(self, **directions):
        if self.stream is not None:
            self.stream.go_silent(**directions)

    def start(self):
        self._dial()

    def close(self, on_closed):
        self._hang_up()
        on_closed()

    def on_frame(self, stream, frame):
        if stream is self.stream:
            for call_id in frame.call_ids:
                self.session.receive(call_id, frame.body, frame.mark)
            if self.session.connected:
                self._outage = None

    def on_closed(self, stream):
        if stream is self.stream:
            self._silent_relay = stream.server if getattr(stream.server, "paused", False) else None
            self._hang_up()
            self.session.stream_closed()
            if self._outage is None:
                self._dial()
            else:
                self._back_off()

    def _dial(self):
        if self.session.ended is not None or self.stream is not None:
            return
        if self._outage is None:
            self._outage = Outage(self.clock.now, self._connect_timeout, self.cluster.random.random)
        hello = self.session.stream_opened()
        relay = self._next_relay()
        if self.offline or (relay is None and self.cluster.core is None):
            self._back_off()
            return
        stream = self.stream = self.cluster.open_stream(self, relay)
        stream.to_server(hello)
        timeout = self._outage.attempt_timeout(self.clock.now)
        self.after(timeout, lambda: self.session.connected or self.on_closed(stream))

    def _next_relay(self):
        """Its own or the next, or None for the coordinator. It keeps off one that went silent."""
        relays = self.cluster.relays
        first = (self.task_id or 0) % len(relays) if relays else 0
        usable = (each for each in (*relays[first:], *relays[:first]) if each.trunk is not None)
        return next((each for each in usable if each is not self._silent_relay), None)

    def _back_off(self):
        if (delay := self._outage.delay_after_failure(self.clock.now)) is None:
            self.session.end(Error(ErrorCode.UNAVAILABLE, "no coordinator answered"))
        else:
            self.after(delay, self._dial)

    def _hang_up(self):
        if self.stream is not None:
            self.stream.close_from_client()
            self.stream = None

    def _wake(self):
        if not self._waking:
            self._waking = True
            self.after(0, self._send)

    def _send(self):
        self._waking = False
        while self.stream is not None and (call := self.session.next_call()):
            self.stream.to_server(call)

    def _record(self, operation):
        if self.recording:
            self.cluster.history.operations.append(operation)
