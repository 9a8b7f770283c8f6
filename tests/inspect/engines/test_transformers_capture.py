"""What is recorded of a live transformers model, against llmlab's own run of its checkpoint."""

import threading

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.models.llama import modeling_llama

from llmlab.errors import LlmlabError
from llmlab.inspect.engines.transformers import recording
from llmlab.inspect.engines.transformers.capturing import capture_module, describe_module
from llmlab.models.generation.prompts import Prompt
from llmlab.models.model import engine_of
from tests.gpu.conftest import cards, gpu_pair  # noqa: F401
from tests.inspect.engines.live_models import (
    ATTENTIONS,
    IDS,
    ONE,
    PADDED,
    adapted,
    load_theirs,
    offloaded,
    ours,
    peft,
    quantised,
    theirs,
)
from tests.support import DENSE_LAYOUTS, LONGROPE, MIXED_LAYOUTS, load_config

SCORES = ("attn.qk", "attn.scores", "attn.pattern")
IN_MAKE_TEST = (*DENSE_LAYOUTS, *MIXED_LAYOUTS)


def assert_sites_match(dump, model):
    """Each row, without its padding, has the values of llmlab's sites."""
    for row, ids in enumerate(dump.token_ids):
        start = 0 if dump.attention_mask is None else int((~dump.attention_mask[row]).sum())
        expected = {}
        with model.hook(list(dump.sites), lambda x, site, e=expected: e.update({site: x[0]})):
            model(ids[None, start:])
        for name, tensor in dump.sites.items():
            actual, right = tensor[row, ..., start:, :], expected[name]
            if name.endswith(SCORES):
                actual, right = actual[..., start:].tril(), right.tril()
            if name.endswith(("moe.chosen", "moe.weights")):  # their order is the engine's own
                actual, right = actual.sort().values, right.sort().values
            assert (actual - right).abs().max() <= 1e-4 * right.abs().max(), name


def missing(dump, layout="llama"):
    """The local names of the sites that were not recorded, apart from scores."""
    names = {name for name in ours(layout).sites if name not in dump and not name.endswith(SCORES)}
    return {name.split(".", 2)[-1] for name in names}


def attachments(module):
    return [
        (path, sorted(vars(part)), [len(x) for x in vars(part).values() if isinstance(x, dict)])
        for path, part in module.named_modules()
    ], torch._C._len_torch_function_stack()


# Sites that transformers computes inside a function, or not at all.
INSIDE = {
    *("moe.pre", "moe.pre_linear", "moe.post", "moe.out", "moe.router_norm", "mlp.gated"),
    *("delta.q_norm", "delta.k_norm", "delta.beta", "delta.dt", "delta.decay", "delta.norm"),
    *("delta.state", "mamba.dt", "mamba.decay", "mamba.state", "conv.bx", "conv.y"),
    *("attn.q_latent", "attn.q_full", "attn.k_full", "attn.z_latent"),
    *("attn.shared_k", "attn.shared_v", "layer_inputs", "stream"),
}
ALSO_INSIDE = {
    # Without a norm before the MLP, no module is given the stream between the two sublayers.
    **dict.fromkeys(("olmo2", "olmo3"), "resid_mid"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next"), "attn.z"),  # before its gate
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), "attn.rot_q"),  # the indexer has queries too
    "granitemoehybrid": "mlp_out",
    "gemma4_moe": "resid_mlp",
}


@pytest.mark.parametrize(
    ("layout", "attention"),
    [pytest.param(*x, marks=[] if x[0] in IN_MAKE_TEST else pytest.mark.full) for x in ATTENTIONS],
)
def test_every_site_means_what_ours_does(layout, attention):
    module = theirs(layout, attention)
    assert describe_module(module)[0] == engine_of(ours(layout)).spec
    dump = capture_module(module, PADDED, 4)
    assert (dump.token_ids.shape, dump.prompt_length) == ((2, 9), 6)
    assert dump.attention_mask.sum(1).tolist() == [9, 7]
    assert dump.arithmetic.dtype == "float32"
    assert missing(dump, layout) - INSIDE <= {ALSO_INSIDE.get(layout)}
    assert_sites_match(dump, ours(layout))


def test_scores_are_recorded_while_they_are_small(monkeypatch):
    module = theirs(attention="eager")
    assert {"blocks.3.attn.qk", "blocks.3.attn.pattern"} <= set(capture_module(module, ONE, 3))
    monkeypatch.setattr(recording, "MOST_SCORES", 100)
    dump = capture_module(module, ONE, 3)
    assert not missing(dump)
    assert not [name for name in dump if name.endswith(SCORES)]


MODULES = {
    "eager": lambda folder: theirs(attention="eager", dtype=torch.float16),
    "sdpa": lambda folder: theirs("gpt2", dtype=torch.bfloat16),
    "lora": lambda folder: adapted(theirs()),
    "nf4": lambda folder: quantised("NF4"),
    "int8": lambda folder: quantised("int8"),
    "offloaded": offloaded,
}


@pytest.mark.parametrize("kind", MODULES)
def test_it_changes_no_bit_and_leaves_nothing(kind, tmp_path):
    module = MODULES[kind](tmp_path)

    def generate():
        return module.generate(
            input_ids=PADDED.padded(),
            attention_mask=torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]]),
            max_new_tokens=4,
            logits_to_keep=0,
            output_logits=True,
            return_dict_in_generate=True,
        )

    plain = generate()
    before, config = attachments(module), module.generation_config
    dump = capture_module(module, PADDED, 4)
    assert attachments(module) == before
    assert module.generation_config is config
    assert not missing(dump, "gpt2" if kind == "sdpa" else "llama")
    assert torch.equal(dump.token_ids, plain.sequences[:, :-1])
    assert torch.equal(dump["logits"][:, 5:].float(), torch.stack(plain.logits, 1))
    assert torch.equal(torch.stack(generate().logits), torch.stack(plain.logits))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_nothing_is_left_after_an_error_within_attention(error):
    module, caches = adapted(theirs()), []
    attention = module.get_base_model().model.layers[2].self_attn

    def fail(*args):
        raise error

    attention.register_forward_pre_hook(lambda m, a, k: caches.append(k["cache"]), with_kwargs=True)
    attention.o_proj.register_forward_hook(fail)
    before = attachments(module)
    with pytest.raises(error):
        capture_module(module, ONE, 2)
    assert attachments(module) == before
    assert "update" not in vars(caches[0])


def test_it_is_greedy_and_goes_past_the_end_whatever_the_config_says():
    module = theirs()
    plain = capture_module(module, ONE, 6)
    module.generation_config.update(
        do_sample=True,
        num_beams=2,
        repetition_penalty=5.0,
        use_cache=False,
        eos_token_id=plain.token_ids[0, 9].item(),
    )
    dump = capture_module(module, ONE, 6)
    assert torch.equal(dump.token_ids[:, 9:], dump["logits"][:, 8:-1].argmax(-1))
    assert torch.equal(dump["logits"], plain["logits"])
    assert (dump.prompt_length, dump.attention_mask) == (9, None)


@pytest.mark.parametrize("layout", ["llama", "gemma3_text"])
@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"prefill_chunk_size": 4}])
def test_other_ways_to_fill_the_cache(layout, options):
    module = theirs(layout, "eager")
    module.generation_config.update(**options)
    dump = capture_module(module, PADDED, 4)
    assert not missing(dump, layout)
    assert dump.prompt_length == 6
    assert_sites_match(dump, ours(layout))


def test_a_sequence_that_is_run_again_replaces_the_earlier_passes(tmp_path):
    model = load_config(tmp_path, LONGROPE, kernels="eager")
    dump = capture_module(load_theirs(tmp_path), ONE, 7)
    assert (dump.token_ids.shape[1], dump.prompt_length) == (15, 13)
    assert_sites_match(dump, model)


def plain_attention(q, k, v, scale):
    k, v = (x.repeat_interleave(3, 1) for x in (k, v))
    visible = torch.ones(q.shape[2], k.shape[2]).tril(k.shape[2] - q.shape[2]).bool()
    return (q @ k.mT * scale).masked_fill(~visible, -torch.inf).softmax(-1) @ v


def patch_attention(module, attend):
    """`attend(q, k, v, rotate, store)` does all between the projections."""

    def patched(self):
        def forward(hidden_states, position_embeddings, cache, **_):
            def rotate(x, tables=position_embeddings):
                return modeling_llama.apply_rotary_pos_emb(x, x, *tables)[0]

            projections = (self.q_proj, self.k_proj, self.v_proj)
            q, k, v = (
                p(hidden_states).unflatten(-1, (-1, 16)).transpose(1, 2) for p in projections
            )
            z = attend(q, k, v, rotate, lambda k, v: cache.update(k, v, self.layer_idx))
            return self.o_proj(z.transpose(1, 2).flatten(2)), None

        return forward

    for layer in module.model.layers:
        layer.self_attn.forward = patched(layer.self_attn)
    return module


def scaled_keys(q, k, v, rotate, store):
    k, v = store(rotate(k), v)
    return plain_attention(rotate(q), k / 4, v, 1)


def late_rotary(q, k, v, rotate, store):
    k, v = store(k, v)
    return plain_attention(rotate(q), rotate(k), v, 0.25)


def tokens_first(q, k, v, rotate, store):
    k, v = (x.repeat_interleave(3, 1) for x in store(rotate(k), v))
    scores = torch.einsum("bthd,bhsd->bhts", rotate(q).transpose(1, 2), k) / 4
    return (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1) @ v


def no_cache(q, k, v, rotate, store):
    k, v = (x.repeat_interleave(3, 1) for x in (rotate(k), v))
    return functional.scaled_dot_product_attention(query=rotate(q), key=k, value=v, is_causal=True)


@pytest.mark.parametrize(
    ("attend", "left_out"),
    [
        (lambda q, k, v, rot, store: plain_attention(rot(q), *store(rot(k), v), 0.25), set()),
        (lambda q, k, v, rot, store: plain_attention(rot(q / 4), *store(rot(k), v), 1), {"q"}),
        (lambda q, k, v, rot, store: plain_attention(rot(q), *store(rot(k) / 4, v), 1), {"k"}),
        (scaled_keys, set()),
        (late_rotary, {"k"}),
        (tokens_first, {"q"}),
        (no_cache, set()),
    ],
)
def test_correct_attention_of_another_form_shows_only_true_sites(attend, left_out):
    dump = capture_module(patch_attention(theirs(), attend), Prompt(IDS[:, :6].tolist()), 0)
    assert missing(dump) == {f"attn.rot_{x}" for x in left_out}
    assert_sites_match(dump, ours())


def test_modules_that_are_replaced_or_run_in_pieces():
    class Fused(nn.Module):
        def __init__(self, mlp):
            super().__init__()
            self.inner = mlp

        def forward(self, x):
            return self.inner(x)

    module = theirs()
    layers = module.model.layers
    layers[0].mlp = Fused(layers[0].mlp)
    whole = layers[1].mlp.forward
    layers[1].mlp.forward = lambda x: torch.cat([whole(piece) for piece in x.split(5, 1)], 1)
    dump = capture_module(module, ONE, 3)
    assert missing(dump) == {"mlp.pre", "mlp.pre_linear", "mlp.post", "mlp_out"}
    assert "blocks.2.mlp.post" in dump
    assert_sites_match(dump, ours())


@pytest.mark.full
def test_compiled_code_is_one_op():
    module, graphs = theirs(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    layers = module.model.layers
    layers[0].mlp = torch.compile(layers[0].mlp, backend=backend)
    layers[1].mlp.compile(backend=backend)
    layers[2].self_attn.forward = torch.compile(layers[2].self_attn.forward, backend=backend)
    dump = capture_module(module, ONE, 0)
    assert graphs
    assert not {"blocks.0.mlp.post", "blocks.1.mlp.post", "blocks.2.attn.q"} & set(dump)
    assert_sites_match(dump, ours())
    module = theirs()
    module.compile(backend=backend)
    assert list(capture_module(module, ONE, 0).sites) == ["logits"]


def test_another_thread_is_not_recorded():
    module = theirs()

    def meanwhile(*args):
        if threading.current_thread() is threading.main_thread():
            thread = threading.Thread(target=module, args=(IDS.flip(1),))
            thread.start()
            thread.join()

    module.model.layers[1].self_attn.o_proj.register_forward_hook(meanwhile)
    dump = capture_module(module, ONE, 0)
    assert not missing(dump)
    assert_sites_match(dump, ours())


def test_dropout_is_left_on_and_named():
    module = theirs("gpt2").train()
    with pytest.warns(UserWarning, match="training mode, so transformer.drop drops"):
        dump = capture_module(module, ONE, 0)
    assert module.training
    assert dump.engine == "transformers in training mode"
    assert (dump["blocks.0.resid_pre"] == 0).any()
    assert capture_module(theirs().train(), ONE, 0).engine == "transformers"  # it has no dropout


def test_autocast_sets_the_precision():
    with torch.autocast("cpu", torch.bfloat16):
        dump = capture_module(theirs(), PADDED, 3)
    assert dump.arithmetic.dtype == "bfloat16"
    assert not missing(dump)


def test_what_cannot_be_captured_says_why():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 300}
    opt = transformers.OPTForCausalLM(transformers.OPTConfig(**sizes, ffn_dim=8))
    odd, twice = theirs(), theirs()
    odd.config.hidden_act = "mish"
    generate = twice.generate
    twice.generate = lambda **options: [generate(**options), generate(**options)][1]
    virtual = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for module, message in [
        (nn.Linear(2, 2), "Linear is not a transformers causal.*llmlab.diff"),
        (theirs().model, "LlamaModel is not a transformers causal"),
        (opt, "family of this OPTForCausalLM, 'opt'.*llmlab.diff"),
        (odd, 'hidden_act = "mish" is not implemented.*llmlab.diff'),
        (theirs().to("meta"), "meta device"),
        (torch.compile(theirs()), "_orig_mod"),
        (peft.get_peft_model(theirs(), virtual), "virtual tokens"),
        (twice, "ran it on 18 tokens, where greedy decoding takes 9"),
    ]:
        with pytest.raises(LlmlabError, match=message):
            capture_module(module, ONE, 0)
    with pytest.raises(LlmlabError, match="id 257 is out of range"):
        capture_module(theirs(), Prompt([[257]]), 0)
    with pytest.raises(LlmlabError, match="context length"):
        capture_module(theirs("gpt2"), ONE, 2048)


def test_on_a_gpu(gpu_pair):  # noqa: F811
    module = theirs()
    for part in module.modules():  # `Module.to` cannot move a parameter to a stand-in card
        for tensors in (part._parameters, part._buffers):
            tensors.update(
                {n: x.detach().to(gpu_pair[0]) for n, x in tensors.items() if x is not None}
            )
    dump = capture_module(module, PADDED, 4)
    assert {tensor.device.type for tensor in dump.values()} == {"cpu"}
    assert not missing(dump)
    assert_sites_match(dump, ours())
