"""`train_diloco_sync` against torchft's `DiLoCo`, with its real Lighthouse, Manager and Gloo."""

import json
from contextlib import closing
from importlib.util import find_spec

import numpy as np
import pytest

from tests.slow.torchft.problem import MEMBERS, Case, reports
from tests.support.namespace import Namespace

pytestmark = [
    pytest.mark.jax,
    pytest.mark.skipif(not find_spec("torchft"), reason="needs the torchft extra"),
]

STREAMING = Case(fragments=3, delay=2, alpha=0.25)
SHARED = [STREAMING, Case(1, 0, 0.0), Case(2, 5, 0.0), Case(6, 1, 1.0)]
NEAR_MISSES = [STREAMING._replace(alpha=0.3), STREAMING._replace(delay=1)]
TOLERANCE = 1e-5
# PyTorch's first import can take long.
PATIENCE = 120
ADDRESS = "127.0.0.1:8479"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Our reports' directory, and theirs. In a namespace, since torchft binds every address."""
    ours, theirs = map(tmp_path_factory.mktemp, ("ours", "theirs"))
    with closing(Namespace()) as namespace:
        program = ("-m", "tests.slow.torchft.their_member", theirs, json.dumps(SHARED))
        variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "RUST_LOG": "error"}
        for member in [namespace.python(*program, task, **variables) for task in range(MEMBERS)]:
            member.expect("^trained", PATIENCE)
        program = ("-m", "tests.slow.torchft.our_member", ours, json.dumps(SHARED + NEAR_MISSES))
        serve = ("serve", "--listen", ADDRESS, "--store", "memory", "--heartbeat-timeout", PATIENCE)
        namespace.python("-m", "coordsvc", *serve).expect("listening on")
        for member in [namespace.python(*program, ADDRESS, task) for task in range(MEMBERS)]:
            member.expect("^trained", PATIENCE)
    return ours, theirs


@pytest.mark.parametrize("case", SHARED, ids=str)
def test_the_global_parameters_and_every_local_step_agree(trained, case):
    ours, theirs = (reports(each, case) for each in trained)
    for name in ("global", "local"):
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=TOLERANCE, err_msg=name)
    assert (ours["global"] == ours["global"][0]).all()
    first, second, _ = theirs["local"]
    assert np.abs(first[1] - second[1]).max() > 100 * TOLERANCE, "the gradients were alike"


@pytest.mark.parametrize("case", NEAR_MISSES, ids=str)
def test_another_alpha_or_delay_is_far_outside_the_tolerance(trained, case):
    ours, theirs = reports(trained[0], case), reports(trained[1], STREAMING)
    for name in ("global", "local"):
        assert np.abs(ours[name] - theirs[name]).max() > 100 * TOLERANCE, name
