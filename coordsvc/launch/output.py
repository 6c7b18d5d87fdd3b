"""Copies workers' output to the launcher's, a whole line at a time, each with its prefix."""

import os
import re
import select
import threading
from collections.abc import Callable
from typing import IO

_LONGEST_LINE = 1 << 16
# A bare carriage return ends a line too, or a progress bar would stay unseen until it finished.
_LINE_END = re.compile(rb"\r*\n|\r(?=[^\r\n])")
_writing = threading.Lock()

Write = Callable[[int, bytes], None]
"""Takes a file descriptor and whole lines."""


def copy_lines(source: IO[bytes], target: int, prefix: bytes, write: Write) -> None:
    """Blocks until `source` ends. Bytes pass through undecoded."""
    partial = b""
    with source:
        while chunk := os.read(source.fileno(), _LONGEST_LINE):
            *lines, partial = _LINE_END.split(partial + chunk)
            if len(partial) >= _LONGEST_LINE:
                lines, partial = [*lines, partial], b""
            write(target, b"".join(prefix + line + b"\n" for line in lines))
    if partial:
        write(target, prefix + partial.rstrip(b"\r") + b"\n")


def write_whole(target: int, data: bytes) -> None:
    with _writing:
        while data:
            try:
                data = data[os.write(target, data) :]
            except BlockingIOError:
                select.select([], [target], [])
            except OSError:
                return  # Nobody reads any more, as after `| head`. Training goes on.
