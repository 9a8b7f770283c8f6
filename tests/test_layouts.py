"""The per-layout tests run on a few layouts. Together those must have every feature."""

from dataclasses import fields, is_dataclass

import pytest

from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config
from llmlab.models.tiny_configs import CONFIGS
from tests.support import ALL_LAYOUTS, EVERY_FEATURE


def switches(value, path=""):
    """Each field of a spec, with its value if that is a name or a flag, else whether it is set."""
    for field in fields(value):
        member, name = getattr(value, field.name), f"{path}{field.name}"
        if is_dataclass(member):
            yield from switches(member, f"{name}.")
        elif name not in ("family", "blocks", "context_reason"):
            yield name, member if isinstance(member, str | bool) else member != field.default


def features(name):
    spec, layout = families.describe(Config({"vocab_size": 257, **CONFIGS[name]}, name))
    found = set(switches(spec))
    for block in spec.blocks:
        found |= set(switches(block, "block."))
        if not (attention := block.attention):
            continue
        found.add(("KV heads", {1: "one", attention.n_heads: "all"}.get(attention.n_kv_heads)))
        found.add(("heads span the stream", attention.n_heads * attention.d_head == spec.d_model))
        found.add(("norms of a parallel block", block.parallel and 2 - block.shared_norm))
        found.add(("partial rotary", attention.rotary and attention.rotary.dims < attention.d_head))
    found.add(("blocks differ in their sites", len({not each.rotary for each in spec.attentions})))
    modules = {sites for block in range(spec.n_blocks) for sites in layout.modules(spec, block)}
    found |= {("module", sites) for sites in modules} | {("bias", s) for s in layout.biased}
    return found | {("transposed", layout.transposed), ("grouped QKV", layout.qkv_groups > 1)}


@pytest.mark.parametrize("name", [name for name in ALL_LAYOUTS if name not in EVERY_FEATURE])
def test_a_layout_that_is_left_out_has_no_feature_of_its_own(name):
    assert features(name) - set().union(*map(features, EVERY_FEATURE)) == set()
