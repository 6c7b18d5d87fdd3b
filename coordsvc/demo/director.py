"""Runs the demo's job, kills a worker, and checks that what the demo claims has happened."""

import asyncio
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress

import coordsvc_client
from coordsvc import demo
from coordsvc.core import Timing
from coordsvc.launch import Launcher, Plan
from coordsvc.server import Server
from coordsvc_client._address import Address

_JOB = "digits"


async def run_demo() -> int:
    started = time.monotonic()
    _say(f"{demo.WORKERS} JAX workers learn handwritten digits for {demo.STEPS} steps")
    with tempfile.TemporaryDirectory(prefix="coordsvc-demo-") as checkpoints:
        plan = Plan(
            [sys.executable, "-m", "coordsvc.demo.worker", checkpoints],
            _JOB,
            range(demo.WORKERS),
            demo.WORKERS,
            max_restarts=2,
            environment={"JAX_PLATFORMS": "cpu"},  # Four runtimes would fight over one GPU.
        )
        async with (
            Server(Address("127.0.0.1", 0), Timing()) as server,
            coordsvc_client.connect(str(server.address), job=_JOB, observer=True) as observer,
        ):
            launcher = Launcher(plan, [server.address])
            killing = asyncio.create_task(_kill_mid_step(observer, launcher))
            exit_status = await server.run_until(launcher.run())
            killing.cancel()
            try:
                seen = await observer.kv.list("")
            except coordsvc_client.JobFailed:
                return exit_status
    return exit_status or _verdict(seen, time.monotonic() - started)


async def _kill_mid_step(observer: coordsvc_client.Client, launcher: Launcher) -> None:
    with suppress(coordsvc_client.CoordinationError):
        await observer.kv.get(demo.MID_STEP, timeout=None)
        pid = launcher.processes[demo.VICTIM].pid
        _say(f"kill -9 {pid}: that is worker {demo.VICTIM}, in the middle of step {demo.KILL_STEP}")
        os.kill(pid, signal.SIGKILL)


def _verdict(seen: dict[str, bytes], seconds: float) -> int:
    missing = [
        key for key in (demo.PASSED_WITHOUT, demo.REJOINED, demo.ACCURACY) if key not in seen
    ]
    if missing:
        _say(f"FAILED: no worker reported {missing[0]!r}")
        return 1
    accuracy = float(seen[demo.ACCURACY])
    _say(
        f"worker {demo.VICTIM} was killed in step {int(seen[demo.PASSED_WITHOUT])}; the others "
        f"trained on, and it rejoined at step {int(seen[demo.REJOINED])}"
    )
    met = accuracy >= demo.TARGET_ACCURACY
    _say(
        f"{'' if met else 'FAILED: '}test accuracy {accuracy:.3f} "
        f"(target {demo.TARGET_ACCURACY}), in {seconds:.0f} s"
    )
    return 0 if met else 1


def _say(text: str) -> None:
    print(f"[demo] {text}", flush=True)
