"""An ordinary multi-process JAX program, which knows nothing of coordsvc."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import _jax

# Gloo would listen on the address of the host's name, and JAX has no option for that.
_jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")

directory = Path(sys.argv[2])
RESTARTED = (directory / "killed").exists()
while RESTARTED and not (directory / "missed").exists():
    time.sleep(0.01)

# Naming the method keeps JAX from looking for any other kind of cluster.
jax.distributed.initialize(cluster_detection_method="ompi")
me = jax.process_index()


def say(text):
    os.write(1, f"{text}\n".encode())


def train():
    import orbax.checkpoint as ocp

    mesh = jax.sharding.Mesh(jax.devices(), ("i",))
    rows = jax.make_array_from_process_local_data(NamedSharding(mesh, P("i")), np.array([me + 1.0]))
    add = jax.shard_map(lambda x: jax.lax.psum(x, "i"), mesh=mesh, in_specs=P("i"), out_specs=P())
    say(f"psum {add(rows).addressable_data(0)}")
    multihost_utils.sync_global_devices("summed")

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "saved", {"rows": rows})
        checkpointer.wait_until_finished()
        back = checkpointer.restore(directory / "saved", {"rows": rows * 0})
    say(f"restored {multihost_utils.process_allgather(back['rows'], tiled=True)}")

    step = 0
    while not multihost_utils.reached_preemption_sync_point(step):
        if (me, step) == (1, 3):
            os.kill(os.getpid(), signal.SIGTERM)
        step += 1
        time.sleep(0.01)
    say(f"stopping at step {step}")


def alive():
    try:
        with multihost_utils.live_devices(jax.devices()) as devices:
            return [device.process_index for device in devices]
    except multihost_utils.ProcessFailureError:
        return None


def outlive_process_0():
    if RESTARTED:
        say(f"back among {alive()}")
        return
    say(f"at first {alive()}")
    if me == 0:
        (directory / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    say(f"then {alive()}, and then {alive()}")
    (directory / "missed").touch()
    while alive() == [1]:
        time.sleep(0.01)
    say("process 0 has been back")


globals()[sys.argv[1]]()
