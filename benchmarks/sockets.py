"""What the kernel knows of a server's TCP connections on loopback."""

import socket
from pathlib import Path

_ESTABLISHED = "01"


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
