"""Checks SQLite's write-ahead log, which SQLite itself would drop from the first damage on."""

import struct
from contextlib import suppress
from pathlib import Path

# The magic number, the page size, the salt and the checksum.
_HEADER = struct.Struct(">I4xI4x8sII")
# Not 0 if it ends a transaction; then the salt and the checksum.
_FRAME = struct.Struct(">4xI8sII")
_BYTE_ORDERS = {0x377F0682: "<", 0x377F0683: ">"}


def is_damaged(log: Path) -> bool:
    """Its last transaction is not checked, since a crash may have torn that."""
    with suppress(OSError):
        data = log.read_bytes()
        # One that changes meanwhile is in use, which SQLite reports.
        return not _is_sound(data) and data == log.read_bytes()
    return False


def _is_sound(data: bytes) -> bool:
    if len(data) <= _HEADER.size:
        return True
    magic, page_size, salt, *stored = _HEADER.unpack_from(data)
    if (order := _BYTE_ORDERS.get(magic)) is None:
        return False
    if (checksum := _checksum(order, data[: _HEADER.size - 8], [0, 0])) != stored:
        return False
    size = _FRAME.size + page_size
    starts = range(_HEADER.size, len(data) - size + 1, size)
    frames = [(at, *_FRAME.unpack_from(data, at)) for at in starts]
    # The log is used over and over, with a new salt each time.
    ours = [(at, commits) for at, commits, its_salt, *_ in frames if its_salt == salt]
    synced = max((at for at, commits in ours[:-1] if commits), default=0)
    for at, _, its_salt, *stored in frames:
        if at > synced:
            break
        checksum = _checksum(
            order, data[at : at + 8] + data[at + _FRAME.size : at + size], checksum
        )
        if (its_salt, stored) != (salt, checksum):
            return False
    return True


def _checksum(order: str, data: bytes, start: list[int]) -> list[int]:
    first, second = start
    for left, right in struct.iter_unpack(f"{order}II", data):
        first = (first + left + second) & 0xFFFFFFFF
        second = (second + right + first) & 0xFFFFFFFF
    return [first, second]
