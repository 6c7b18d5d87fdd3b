"""One set of cases, with jaxlib's client, against both JAX's own service and ours."""

import pytest

from tests.integration.xla.stock import (
    FOR_EVER,
    JaxCoordinator,
    Puppet,
    all_pass,
    connect_all,
    outcomes,
    serve_arguments,
)
from tests.support.harness import Process

pytestmark = pytest.mark.jax


@pytest.fixture(scope="module", params=["jax", "coordsvc", "coordsvc in a round"])
def service(request):
    return request.param


@pytest.fixture(scope="module")
def three(service):
    ours = service != "jax"
    host = Process(["-m", "coordsvc", *serve_arguments(3)], {}) if ours else Puppet()
    clients = [Puppet() for _ in range(3)]
    try:
        connect_all(JaxCoordinator(host).jax_address if ours else host.serve(3), clients)
        if service.endswith("round"):
            all_pass(clients, "begin_loop")
        yield clients
    finally:
        for each in (*clients, host):
            each.reap()


def code(outcome):
    return outcome and outcome.partition(":")[0]


def test_a_value_is_read_back_as_it_was_set(three):
    a, b, _ = three
    for key, value in (("text", "é\n".encode()), ("binary", bytes(range(256))), ("empty", b"")):
        assert a.do("key_value_set_bytes", key, value) is None
        assert b.do("key_value_try_get_bytes", key) == value
        assert b.do("blocking_key_value_get_bytes", key, FOR_EVER) == value


def test_a_value_above_grpcs_usual_limit(three):
    a, b, _ = three
    assert a.start("client.key_value_set_bytes('large', bytes(8 << 20))")() is None
    assert b.start("client.key_value_try_get_bytes('large') == bytes(8 << 20)")() is True


def test_a_key_is_set_once_unless_overwriting_is_allowed(three):
    a, b, _ = three
    assert a.do("key_value_set", "once", "1") is None
    assert code(b.do("key_value_set", "once", "2")) == "ALREADY_EXISTS"
    assert code(b.do("key_value_set", "once", "1")) == "ALREADY_EXISTS"
    assert b.do("key_value_set", "once", "3", True) is None
    assert a.do("key_value_try_get", "once") == "3"


def test_a_missing_key(three):
    a, b, c = three
    wait = c.call("blocking_key_value_get", "late", FOR_EVER)
    assert code(a.do("key_value_try_get", "late")) == "NOT_FOUND"
    assert code(a.do("blocking_key_value_get", "late", 50)) == "DEADLINE_EXCEEDED"
    assert b.do("key_value_set", "late", "here") is None
    assert wait() == "here"


def test_keys_are_paths(three):
    a, b, _ = three
    for key in ("//dir/b//", "dir/a", "dir/sub///c", "dir", "dirt"):
        assert a.do("key_value_set", key, "v") is None
    assert b.do("key_value_try_get", "/dir//b") == "v"
    assert sorted(b.do("key_value_dir_get", "/dir/")) == [
        (key, "v") for key in ("dir/a", "dir/b", "dir/sub/c")
    ]
    assert b.do("key_value_dir_get", "no such") == b.do("key_value_dir_get", "/") == []
    assert b.do("key_value_delete", "dir/") is b.do("key_value_delete", "no such") is None
    assert a.do("key_value_dir_get", "dir") == []
    assert code(a.do("key_value_try_get", "dir")) == "NOT_FOUND"
    assert a.do("key_value_try_get", "dirt") == "v"


def test_counters(three):
    a = three[0]
    assert sorted(outcomes(each.call("key_value_increment", "n", 2) for each in three)) == [2, 4, 6]
    assert a.do("key_value_increment", "n", -7) == -1
    assert a.do("key_value_try_get", "n") == "-1"
    assert a.do("key_value_set", "word", "seven") is None
    assert code(a.do("key_value_increment", "word", 1)) == "FAILED_PRECONDITION"


def test_each_use_of_a_name_waits_for_everyone(three):
    step = (
        "[(client.key_value_increment('arrivals', 1), client.wait_at_barrier('again', {}), "
        "int(client.key_value_try_get('arrivals')))[2] for _ in range(20)]"
    )
    for seen in outcomes(each.start(step.format(FOR_EVER)) for each in three):
        assert len(seen) == 20
        assert all(count >= 3 * use for use, count in enumerate(seen, 1))


def test_subsets_do_not_wait_for_the_rest(three):
    a, b, c = three
    all_pass([a, c], "pair", [2, 0])
    all_pass([b], "alone", [1])


def test_naming_everyone_is_like_naming_nobody(three):
    ids = (None, [0, 1, 2], [2, 1, 0])
    assert not any(outcomes(p.barrier("all", each) for p, each in zip(three, ids, strict=True)))


def test_a_set_must_have_the_caller_and_only_known_processes(three):
    a = three[0]
    assert code(a.barrier("without me", [1, 2])()) == "INVALID_ARGUMENT"
    assert code(a.barrier("unknown", [0, 3])()) == "INVALID_ARGUMENT"
    assert code(a.barrier("negative", [-1, 0])()) == "INVALID_ARGUMENT"


def test_a_timeout_fails_the_early_and_the_late_and_the_name_can_be_used_again(three):
    a, b, c = three
    assert code(a.barrier("slow", timeout=50)()) == "DEADLINE_EXCEEDED"
    for late in (b, c):
        assert code(late.barrier("slow", timeout=50)()) == "DEADLINE_EXCEEDED"
    all_pass(three, "slow")


def test_threads_of_one_process_wait_at_different_barriers(three):
    a, b, c = three
    waits = [a.barrier("x"), b.barrier("y"), c.barrier("x")]
    all_pass(three, "meanwhile")
    assert not any(outcomes([*waits, a.barrier("y"), b.barrier("x"), c.barrier("y")]))


def test_all_agree_on_who_is_alive(three):
    first, *rest = outcomes(each.call("get_live_nodes", [0, 1, 2]) for each in three)
    assert sorted(first) == [0, 1, 2]
    assert rest == [first, first]
    assert three[1].do("get_live_nodes", [1]) == {1: first[1]}
    assert code(three[1].do("get_live_nodes", [0])) == "INVALID_ARGUMENT"
