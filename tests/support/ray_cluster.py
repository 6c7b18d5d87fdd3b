"""A real Ray cluster on this machine.

Ray probes outside addresses and binds every interface, so all of it runs in a network namespace
that has only loopback.
"""

import re
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from tests.support.harness import eventually, is_dead
from tests.support.namespace import Namespace

ONE_A_NODE = "CPU=0,gpu=1,slot=1"


class Ray:
    def __init__(self, namespace, directory, nodes):
        self.namespace = namespace
        self.directory = Path(directory)
        self._environment = {
            "RAY_TMPDIR": directory,
            "HOME": directory,  # Where Ray keeps a token of its own.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Every node's address is loopback.
            "RAY_memory_monitor_refresh_ms": "0",  # Others' use of memory must not kill workers.
            "RAY_health_check_period_ms": "500",
            "JAX_PLATFORMS": "cpu",
        }
        self.cluster = self.python(Path(__file__).with_name("ray_nodes.py"), nodes)
        for started in range(nodes + 1):  # On a busy machine all of them outlast one wait.
            self.cluster.expect(f"started node {started}")
        self.address = self.cluster.expect(r"the cluster is at (\S+)\n")[1]

    def python(self, *arguments, **environment):
        return self.namespace.python(*arguments, **self._environment, **environment)

    def run(self, *arguments, resources=ONE_A_NODE, **environment):
        flags = ("--ray", self.address, "--ray-resources", resources)
        return self.python("-m", "coordsvc", "run", *flags, *arguments, **environment)

    def remove_node_of(self, actor):
        raylet = Path(f"/proc/{actor}/stat").read_text().rpartition(")")[2].split()[1]
        self.cluster.popen.stdin.write(raylet.encode())
        self.cluster.go_on()
        self.cluster.expect("removed a node")
        assert is_dead(raylet)

    def await_nothing_left(self):
        ours = re.compile(r"CoordsvcWorker|trainer\.py|coordsvc_client|kill -s KILL")
        eventually(lambda: not any(map(ours.search, self.namespace.processes().values())))


@contextmanager
def ray_cluster(nodes):
    """A head, and this many nodes that have a GPU and a "slot" each."""
    # Not pytest's directory, whose path is too long for Ray's Unix sockets.
    with tempfile.TemporaryDirectory(prefix="ray") as directory, closing(Namespace()) as namespace:
        assert re.findall(r"^\d+: (\w+)", namespace.ip("link show up"), re.MULTILINE) == ["lo"]
        yield Ray(namespace, directory, nodes)
