"""A Ray worker node on loopback: python -m benchmarks.node ADDRESS CPUS

`ray start` refuses to add a node while Ray is held on loopback, so this starts one as `ray.cluster_utils` does.
"""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.services import wait_for_node

if __name__ == "__main__":
    address, cpus = sys.argv[1], int(sys.argv[2])
    ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0, "node_manager_port": 0}
    options = RayParams(
        gcs_address=address, node_ip_address="127.0.0.1", num_cpus=cpus, object_store_memory=300_000_000, **ports
    )
    node = Node(options, head=False)
    wait_for_node(address, node.plasma_store_socket_name)
    print("Ray runtime started", flush=True)
    signal.pause()
