"""The targets for both ends of the data port's handshake, which is written out again here."""

import hmac
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np

from coordsvc_client.jax import StepAborted
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._mesh.copy import Offer, receive_state
from coordsvc_client.jax._mesh.mesh import Mesh
from coordsvc_client.jax._mesh.port import DataPort, Endpoint, Purpose
from tests.integration.fuzz import sockets
from tests.integration.fuzz.choices import Choices

_SECRET = b"secret"
_MAGIC = b"coordsvc data 2\n"
_GREETING_BYTES = len(_MAGIC) + 16
_REQUEST = struct.Struct("!BQII16s")
_SIGNATURE_BYTES = 32
_CALL_BYTES = _REQUEST.size + _SIGNATURE_BYTES
# Task 0 listens. Task 3 comes before it in the ring, and is the good peer that calls last.
_ROUND = SimpleNamespace(number=5, joined=(2, 3))
_STATE = Snapshot.of(np.arange(5), 7)
_MAX_CALLERS = 12


def listener(data):
    """Callers with and without the secret. Only those expected get in, and any that pings."""
    choices, happened = Choices(data), []
    with sockets.tidy(len(data)) as stack:
        mesh = stack.enter_context(closing(Mesh(port := DataPort("127.0.0.1", 0, _SECRET))))
        mesh.expect(3, Purpose.RING, _ROUND.number)
        offer = Offer(_ROUND.joined, _ROUND.number, sockets.PATIENCE * 2)
        port.serve(Purpose.COPY, offer.admit)
        stack.callback(offer.withdraw)
        expected, last_call = {(Purpose.RING, 3), (Purpose.COPY, 2)}, b""
        while choices and len(happened) < _MAX_CALLERS:
            caller = socket.create_connection(port.endpoint[1:3], sockets.PATIENCE)
            stack.enter_context(sockets.abrupt(caller))
            greeting = sockets.hear(caller, _GREETING_BYTES)
            assert greeting.startswith(_MAGIC)
            last_call = _a_call(choices, greeting, last_call)
            happened.append(_call(caller, greeting, last_call, expected, choices))
        offer.give(_STATE)
        peer = stack.enter_context(closing(DataPort("127.0.0.1", 3, _SECRET)))
        link = peer.dial(port.endpoint, Purpose.COPY, _ROUND.number, sockets.patience())
        with sockets.abrupt(link.socket):
            copy = receive_state(link, _STATE.step, _STATE, sockets.patience())
        assert copy.tree().tolist() == _STATE.tree().tolist()
    return happened


def _a_call(choices, greeting, last_call):
    request = _REQUEST.pack(
        *choices.pick(
            [(1, 5, 3), (2, 5, 2), (1, 5, 2), (2, 5, 1), (3, 4, 9), (5, 5, 2), (2, 4, 2)]
        ),
        choices.pick([0, 0, 0, 3]),
        bytes(16),
    )
    if choices.one_in(4):
        request = choices.damage(request).ljust(_REQUEST.size)[: _REQUEST.size]
    if _REQUEST.unpack(request)[:3] == (Purpose.COPY, _ROUND.number, 3):
        request = bytes(_REQUEST.size)  # That call is the good peer's to make.
    call = request + _sign(b"call", greeting + request)
    match choices.below(10):
        case 0:
            return choices.take(choices.below(100))
        case 1:
            return call[: choices.below(len(call))]
        case 2:
            return choices.damage(call)
        case 3:
            return request + _sign(b"answer", greeting + request)
        case 4:
            return last_call
    return call + choices.take(choices.below(4))


def _call(caller, greeting, call, expected, choices):
    if len(call) < _CALL_BYTES:
        sockets.say(caller, call, choices.pick(["reset", "silence"] * 4 + ["end"]))
        return "unfinished"
    cut = choices.below(_CALL_BYTES)
    caller.sendall(call[:cut])
    sockets.say(caller, call[cut:], "silence")
    request, signature = call[: _REQUEST.size], call[_REQUEST.size : _CALL_BYTES]
    purpose, number, sender, receiver, _ = _REQUEST.unpack(request)
    proof = sockets.hear(caller, _SIGNATURE_BYTES)
    signed = signature == _sign(b"call", greeting + request)
    awaited = number == _ROUND.number and (purpose, sender) in expected
    if not (signed and receiver == 0 and (awaited or purpose in (Purpose.PING, Purpose.CALL_BACK))):
        assert not proof, f"it let in purpose {purpose} of task {sender}, round {number}"
        return "refused"
    assert proof == _sign(b"answer", greeting + request), "it refused an expected peer"
    if purpose == Purpose.COPY:  # A ring's link is expected until one has carried its trial load.
        expected.remove((purpose, sender))
    if choices.one_in(2):
        caller.close()
    return "admitted"


def dialler(data):
    """Whatever answers, `dial` gives a link only for a proof of the secret."""
    choices = Choices(data)
    greeting = _perhaps_spoilt(_MAGIC + bytes(16), choices)
    then = sockets.ending(choices)
    with sockets.tidy(len(data)) as stack, ThreadPoolExecutor(1) as thread:
        port = stack.enter_context(closing(DataPort("127.0.0.1", 1, _SECRET)))
        there = Endpoint(0, *sockets.listener().getsockname())
        answering = thread.submit(_answer, stack, greeting, choices, then)
        patience = sockets.patience(expect_silence=then == "silence")
        try:
            port.dial(there, Purpose.RING, _ROUND.number, patience).close()
        except StepAborted:
            assert not answering.result() or then != "end", "it refused a good listener"
            return ["aborted"]
        assert answering.result(), "it believed a listener that gave no proof"
    return ["connected"]


def _answer(stack, greeting, choices, then):
    """Returns whether it gave the right proof."""
    far = sockets.accept(stack)
    if len(greeting) < _GREETING_BYTES:
        sockets.say(far, greeting, then)
        return False
    sockets.say(far, greeting, "silence")
    call = sockets.hear(far, _CALL_BYTES)
    right = _sign(b"answer", greeting[:_GREETING_BYTES] + call[: _REQUEST.size])
    proof = call[_REQUEST.size :] if choices.one_in(8) else _perhaps_spoilt(right, choices)
    sockets.say(far, proof, then)
    return greeting.startswith(_MAGIC) and (greeting[_GREETING_BYTES:] + proof).startswith(right)


def _perhaps_spoilt(data, choices):
    return choices.damage(data) if choices.one_in(3) else data


def _sign(role, said):
    return hmac.digest(_SECRET, role + said, "sha256")
