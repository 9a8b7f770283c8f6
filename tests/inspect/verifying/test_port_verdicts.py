"""What `verify` says of the NumPy port, case by case."""

import random
import re
import shutil

import numpy as np
import pytest

import llmlab
from llmlab.models.tiny import write_checkpoint
from tests.inspect.verifying.campaign import SUBSETS, chosen, dumped, explains, write_checkpoints
from tests.inspect.verifying.campaign_bugs import FAMILIES, NORMS, ROPE, SCORES
from tests.inspect.verifying.port import Bug, Port
from tests.support import DOWN, DTYPES, editing_tensors, overflow_qk

IDS = list(b"Once upon a time")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    write_checkpoint(folder, FAMILIES["llama"] | {"num_hidden_layers": 20}, 0)
    return folder


def verified(folder, bugs=(), subset="all", dtype="float32", *, port=None):
    sites = Port(port or folder, dtype).run(IDS, None, bugs)
    names = chosen(sites, subset, random.Random(0))
    return llmlab.verify(dumped({name: sites[name] for name in names}, IDS, dtype), folder)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize("subset", ["all", full("sublayers"), full("blocks")])
@pytest.mark.parametrize("block", [full(None), 17])
@pytest.mark.parametrize(
    ("kind", "sites", "value", "site"),
    [
        ("rope_pairing", ROPE, None, "attn.rot_q"),
        ("rope_base", ROPE, 10_000, "attn.rot_q"),
        ("kv_head_order", ("attn.qk",), None, "attn.qk"),
        ("eps", NORMS, 1e-3, "ln1"),
    ],
)
def test_the_usual_bugs_of_a_llama(deep, kind, sites, value, site, block, subset):
    bug, prefix = Bug(kind, sites, value, block=block), f"blocks.{block or 0}."
    fault = verified(deep, [bug], subset).first
    recorded = {"all": site, "sublayers": "attn_out", "blocks": "resid_post"}[subset]
    assert (fault.site, fault.block) == (prefix + recorded, block or 0)
    assert fault.between == () if subset == "all" else prefix + site in fault.between
    assert explains(fault.explanation, bug)
    assert str(fault.explanation) in str(fault)


@pytest.mark.full
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("subset", SUBSETS)
def test_a_deep_healthy_port_passes(deep, subset, dtype):
    verified(deep, (), subset, dtype).assert_passed()


@pytest.mark.parametrize("subset", SUBSETS)
def test_a_healthy_port_passes(root, subset):
    verified(root / "llama", (), subset, "bfloat16").assert_passed()


def test_reversed_rows_are_explained_and_reversed_columns_are_not(root):
    rows = Bug("channel_order", ("mlp_out",), block=2)
    assert explains(verified(root / "llama", [rows]).first.explanation, rows)
    fault = verified(root / "llama", [Bug("columns_reversed", ("mlp_out",), block=2)]).first
    assert (fault.site, fault.explanation) == ("blocks.2.mlp_out", None)


def permuted(letters):
    """As in a GGUF file: the projections' rows are reordered, and the rotary pairs to suit."""
    return [
        Bug("permuted", tuple(f"attn.{x}{end}" for x in letters for end in ("", "_norm"))),
        Bug("rope_pairing", tuple(f"attn.rot_{x}" for x in letters)),
    ]


def scaled_early(site):
    return [Bug("scale_factor", (site,), 16**-0.5), Bug("attention_scale", SCORES, 1.0)]


# A family, a change that cancels, the same on q alone, and the first site at which they show.
CANCELLING = {
    "permuted": ("llama", permuted("qk"), permuted("q"), "attn.q"),
    "permuted with norms": ("qwen3", permuted("qk"), permuted("q"), "attn.q"),
    "offset": (
        "llama",
        [Bug("position_offset", ROPE, 5)],
        [Bug("position_offset", ROPE[:1], 5)],
        "attn.rot_q",
    ),
    "scaled query": ("gpt2", scaled_early("attn.q"), scaled_early("attn.q")[:1], "attn.q"),
    "scaled after rotary": (
        "llama",
        scaled_early("attn.rot_q"),
        scaled_early("attn.rot_q")[:1],
        "attn.rot_q",
    ),
}


@pytest.mark.parametrize("dtype", ["float32", full("bfloat16")])
@pytest.mark.parametrize("name", CANCELLING)
def test_a_difference_that_cancels_is_a_note(root, name, dtype):
    family, both, alone, site = CANCELLING[name]
    result = verified(root / family, both, dtype=dtype)
    result.assert_passed()
    assert any(site in note for note in result.notes), result.notes
    verified(root / family, both, "sublayers", dtype).assert_passed()
    assert verified(root / family, alone, dtype=dtype).first.site == f"blocks.0.{site}"


def test_a_difference_that_cancels_hides_no_fault(root):
    bug = Bug("activation", ("mlp.post",), how="gelu", block=2)
    fault = verified(root / "llama", [*permuted("qk"), bug]).first
    assert fault.site == "blocks.2.mlp.post"
    assert explains(fault.explanation, bug)
    fault = verified(root / "llama", [*permuted("qk"), Bug("rope_base", ROPE, 1e3, block=2)]).first
    assert fault.site in ("blocks.2.attn.q", "blocks.2.attn.rot_q")


def greedy(port, prompt, new_tokens, bugs=()):
    """The ids that were run, and the logits from the prompt's last token on."""
    logits = port.run(prompt, None, bugs, new_tokens)["logits"][len(prompt) - 1 :]
    return prompt + logits[:-1].argmax(1).tolist(), logits


def test_logits_alone_tell_a_near_tie_from_a_fault(tmp_path):
    """Two healthy bfloat16 engines part where the best two logits are all but equal."""
    write_checkpoint(tmp_path, FAMILIES["llama"], 0)
    with editing_tensors(tmp_path) as tensors:  # as published, so that casting changes no weight
        tensors.update({name: x.bfloat16().float() for name, x in tensors.items()})
    ours, other = Port(tmp_path, "bfloat16", coarse=True), Port(tmp_path, "bfloat16", fused=True)
    for seed in range(100):
        prompt = random.Random(seed).sample(range(256), 7)
        ids, logits = greedy(ours, prompt, 13)
        exact, theirs = (port.run(ids)["logits"][6:] for port in (Port(tmp_path), other))
        parted = np.flatnonzero(logits.argmax(1) != exact.argmax(1))
        if len(parted) == 1 and parted[0] and (theirs.argmax(1) == exact.argmax(1)).all():
            break
    else:
        pytest.fail("the engines never part")
    margin = exact[parted[0]].max() - exact[parted[0], logits[parted[0]].argmax()]
    result = llmlab.verify(dumped({"logits": logits}, ids, "bfloat16", 7), tmp_path)
    result.assert_passed()
    [note] = [note for note in result.notes if "near tie" in note]
    numbers = map(float, re.findall(r"\d\.\d+(?:e-\d+)?", note))
    assert pytest.approx(margin, rel=0.05) in list(numbers), note

    ids, logits = greedy(ours, prompt, 13, [Bug("rope_pairing", ROPE)])
    result = llmlab.verify(dumped({"logits": logits}, ids, "bfloat16", 7), tmp_path)
    assert (result.passed, result.first.site) == (False, "logits")
    assert "blocks.0.attn.rot_q" in result.first.between
    assert "resid_post" in str(result)  # what to dump next


@pytest.mark.parametrize(("subset", "site"), [("all", "attn.qk"), ("blocks", "resid_post")])
def test_an_overflow_is_the_onset(tmp_path, subset, site):
    write_checkpoint(tmp_path, FAMILIES["llama"], 0)
    with editing_tensors(tmp_path) as tensors:
        overflow_qk(tensors)
    assert verified(tmp_path, (), subset).onset is None
    result = verified(tmp_path, (), subset, "float16")
    assert not result.passed
    assert result.onset.site in ("blocks.2.attn.qk", f"blocks.2.{site}")
    assert result.onset.cause == "overflow"


def test_a_nan_weight_is_the_onset(root, tmp_path):
    shutil.copytree(root / "llama", tmp_path, dirs_exist_ok=True)
    with editing_tensors(tmp_path) as tensors:
        tensors[DOWN][3, 5] = np.nan
    result = verified(tmp_path)
    assert (result.onset.site, result.onset.cause) == ("blocks.1.mlp_out", "weights")
    assert DOWN in str(result.onset)
    assert not result.passed

    # Here only the port has the NaN, so the reference's weights are not to blame.
    result = verified(root / "llama", port=tmp_path)
    assert result.onset.site == result.first.site == "blocks.1.mlp_out"
    assert result.onset.cause != "overflow"
    assert result.first.explanation is None
