"""The `coordinator` fixture's value."""

from coordsvc.chaos.record.history import Fault
from coordsvc.testing._testbed import Testbed
from coordsvc_client import JobStatus


class Coordinator:
    """A `coordsvc serve` process on a loopback port, with a store of its own."""

    def __init__(self, testbed: Testbed) -> None:
        self._testbed = testbed
        self._server = testbed.rig.coordinator

    @property
    def address(self) -> str:
        """What to give to `connect`. A restart keeps it."""
        return str(self._server.address)

    async def status(self, job: str) -> JobStatus | None:
        """None if it is down, or has no such job."""
        return await self._testbed.run(self._server.status(job))

    async def kill(self) -> None:
        """Sends SIGKILL, and returns when it is dead."""
        await self._testbed.run(self._kill())

    async def restart(self) -> None:
        """Kills it if it is alive, and returns when a new one listens, with the same store."""
        await self.kill()
        await self._testbed.run(self._start())

    async def _kill(self) -> None:
        rig = self._testbed.rig
        fault = Fault("coordinator", (), rig.clock(), fired=True, detail="SIGKILL")
        if await self._server.kill():
            rig.history.faults.append(fault)

    async def _start(self) -> None:
        rig = self._testbed.rig
        await self._server.start()
        for fault in rig.history.faults:
            if fault.kind == "coordinator" and fault.end is None:
                fault.end = rig.clock()
