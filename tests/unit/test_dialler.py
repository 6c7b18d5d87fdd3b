"""The order of a client's, a relay's or a command's attempts."""

import pytest

from coordsvc_proto.net.address import Address
from coordsvc_proto.net.dialler import Dial, Dialler, GiveUp, Pause, Resolve

A, B, C = (Address(name, 1) for name in "abc")
NUMERIC = {"a": ["a4", "a6"], "b": ["b4"], "c": ["c4"]}


def following(dialler, now=0.0):
    """The next host to dial, or else the step."""
    while isinstance(step := dialler.next_step(now), Resolve):
        hosts = NUMERIC.get(step.named.host)
        dialler.resolved([Address(each, 1) for each in hosts] if hosts else OSError("unknown"))
    return step.numeric.host if isinstance(step, Dial) else step


def one_pass(dialler, now=0.0):
    hosts = []
    while isinstance(step := following(dialler, now), str):
        hosts.append(step)
    return hosts, step


def dialler_of(*addresses, timeout=None):
    return Dialler(addresses, timeout, lambda: 1.0)


def test_with_no_time_at_all_each_address_is_still_tried_once():
    dialler = dialler_of(A, B, Address("typo", 1), timeout=0)
    hosts, last = one_pass(dialler)
    assert (hosts, type(last)) == (["a4", "a6", "b4"], GiveUp)
    assert dialler.failure == "cannot resolve typo: unknown"


def test_pauses_grow_and_each_outage_has_the_whole_timeout():
    dialler = dialler_of(B, timeout=10)
    pauses = [one_pass(dialler, now)[1].seconds for now in (0, 1, 2)]
    assert pauses == sorted(set(pauses))
    assert following(dialler, 9) == "b4"
    dialler.connected()
    assert one_pass(dialler, 100) == (["b4"], Pause(pauses[0], 0))
    assert one_pass(dialler, 110) == (["b4"], GiveUp(10))


def test_the_address_that_worked_comes_first_in_the_next_outage():
    dialler = dialler_of(A, B, C)
    assert [following(dialler) for _ in range(3)] == ["a4", "a6", "b4"]
    dialler.connected()
    assert one_pass(dialler)[0] == ["b4", "c4", "a4", "a6"]


@pytest.mark.parametrize("connected", [False, True])
def test_a_redirect_abandons_another_address_and_goes_there_at_once(connected):
    dialler = dialler_of(A, B, C)
    assert following(dialler) == "a4"
    if connected:
        dialler.connected()
    assert dialler.redirect(C)
    assert following(dialler) == "c4"


def test_a_redirect_to_the_attempt_under_way_spares_it_and_repeats_it_if_it_fails():
    dialler = dialler_of(B, C)
    assert following(dialler) == "b4"
    assert not dialler.redirect(B)
    assert following(dialler) == Pause(0, 0)
    assert one_pass(dialler)[0] == ["b4", "c4"]


def test_a_silent_address_is_postponed_once():
    dialler = dialler_of(A, B, timeout=0)
    assert (following(dialler), dialler.may_postpone) == ("a4", True)
    dialler.postpone()
    assert following(dialler) == "b4"
    assert (following(dialler), dialler.may_postpone) == ("a4", False)
