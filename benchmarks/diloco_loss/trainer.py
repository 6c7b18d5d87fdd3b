"""One worker of one job: LABEL STEPS SEED LOG."""

import os
import signal
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import optax

from benchmarks.diloco_loss.log import Log
from benchmarks.diloco_loss.plan import EVALUATE_EVERY, JOBS, SYNC_EVERY, WORKERS, Job, kill_step
from coordsvc_client import connect_sync
from coordsvc_client.jax import InnerStep, Loader, SyncStep, train_diloco_sync, train_sync

# A restart takes as long as hundreds of this model's steps. Without a pause in each step, the job
# with kills would mostly be a job of three workers.
_PAUSE_WHILE_SHORT = 0.05

model = import_module("examples.diloco.model")


class Trainer:
    def __init__(self, job: Job, steps: int, seed: int, log: Path) -> None:
        self._job, self._steps = job, steps
        self._task = int(os.environ.get("COORDSVC_TASK_ID", 0))
        self._log = Log(log, self._task)
        self._optimizer = model.new_optimizer(steps, job.rate)
        params = model.new_params(seed)
        self._initial = params, self._optimizer.init(params)
        self._train_step = jax.jit(self._learn, donate_argnums=(0, 1))

    def run(self) -> None:
        methods = {"train": self._synchronous, "diloco": self._diloco, "alone": self._alone}
        params = methods[self._job.method]()
        if self._task == 0:
            self._log.note("loss", self._steps, model.held_out_loss(params))

    def _alone(self) -> Any:
        params, moments = self._initial
        for index in range(self._steps):
            self._evaluate(params, index)
            self._log.note("batch", index, index)
            params, moments = self._train_step(params, moments, model.batch(index))
        return params

    def _synchronous(self) -> Any:
        numbers = Loader(range(self._steps * WORKERS), WORKERS)
        gradients, update = jax.jit(jax.grad(model.loss)), jax.jit(self._update)

        def step_fn(state: Any, step: SyncStep) -> Any:
            def of_batch(params: Any, number: int, _key: jax.Array) -> Any:
                self._log.note("batch", step.index, number)
                return gradients(params, model.batch(number))

            if step.rank == 0:
                self._evaluate(state[0], step.index)
            return update(*state, step.accumulate(of_batch, numbers, state[0]))

        with connect_sync() as client:
            return train_sync(client, self._initial, step_fn, self._steps)[0]

    def _diloco(self) -> Any:
        def inner_fn(params: Any, moments: Any, step: InnerStep) -> Any:
            if not step.replaying:
                if self._job.kills and step.index == kill_step(self._task, self._steps):
                    self._log.note("kill", step.index)
                    os.kill(os.getpid(), signal.SIGKILL)
                if step.rank == 0:  # At a window's start, `params` are the global ones.
                    self._evaluate(params, step.index)
                if step.world_size < WORKERS:
                    time.sleep(_PAUSE_WHILE_SHORT)
                self._log.note("batch", step.index, step.batch_index)
            return self._train_step(params, moments, model.batch(step.batch_index))

        params, moments = self._initial
        with connect_sync() as client:
            return train_diloco_sync(
                client,
                params,
                moments,
                inner_fn,
                self._steps,
                sync_every=SYNC_EVERY,
                compress=self._job.compress,
            )

    def _learn(self, params: Any, moments: Any, batch: Any) -> Any:
        return self._update(params, moments, jax.grad(model.loss)(params, batch))

    def _update(self, params: Any, moments: Any, grads: Any) -> Any:
        changes, moments = self._optimizer.update(grads, moments, params)
        return optax.apply_updates(params, changes), moments

    def _evaluate(self, params: Any, index: int) -> None:
        if index and index % (EVALUATE_EVERY * self._job.stretch) == 0:
            self._log.note("loss", index, model.held_out_loss(params))


if __name__ == "__main__":
    label, steps, seed, log = sys.argv[1:]
    Trainer(JOBS[label], int(steps), int(seed), Path(log)).run()
