"""SIGSTOP, with proof that it has taken effect."""

import os
import signal

from coordsvc.chaos.clock import until
from coordsvc.launch.process import WorkerProcess

_TIME_TO_STOP = 10.0


async def pause(process: WorkerProcess) -> bool:
    """Says whether it was seen to stop."""

    def settled() -> bool:
        return process.returncode is not None or _is_stopped(process.pid)

    process.signal(signal.SIGSTOP)
    return await until(settled, _TIME_TO_STOP) and process.returncode is None


def _is_stopped(pid: int) -> bool:
    try:
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False
