"""The NumPy port is right when healthy, by transformers' word and without llmlab's."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.inspect.verifying.campaign import distance, write_checkpoints
from tests.inspect.verifying.campaign_bugs import FAMILIES, KINDS, UNEXPLAINED, possible_bugs
from tests.inspect.verifying.port import Port, to_bfloat16

IDS = list(b"Once upon a time")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_the_logits_of_transformers(root, family):
    module = AutoModelForCausalLM.from_pretrained(root / family, attn_implementation="eager")
    expected = module(torch.tensor([IDS])).logits[0].detach().numpy()
    for dtype, limit in {"float32": 1e-5, "float16": 0.006, "bfloat16": 0.05}.items():
        for prompt_length, style in ((None, {"fused": True}), (13, {"coarse": True})):
            logits = Port(root / family, dtype, **style).run(IDS, prompt_length)["logits"]
            assert limit / 100 < distance(logits, expected) < limit


def test_it_rounds_as_torch_does():
    x = torch.cat([torch.randn(999), torch.arange(256, 512), torch.tensor([torch.nan, 3.4e38])])
    np.testing.assert_array_equal(to_bfloat16(x.numpy()), x.bfloat16().float().numpy())


@pytest.mark.full
def test_each_bug_changes_its_own_site_first(root):
    kinds = set()
    for family in FAMILIES:
        port = Port(root / family, "float64")
        healthy = port.run(IDS, 13)
        for bug in possible_bugs(port):
            sites = port.run(IDS, 13, [bug])
            first = next(name for name in sites if not np.array_equal(sites[name], healthy[name]))
            assert first.removeprefix("blocks.0.") in bug.sites, (family, bug)
            kinds.add(bug.kind)
    assert kinds == {*KINDS, *UNEXPLAINED}
