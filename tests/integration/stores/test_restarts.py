"""A real coordinator on SQLite dies, and real workers carry on."""

import random
import resource
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from coordsvc_client import JobFailed, connect_sync
from coordsvc_proto.net.address import parse_address
from tests.integration.stores.team import TASKS
from tests.support.harness import eventually


def connect(address, task_id, num_tasks=2):
    return connect_sync(address, job="job", task_id=task_id, num_tasks=num_tasks)


class Valve:
    """Forwards connections, and loses what the coordinator says while `passes_replies` is off."""

    def __init__(self, target):
        self.passes_replies = True
        self.lost = b""
        self._target = parse_address(target, "")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                threading.Thread(target=self._converse, args=[near], daemon=True).start()

    def _converse(self, near):
        with suppress(OSError), near, socket.create_connection(self._target) as far:
            threading.Thread(target=self._forward, args=[near, far, False], daemon=True).start()
            self._forward(far, near, True)

    def _forward(self, source, sink, replies):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if replies and not self.passes_replies:
                    self.lost += data
                else:
                    sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_sigkill_at_random_moments_is_only_a_pause(service, team, path):
    coordinator = service(f"sqlite:{path}")
    workers = team(coordinator)
    for _ in range(5):
        time.sleep(random.uniform(0, 0.02))  # Any point of a round.
        coordinator.restart()
        assert "restored 1 job" in coordinator.process.err
        workers.advances()
    coordinator.stop()
    coordinator.start()
    workers.finishes_undisturbed()
    assert coordinator.status().state == "finished"


def test_a_release_that_reached_only_some_reaches_the_rest_unchanged(service, path):
    coordinator = service(f"sqlite:{path}", "--heartbeat-timeout", 3600)
    with (
        ThreadPoolExecutor(1) as pool,
        Valve(coordinator.address) as valve,
        connect(coordinator.address, 0) as told,
        connect(valve.address, 1) as untold,
    ):
        beginning = pool.submit(untold.begin_loop)
        told.begin_loop()
        beginning.result()
        waiting = pool.submit(untold.barrier, "sync", payload=b"second")
        eventually(lambda: told.status().tasks[1].waiting_at == "sync")
        valve.passes_replies = False
        released = told.barrier("sync", ok=False, payload=b"first")
        eventually(lambda: b"first" in valve.lost)
        told.drop_out()  # Worked out afresh, the release would now lack this task.
        coordinator.kill()
        assert not waiting.done()
        valve.passes_replies = True
        coordinator.start()
        assert waiting.result() == released
        assert (released.members, released.objected) == ((0, 1), (0,))


@pytest.mark.slow
def test_a_task_that_does_not_return_is_lost_after_the_recovery_grace(service, team, path):
    coordinator = service(f"sqlite:{path}", "--recovery-grace", 0.2)
    workers = team(coordinator)
    coordinator.kill()
    workers.workers[0].signal(signal.SIGKILL)
    coordinator.start()
    coordinator.process.expect(r"task 0 lost: it did not reconnect within 0\.2 s of the coord")
    assert coordinator.status().tasks[0].state == "lost"


@pytest.mark.slow
def test_an_older_copy_of_the_file_fails_the_job_and_says_why(service, team, path, tmp_path):
    coordinator = service(f"sqlite:{path}")
    workers = team(coordinator)
    coordinator.stop()
    shutil.copy(path, tmp_path / "copy")
    coordinator.start()
    workers.advances()
    coordinator.stop()
    shutil.copy(tmp_path / "copy", path)
    coordinator.start()
    for worker in workers.workers:
        assert worker.wait() == 1
        assert "JobFailed: job 'job' failed: the coordinator's store has lost writes" in worker.err


def test_with_no_store_a_client_is_told_and_no_new_job_starts(service):
    coordinator = service("memory")
    with suppress(JobFailed), connect(coordinator.address, 0, 1) as client:
        client.begin_loop()
        coordinator.restart()
        with pytest.raises(JobFailed, match="the coordinator restarted without it"):
            client.begin_loop()
    assert coordinator.status() is None


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="limits another process's files")
@pytest.mark.slow
def test_a_disk_that_takes_no_more_stops_the_coordinator_and_loses_nothing(service, team, path):
    coordinator = service(f"sqlite:{path}")
    workers = team(coordinator)
    resource.prlimit(coordinator.process.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
    assert coordinator.process.wait() == 1
    last_words = coordinator.process.err.splitlines()[-1]
    assert last_words.startswith(f"coordsvc serve: cannot write to {path}")
    assert "free space" in last_words
    assert "Traceback" not in coordinator.process.err
    coordinator.start()
    workers.advances()
    workers.finishes_undisturbed()


def test_the_default_file_is_named_and_serves_one_coordinator(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = cli("serve", "--listen", "127.0.0.1:0")
    address = first.expect(r"listening on (\S+)\n")[1]
    assert f"keeping jobs in sqlite:{tmp_path}/coordsvc.db\n" in first.err
    second = cli("serve", "--listen", "127.0.0.1:0")
    assert second.wait() == 1
    assert second.err.startswith(f"coordsvc serve: {tmp_path}/coordsvc.db is in use by another")
    with connect(address, 0, 1) as client:
        assert client.begin_loop().number == 1


def test_the_embedded_coordinator_leaves_no_file(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "import coordsvc_client\nwith coordsvc_client.connect_sync() as c: c.begin_loop()"
    cli("run", "-n", 1, "--", sys.executable, "-c", source).succeeds()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_launcher_and_a_watch_ride_out_a_restart(service, cli, path, tmp_path):
    """The workers leave as done, and exit only once the coordinator is down."""
    coordinator = service(f"sqlite:{path}")
    source = f"""if True:
        import coordsvc_client, os, time
        with coordsvc_client.connect_sync() as client:
            client.begin_loop()
        print("left")
        while not os.path.exists({str(tmp_path / "down")!r}):
            time.sleep(0.01)
    """
    where = ("--address", coordinator.address)
    watch = cli("status", "job", "--watch", *where)
    with connect(coordinator.address, TASKS - 1, TASKS) as last:
        part = ("-n", TASKS - 1, "--num-tasks", TASKS, "--job", "job", "--max-restarts", 0)
        launcher = cli("run", *part, *where, "--", sys.executable, "-c", source)
        last.begin_loop()
        eventually(lambda: launcher.out.count("left") == TASKS - 1)
        coordinator.kill()
        (tmp_path / "down").touch()
        launcher.expect("no coordinator answers")
        watch.expect("no coordinator answered")
        coordinator.start()
    launcher.succeeds()
    assert "had not joined" not in launcher.err
    watch.expect("job 'job': finished")
