"""One member of a ring of two, whose peer is this test."""

import socket
import struct
from contextlib import ExitStack, closing

import numpy as np
import pytest

from coordsvc_client.jax import StepAborted
from coordsvc_client.jax._diloco.codecs import CODECS, ROW
from coordsvc_client.jax._diloco.fragments import Rows
from coordsvc_client.jax._diloco.ring import Delta, WeightedSum
from coordsvc_client.jax._lockstep.events import RoundBegan
from coordsvc_client.jax._mesh.links import Link, WaitLimit
from tests.support.harness import PATIENCE

ROUND = RoundBegan(7, 0, (0, 1), 0, (), (), (0, 1), (), 0)
PEERS_PART, PEERS_TOTAL = (np.full(ROW, each, np.float32).tobytes() for each in (3, 10))


def sum_with(stream):
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        peer = stack.enter_context(socket.create_connection(listener.getsockname()))
        link = stack.enter_context(closing(Link(listener.accept()[0], "task 1")))
        peer.sendall(stream)
        peer.shutdown(socket.SHUT_WR)
        delta = Delta(Rows([np.ones(2 * ROW, np.float32)]), 2, None)
        return WeightedSum(delta, CODECS[None], WaitLimit(PATIENCE)).run(ROUND, link, link)


def test_a_whole_stream_gives_the_weighted_mean():
    total = sum_with(struct.pack("!QQ", 7, 3) + PEERS_PART + PEERS_TOTAL)
    assert total.mean(CODECS[None]).tolist() == [[10 / 5] * ROW, [(3 + 2) / 5] * ROW]


@pytest.mark.parametrize("length", [0, 15, 16, 16 + 4 * ROW, 15 + 8 * ROW])
def test_a_stream_that_ends_early_aborts(length):
    with pytest.raises(StepAborted, match="the connection with task 1 broke"):
        sum_with((struct.pack("!QQ", 7, 3) + PEERS_PART + PEERS_TOTAL)[:length])


def test_a_delta_of_another_round_aborts():
    with pytest.raises(StepAborted, match="task 1 sent a delta of another round"):
        sum_with(struct.pack("!QQ", 6, 3) + PEERS_PART + PEERS_TOTAL)
