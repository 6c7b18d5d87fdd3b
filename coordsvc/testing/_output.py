"""Hands the workers' and the coordinator's lines to pytest."""

import sys
import threading
from contextlib import suppress


class Output:
    """Between a test's phases pytest points descriptors 1 and 2, and `sys.stdout`, at the terminal.

    Lines come then too, so they go to the streams that it had in place during the set-up.
    """

    def __init__(self) -> None:
        self._streams = {1: sys.stdout, 2: sys.stderr}
        self._writing = threading.Lock()

    def write(self, target: int, lines: bytes) -> None:
        stream = self._streams[target]
        with self._writing, suppress(OSError, ValueError):  # It is closed, or cannot encode them.
            stream.write(lines.decode(errors="backslashreplace"))
            stream.flush()
