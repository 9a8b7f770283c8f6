"""`compare` on mixtures of experts."""

import shutil

import pytest
import torch

import llmlab
from llmlab.inspect.comparing.beside import Beside, experts_of_rows
from llmlab.inspect.comparing.comparison import comparison_record
from llmlab.inspect.records.divergence import kl_by_token
from llmlab.kernels.ops.expert_linear import expert_linear
from llmlab.kernels.ops.router import router
from llmlab.kernels.ops.top_k import top_k
from llmlab.models.forward.crossing import Crossing
from llmlab.models.tiny_configs import CONFIGS
from tests.inspect import campaign_kernels
from tests.inspect.comparing.test_checking import checked
from tests.support import (
    BANANA,
    GRANITE,
    edit_weight,
    editing_config,
    editing_tensors,
    load,
    load_config,
    plant,
    random_ids,
    tiny,
    use,
)

IDS = random_ids(1, 12)
LONG = random_ids(2, 80)
UP = "model.layers.1.mlp.experts.{}.up_proj.weight"


@pytest.fixture
def mixture():
    return tiny("qwen3_moe", kernels="eager")


def place_of(fault):
    return fault.site, fault.cause, fault.token, fault.expert


def chosen(model, ids, block=1):
    site = f"blocks.{block}.moe.chosen"
    return llmlab.trace(model, ids, keep=site)[site].long()


def true_kl(run, right):
    return float(kl_by_token(run, right).mean())


def test_flips_are_counted_and_are_no_fault(mixture):
    right = mixture(LONG)
    mixture.cast("bfloat16")
    result = llmlab.compare(mixture, LONG)
    assert result.passed
    assert f"Rounding flipped {result.flips} of 640 choices" in repr(result)
    by_block = [result.by_token(f"blocks.{block}.moe.chosen") for block in range(4)]
    assert 0 < result.flips == sum(int((each.total > 0).sum()) for each in by_block)
    assert all((each.own == 0).all() for each in by_block)
    assert result.by_token("blocks.3.moe.out").total.max() < 0.2
    assert result.free_kl == pytest.approx(true_kl(mixture(LONG), right), rel=1e-3)
    assert result.kl < result.free_kl / 2
    assert (result.blame.kl + result.blame.recovered).tolist() == pytest.approx([result.kl] * 6)


def test_the_order_of_a_choice_does_not_matter(mixture):
    kept = llmlab.trace(mixture, IDS, keep="*")
    use(mixture, "top_k", campaign_kernels.top_k, "*")
    for reference in (None, kept):
        result = llmlab.compare(mixture, IDS, reference=reference)
        assert (result.first, result.flips) == (None, 0)
        assert result.table.total.max() < 1e-4


def test_a_wrong_choice_is_a_fault_and_the_kl_shows_its_harm(mixture):
    right, due = mixture(IDS), chosen(mixture, IDS)[0, 5].tolist()
    outsider = min(set(range(8)) - set(due))
    with mixture.hook("blocks.1.moe.chosen", plant((0, 5, 0), outsider)):
        result = llmlab.compare(mixture, IDS)
        assert result.kl == pytest.approx(true_kl(mixture(IDS), right), rel=1e-3)
        assert result.blame.index[0] == 1
    assert place_of(result.first) == ("blocks.1.moe.chosen", "hook", 5, outsider)
    a, b, c = sorted(due)
    assert f"where the scores give experts {a}, {b} and {c}" in str(result.first)
    assert (result.flips, result.first.count) == (0, 1)


def test_after_a_fault_the_reference_chooses_for_itself(mixture):
    right = mixture(IDS)
    for site in ("blocks.0.mlp_out", "blocks.1.moe.logits"):
        with mixture.hook(site, lambda x, _: -x):
            result = llmlab.compare(mixture, IDS)
            assert result.kl == pytest.approx(true_kl(mixture(IDS), right), rel=1e-3)
        assert (result.first.site, result.flips) == (site, 0)


def test_a_kernel_that_takes_the_runner_up(mixture):
    def kernel(logits, bias, k):
        best = top_k(logits, bias, k + 1)
        return torch.cat([best[..., : k - 1], best[..., k:]], -1)

    mixture.cast("bfloat16")
    use(mixture, "top_k", kernel, 2)
    first = llmlab.compare(mixture, IDS).first
    assert (first.site, first.cause, first.backend) == ("blocks.2.moe.chosen", "kernel", "bad")
    assert first.explanation is None


@pytest.mark.parametrize(
    ("op", "change", "site", "kind"),
    [
        (router, {"score": "softmax"}, "moe.weights", "router_score"),
        (router, {"renormalise": False}, "moe.weights", "router_norm"),
        (top_k, {"score": "softmax"}, "moe.chosen", "router_score"),
        (top_k, {"groups": 1, "kept_groups": 1}, "moe.chosen", "router_groups"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_misread_router_is_explained(op, change, site, kind, dtype):
    model = tiny("deepseek_v3", dtype=dtype, kernels="eager")
    use(model, op.__name__, lambda *args, **options: op(*args, **options | change), 2)
    first = llmlab.compare(model, random_ids(1, 40)).first
    assert (first.site, first.cause) == (f"blocks.2.{site}", "kernel")
    assert first.explanation.kind == kind


@pytest.mark.parametrize(
    ("layout", "change", "site", "kind"),
    [
        ("deepseek_v3", {"norm_topk_prob": False}, "moe.weights", "router_norm"),
        ("deepseek_v3", {"routed_scaling_factor": 1.0}, "moe.weights", "scale_factor"),
        ("deepseek_v3", {"topk_group": 4}, "moe.chosen", "router_groups"),
        ("deepseek_v3", {"num_experts_per_tok": 2}, "moe.chosen", None),
        ("deepseek_v3", {"num_experts_per_tok": 4}, "moe.chosen", None),
    ],
)
def test_a_router_whose_config_differs(tmp_path, layout, change, site, kind):
    model = load_config(tmp_path, CONFIGS[layout] | change, kernels="eager")
    result = llmlab.compare(model, random_ids(1, 40), reference=tiny(layout, kernels="eager"))
    first = result.first
    assert (first.site, first.cause) == (f"blocks.1.{site}", "config")
    assert next(iter(change)) in str(first)
    assert (first.explanation and first.explanation.kind) == kind
    assert "cannot be shown" not in result.report(tmp_path / "report.html").path.read_text()
    assert result.blame.kl.min() < result.kl


def test_a_config_that_names_a_family_with_another_score_function(tmp_path):
    config = CONFIGS["deepseek_v3"] | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}
    right = load_config(tmp_path, config | {"n_shared_experts": 1}, kernels="eager")
    copy = shutil.copytree(tmp_path, tmp_path / "copy")
    with editing_config(copy) as edited, editing_tensors(copy) as tensors:
        edited["model_type"] = "deepseek_v2"
        for name in [name for name in tensors if name.endswith("correction_bias")]:
            right.weights[name] = 0 * tensors.pop(name)
    first = llmlab.compare(load(copy, kernels="eager"), IDS, reference=right).first
    assert (first.site, first.cause) == ("blocks.1.moe.weights", "config")
    assert first.explanation.kind == "router_score"


def test_a_changed_selection_bias():
    model, name = (
        tiny("deepseek_v3", kernels="eager"),
        "model.layers.2.mlp.gate.e_score_correction_bias",
    )
    edit_weight(model, name, 7, 5.0)
    first = llmlab.compare(model, IDS, reference=model.path).first
    assert (first.site, first.cause) == ("blocks.2.moe.chosen", "weights")
    assert name in str(first)


def test_a_changed_expert_is_a_fault_only_for_the_tokens_that_go_to_it(mixture):
    ids = IDS[:, :2]
    before, last = map(set, chosen(mixture, ids)[0].tolist())
    expert, idle = min(last - before), sorted(set(range(8)) - before - last)
    edit_weight(mixture, UP.format(idle[0]), (3, 4), torch.nan)
    result = llmlab.compare(mixture, ids, reference=mixture.path)
    assert result.passed
    (note,) = result.notes
    assert note.startswith("No token went to")
    assert f"{idle[-2]} and {idle[-1]} in block 1" in note

    mixture.weights[UP.format(expert)] *= 1.5
    first = llmlab.compare(mixture, ids, reference=mixture.path).first
    assert place_of(first) == ("blocks.1.moe.pre_linear", "weights", 1, expert)
    assert f"expert {expert}, " in str(first)
    assert f"its weight {UP.format(expert)} differs" in str(first)


@pytest.mark.parametrize("layout", ["granitemoe", "gpt_oss"])
def test_a_kernel_that_is_wrong_for_one_expert(layout, tmp_path):
    model = tiny(layout, dtype="float16", kernels="eager")
    token, place = (chosen(model, IDS)[0] == 6).nonzero()[0].tolist()

    def kernel(x, chosen, weight, bias):
        return (
            expert_linear(x, chosen, weight, bias) * (1 + 0.1 * (chosen == 6).mT[..., None]).half()
        )

    use(model, "expert_linear", kernel, 1)
    result = llmlab.compare(model, IDS)
    assert place_of(result.first) == ("blocks.1.moe.pre", "kernel", token, 6)
    assert result.first.own == pytest.approx(0.1, rel=0.02)
    where = comparison_record(result), "blocks.1.moe.pre", 0, token
    assert experts_of_rows(*where)[place] == 6
    assert Beside.of(*where).gaps.max(1).argmax() == place
    assert ">expert</th>" in result.report(tmp_path / "report.html").path.read_text()


def test_an_expert_that_overflows_or_underflows(mixture):
    expert = int(chosen(mixture, IDS)[0, 0, 1])
    mixture.cast("float16")
    edit_weight(mixture, UP.format(expert), (3, 4), 1e6)
    first = llmlab.compare(mixture, IDS).first
    assert place_of(first) == ("blocks.1.moe.pre_linear", "overflow", 0, expert)
    assert UP.format(expert) in str(first)

    model = load(mixture.path, dtype="float16", kernels="eager")
    for projection, largest in (("up", 1.6e-7), ("gate", 30), ("down", 6e4)):
        name = UP.replace("up_", f"{projection}_")
        weight = model.weights[name.format(expert)]
        model.weights[name.format(expert)] = weight / weight.abs().max() * largest
    first = llmlab.compare(model, IDS).first
    assert (first.site, first.cause, first.expert) == (
        "blocks.1.moe.pre_linear",
        "underflow",
        expert,
    )


def test_a_float32_weight_may_exceed_the_units_dtype():
    model = tiny("deepseek_v3", dtype="float16", kernels="eager")
    name = "model.layers.1.mlp.gate.weight"
    edit_weight(model, name, (2, 5), 1e5)
    assert llmlab.compare(model, IDS).first is None
    first = llmlab.compare(
        load(model.path, dtype="float16", kernels="eager"), IDS, reference=model
    ).first
    assert (first.site, first.cause) == ("blocks.1.moe.logits", "weights")


def test_experts_on_another_device(mixture, monkeypatch):
    card = llmlab.SimulatedDevice("card", memory="1GiB")
    mixture.place({"1.experts": card, "2.experts": "disk"})
    result = llmlab.compare(mixture, IDS, max_new_tokens=2, stop_at_eos=False)
    devices = result.table.drop_duplicates("site").set_index("site").device
    sites = ["blocks.1.moe.pre", "blocks.2.moe.pre", "blocks.1.moe.chosen"]
    assert (result.passed, devices[sites].tolist()) == (True, ["card", "disk", "cpu"])
    assert result.blame.kl.max() < 1e-9

    use(mixture, "activation", lambda x, gate: x * gate, 1)
    first = llmlab.compare(mixture, IDS).first
    assert (first.site, first.cause, first.device) == ("blocks.1.moe.post", "kernel", "card")

    def copied(self, x, *, to_experts):
        return copy(self, x if to_experts else x * 1.001, to_experts=to_experts)

    copy = Crossing._copied
    mixture.use_kernels("eager")
    monkeypatch.setattr(Crossing, "_copied", copied)
    first = llmlab.compare(mixture, IDS).first
    assert (first.site, first.cause) == ("blocks.1.mlp_out", "transfer")
    assert "blocks.1.moe.out changed" in str(first)


def test_against_a_trace_that_took_other_experts(mixture):
    kept = llmlab.trace(mixture, LONG, keep=["blocks.0.moe.*", "logits"])
    mixture.cast("bfloat16")
    differs = chosen(mixture, LONG, 0).sort().values != kept["blocks.0.moe.chosen"].sort().values
    differs = differs.any(-1)
    result = llmlab.compare(mixture, LONG, reference=kept)
    assert differs.any()
    assert torch.equal(result.by_token("blocks.0.moe.chosen").total > 0, differs)
    totals = result.by_token("blocks.0.moe.out").total
    assert torch.equal(totals.isnan(), differs)
    assert totals[~differs].max() < 0.1
    assert "The trace took other experts" in result.notes[0]


def test_the_check_of_a_finished_run_counts_flips_and_names_the_expert():
    model, options = tiny("qwen3_5_moe", dtype="bfloat16", kernels="eager"), {"max_new_tokens": 20}
    check, whole = (
        checked(model, **options),
        llmlab.compare(model, "hello", stop_at_eos=False, **options),
    )
    assert (check.faults, check.differs, check.choices) == ([], None, 4 * 24)
    assert check.flips == whole.flips > 0
    assert check.kl == pytest.approx(whole.kl, rel=0.01)
    assert check.notes[0].startswith("Rounding flipped")

    expert = int(chosen(model, "hello")[0, 3, 2])
    with model.hook("blocks.1.moe.out", plant((0, 2, 3), 0.0)):
        (fault,) = checked(model, max_new_tokens=0).faults
    assert place_of(fault) == ("blocks.1.moe.out", "hook", 3, expert)


def test_with_sinks_the_blame_goes_to_the_kernel_that_spoils_the_pattern(tmp_path):
    model, attention = tiny("gpt_oss", kernels="eager"), llmlab.kernels.get("attention")

    def without_sinks(q, k, v, sinks, tap, **options):
        return attention(q, k, v, tap=tap, **options)

    use(model, "softmax", lambda x: x.softmax(-1), 1)
    use(model, "attention", without_sinks, 1)
    first = llmlab.compare(model, IDS).first
    assert (first.site, first.op, first.cause) == ("blocks.1.attn.pattern", "attention", "kernel")

    use(
        model,
        "attention",
        lambda q, k, v, sinks, tap, **o: attention(q, k, v, sinks=sinks, tap=tap, **o),
        1,
    )
    use(model, "softmax", lambda x: (x * 1.1).softmax(-1), 1)
    first = llmlab.compare(model, IDS).first
    assert (first.site, first.op, first.cause) == ("blocks.1.attn.pattern", "softmax", "kernel")
    first.save(path := tmp_path / "call.safetensors")
    assert (llmlab.replay(path, "bad").passed, llmlab.replay(path).passed) == (False, True)

    model.use_kernels("eager")
    model.weights[name := "model.layers.2.self_attn.sinks"] += 1
    first = llmlab.compare(model, IDS, reference=model.path).first
    assert (first.site, first.cause) == ("blocks.2.attn.pattern", "weights")
    assert name in str(first)


@pytest.mark.full
def test_the_published_granite_has_no_faulty_op_in_bfloat16():
    model = load(GRANITE, dtype="bfloat16")
    result = llmlab.compare(model, BANANA, max_new_tokens=4)
    assert result.passed
    assert result.flips > 0
    assert result.notes[0].startswith("No token went to")
