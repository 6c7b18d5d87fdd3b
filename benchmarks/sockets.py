"""What the kernel knows of TCP connections on loopback."""

import socket
import struct
from contextlib import suppress
from pathlib import Path

_ESTABLISHED = "01"
# Linux's tcp_info, as far as tcpi_bytes_acked and tcpi_bytes_received.
_TCP_INFO = struct.Struct("120x2Q")


def free_address() -> str:
    """For a server that cannot say which port it took."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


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
    for entry in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):
            if not str(entry.readlink()).startswith("socket:"):
                continue
            with socket.fromfd(int(entry.name), socket.AF_INET, socket.SOCK_STREAM) as copy:
                info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            total += sum(_TCP_INFO.unpack(info))
    return total
