"""Tries the link with plain sockets, until it is killed: HOST HOSTS.

It times round trips to every other host. Then the members each send to the next, as in a ring.
"""

import json
import socket
import sys
import threading
import time

from benchmarks.programs.diloco.plan import MEMBERS, PORT
from benchmarks.slow_link import address_of

_TRIPS = 5


def _answer(connection: socket.socket) -> None:
    """Echoes, until it is asked for a stream."""
    while connection.recv(1) == b"?":
        connection.sendall(b"!")
    while True:
        connection.sendall(bytes(1 << 16))


def _serve(listener: socket.socket) -> None:
    while True:
        threading.Thread(target=_answer, args=(listener.accept()[0],), daemon=True).start()


def _round_trip(connection: socket.socket) -> float:
    began = time.monotonic()
    connection.sendall(b"?")
    connection.recv(1)
    return time.monotonic() - began


def main(host: int, hosts: int) -> None:
    listener = socket.create_server((address_of(host), PORT))
    threading.Thread(target=_serve, args=(listener,), daemon=True).start()
    print("ready")
    input()
    others = {x: socket.create_connection((address_of(x), PORT)) for x in range(hosts) if x != host}
    print("trips", json.dumps([_round_trip(x) for x in others.values() for _ in range(_TRIPS)]))
    input()
    (source := others[(host - 1) % MEMBERS]).sendall(b">")
    while source.recv(1 << 20):
        pass


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
