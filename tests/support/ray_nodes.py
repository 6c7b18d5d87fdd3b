"""Starts a Ray head and N nodes. Each line of input is the raylet of a node to remove."""

import sys

from ray.cluster_utils import Cluster

SMALL = {"num_cpus": 0, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}

cluster = Cluster()
cluster.add_node(include_dashboard=False, **SMALL)
print("started node 0")
nodes = []
for _ in range(int(sys.argv[1])):
    nodes.append(cluster.add_node(num_gpus=1, resources={"slot": 1}, wait=False, **SMALL))
    print("started node", len(nodes))
cluster.wait_for_nodes(timeout=120)
print("the cluster is at", cluster.address)
for line in sys.stdin:
    (node,) = [each for each in nodes if each.all_processes["raylet"][0].process.pid == int(line)]
    cluster.remove_node(node, allow_graceful=False)
    print("removed a node")
