import itertools
import os
from importlib.util import find_spec

import pytest

from llmlab.nodes.cluster import Tenancy
from tests.remote.cluster import Cluster, obstacle

_numbers = itertools.count()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "isolation" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.full)
            item.add_marker(pytest.mark.ray)


@pytest.fixture(scope="session")
def isolation():
    """Ray may be started here. A test that uses this, or `cluster`, is marked `full` and `ray`."""
    if reason := obstacle() or (find_spec("ray") is None and "Ray is not installed"):
        if os.environ.get("LLMLAB_REQUIRE_RAY"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


@pytest.fixture(scope="session")
def cluster(isolation):
    """The nodes "head", "a" and "b", connected. A test that crashes a node adds its own first."""
    with Cluster("a", "b") as running:
        yield running


@pytest.fixture(scope="session")
def nodes(cluster):
    """The cluster, with llmlab's actors on "a" and "b" kept alive, as they are slow to start."""
    tenancy = Tenancy()
    tenancy.include(["a", "b"])
    yield cluster
    tenancy.end()


@pytest.fixture
def add_node(cluster):
    """Gives the name and the device of a new node, which is removed afterwards."""
    added = []

    def add(**options):
        added.append(name := f"spare{next(_numbers)}")
        cluster.add(name, **options)
        return name, f"ray:{name}/cpu"

    yield add
    for name in added:
        if name in cluster.names:
            cluster.remove(name)
