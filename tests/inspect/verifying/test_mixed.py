"""`llmlab.verify` of dumps of mixtures, hybrids, latent attention and Gemma 4."""

from functools import cache

import pytest
import torch

import llmlab
from llmlab.errors import LlmlabError
from llmlab.inspect.engines.arithmetic import Arithmetic
from llmlab.inspect.engines.dump import Dump
from llmlab.inspect.engines.roundings import rounded
from tests.support import MIXED_LAYOUTS, random_ids, tiny

IDS = random_ids(2, 21)
BLOCKS = (".resid_post", "logits")
CHOSEN = "blocks.1.moe.chosen"


@cache
def model(layout, dtype="float32"):
    return tiny(layout, kernels="eager", dtype=dtype)


def dump_of(run, ids=IDS):
    dump = {"token_ids": ids}
    with run.hook("*", lambda x, site: dump.update({site: x.clone()})):
        run(ids)
    return dump


def changed(layout, site, change):
    """A run that goes on from the changed value, as a faulty engine would."""
    with model(layout).hook(site, lambda x, site: change(x.clone())):
        return dump_of(model(layout))


def only(dump, endings):
    kept = ("token_ids", *endings)
    return {k: x for k, x in dump.items() if k.endswith(kept) and not k.endswith("moe.logits")}


@pytest.mark.parametrize("layout", MIXED_LAYOUTS)
def test_our_own_run_passes_with_any_sites(layout):
    dump = dump_of(model(layout), IDS[:1, :9])
    for given in (dump, only(dump, BLOCKS), only(dump, ["logits"])):
        result = llmlab.verify(given, model(layout))
        result.assert_passed()
        assert set(result.table.site) == given.keys() - {"token_ids"}
        assert result.table.limit.max() < 1e-3


@pytest.mark.parametrize(
    "layout",
    [
        "qwen3_5_moe",
        *(
            pytest.param(x, marks=pytest.mark.full)
            for x in ("gemma4_moe", "deepseek_v3", "gpt_oss")
        ),
    ],
)
def test_flips_are_counted_and_found_without_the_choice(layout):
    dump, exact = dump_of(model(layout, "bfloat16")), dump_of(model(layout))
    first = next(name for name in dump if name.endswith("moe.chosen"))
    recorded = llmlab.verify(dump, model(layout))
    recorded.assert_passed()
    assert recorded.flips > 0
    assert recorded.flips >= (dump[first].sort().values != exact[first].sort().values).any(-1).sum()
    inferred = llmlab.verify(only(dump, [".resid_pre", "ln_final", *BLOCKS[1:]]), model(layout))
    assert inferred.first is None
    inferred = llmlab.verify(only(dump, BLOCKS), model(layout))
    inferred.assert_passed()
    assert (inferred.flips, inferred.kl) == (recorded.flips, pytest.approx(recorded.kl, rel=1e-3))
    assert inferred.table.limit.median() < 0.05  # a flip alone is several times that


def test_flips_that_nothing_shows_are_left_out_and_said_to_be():
    dump = only(dump_of(model("deepseek_v3", "bfloat16")), ["logits"])
    result = llmlab.verify(dump, model("deepseek_v3"))
    result.assert_passed()
    assert "of 42 tokens are further off than rounding explains" in str(result)


def test_a_fault_that_flips_could_hide_is_no_all_clear():
    dump = only(dump_of(model("lfm2_moe", "bfloat16")), ["logits"])
    result = llmlab.verify(dump | {"logits": dump["logits"] * 1.12}, model("lfm2_moe"))
    assert (result.passed, result.first) == (False, None)
    assert "Undecided" in str(result)
    assert "dump each block's moe.chosen" in str(result)


def test_a_choice_may_be_integers_in_any_order():
    dump = dump_of(model("granitemoe"))
    dump[CHOSEN] = dump[CHOSEN].flip(-1).int().numpy()
    fault = llmlab.verify(dump, model("granitemoe")).first  # the weights are in the old order
    assert fault.site == "blocks.1.moe.weights"
    for name in ("weights", "pre", "pre_linear", "post", "out"):
        dump[f"blocks.1.moe.{name}"] = dump[f"blocks.1.moe.{name}"].flip(
            -1 if name == "weights" else 1
        )
    llmlab.verify(dump, model("granitemoe")).assert_passed()


def test_an_expert_that_is_chosen_twice():
    def twice(chosen):
        chosen[1, 4, 2] = chosen[1, 4, 0]
        return chosen

    dump = changed("granitemoe", CHOSEN, twice)
    fault = llmlab.verify(dump, model("granitemoe")).first
    assert (fault.site, fault.row, fault.token) == (CHOSEN, 1, 4)
    assert fault.expert == dump[CHOSEN][1, 4, 0]
    assert "more than once" in str(fault)


def test_an_unrecorded_choice_that_is_no_near_tie_is_a_fault():
    ranked = dump_of(model("granitemoe"))["blocks.1.moe.logits"][1, 4].argsort(descending=True)

    def fourth(chosen):
        chosen[1, 4, 2] = ranked[3]
        return chosen

    dump = changed("granitemoe", CHOSEN, fourth)
    fault = llmlab.verify(only(dump, BLOCKS), model("granitemoe")).first
    assert (fault.site, fault.row, fault.token) == ("blocks.1.resid_post", 1, 4)
    assert CHOSEN in fault.between


def test_a_fault_within_one_expert():
    chosen = dump_of(model("granitemoe"))[CHOSEN]
    is_its = (chosen == 6).mT[..., None]
    dump = changed("granitemoe", "blocks.1.moe.post", lambda x: x + 0.1 * is_its)
    fault = llmlab.verify(dump, model("granitemoe")).first
    assert (fault.site, fault.expert) == ("blocks.1.moe.post", 6)
    assert "only in expert 6" in str(fault)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.pop(CHOSEN), "moe.weights .* does not say which those are. Add blocks.1.moe"),
        (lambda d: d[CHOSEN].add_(1), "has the value 8, and this model's experts are 0 to 7"),
        (lambda d: d[CHOSEN].mul_(0.5), "has the value .*5, and"),
        (lambda d: d.update({"blocks.1.moe.out": torch.ones(3)}), r"\[batch, k, tokens, d\]"),
    ],
)
def test_a_dump_of_experts_that_cannot_be_read(change, message):
    change(dump := dump_of(model("granitemoe")))
    with pytest.raises(LlmlabError, match=message):
        llmlab.verify(dump, model("granitemoe"))


def test_a_state_is_judged_as_of_the_last_token():
    name, reference = "blocks.0.mamba.state", model("nemotron_h")
    state = dump_of(reference)[name].view(2, 6, 12, 20)
    for each in (state, state.mT):
        llmlab.verify({"token_ids": IDS, name: each}, reference).assert_passed()
    stale = dump_of(reference, IDS[:, :-1])[name]
    fault = llmlab.verify({"token_ids": IDS, name: stale}, reference).first
    assert (fault.site, fault.token) == (name, 20)
    with pytest.raises(LlmlabError, match=r"state after the last token.*\[2, 6, 12, 20\]"):
        llmlab.verify({"token_ids": IDS, name: state[:, 0]}, reference)


def test_padding_that_reaches_a_state_is_a_fault():
    mask = torch.ones_like(IDS).index_fill(1, torch.arange(3), 0)
    name, reference = "blocks.0.resid_post", model("nemotron_h")
    alone = torch.nn.functional.pad(dump_of(reference, IDS[:, 3:])[name], (0, 0, 3, 0))
    given = {"token_ids": IDS, "attention_mask": mask}
    llmlab.verify(given | {name: alone}, reference).assert_passed()
    assert llmlab.verify(given | {name: dump_of(reference)[name]}, reference).first.token == 3


def test_a_block_depends_only_on_the_riders_that_it_reads():
    dump = changed("gemma4", "blocks.3.mlp_out", lambda x: x + 0.1)
    fault = llmlab.verify(only(dump, BLOCKS), model("gemma4")).first
    assert fault.site == "blocks.3.resid_post"
    earlier = {name for name in fault.between if name.startswith("blocks.")}
    earlier = {name for name in earlier if not name.startswith("blocks.3.")}
    assert "blocks.1.attn.rot_k" in earlier  # the block whose keys it shares
    assert all(name.startswith("blocks.1.") and "mlp" not in name for name in earlier)
    assert "the resid_post of blocks" not in str(fault)


@pytest.mark.parametrize("layout", ["gemma4", "granitemoe"])
def test_blame(layout):
    dump = changed(layout, "blocks.2.mlp_out", lambda x: x + 0.5 * x.roll(1, -1))
    result = llmlab.verify(only(dump, BLOCKS), model(layout))
    assert result.blame.index[0] == 2


def test_the_format_of_experts_that_are_not_at_hand_is_allowed():
    run, sites = tiny("deepseek_v3", kernels="eager"), {}
    for name in [name for name in run.weights if ".experts." in name or "kv_b_proj" in name]:
        run.weights[name] = rounded(run.weights[name], "Q5_0")
    dump = dump_of(run)
    for name in dump:
        if name.endswith(("moe.pre", "moe.pre_linear", "moe.out", "attn.q_latent", "attn.z")):
            sites[name] = "Q5_0"
    ids = dump.pop("token_ids")
    plain = Dump(engine="theirs", token_ids=ids, sites=dump)
    assert llmlab.verify(plain, model("deepseek_v3")).first.site == "blocks.0.attn.q_latent"
    stated = Dump(engine="theirs", token_ids=ids, sites=dump, arithmetic=Arithmetic(weights=sites))
    assert llmlab.verify(stated, model("deepseek_v3")).first is None
