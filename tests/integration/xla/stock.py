"""Drives jaxlib's own client, in `puppet.py`."""

import ast
from pathlib import Path

from tests.support.harness import NEVER, Coordinator, Process, free_address

FOR_EVER = NEVER * 1000
"""In milliseconds."""


class Puppet(Process):
    def __init__(self):
        super().__init__([Path(__file__).with_name("puppet.py")], {})
        self._asked = 0

    def start(self, expression):
        """Returns a function that waits for the value, or for the text of the error."""
        self._asked = number = self._asked + 1
        self.popen.stdin.write(f"{number} {expression}\n".encode())
        self.popen.stdin.flush()
        return lambda: ast.literal_eval(self.expect(rf"^answer {number}: (.*)\n")[1])

    def call(self, method, *arguments):
        return self.start(f"client.{method}(*{arguments!r})")

    def do(self, method, *arguments):
        return self.call(method, *arguments)()

    def barrier(self, name, process_ids=None, timeout=FOR_EVER):
        return self.call("wait_at_barrier", name, timeout, process_ids)

    def connect(self, address, process_id, **options):
        return self.start(f"connect({address!r}, {process_id}, **{options!r})")

    def serve(self, processes, *, recoverable=False):
        """Starts JAX's own service, and returns its address."""
        address = free_address()
        assert self.start(f"serve({address!r}, {processes}, {recoverable})")() is None
        return address


class JaxCoordinator(Coordinator):
    def __init__(self, process):
        super().__init__(process)
        self.jax_address = process.expect(r"JAX's protocol is at (\S+),")[1]

    def status(self, job="jax"):
        return super().status(job)


def serve_arguments(processes, *flags, listen="127.0.0.1:0"):
    ports = ("--listen", "127.0.0.1:0", "--jax-listen", listen)
    return ("serve", "--store", "memory", *ports, "--jax-processes", processes, *flags)


def outcomes(waits):
    """Starts them all before it waits for any."""
    return [wait() for wait in list(waits)]


def connect_all(address, puppets):
    assert not any(outcomes(each.connect(address, id_) for id_, each in enumerate(puppets)))


def all_pass(puppets, name, process_ids=None):
    assert not any(outcomes(each.barrier(name, process_ids) for each in puppets))
