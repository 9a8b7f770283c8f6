"""A Ray cluster of named nodes on this machine, for tests and benchmarks.

It starts only under `python -m tests.remote.isolated`.
"""

import contextlib
import os
import socket
from pathlib import Path

import psutil

import llmlab
from tests.remote.isolated import BOOTSTRAP, REASON, SETTINGS

HEAD = "head"
_NODE = {
    "node_ip_address": "127.0.0.1",
    "include_dashboard": False,
    "object_store_memory": 100 * 2**20,
}
_HEAD = {
    "no_monitor": True,  # the autoscaler
    "_system_config": {"enable_worker_prestart": False, "enable_metrics_collection": False},
}


class NotIsolated(RuntimeError):
    """Ray must not be started in this process."""


def interfaces():
    return [name for _, name in socket.if_nameindex()]


def route_table(name):
    """The lines of a table in /proc/net. A kernel without IPv6 has none for it."""
    path = Path("/proc/net", name)
    return path.read_text("ascii").splitlines() if path.exists() else []


def obstacle():
    """Why Ray must not be started in this process, or None. It only reads, and sends nothing."""
    if reason := os.environ.get(REASON):
        return f"no network namespace can be made here: {reason}"
    if found := _exposure():
        return (
            f"Ray starts only in a network namespace with no route out, and {found}. "
            "Use `make test-ray`, or `python -m tests.remote.isolated COMMAND...`."
        )
    return None


def _exposure():
    if (names := interfaces()) != ["lo"]:
        return f"the interfaces here are {', '.join(names)}"
    devices = {line.split()[0] for line in route_table("route")[1:]}
    devices |= {line.split()[-1] for line in route_table("ipv6_route")}
    if outward := sorted(devices - {"lo"}):
        return f"there is a route through {', '.join(outward)}"
    for name, value in SETTINGS.items():
        if os.environ.get(name) != value:
            return f"{name} is not {value}"
    for name in ("RAY_AUTH_TOKEN", "RAY_TMPDIR"):
        if not os.environ.get(name):
            return f"{name} is not set"
    if not (Path.home() / BOOTSTRAP).is_file():
        return f"~/{BOOTSTRAP} is missing"
    return None


def python_path():
    """Lets a worker import the same `llmlab` and `tests` as this process."""
    roots = [str(Path(llmlab.__file__).parents[1]), str(Path(__file__).parents[2])]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(dict.fromkeys(filter(None, roots + inherited)))


class Cluster:
    """Starts a node called "head" and one for each name, and connects this process to the head.

        with Cluster("a", "b") as cluster:
            cluster.add("small", memory=2**28)
            cluster.crash("small")

    `options` are those of `add`, and apply to the nodes named here. Ray's health checks keep their
    default periods, so a fault takes as long to show as on a user's cluster.
    """

    def __init__(self, *names, connect=True, **options):
        if reason := obstacle():
            raise NotIsolated(reason)
        from ray import cluster_utils

        self._cluster = cluster_utils.Cluster()
        self._nodes = {}
        self._connected = False
        try:
            self.add(HEAD, **_HEAD)
            for name in names:
                self.add(name, **options)
            if connect:
                self.connect()
        except BaseException:
            self.shutdown()
            raise

    @property
    def address(self):
        """What another process in the namespace passes to `ray.init`."""
        return self._cluster.address

    @property
    def names(self):
        """Those of the running nodes."""
        return list(self._nodes)

    def node_id(self, name):
        return self._nodes[name].node_id

    def add(self, name, *, env=None, **options):
        """Start a node, wait until it has joined, and return its id.

        `env` holds variables for its workers. `options` go to Ray's `add_node`: for example
        `memory` in bytes, `num_cpus` (1), `num_gpus` (0), `resources` and `labels`.
        """
        if name in self._nodes:
            raise ValueError(f"A node called {name!r} is already running.")
        env = {"PYTHONPATH": python_path(), **(env or {})}
        self._nodes[name] = self._cluster.add_node(node_name=name, env_vars=env, **_NODE | options)
        return self.node_id(name)

    def crash(self, name):
        """Kill a node and its actors at once. Ray lists it as alive until its checks fail."""
        self._remove(name, graceful=False)

    def remove(self, name):
        """Stop a node, which tells the head that it is leaving."""
        self._remove(name, graceful=True)

    def _remove(self, name, graceful):
        if name == HEAD:
            raise ValueError("The head ends only with the cluster: use shutdown().")
        node = self._nodes.pop(name)
        # Ray ends only the node's own services. An actor would go on answering for some seconds.
        [raylet] = node.all_processes["raylet"]
        workers = psutil.Process(raylet.process.pid).children(recursive=True)
        self._cluster.remove_node(node, allow_graceful=graceful)
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
        if left := psutil.wait_procs(workers, timeout=120)[1]:
            raise RuntimeError(f"The node {name!r} has left these behind: {left}")

    def connect(self, **options):
        """Make this process a driver. `options` go to `ray.init`."""
        import ray

        ray.init(address=self.address, **options)
        self._connected = True

    def disconnect(self):
        """End this process's job, and with it its actors. The nodes go on."""
        import ray

        if self._connected:
            self._connected = False
            ray.shutdown()

    def shutdown(self):
        """End the processes that this object started, and no others."""
        self.disconnect()
        self._nodes.clear()
        self._cluster.shutdown()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shutdown()
