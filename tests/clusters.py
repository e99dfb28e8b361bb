"""A Ray head and two worker nodes on this machine's loopback. Run as a script, it is the process that holds them."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile

import psutil


class Cluster(contextlib.ExitStack):
    """`environment` and `flags` are for commands that join it. A node is the list of its first processes."""

    def __init__(self):
        from tff_ad.execution.ray_connection import offline_environment

        super().__init__()
        scratch = self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self.environment = os.environ | offline_environment() | {"RAY_TMPDIR": scratch}
        self.holder = psutil.Popen(
            [sys.executable, __file__], env=self.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.callback(kill, [self.holder])
        address, *nodes = json.loads(self.holder.stdout.readline())
        self.flags = ("--engine=ray", f"--ray_address={address}")
        self.head, *self.workers = ([psutil.Process(pid) for pid in node] for node in nodes)

    def worker_apart_from(self, command):
        """Nodes that share an address are all the same to a command, which lives on any one and dies with it."""

        def stores(processes):
            return {
                mapped.path for process in processes for mapped in process.memory_maps() if "/plasma" in mapped.path
            }

        own = stores([psutil.Process(command.pid)])
        assert own
        return next(node for node in self.workers if not own & stores(node))


def hold():
    from ray import cluster_utils

    cluster = cluster_utils.Cluster()
    common = {"resources": {"TPU": 0}, "object_store_memory": 1_000_000_000, "dashboard_agent_listen_port": 0}
    config = {"worker_niceness": 0, "gcs_rpc_server_reconnect_timeout_s": 3}
    head = cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=config, **common)
    nodes = [head, *(cluster.add_node(num_cpus=1, **common) for _ in range(2))]
    pids = [[started.process.pid for kind in node.all_processes.values() for started in kind] for node in nodes]
    print(json.dumps([cluster.address, *pids]), flush=True)
    sys.stdin.read()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def kill(node):
    for process in [member for first in node for member in family(first)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def addresses(process):
    """Both ends of every network socket that the process and its descendants hold."""
    found = set()
    for member in family(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {end.ip for held in member.net_connections("inet") for end in (held.laddr, held.raddr) if end}
    return {address.removeprefix("::ffff:") for address in found}


if __name__ == "__main__":
    hold()
