"""Both ends of a background join, with integers for arrays."""

from collections import deque

from coordsvc_client.jax._lockstep import events as on

_POLL = 0.05
_SILENCE = 10.0


class Feed:
    def __init__(self):
        self.is_open = False
        self.waiting, self._served = [], []

    def begin_attempt(self, snapshot):
        self.is_open = True
        self._served = [each for each in self._served if not each.closed]
        waiting, self.waiting = self.waiting, []
        busy = any(each.unsent and each.unsent[0][0] == "state" for each in self._served)
        state = snapshot() if waiting and not busy else None
        for each in waiting:
            if state is None:
                each.closed = each.turned_away = True
            else:
                each.unsent.append(("state", state.step, state.tree()))
                self._served.append(each)

    def pass_on(self, step, total):
        for each in self._served:
            each.closed |= len(each.unsent) > each.limit
            each.unsent.append(("totals", step, total))

    def close(self):
        for each in (*self.waiting, *self._served):
            each.closed = True
        self.is_open, self.waiting = False, []


class Follower:
    """Its receiving goes on while the joiner replays, and stops while either end is frozen."""

    def __init__(self, plane, source, limit):
        self.source, self.limit = source, limit
        self.unsent, self.inbox = deque(), deque()
        self.closed = self.turned_away = False
        self.ended = None
        self.received = self.latest = 0
        self._plane, self._worker = plane, plane.worker
        self._receiving = self._worker.spawn(self._receive())

    def hang_up(self):
        self.closed = True

    async def _receive(self):
        plane, source, worker = self._plane, self.source, self._worker
        chance, began = worker.cluster.random, worker.clock.now
        while (path := plane.path_to(source)) == "stalls" and worker.clock.now < began + _SILENCE:
            await worker.sleep(_POLL)
        self.turned_away = not path and not source.feed.is_open
        self.closed |= bool(path) or self.turned_away
        source.feed.waiting += [] if self.closed else [self]
        pieces_left = chance.randint(2, 20)  # Of the state.
        while not self.closed and (path := plane.path_to(source)) != "refuses":
            if self.unsent and not path:
                self.received, pieces_left = self.received + 1, pieces_left - 1
                if pieces_left > 0:
                    plane._program.on_stage(plane, "copy", source)
                elif len(self.inbox) > self.limit:
                    self.closed, self.inbox = True, deque([self.inbox[0]])
                    self.ended = on.FeedLost("no room", overflow=True)
                    return
                else:
                    self.inbox.append(item := self.unsent.popleft())
                    rounds = (item[0] == "totals") + len(self.unsent)
                    self.latest = item[1] + rounds * plane.stride
            await worker.sleep(_POLL * (0.5 + chance.random()))
        self.closed, self.ended = True, on.FeedLost("it broke", busy=self.turned_away)
