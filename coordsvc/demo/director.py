"""Runs the demo's job, kills a worker, and checks that what the demo claims has happened."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import coordsvc_client
from coordsvc import demo
from coordsvc.background import alongside
from coordsvc.core import Timing
from coordsvc.demo.display import Display
from coordsvc.demo.recording import Recording
from coordsvc.launch import Launcher, Plan
from coordsvc.server import Server
from coordsvc_client import Client
from coordsvc_proto.net.address import Address

_JOB = "digits"
_FRAME_SECONDS = 0.1


async def run_demo(display: Display, timeline: Path | None) -> int:
    if timeline is None:
        return await _run(display, {}, lambda: None)
    async with Recording(timeline) as recording:
        exit_status = await _run(display, recording.environment, recording.note_the_kill)
    display.say(f"the timeline is in {timeline}")
    return exit_status


async def _run(display: Display, environment: dict[str, str], on_kill: Callable[[], None]) -> int:
    started = time.monotonic()
    display.say(
        f"{demo.WORKERS} JAX workers learn handwritten digits for {demo.STEPS} steps, "
        "slowed down to be watched"
    )
    plan = Plan(
        [sys.executable, "-m", "coordsvc.demo.worker"],
        _JOB,
        range(demo.WORKERS),
        demo.WORKERS,
        max_restarts=2,
        environment=environment | {"JAX_PLATFORMS": "cpu"},  # Four would fight over one GPU.
    )
    async with (
        Server(Address("127.0.0.1", 0), Timing()) as server,
        coordsvc_client.connect(
            str(server.address), job=_JOB, observer=True, token="", tls=False
        ) as observer,
    ):
        launcher = Launcher(plan, [server.address], display.write_lines)
        roles = _kill(observer, launcher, display, on_kill), _film(observer, launcher, display)
        try:
            async with alongside(*roles):
                exit_status = await server.run_until(launcher.run())
        finally:
            display.show(None, set())
        try:
            seen = await observer.kv.list("")
        except coordsvc_client.JobFailed:
            return exit_status
    return exit_status or _verdict(seen, time.monotonic() - started, display)


async def _kill(
    observer: Client, launcher: Launcher, display: Display, on_kill: Callable[[], None]
) -> None:
    with suppress(coordsvc_client.CoordinationError):
        await observer.kv.get(demo.MID_STEP, timeout=None)
        pid = launcher.processes[demo.VICTIM].pid
        display.say(
            f"kill -9 {pid}: that is worker {demo.VICTIM}, in the middle of step {demo.KILL_STEP}"
        )
        on_kill()
        os.kill(pid, signal.SIGKILL)


async def _film(observer: Client, launcher: Launcher, display: Display) -> None:
    with suppress(coordsvc_client.CoordinationError):
        while True:
            display.show(await observer.status(), set(launcher.processes))
            await asyncio.sleep(_FRAME_SECONDS)


def _verdict(seen: dict[str, bytes], seconds: float, display: Display) -> int:
    weights = [f"{demo.WEIGHTS}{task_id}" for task_id in range(demo.WORKERS)]
    for key in (demo.RAN_WITHOUT, demo.REJOINED, demo.ACCURACY, *weights):
        if key not in seen:
            display.say(f"FAILED: no worker reported {key!r}")
            return 1
    display.say(
        f"worker {demo.VICTIM} was killed in step {int(seen[demo.RAN_WITHOUT])}; the others "
        f"trained on, and it rejoined at step {int(seen[demo.REJOINED])}"
    )
    if len({seen[key] for key in weights}) > 1:
        display.say("FAILED: the workers end with different weights")
        return 1
    display.say(f"all {demo.WORKERS} workers end with the same weights")
    accuracy = float(seen[demo.ACCURACY])
    met = accuracy >= demo.TARGET_ACCURACY
    display.say(
        f"{'' if met else 'FAILED: '}test accuracy {accuracy:.3f} "
        f"(target {demo.TARGET_ACCURACY}), in {seconds:.0f} s"
    )
    return 0 if met else 1
