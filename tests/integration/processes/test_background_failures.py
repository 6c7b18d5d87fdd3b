"""A bug planted in each kind of background work must reach the user."""

import sys

import pytest

from coordsvc_client import CoordinatorUnavailable, connect_sync
from tests.support.harness import Coordinator

SERVE = ("serve", "--listen=127.0.0.1:0", "--store=memory")


@pytest.fixture
def planted(script):
    """Runs a command in which that coroutine raises."""

    def start(module, method, *words, **variables):
        source = f"""
            import sys, {module}
            from coordsvc.cli import main
            async def bug(*_):
                raise ZeroDivisionError("planted")
            {module}.{method} = bug
            sys.argv[1:] = {words!r}
            sys.exit(main())
        """
        return script(source, **variables)

    return start


@pytest.mark.parametrize("command", ["serve", "relay"])
def test_a_server_stops_if_it_can_no_longer_close_unauthenticated_connections(
    planted, serve, command
):
    words = SERVE
    if command == "relay":
        words = ("relay", "--listen=127.0.0.1:0", f"--address={serve().address}")
    where = "coordsvc.server.access.unauthenticated", "UnauthenticatedConnections.keep_out"
    server = planted(*where, *words, COORDSVC_TOKEN="a-token-that-is-long-enough")
    assert server.wait() != 0
    assert "planted" in server.err


def test_a_stream_whose_writer_fails_is_ended_and_logged(planted):
    server = planted("coordsvc.server.outbox", "Outbox.write_for_ever", *SERVE)
    address = Coordinator(server).address
    with pytest.raises(CoordinatorUnavailable):
        connect_sync(address, job="job", observer=True, connect_timeout=0).__enter__()
    server.expect("ZeroDivisionError: planted")


def test_the_launcher_stops_if_it_can_no_longer_watch_the_job(planted):
    idle = (sys.executable, "-c", "import signal; signal.pause()")
    launcher = planted("coordsvc.launch.launcher", "Launcher._watch", "run", "-n1", "--", *idle)
    assert launcher.wait() != 0
    assert "planted" in launcher.err
