"""The file: its format, its size, and files that must be refused and left as they are."""

import shutil
import sqlite3
from contextlib import closing

import pytest

import coordsvc_client
from coordsvc.core import Coordinator, Link, Received, Timing
from coordsvc.store import StoreError, parse_store
from coordsvc_proto import messages as m
from tests.integration.stores import samples
from tests.integration.stores.samples import contents, contents_after, put


async def load(path):
    store = parse_store(f"sqlite:{path}")
    try:
        return contents(await store.load())
    finally:
        await store.close()


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


async def test_a_file_of_format_1_is_read(path):
    shutil.copy(samples.SAVED_FILE, path)
    assert await load(path) == contents_after(samples.WRITES)


def test_a_coordinator_serves_the_jobs_in_a_file_of_format_1(service, path):
    shutil.copy(samples.SAVED_FILE, path)
    coordinator = service(f"sqlite:{path}")
    assert "restored 3 jobs" in coordinator.process.err
    assert coordinator.status("failed").reason == "aborted: bad data"
    with coordsvc_client.connect_sync(coordinator.address, job=samples.JOB, observer=True) as us:
        status = us.status()
        assert (status.round, status.step, status.synced) == (7, 41, 2)
        assert us.kv.list("") == {"lr": b"0.001", "0": b""}


def replace_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def of_another_program(path):
    path.unlink()
    execute(path, "CREATE TABLE records (name); INSERT INTO records VALUES ('precious')")


SPOILED = {
    "newer": (lambda path: execute(path, "PRAGMA user_version = 2"), "format 2.*upgrade coordsvc"),
    "text": (lambda path: path.write_text("step,loss\n1,0.5\n"), "is not a coordsvc store"),
    "one byte": (lambda path: path.write_text("1"), "is not a coordsvc store"),
    "another program's": (of_another_program, "is not a coordsvc store"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:9000]), "is damaged"),
    "a changed value": (lambda path: replace_bytes(path, b"0.001", b"0.002"), "its checksum"),
    "a changed name": (lambda path: replace_bytes(path, b'"lr"]', b'"l\xff"]'), "is damaged"),
    "a missing table": (lambda path: execute(path, "DROP TABLE total"), "is damaged"),
    "a missing row": (
        lambda path: execute(path, "DROP TRIGGER on_delete; DELETE FROM records WHERE rowid = 3"),
        "records are missing",
    ),
}


@pytest.mark.parametrize("kind", SPOILED)
async def test_a_file_that_cannot_be_trusted_is_refused_and_left_as_it_is(path, kind):
    spoil, complaint = SPOILED[kind]
    shutil.copy(samples.SAVED_FILE, path)
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=f"{path} .*{complaint}"):
        await load(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


async def test_a_flipped_bit_is_refused_or_changes_nothing(path):
    saved, expected, refused = samples.SAVED_FILE.read_bytes(), contents_after(samples.WRITES), 0
    for offset in [*range(0, 100, 3), *(at for at in range(100, len(saved), 7) if saved[at])]:
        spoiled = bytearray(saved)
        spoiled[offset] ^= 1 << offset % 8
        path.write_bytes(spoiled)
        try:
            assert await load(path) == expected, offset
        except StoreError:
            refused += 1
    assert refused > 100


@pytest.fixture
async def killed(path):
    """The file and the log of a coordinator that was killed after these writes."""
    store, writes = parse_store(f"sqlite:{path}"), [put("job", key) for key in "abc"]
    await store.load()
    for each in writes:
        await store.write([each])
    log = path.with_name(f"{path.name}-wal")
    saved = path.read_bytes(), log.read_bytes()
    await store.close()
    path.write_bytes(saved[0])
    log.write_bytes(saved[1])
    return log, writes


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


SPOILED_LOGS = {
    "no file": (lambda path, log: path.unlink(), "is missing or empty"),
    "an empty file": (lambda path, log: path.write_bytes(b""), "is missing or empty"),
    "the magic": (lambda path, log: flip(log, 0), "is damaged .its log"),
    "the header": (lambda path, log: flip(log, 17), "is damaged .its log"),
    "a frame's salt": (lambda path, log: flip(log, 41), "is damaged .its log"),
    "a page": (lambda path, log: flip(log, log.stat().st_size // 2), "is damaged .its log"),
}


@pytest.mark.parametrize("kind", SPOILED_LOGS)
async def test_a_log_that_sqlite_would_discard_is_refused_and_left_as_it_is(path, killed, kind):
    spoil, complaint = SPOILED_LOGS[kind]
    spoil(path, killed[0])
    before = {each: each.read_bytes() for each in path.parent.iterdir()}
    with pytest.raises(StoreError, match=complaint):
        await load(path)
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == before


async def test_a_torn_last_write_is_no_damage(path, killed):
    log, writes = killed
    flip(log, -5000)
    assert await load(path) == contents_after(writes[:-1])


@pytest.mark.parametrize(
    ("name", "complaint"), [("absent/jobs.db", "No such file or directory"), ("", "is a directory")]
)
async def test_a_path_that_cannot_be_a_file(tmp_path, name, complaint):
    with pytest.raises(StoreError, match=complaint):
        await load(tmp_path / name)


async def test_a_path_is_taken_as_typed_and_the_file_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    store = parse_store(" SQLite: ~/my jobs?é.db ")
    await store.load()
    await store.write([put("job", "key")])
    modes = {each.name: each.stat().st_mode & 0o777 for each in tmp_path.iterdir()}
    await store.close()
    assert modes == {"my jobs?é.db": 0o600, "my jobs?é.db-wal": 0o600}


async def test_an_empty_file_is_made_private_too(path):
    path.touch()
    path.chmod(0o644)
    assert await load(path) == {}
    assert path.stat().st_mode & 0o777 == 0o600


async def test_a_release_is_one_small_write_and_the_size_does_not_grow_with_rounds(path):
    store = parse_store(f"sqlite:{path}")
    core, tasks = Coordinator(Timing(), "first", 0, await store.load()), range(4)
    for id_ in tasks:
        hello = m.Hello("job", id_, bytes(16), num_tasks=len(tasks))
        await store.write(core.handle(Received(Link(0, id_), hello), 0).writes)
    sizes = []
    for number in range(1, 301):
        for id_, request in enumerate((m.BeginLoop(), m.Barrier(number, f"end {number}"))):
            call = m.Call(2 * number + id_, request, acks=(2 * number + id_ - 1,))
            *arrivals, release = (core.handle(Received(Link(0, t), call), 0) for t in tasks)
            assert not any(each.writes for each in arrivals)
            assert len(release.writes) <= 4 or number == 1
            await store.write(release.writes)
        if number % 100 == 0:
            sizes.append(sum(each.stat().st_size for each in path.parent.iterdir()))
    await store.close()
    assert max(sizes) < 1.02 * sizes[0] < 1.2e6
