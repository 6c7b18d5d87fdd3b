"""A relay asks of its tasks whatever it shows the coordinator."""

import sys
from types import SimpleNamespace

import pytest

from benchmarks.sockets import lasting_address
from coordsvc_client import AccessDenied, connect_sync
from tests.support.credentials import TOKEN, flags
from tests.support.harness import NEVER, Coordinator


def visit(front, **credentials):
    """Says whether the client would encrypt what it sends to its peers."""
    options = {"job": "job", "observer": True, "connect_timeout": NEVER}
    with connect_sync(front.address, **options, **credentials) as client:
        assert client.kv.increment("visits")
        return client.encrypted


def test_the_token_is_needed_on_both_sides(cli, relay):
    where = SimpleNamespace(address=lasting_address())
    right, wrong = relay(where, COORDSVC_TOKEN=TOKEN), relay(where, COORDSVC_TOKEN="wrong")
    Coordinator(cli("serve", "--listen", where.address, "--store", "memory", COORDSVC_TOKEN=TOKEN))
    assert not visit(right, token=TOKEN)
    with pytest.raises(AccessDenied, match="no token was given"):
        visit(right)
    status = cli("status", "--address", right.address)
    assert (status.wait(), "refused access" in status.err) == (1, True)
    with pytest.raises(AccessDenied, match=f"to the relay, {where.address} refused access"):
        visit(wrong, token="wrong")
    late = cli("relay", "--address", where.address, "--listen", "127.0.0.1:0")
    assert (late.wait(), "no token was given" in late.err) == (1, True)
    assert TOKEN not in right.process.err


@pytest.mark.slow
def test_its_certificate_serves_only_those_who_have_one(serve, relay, cli, pki):
    coordinator = serve(*flags(pki.good))
    front = relay(coordinator, flags=flags(pki.good))
    assert visit(front, tls=pki.named)
    with pytest.raises(AccessDenied, match="refused this client's TLS certificate"):
        visit(front, tls=pki.ca)
    words = ("--address", coordinator.address, "--listen", "127.0.0.1:0", *flags(pki.good))
    lax = cli("relay", *words, "--one-way-tls")
    assert (lax.wait(), "refused this client's TLS certificate" in lax.err) == (1, True)


@pytest.mark.slow
def test_every_task_of_a_coordinator_with_tls_encrypts(serve, relay, pki):
    coordinator = serve(*flags(pki.good, mutual=False))
    plain_below = relay(coordinator, flags=("--tls-ca", pki.ca.ca))
    assert visit(relay(plain_below))
    assert visit(relay(coordinator, flags=(*flags(pki.good), "--one-way-tls")), tls=pki.ca)


def test_the_relay_of_run_lends_its_certificate_to_its_workers_alone(serve, cli, pki):
    source = (
        "import coordsvc_client as c\n"
        "try: c.connect_sync(token='').__enter__()\n"
        "except c.AccessDenied: print('refused')\n"
        "with c.connect_sync() as us: print(us.encrypted)"
    )
    words = ("--address", serve(*flags(pki.good)).address, "--relay", *flags(pki.good))
    run = cli("run", "-n", 1, *words, "--", sys.executable, "-c", source)
    assert run.succeeds() == "[task 0] refused\n[task 0] True\n"
