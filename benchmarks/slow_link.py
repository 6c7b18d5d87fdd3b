"""Hosts in network namespaces, joined by a slow link. Run as a program, it is that link.

Many kernels lack netem, so this process carries each packet from one TUN device to another. The
namespaces have no name and no route out, and go with their last process.
"""

import ctypes
import fcntl
import heapq
import json
import math
import os
import select
import struct
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from benchmarks.processes import Child, Processes

BYTES_A_SECOND = 100e6 / 8
"""Of IP packets, to each host and from each."""
ROUND_TRIP = 0.05
"""Between any two hosts, while nothing queues."""
DEVICE = "slow"

_QUEUE_SECONDS = ROUND_TRIP  # The usual size of a router's buffer. What does not fit is dropped.
_AS_USER = os.geteuid() != 0
_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _TUN_WITH_VNET_HEADER = 0x400454CA, 0x5001
_TUNSETOFFLOAD, _CHECKSUMS_AND_TSO = 0x400454D0, 0x3
# The virtio header's size of a segment, and IPv4's first byte, protocol and destination's last.
_HEADERS = struct.Struct("=4xH4x B8xB9xB")
_VNET_BYTES, _IP_BYTES, _IPV4, _TCP = 10, 20, 0x45, 6


class Delivery(NamedTuple):
    time: float
    source: int
    target: int
    size: int
    """With the headers of IP and TCP."""
    payload: int


def address_of(host: int) -> str:
    return f"10.214.0.{host + 1}"


class Network:
    """It lasts as long as `processes`."""

    def __init__(self, processes: Processes, hosts: int) -> None:
        self.processes = processes
        apart = ("unshare", "--net", *(("--user", "--map-root-user") if _AS_USER else ()))
        self._link = processes.python_under(apart, ("-m", __name__, hosts), {})
        self._namespaces = self._link.expect("namespaces").split()

    def python(self, host: int, *arguments: object, **variables: str) -> Child:
        own = f"/proc/{self._link.pid}"
        user = (f"--user={own}/ns/user", "--preserve-credentials") if _AS_USER else ()
        enter = ("nsenter", *user, f"--net={own}/fd/{self._namespaces[host]}")
        return self.processes.python_under(enter, arguments, variables)

    def deliveries(self) -> list[Delivery]:
        """All so far. The link stands still while it answers."""
        self._link.tell("")
        return [Delivery(*each) for each in json.loads(self._link.expect("delivered"))]


def _make_host(host: int) -> tuple[int, int]:
    """Moves this process into a new namespace. Gives descriptors of that, and of its device."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", DEVICE.encode(), _TUN_WITH_VNET_HEADER))
    # TCP keeps segments of 1,500 bytes, but hands over up to ten at once, which spares the cores.
    fcntl.ioctl(device, _TUNSETOFFLOAD, _CHECKSUMS_AND_TSO)
    commands = (
        "link set lo up",
        f"address add {address_of(host)}/24 dev {DEVICE}",
        f"link set {DEVICE} txqueuelen 10000 gso_max_segs 10 up",
    )
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
    return os.open("/proc/self/ns/net", os.O_RDONLY), device


class _Switch:
    """A packet queues for its source's uplink, travels, and queues for its target's downlink."""

    def __init__(self, devices: list[int]) -> None:
        self._devices = devices
        self._free_at = {(way, host): 0.0 for way in ("up", "down") for host in range(len(devices))}
        self._due: list[tuple[float, int, str, Delivery, bytes]] = []
        self._order = count()
        self._delivered: list[Delivery] = []

    def run(self) -> None:
        while True:
            self._pass_on()
            wait = max(0.0, self._due[0][0] - time.monotonic()) if self._due else None
            for ready in select.select([0, *self._devices], [], [], wait)[0]:
                if ready:
                    self._take(self._devices.index(ready), os.read(ready, 1 << 17))
                else:
                    input()
                    print("delivered", json.dumps(self._delivered))

    def _take(self, source: int, packet: bytes) -> None:
        segment, version, protocol, last_byte = _HEADERS.unpack_from(packet)
        if (version, protocol) == (_IPV4, _TCP) and 0 < last_byte <= len(self._devices):
            headers = _IP_BYTES + (packet[_VNET_BYTES + _IP_BYTES + 12] >> 4) * 4
            payload = len(packet) - _VNET_BYTES - headers
            size = payload + headers * (math.ceil(payload / segment) if segment else 1)
            now = time.monotonic()
            self._queue("up", source, Delivery(now, source, last_byte - 1, size, payload), packet)

    def _queue(self, way: str, host: int, about: Delivery, packet: bytes) -> None:
        if (start := max(about.time, self._free_at[way, host])) - about.time <= _QUEUE_SECONDS:
            self._free_at[way, host] = end = start + about.size / BYTES_A_SECOND
            due = end + (ROUND_TRIP / 2 if way == "up" else 0)
            heapq.heappush(self._due, (due, next(self._order), way, about, packet))

    def _pass_on(self) -> None:
        while self._due and self._due[0][0] <= (now := time.monotonic()):
            due, _, way, about, packet = heapq.heappop(self._due)
            if way == "up":
                self._queue("down", about.target, about._replace(time=due), packet)
            else:
                os.write(self._devices[about.target], packet)
                self._delivered.append(about._replace(time=now))


if __name__ == "__main__":
    with suppress(PermissionError):
        os.nice(-10)  # A real link does not wait for a core.
    namespaces, devices = zip(*map(_make_host, range(int(sys.argv[1]))), strict=True)
    print("namespaces", *namespaces)
    _Switch(list(devices)).run()
