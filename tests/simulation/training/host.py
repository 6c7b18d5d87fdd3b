"""What `train` needs of its machine, on virtual time: an executor, and a place for checkpoints."""

from concurrent.futures import Future

from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._errors import Damaged, Unfinished
from tests.simulation.kernel import Waiter


class Executor:
    def __init__(self, worker, problems):
        self.now = worker.clock
        self._worker = worker
        self._random = worker.cluster.random
        self._problems = problems
        self._started = []

    async def offload(self, work):
        await self._worker.sleep(0.1 * self._random.random())
        return work()

    def detach(self, name, work):
        """Only saves and their clean-up come here. Some outlast several steps."""
        future = Future()
        seconds = self._random.choice([0.1, 0.5, 3.0]) * self._random.random()
        self._worker.after(seconds, lambda: future.set_result(work()))
        return future

    def start(self, name, task):
        async def run():
            try:
                result = await task()
            except Exception as error:
                self._problems.append(f"{name} failed in the background: {error!r}")
            else:
                if not future.cancelled():
                    future.set_result(result)

        if not self._worker.alive:  # It is being unwound, after the run.
            return Future()
        future, running = Future(), self._worker.spawn(run())
        future.add_done_callback(lambda _: future.cancelled() and running.cancel())
        self._started.append(future)
        return future

    async def wait(self, future, timeout=float("inf")):
        if not future.done():
            waiter = Waiter(self._worker)
            future.add_done_callback(waiter.deliver)
            await waiter.wait(None if timeout > 1e9 else timeout)
        return future.done()

    async def sleep(self, seconds):
        await self._worker.sleep(seconds)

    def close(self):
        for future in self._started:
            future.cancel()


class Storage:
    """One for the job. It keeps the latest checkpoint alone, as `keep=1` does."""

    def __init__(self):
        self.complete = {}
        self.unfinished = set()
        self.ever_saved = []
        self.doomed_saves = []
        """For each of the next saves, what to call when it fails halfway."""

    def begin_at(self, state):
        pass

    def try_out(self):
        return None

    def check_shared(self, job_is_new):
        pass

    def initial_step(self):
        return None

    def doubt(self, step):
        pass

    def sweep(self, final):
        self.unfinished.clear()

    def steps(self):
        return self.complete.keys() | self.unfinished

    def load(self, step, like):
        if step not in self.complete:
            raise Unfinished("half") if step in self.unfinished else Damaged("it is gone")
        return Snapshot.of(self.complete[step], step)

    def save(self, step, take_state):
        if self.doomed_saves:
            self.doomed_saves.pop()()
            self.unfinished.add(step)
            raise OSError("the upload broke off")
        self.complete[step] = take_state().tree()
        self.ever_saved.append((step, self.complete[step]))

    def prune(self, saved, failed, under_way):
        for step in self.steps():
            if step < saved and step not in under_way:
                self.complete.pop(step, None)
                self.unfinished.discard(step)

    def keep_without_upload(self, step, take_state):
        return None

    def lacks_upload(self, step):
        return False
