"""A store in one SQLite file, which one coordinator at a time holds."""

import os
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from coordsvc.background import result_of
from coordsvc.core import Write
from coordsvc.core.persistence.records import Record
from coordsvc.store import wal
from coordsvc.store.base import Store, StoreError
from coordsvc.store.codec import FORMAT
from coordsvc.store.rows import job_prefix, net_changes, records_by_job

_T = TypeVar("_T")

_APPLICATION_ID = int.from_bytes(b"cSvc")
# A coordinator that has just been killed may hold its lock for a moment longer.
_LOCK_PATIENCE = 1.0
# Each statement gives up the GIL, which a busy event loop is slow to give back, so one statement
# takes many rows. The oldest SQLite takes 999 values.
_ROWS_A_STATEMENT = 300
_WAL_PAGES = 256
_WAL_BYTES = 2 << 20

# A row's checksum shows that it is intact, and their total that no row is missing or out of date.
_SCHEMA = (
    "CREATE TABLE records (name TEXT NOT NULL UNIQUE, checksum INT NOT NULL, data BLOB NOT NULL)",
    "CREATE TABLE total (checksum INT NOT NULL)",
    "INSERT INTO total VALUES (0)",
    *(
        f"CREATE TRIGGER on_{event.lower()} AFTER {event} ON records "
        f"BEGIN UPDATE total SET checksum = checksum {change}; END"
        for event, change in (
            ("INSERT", "+ new.checksum"),
            ("UPDATE", "+ new.checksum - old.checksum"),
            ("DELETE", "- old.checksum"),
        )
    ),
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)


class SqliteStore(Store):
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._database: sqlite3.Connection | None = None
        # The event loop must go on while the disk is busy, so that arrivals share the next write.
        self._thread = ThreadPoolExecutor(1, "coordsvc-sqlite")

    def __str__(self) -> str:
        return f"sqlite:{self._path}"

    async def load(self) -> dict[str, list[Record]]:
        return await result_of(self._thread.submit(self._load))

    async def write(self, writes: Sequence[Write]) -> None:
        await result_of(self._thread.submit(self._write, writes))

    async def close(self) -> None:
        await result_of(self._thread.submit(self._close))
        self._thread.shutdown()

    def _load(self) -> dict[str, list[Record]]:
        self._check_log()
        self._create_file()
        try:
            database = sqlite3.connect(self._path, timeout=_LOCK_PATIENCE, isolation_level=None)
            self._database = database
            # The lock is then held until the process ends, and the log needs no shared memory.
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            database.execute("PRAGMA synchronous = FULL")
            database.execute("PRAGMA fullfsync = ON")  # On macOS, fsync stops short of the disk.
            database.execute("BEGIN EXCLUSIVE")
            self._check_format(database)
            jobs = records_by_job(_checked_rows(database))
            database.execute("COMMIT")
            # What is left of a torn transaction would later look like damage to the log.
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            database.execute("PRAGMA journal_mode = WAL")
            database.execute(f"PRAGMA wal_autocheckpoint = {_WAL_PAGES}")
            database.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES}")
        except sqlite3.Error as error:
            raise self._explain(error) from None
        except ValueError as error:
            raise self._damaged(error) from None
        return jobs

    def _check_log(self) -> None:
        """The latest writes are only there, and SQLite discards a log that it cannot use."""
        log = Path(f"{os.path.realpath(self._path)}-wal")
        if _size(log) and not _size(self._path):
            raise StoreError(
                f"{self._path} is missing or empty, but {log} is left of it; put the file back, "
                "or delete that too to start with no jobs"
            )
        if wal.is_damaged(log):
            raise self._damaged("its log does not match its checksums")

    def _create_file(self) -> None:
        """For its owner alone, as it holds the jobs' keys. SQLite would not say why it cannot."""
        try:
            with suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except OSError as error:
            raise StoreError(
                f"cannot create {self._path}: {error.strerror}; give --store sqlite:PATH in a "
                "directory that you can write to"
            ) from None
        if self._path.is_dir():
            raise StoreError(
                f"{self._path} is a directory; name a file, as in --store {self}/coordsvc.db"
            )
        size = _size(self._path)
        if size == 1:  # SQLite would take it for an empty one, and overwrite it.
            raise self._foreign()
        if size == 0 and self._path.is_file():  # Such as one made by touch.
            with suppress(OSError):
                self._path.chmod(0o600)

    def _check_format(self, database: sqlite3.Connection) -> None:
        application, version, tables = (
            database.execute(question).fetchone()[0]
            for question in (
                "PRAGMA application_id",
                "PRAGMA user_version",
                "SELECT count(*) FROM sqlite_master",
            )
        )
        if not (application or version or tables):
            for statement in _SCHEMA:
                database.execute(statement)
        elif application != _APPLICATION_ID:
            raise self._foreign()
        elif version > FORMAT:
            raise StoreError(
                f"{self._path} has format {version}, and this release reads only up to {FORMAT}; "
                "upgrade coordsvc, or give another --store"
            )

    def _write(self, writes: Sequence[Write]) -> None:
        database = self._database
        assert database is not None
        changes = net_changes(writes)
        rows = [(name, _checksum(name, data), data) for name, data in changes.rows.items()]
        try:
            database.execute("BEGIN")
            with database:
                for prefix in map(job_prefix, changes.forgotten_jobs):
                    bounds = (prefix, prefix + "\x7f")  # Names are printable ASCII.
                    database.execute("DELETE FROM records WHERE name BETWEEN ? AND ?", bounds)
                for names in _groups(changes.erased):
                    blanks = ",".join("?" * len(names))
                    database.execute(f"DELETE FROM records WHERE name IN ({blanks})", names)
                for group in _groups(rows):
                    database.execute(
                        f"INSERT INTO records VALUES {','.join(['(?,?,?)'] * len(group))} "
                        "ON CONFLICT (name) DO UPDATE "
                        "SET checksum = excluded.checksum, data = excluded.data",
                        [value for row in group for value in row],
                    )
        except sqlite3.Error as error:
            raise self._explain(error) from None

    def _close(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None

    def _explain(self, error: sqlite3.Error) -> StoreError:
        # Python's own errors, such as for text that is not UTF-8, have no code.
        match getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF:
            case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED:
                return StoreError(
                    f"{self._path} is in use by another coordinator or program; stop that, or "
                    "give this one its own --store"
                )
            case sqlite3.SQLITE_NOTADB:
                return self._foreign()
            case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_ERROR:
                return self._damaged(error)
            case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
                return StoreError(
                    f"cannot write to {self._path} ({error}); free space on its disk, or check "
                    "the disk and your quota, and start the coordinator again. It still holds "
                    "all that the clients have been told"
                )
        return StoreError(
            f"cannot use {self._path} ({error}); check that you can write to it and to its "
            "directory, or give another --store"
        )

    def _foreign(self) -> StoreError:
        return StoreError(f"{self._path} is not a coordsvc store; give --store another path")

    def _damaged(self, cause: Exception | str) -> StoreError:
        return StoreError(
            f"{self._path} is damaged ({cause}); move it and any {self._path.name}-wal away to "
            "start with no jobs, and restart their workers from their checkpoints"
        )


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _checked_rows(database: sqlite3.Connection) -> Iterator[tuple[str, bytes]]:
    (finding,) = database.execute("PRAGMA integrity_check(1)").fetchone()
    if finding != "ok":
        raise ValueError(finding.splitlines()[-1])
    total = 0
    # All at once: a half-read cursor in a traceback would keep the file locked after `close`.
    rows = database.execute("SELECT name, checksum, data FROM records ORDER BY rowid").fetchall()
    for name, checksum, data in rows:
        if (type(name), type(data)) != (str, bytes) or checksum != _checksum(name, data):
            raise ValueError("a record does not match its checksum")
        total += checksum
        yield name, data
    if database.execute("SELECT checksum FROM total").fetchall() != [(total,)]:
        raise ValueError("records are missing or out of date")


def _checksum(name: str, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(name.encode()))


def _groups(items: list[_T]) -> Iterator[list[_T]]:
    for start in range(0, len(items), _ROWS_A_STATEMENT):
        yield items[start : start + _ROWS_A_STATEMENT]
