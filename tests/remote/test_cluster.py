"""The tests' own cluster, its guard and its launcher."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import llmlab
from llmlab.nodes.cluster import link_to
from tests.remote import cluster as clusters
from tests.remote import isolated
from tests.support import tiny

LAUNCH = [sys.executable, "-m", "tests.remote.isolated"]
ROOT = Path(__file__).parents[2]
HEADING = "Iface Destination Gateway Flags"


@pytest.fixture
def tables(monkeypatch, tmp_path):
    """What the guard reads is as in a namespace. Ray cannot be imported, so nothing can start."""
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(os, "environ", isolated.environment(tmp_path))
    tables = {"route": [HEADING], "ipv6_route": [f"{1:032x} 80 80200001 lo"]}
    monkeypatch.setattr(clusters, "interfaces", lambda: ["lo"])
    monkeypatch.setattr(clusters, "route_table", tables.get)
    return tables


def refusal():
    with pytest.raises(clusters.NotIsolated) as caught:
        clusters.Cluster("a")
    return str(caught.value)


def test_the_guard_accepts_loopback_with_the_launchers_settings(tables):
    assert clusters.obstacle() is None


def test_the_guard_refuses_another_interface(tables, monkeypatch):
    monkeypatch.setattr(clusters, "interfaces", lambda: ["lo", "eth0"])
    assert "the interfaces here are lo, eth0" in refusal()


@pytest.mark.parametrize(
    ("table", "line"), [("route", "eth0 00000000 010200C0 0003"), ("ipv6_route", "0 00 3 eth0")]
)
def test_the_guard_refuses_a_route_out(tables, table, line):
    tables[table].append(line)
    assert "a route through eth0" in refusal()


@pytest.mark.parametrize("name", [*isolated.SETTINGS, "RAY_AUTH_TOKEN", "RAY_TMPDIR"])
def test_the_guard_refuses_a_missing_setting(tables, name):
    del os.environ[name]
    assert f"{name} is not" in refusal()


def test_the_guard_refuses_a_home_that_allows_the_metadata_queries(tables, tmp_path):
    (tmp_path / "home" / isolated.BOOTSTRAP).unlink()
    assert f"{isolated.BOOTSTRAP} is missing" in refusal()


def test_the_guard_gives_the_launchers_reason(tables):
    os.environ[isolated.REASON] = "Operation not permitted"
    assert refusal() == "no network namespace can be made here: Operation not permitted"


def test_without_a_namespace_the_launcher_runs_the_command_with_the_reason(tmp_path):
    code = f"import os, sys; print(os.environ[{isolated.REASON!r}]); sys.exit(3)"
    done = subprocess.run(
        [*LAUNCH, sys.executable, "-c", code],
        env={**os.environ, "PATH": str(tmp_path)},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 3
    assert "unshare, ip not found" in done.stdout


@pytest.mark.parametrize(("sent", "code"), [(None, 3), (signal.SIGTERM, 143)])
def test_the_launcher_leaves_nothing_behind(isolation, sent, code):
    script = 'setsid sleep 600 & echo "$RAY_TMPDIR"; read line; exit 3'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*LAUNCH, "sh", "-c", script], cwd=ROOT, **pipes) as launcher:
        folder = Path(launcher.stdout.readline().strip())
        assert (folder / "home" / isolated.BOOTSTRAP).exists()
        started = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(sent) if sent else launcher.stdin.close()
        assert launcher.wait(60) == code
    assert len(started) == 4  # unshare, the first process, the script and its sleep
    assert [process for process in started if process.is_running()] == []
    assert not folder.exists()


def test_the_nodes_are_up_on_loopback_with_token_authentication(cluster):
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    alive = {node["NodeName"]: node for node in ray.nodes() if node["Alive"]}
    assert {"head", "a", "b"} <= set(alive)
    assert {node["NodeManagerAddress"] for node in alive.values()} == {"127.0.0.1"}

    @ray.remote(num_cpus=0)
    def look():
        from ray._private.authentication.authentication_utils import is_token_auth_enabled

        import llmlab
        from tests.remote import isolated

        node = ray.get_runtime_context().get_node_id()
        return node, is_token_auth_enabled(), llmlab.__file__, isolated.__file__

    on_b = NodeAffinitySchedulingStrategy(cluster.node_id("b"), soft=False)
    seen = ray.get(look.options(scheduling_strategy=on_b).remote(), timeout=120)
    assert seen == (alive["b"]["NodeID"], True, llmlab.__file__, isolated.__file__)


def test_a_crash_has_ended_the_nodes_actor_when_it_returns(cluster, add_node):
    node, device = add_node()
    model = tiny(placement={"1": device}, kernels="eager")
    actor = psutil.Process(link_to(node).call(os.getpid))
    cluster.crash(node)
    assert not actor.is_running()
    with pytest.raises(llmlab.NodeError, match=f"'{node}' has died"):
        model("Hello")


def test_the_cluster_refuses_a_driver_with_another_token(cluster):
    done = subprocess.run(
        [sys.executable, "-c", f"import ray; ray.init(address={cluster.address!r})"],
        env={**os.environ, "RAY_AUTH_TOKEN": "0" * 64},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "AuthenticationError" in done.stderr
