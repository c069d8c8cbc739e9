"""Sweeps on two Ray nodes on loopback, stopping one midway. `test_ray` runs it, with a home folder of its own."""

import json
import sys

import ray
from ray._private.node import Node
from ray.cluster_utils import Cluster

from dryserve.planning.sweep import sweep
from dryserve.planning.workers import Workers
from dryserve.scenario.load import Source

# Even with no dashboard and no usage statistics, that process asks the clouds' metadata servers where it runs.
assert hasattr(Node, "start_api_server")
Node.start_api_server = lambda *_, **__: None
NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}}  # TPUs do so too


@ray.remote(num_cpus=1)
class Squatter:
    def arrive(self):
        pass


def main(scenario):
    stopped_at = []

    def stop_a_node(share):
        if share > 0.2 and not stopped_at:
            cluster.remove_node(second, allow_graceful=False)
            ray.kill(squatter)
            stopped_at.append(share)

    cluster = Cluster()
    try:
        cluster.add_node(**NODE, include_dashboard=False, no_monitor=True)
        with Workers(cluster.address, progress=stop_a_node) as workers:
            squatter = Squatter.remote()  # takes the first node's core, so that the second has the work when it stops
            ray.get(squatter.arrive.remote())
            second = cluster.add_node(**NODE)
            found = sweep(Source(scenario), workers)
        print(json.dumps({"found": found, "stopped_at": stopped_at}))
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
