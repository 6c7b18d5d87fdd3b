"""Tells a race as a script, on the real core and the real client, in virtual time.

Each call runs everything that it sets off, and returns a `Task`: `.pending` while it waits, then
`.result` or `.error`. Time passes only in `story.wait`.
"""

import inspect

from coordsvc_proto import admin
from tests.simulation.cluster import Cluster, Worker

GRACE = 1.0
JOIN_TIMEOUT = 30.0


class Story(Cluster):
    def __init__(self):
        super().__init__()
        self.exempt_from = set()
        self._sizes = {}

    def wait(self, seconds=0.0):
        self.clock.run_until(self.clock.now + seconds)

    def connect(self, task_id, **options):
        actor = Actor(self, task_id, **{**self._sizes, **options})
        actor.connecting = actor.do(actor.__aenter__())
        return actor

    def observer(self, **options):
        return self.connect(None, **options)

    def connected(self, count, **sizes):
        """A job of `count` tasks, before its first barrier."""
        self._sizes = {"num_tasks": count, **sizes}
        return [self.connect(task_id) for task_id in range(count)]

    def running(self, count, step=0, **sizes):
        """A job of `count` tasks, in its first round."""
        actors = self.connected(count, **sizes)
        self.next_round(*actors, step=step)
        return actors

    def next_round(self, *actors, **options):
        """The actors call begin_loop in this order. Returns the first one's round."""
        calls = [actor.begin_loop(**options) for actor in actors]
        for actor, call in zip(actors, calls, strict=True):
            actor.round = call.result
        return actors[0].round

    def restart(self, actor, **options):
        actor.kill()
        return self.connect(actor.task_id, **options)

    def command(self, command):
        reply = self.handle(command)
        self.wait()
        return reply

    def exclude(self, actor):
        return self.command(admin.ExcludeTaskRequest("job", actor.task_id))

    def status(self):
        return self.command(admin.GetJobRequest("job"))

    def restart_coordinator(self):
        self.crash_coordinator()
        self.start_coordinator()
        self.wait()


class Actor(Worker):
    """A worker whose client's methods can be called without `await`."""

    def __getattr__(self, name):
        return _Calls(self, self.client).__getattr__(name)

    @property
    def kv(self):
        return _Calls(self, self.client.kv)

    def do(self, coroutine):
        task = self.spawn(coroutine)
        self.cluster.wait()
        return task

    def next(self, loop):
        """The loop's next round, or None at its end."""

        async def advance():
            return await anext(loop, None)

        return self.do(advance())

    def cancel(self, task):
        task.cancel()
        self.cluster.wait()

    def leave(self, error=None):
        return self.do(self.__aexit__(None, error, None))

    def kill(self):
        super().kill()
        self.cluster.wait()

    def disconnect(self):
        """Closes its connection, and keeps it from making another."""
        self.offline = True
        self.cut()
        self.cluster.wait()

    def reconnect(self):
        self.offline = False
        self._dial()
        self.cluster.wait()

    def lose(self):
        self.disconnect()
        self.cluster.wait(GRACE)


class _Calls:
    def __init__(self, actor, target):
        self._actor = actor
        self._target = target

    def __getattr__(self, name):
        def call(*args, **kwargs):
            result = getattr(self._target, name)(*args, **kwargs)
            if inspect.iscoroutine(result):
                return self._actor.do(result)
            self._actor.cluster.wait()
            return result

        return call


def raised(task, kind, text=""):
    """Asserts that the call has ended in this error, and returns the error."""
    assert not task.pending, "the call is still waiting"
    assert type(task.error) is kind, f"expected {kind.__name__}, got {task.error!r}"
    assert text in str(task.error), str(task.error)
    return task.error
