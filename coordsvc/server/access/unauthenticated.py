"""Closes the connections on which nobody has authenticated.

gRPC for Python shows no connections, and any call, even a refused one, keeps one from being idle.
So they are found among this process's descriptors.
"""

import asyncio
import logging
import os
import resource
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from coordsvc_proto import limits
from coordsvc_proto.net.address import Address
from coordsvc_proto.net.descriptors import as_socket, canonical, open_sockets, peer_of

_log = logging.getLogger("coordsvc.server")

_SWEEP_SHARE = 0.02  # Of the time: a sweep takes longer with each worker.
_SHORTEST_REST, _LONGEST_REST = 0.25, 2.0
_QUIET_FOR = 60.0


class UnauthenticatedConnections:
    def __init__(self) -> None:
        self.ports: set[int] = set()
        self._vouched: set[Address] = set()
        """Peers that have authenticated, and whose sockets have yet to be matched with them."""
        self._settled: set[int] = set()
        """The inodes of sockets that have authenticated, or are not to our ports."""
        self._first_seen: dict[int, float] = {}

    def vouch_for(self, peer: str) -> None:
        """Takes gRPC's name for it, such as ipv4:10.0.0.1:5000."""
        if self.ports:
            host, _, port = unquote(peer).partition(":")[2].rpartition(":")
            self._vouched.add(canonical(host.strip("[]"), int(port or 0)))

    async def keep_out(self) -> None:
        """Until cancelled. It takes its descriptors now, since a flood may leave none."""
        with Path(os.devnull).open("rb") as nothing, Path(os.devnull).open("rb") as spare:
            self._nothing, self._spare = nothing.fileno(), spare.fileno()
            next_warning = 0.0
            while True:
                began = time.monotonic()
                if (closed := self._sweep()) and began >= next_warning:
                    next_warning = began + _QUIET_FOR
                    _log.warning("closing connections that have not authenticated (%d now)", closed)
                rest = (time.monotonic() - began) / _SWEEP_SHARE
                await asyncio.sleep(min(max(rest, _SHORTEST_REST), _LONGEST_REST))

    def _sweep(self) -> int:
        now = time.monotonic()
        sockets = {inode: descriptor for descriptor, inode in open_sockets().items()}
        self._settled &= sockets.keys()
        unknown = {}
        for inode in sockets.keys() - self._settled:
            with suppress(OSError), self._borrowed(sockets[inode], inode) as connection:
                here = connection.getsockname()
                ours = isinstance(here, tuple) and here[1] in self.ports
                if not ours or peer_of(connection) in self._vouched:
                    self._settled.add(inode)
                else:
                    unknown[inode] = self._first_seen.get(inode, now)
        self._vouched.clear()
        self._first_seen = unknown
        # Half of the descriptors that workers have left free stay free.
        free = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(sockets) + len(unknown)
        excess = len(unknown) - min(limits.MAX_STRANGERS, free // 2)
        closed = 0
        for inode in sorted(unknown, key=unknown.__getitem__):
            age = now - unknown[inode]
            # One that is seen for the first time may be a worker in mid-handshake.
            if age >= limits.MAX_STRANGER_SECONDS or (closed < excess and age):
                with suppress(OSError), self._borrowed(sockets[inode], inode) as connection:
                    connection.shutdown(socket.SHUT_RDWR)
                    closed += 1
        return closed

    @contextmanager
    def _borrowed(self, descriptor: int, inode: int) -> Iterator[socket.socket]:
        """A copy, which gRPC cannot close and use again for another connection meanwhile."""
        os.dup2(descriptor, self._spare, inheritable=False)
        try:
            if os.fstat(self._spare).st_ino != inode:
                raise ConnectionError
            with as_socket(self._spare) as connection:
                yield connection
        finally:
            os.dup2(self._nothing, self._spare, inheritable=False)
