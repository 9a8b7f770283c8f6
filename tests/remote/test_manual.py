"""The examples in the manual's page on other machines."""

from pathlib import Path

import pytest

from tests import examples
from tests.test_docs import blocks

PAGE = Path(__file__).parents[2] / "docs" / "machines.md"


@pytest.mark.usefixtures("nodes")
def test_examples():
    variables = {}
    for source in blocks(PAGE, "python"):
        # The fixture has connected already.
        examples.run(source.replace('ray.init(address="auto")', ""), PAGE.name, variables)
    assert len(variables["tokens"]) == 8
    assert variables["rest"]
