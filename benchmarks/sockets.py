"""What the kernel knows of TCP connections on loopback."""

import random
import socket
import struct
from contextlib import suppress
from pathlib import Path

from coordsvc_proto.net.descriptors import as_socket, open_sockets

_ESTABLISHED = "01"
# Linux's tcp_info, as far as tcpi_bytes_acked and tcpi_bytes_received.
_TCP_INFO = struct.Struct("120x2Q")
_handed_out: set[int] = set()


def free_address() -> str:
    """For a server that cannot say which port it took."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def lasting_address() -> str:
    """Below the ports that the system hands out, so that none takes it while it is free."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            if port not in _handed_out:
                _handed_out.add(port)
                return f"127.0.0.1:{port}"


def port_of(address: str) -> int:
    return int(address.rpartition(":")[2])


def connections_to(address: str) -> set[str]:
    """The far end of each."""
    tables = [table for name in ("tcp", "tcp6") if (table := Path("/proc/net", name)).exists()]
    entries = (line.split() for table in tables for line in table.read_text().splitlines())
    suffix = f":{port_of(address):04X}"
    return {each[2] for each in entries if each[1].endswith(suffix) and each[3] == _ESTABLISHED}


def own_traffic() -> int:
    """The bytes that this process's open connections have sent and received."""
    total = 0
    for descriptor in open_sockets():
        with suppress(OSError), as_socket(descriptor) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            total += sum(_TCP_INFO.unpack(info))
    return total
