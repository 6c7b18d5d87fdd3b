"""What a client does to the process around it: signals, forks, exits and imports."""

import os
import signal

import pytest

from tests.support.harness import NEVER, eventually, is_dead

WAITS = {
    "async": """
        import asyncio, coordsvc_client
        async def main():
            async with coordsvc_client.connect() as client:
                await client.barrier("ready")
        asyncio.run(main())
    """,
    "blocking": """
        import coordsvc_client
        with coordsvc_client.connect_sync() as client:
            client.barrier("ready")
    """,
}


def test_it_imports_neither_jax_nor_the_server(script):
    modules = script("import sys, coordsvc_client; print(*sys.modules)").succeeds().split()
    packages = {name.partition(".")[0] for name in modules}
    assert "grpc" in packages
    assert not packages & {"jax", "numpy", "coordsvc", "uvloop"}


def test_it_ignores_http_proxies(coordinator, script, proxy):
    trap = proxy(coordinator.address)
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), f"http://{trap.address}")
    script(WAITS["blocking"], **coordinator.variables(), **proxies, no_proxy="").succeeds()
    assert trap.connections == 0


@pytest.mark.slow
def test_a_worker_that_holds_the_gil_stays_a_member(serve, script):
    coordinator = serve("--heartbeat-timeout", 2, "--reconnect-grace", 0)
    source = """
        import ctypes, coordsvc_client
        with coordsvc_client.connect_sync() as client:
            client.begin_loop()
            ctypes.PyDLL(None).sleep(6)  # PyDLL keeps the GIL.
            client.barrier("sync")
    """
    script(source, **coordinator.variables()).succeeds()


@pytest.mark.parametrize("kind", WAITS)
def test_ctrl_c_fails_the_task_and_leaves_only_python_s_traceback(coordinator, script, kind):
    worker = script(WAITS[kind], **coordinator.variables(num_tasks=2))
    coordinator.await_task(0, waiting_at="ready")
    worker.signal(signal.SIGINT)
    assert worker.wait() == -signal.SIGINT
    assert worker.err.startswith("Traceback")
    assert worker.err.endswith("KeyboardInterrupt\n")
    assert "grpc" not in worker.err.lower()
    coordinator.await_task(0, state="failed")


@pytest.mark.parametrize("kind", WAITS)
def test_ctrl_c_does_not_wait_for_a_frozen_coordinator(serve, script, kind):
    coordinator = serve()
    worker = script(WAITS[kind], **coordinator.variables(num_tasks=2))
    coordinator.await_task(0, waiting_at="ready")
    coordinator.process.signal(signal.SIGSTOP)
    worker.signal(signal.SIGINT)
    assert worker.wait() == -signal.SIGINT
    assert "grpc" not in worker.err.lower()


@pytest.mark.parametrize(
    "source",
    [*WAITS.values(), "import coordsvc_client; c = coordsvc_client.connect_sync().__enter__()"],
    ids=[*WAITS, "without leaving"],
)
def test_a_plain_exit_is_silent(coordinator, script, source):
    worker = script(source, **coordinator.variables(), PYTHONDEVMODE="1")
    assert (worker.wait(), worker.err) == (0, "")


@pytest.mark.parametrize("asked", [{}, {"GRPC_VERBOSITY": "DEBUG"}, {"GRPC_TRACE": "api"}], ids=str)
@pytest.mark.slow
def test_grpc_logs_only_if_the_user_asks(serve, script, monkeypatch, asked):
    for name in ("GRPC_VERBOSITY", "GRPC_TRACE"):
        monkeypatch.delenv(name, raising=False)
    coordinator = serve("--heartbeat-timeout", 1)
    source = """
        import os, coordsvc_client
        with coordsvc_client.connect_sync() as client:
            print(os.environ.get("GRPC_VERBOSITY"))
            input()
    """
    worker = script(source, **coordinator.variables(), **asked)
    eventually(lambda: worker.out)
    worker.signal(signal.SIGSTOP)
    coordinator.await_task(0, state="lost")
    worker.signal(signal.SIGCONT)
    worker.go_on()
    assert worker.succeeds() == f"{asked.get('GRPC_VERBOSITY')}\n"
    assert (".cc:" in worker.err) == bool(asked)


def test_the_preemption_signal_chains_and_is_given_back(coordinator, script):
    source = """
        import signal, coordsvc_client
        def earlier(*_): print("earlier handler ran")
        signal.signal(signal.SIGTERM, earlier)
        try:
            with coordsvc_client.connect_sync(preemption_signal="SIGTERM") as client:
                client.kv.get("go")
                for rnd in client.loop(): pass
        except coordsvc_client.Preempted:
            print("preempted", client.preemption_notice > 0, signal.getsignal(15) is earlier)
    """
    worker = script(source, **coordinator.variables())
    coordinator.await_task(0, waiting_at="key go")
    worker.signal(signal.SIGTERM)
    coordinator.await_task(0, has_preemption_notice=True)
    script(
        "import coordsvc_client\n"
        "with coordsvc_client.connect_sync(observer=True) as us: us.kv.set('go', b'')",
        **coordinator.variables(),
    )
    assert worker.succeeds() == "earlier handler ran\npreempted True True\n"
    assert coordinator.task(0).state == "left"


def test_the_signal_reaches_every_client_and_asyncio_s_own_handler(coordinator, script):
    source = """
        import asyncio, os, signal, coordsvc_client
        async def main():
            heard = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.set)
            blocks = [
                coordsvc_client.connect(job=job, preemption_signal=signal.SIGUSR1) for job in "abc"
            ]
            clients = [await block.__aenter__() for block in blocks]
            await blocks[0].__aexit__(None, None, None)
            os.kill(os.getpid(), signal.SIGUSR1)
            await heard.wait()
            print([client.preemption_notice is not None for client in clients])
        asyncio.run(main())
    """
    assert script(source, **coordinator.variables()).succeeds() == "[False, True, True]\n"


def test_sigint_as_the_notice_does_not_cancel_asyncio_run(coordinator, script):
    source = """
        import asyncio, signal, coordsvc_client
        async def main():
            async with coordsvc_client.connect(preemption_signal="SIGINT") as client:
                signal.raise_signal(signal.SIGINT)
                await client.begin_loop()
        try:
            asyncio.run(main())
        except coordsvc_client.Preempted:
            print("preempted", signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert script(source, **coordinator.variables()).succeeds() == "preempted True\n"


def test_a_child_dies_of_a_signal_that_comes_before_its_fork_hooks(coordinator, script):
    source = """
        import os, signal
        # Registered first, so it runs in the child before the client's hook.
        os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGTERM))
        import coordsvc_client
        with coordsvc_client.connect_sync(preemption_signal="SIGTERM") as client:
            for blocked in (set(), {signal.SIGTERM}):
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
                child = os.fork() or os._exit(0)
                print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
                assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == blocked
    """
    assert script(source, **coordinator.variables()).succeeds().split() == ["-15", "0"]


@pytest.mark.slow
def test_forked_loaders_leave_the_parent_working_and_cannot_use_its_client(serve, script):
    source = """
        import multiprocessing, os, sys, time, coordsvc_client
        fork = multiprocessing.get_context("fork")
        def misuse(client):
            for attempt in (client.status, lambda: coordsvc_client.connect_sync().__enter__()):
                try:
                    attempt()
                except coordsvc_client.InvalidRequest as error:
                    print(error)
        with coordsvc_client.connect_sync(preemption_signal="SIGTERM") as client:
            for rnd in client.loop(20):
                with fork.Pool(2) as pool:
                    assert pool.map(abs, [-1, -2]) == [1, 2]
                    assert client.barrier("sync").ok
                if (pid := os.fork()) == 0:
                    sys.exit(0)  # Through the block's exit, and Python's.
                assert os.waitpid(pid, 0)[1] == 0
            started = fork.Event()
            loader = fork.Process(target=lambda: (started.set(), time.sleep(3600)))
            loader.start(); started.wait(); loader.terminate(); loader.join()
            child = fork.Process(target=misuse, args=(client,))
            child.start(); child.join()
            assert client.barrier("last").ok and client.preemption_notice is None
    """
    coordinator = serve("--reconnect-grace", 0)
    quiet = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}  # Python 3.12 on forking threads.
    worker = script(source, **coordinator.variables(), **quiet)
    used, connected = worker.succeeds().splitlines()
    assert "cannot be used in its forked child" in used
    assert "start it with 'spawn'" in connected
    assert worker.err == ""


def test_a_forked_child_does_not_keep_a_dead_parent_alive(serve, script):
    coordinator = serve("--heartbeat-timeout", NEVER, "--reconnect-grace", 0)
    source = """
        import os, time, coordsvc_client
        with coordsvc_client.connect_sync() as client:
            client.begin_loop()
            if os.fork() == 0:
                print("child", os.getpid(), "lives")
            time.sleep(120)
    """
    worker = script(source, **coordinator.variables())
    child = int(worker.expect(r"child (\d+) lives")[1])
    try:
        worker.signal(signal.SIGKILL)
        coordinator.await_task(0, state="lost")
        assert not is_dead(child)
    finally:
        os.kill(child, signal.SIGKILL)
        eventually(lambda: is_dead(child))


def test_no_grpc_call_is_left_for_the_interpreter_s_exit_to_finalize(coordinator, proxy, script):
    """There it would now and then wait for ever for a lock that a daemon thread died with."""
    relay = proxy(coordinator.address)
    source = """
        import gc, grpc, coordsvc_client
        gc.disable()
        with coordsvc_client.connect_sync() as client:
            print("up")
            input()
            client.barrier("after the cut")
        print(sum(isinstance(each, grpc.Call) for each in gc.get_objects()), "calls")
    """
    worker = script(source, **coordinator.variables() | {"COORDSVC_ADDRESS": relay.address})
    worker.expect("up")
    relay.cut()
    eventually(lambda: relay.connections == 2)
    worker.go_on()
    assert worker.succeeds() == "up\n0 calls\n"
