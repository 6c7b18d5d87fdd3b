"""Carries out a planned fault, sees that it took effect, and undoes it when its time is up."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress

from coordsvc.chaos.clock import until
from coordsvc.chaos.inject.proxy import Proxy
from coordsvc.chaos.inject.schedule import DATA_KINDS, RELAY_KINDS, Planned
from coordsvc.chaos.inject.server_process import ServerProcess
from coordsvc.chaos.inject.worker import Worker
from coordsvc.chaos.record.history import NO_DATA_LINKS, Fault
from coordsvc.chaos.rig import Rig

_LONGEST_DELAY = 0.3
_TIME_FOR_A_RELEASE = 2.0
_TIME_FOR_A_LINK = 10.0  # A worker that has just connected has none until its round begins.


class Injector:
    def __init__(self, rig: Rig, on_fired: Callable[[Fault], None]) -> None:
        self.struck: set[int] = set()
        """The tasks that a fault holds. They are not struck again, or restarted, until it ends."""
        self._rig = rig
        self._on_fired = on_fired
        self._coordinator_struck = False
        self._relays_struck: set[ServerProcess] = set()

    def is_ready(self, planned: Planned) -> bool:
        """A fault waits for its targets, so that a seed gives the same faults on any machine."""
        if planned.kind == "coordinator" and self._coordinator_struck:
            return False
        if (
            planned.kind in RELAY_KINDS
            and self._rig.relay_of(*planned.tasks) in self._relays_struck
        ):
            return False
        mates = (mate for task in planned.tasks for mate in self._rig.mates_of(task))
        if any((each.may_fail or not each.alive) and not each.done for each in mates):
            return False  # The target is about to be restarted with its group.
        workers = (self._rig.workers[task] for task in planned.tasks)
        return all(each.task not in self.struck and (each.in_job or each.done) for each in workers)

    async def inject(self, planned: Planned) -> None:
        action = planned.kind.partition("-")[0]
        fault = Fault(planned.kind, (), self._rig.clock())
        self._rig.history.faults.append(fault)
        workers = [self._rig.workers[task] for task in planned.tasks]
        if action == "coordinator":
            await self._crash_coordinator(fault, planned)
        elif planned.kind in RELAY_KINDS:
            await self._strike_relay(fault, planned)
        elif victims := [worker for worker in workers if worker.in_job]:
            fault.tasks = tuple(worker.task for worker in victims)
            self.struck.update(fault.tasks)
            strike = "sever_data_links" if planned.kind in DATA_KINDS else action
            await getattr(self, f"_{strike}")(fault, victims, planned)
            self.struck.difference_update(worker.task for worker in victims)
        else:
            fault.detail = "its target had left the job"
        fault.end = self._rig.clock()

    def _fired(self, fault: Fault, proof: bool, detail: str) -> None:
        fault.fired = proof
        fault.detail = detail if proof else "it had no effect that could be seen"
        if proof:
            self._on_fired(fault)

    async def _kill(self, fault: Fault, victims: list[Worker], planned: Planned) -> None:
        for worker in victims:
            worker.kill()
        codes = [await worker.exit() for worker in victims]
        # Several at once stand for a host that dies with its launcher, and so goes unreported.
        if fault.kind == "kill":
            await self._rig.report_exit(victims[0])
        self._fired(fault, -signal.SIGKILL in codes, f"SIGKILL, down for {planned.seconds:.1f} s")
        await asyncio.sleep(planned.seconds)

    async def _preempt(self, fault: Fault, victims: list[Worker], planned: Planned) -> None:
        async def see_off(worker: Worker) -> None:
            with suppress(TimeoutError):
                await asyncio.wait_for(worker.exit(), planned.seconds)
            worker.kill()
            await self._rig.report_exit(worker)

        for worker in victims:
            worker.preempt()
        notice = f"{victims[0].notice_signal.name}, and SIGKILL after {planned.seconds:.1f} s"
        self._fired(fault, True, notice)  # Each was alive, and is seen to be dead before this ends.
        async with asyncio.TaskGroup() as group:
            for worker in victims:
                group.create_task(see_off(worker))

    async def _pause(self, fault: Fault, victims: list[Worker], planned: Planned) -> None:
        (victim,) = victims
        self._fired(fault, await victim.pause(), f"SIGSTOP for {planned.seconds:.1f} s")
        await asyncio.sleep(planned.seconds)
        victim.resume()

    async def _cut(self, fault: Fault, victims: list[Worker], planned: Planned) -> None:
        await self._hinder(fault, planned, "connections closed and refused", lambda to: to.cut())

    async def _blackhole(self, fault: Fault, victims: list[Worker], planned: Planned) -> None:
        await self._hinder(fault, planned, "no byte gets through", lambda to: to.black_hole())

    async def _delay(self, fault: Fault, victims: list[Worker], planned: Planned) -> None:
        delay = _LONGEST_DELAY * (0.05 + 0.95 * planned.strength)
        detail = f"{delay * 1000:.0f} ms each way"
        await self._hinder(fault, planned, detail, lambda to: to.slow_down(delay))

    async def _hinder(
        self, fault: Fault, planned: Planned, detail: str, apply: Callable[[Proxy], None]
    ) -> None:
        proxies = [self._rig.proxies[task] for task in fault.tasks]
        before = sum(each.hindered for each in proxies)
        for proxy in proxies:
            apply(proxy)
        felt = await until(lambda: sum(each.hindered for each in proxies) > before, planned.seconds)
        self._fired(fault, felt, f"{detail} for {planned.seconds:.1f} s")
        await asyncio.sleep(fault.start + planned.seconds - self._rig.clock())
        for proxy in proxies:
            proxy.heal()

    async def _sever_data_links(
        self, fault: Fault, victims: list[Worker], planned: Planned
    ) -> None:
        links, clock, (task,) = self._rig.data_links, self._rig.clock, fault.tasks
        # A program with no data links is waited for once, and not at every such fault.
        since = fault.start if links.ever_used else self._rig.history.faults[0].start
        if not await until(lambda: links.peers_of(task), since + _TIME_FOR_A_LINK - clock()):
            fault.detail = "its target had no data link" if links.ever_used else NO_DATA_LINKS
            return
        action, _, scope = planned.kind.partition("-")
        if scope == "link":
            peers = links.peers_of(task)
            fault.tasks = tuple(sorted((task, peers[int(planned.strength * len(peers))])))
        fault.start = clock()
        breakage = links.sever(fault.tasks, silent=action == "stall")
        what = "the link between them" if scope == "link" else "its links to all peers"
        how = "no byte gets through" if breakage.silent else "connections reset on"
        felt = await until(lambda: links.was_felt(breakage), planned.seconds)
        self._fired(fault, felt, f"{how} {what} for {planned.seconds:.1f} s")
        await asyncio.sleep(fault.start + planned.seconds - clock())
        links.heal(breakage)

    async def _strike_relay(self, fault: Fault, planned: Planned) -> None:
        rig = self._rig
        self._relays_struck.add(relay := rig.relay_of(*planned.tasks))
        fault.tasks = tuple(task for task in sorted(rig.workers) if rig.relay_of(task) is relay)
        seconds = f"{planned.seconds:.1f} s"
        if planned.kind == "kill-relay":
            self._fired(fault, await relay.kill(), f"SIGKILL to {relay.name}, down for {seconds}")
            await asyncio.sleep(planned.seconds)
            await relay.start()
        else:
            self._fired(fault, await relay.pause(), f"SIGSTOP to {relay.name} for {seconds}")
            await asyncio.sleep(planned.seconds)
            relay.resume()
        self._relays_struck.discard(relay)

    async def _crash_coordinator(self, fault: Fault, planned: Planned) -> None:
        """It dies between storing a release and sending it, as far as one worker can tell."""
        rig, (task,) = self._rig, planned.tasks
        self._coordinator_struck, detail = True, "SIGKILL"
        if aimed := planned.strength < 0.75:
            self.struck.add(task)
            (proxy := rig.proxies[task]).holds_replies = True
            if await until(lambda: proxy.holds_an_answer, _TIME_FOR_A_RELEASE, interval=0.002):
                detail = f"SIGKILL with an answer to task {task} stored but unsent"
        killed = await rig.coordinator.kill()
        if aimed:
            proxy.drop_connections()
            proxy.heal()
            self.struck.discard(task)
        self._fired(fault, killed, f"{detail}, down for {planned.seconds:.1f} s")
        await asyncio.sleep(planned.seconds)
        await rig.coordinator.start()
        self._coordinator_struck = False
