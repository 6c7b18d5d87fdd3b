import textwrap

import pytest

_PRELUDE = """
import logging, os, sys, time
import jax, jax.numpy as jnp, numpy as np
from coordsvc_client import *
from coordsvc_client.jax import *

logging.basicConfig()
TASK = int(os.environ["COORDSVC_TASK_ID"])

def spread(array, *spec):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P(*spec))
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

def whole(array):
    return np.array(jax.device_put(array, array.sharding.update(spec=jax.P())))

def counting(state, step):
    'After n steps every element is 6n.'
    ones = spread(np.full(8, len(step.shards(6)), np.int32), "x")
    return state + step.sum(ones)

def zeros():
    return spread(np.zeros(8, np.int32), "x")
"""


def program(source):
    return _PRELUDE + textwrap.dedent(source)


@pytest.fixture
def start(python, tmp_path):
    """Starts tasks of a job in groups of two, with no launcher."""

    def start(coordinator, source, *task_ids, size, **variables):
        variables = {"COORDSVC_GROUP_SIZE": "2", "JAX_NUM_CPU_DEVICES": "2", **variables}
        if not (path := tmp_path / "program.py").exists():
            path.write_text(program(source))
        return [
            python(path, **coordinator.variables(each, size) | variables)
            for each in task_ids or range(size)
        ]

    return start
