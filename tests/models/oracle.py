"""transformers, as the judge of what a checkpoint computes."""

import copy

import torch
import transformers

import llmlab
from llmlab.models.model import engine_of
from tests.support import assert_logits_match


def reference(source, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    ).requires_grad_(False)


def check_against(oracle, model, ids, n_new):
    sequence = ids
    expected = oracle(ids).logits
    for _ in range(n_new):  # recomputed each time, so that no cache is part of the oracle
        sequence = torch.cat([sequence, oracle(sequence).logits[:, -1:].argmax(-1)], dim=1)
    capped = getattr(oracle.config, "attn_logit_softcapping", None)
    for backend in ("eager", "numba") if capped else ("eager", "sdpa", "numba"):
        model.use_kernels(backend)
        assert model.kernels.loc[0, "attention"] == backend
        assert_logits_match(model(ids), expected)
        generated = model.generate(ids[:1], max_new_tokens=n_new, stop_at_eos=False)
        assert generated.token_ids == sequence[0, ids.shape[1] :].tolist()


def save_random(folder, model_type, options):
    options = {"vocab_size": 101, "bos_token_id": 1, "eos_token_id": 2, **copy.deepcopy(options)}
    config = transformers.AutoConfig.for_model(model_type, **options)
    torch.manual_seed(0)
    made = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, parameter in made.named_parameters():
        is_norm = parameter.ndim == 1 and name.endswith("weight")
        parameter.normal_(1.0 if is_norm and "gemma" not in model_type else 0.0, 0.15)
    made.save_pretrained(folder, max_shard_size="100KB")


def build_random(model_type, options):
    """With random buffers too: fresh biases are 0 and fresh gains 1, which hides bugs."""
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(options))
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM
    if "text_config" in options or model_type == "mistral4":
        auto = transformers.AutoModelForImageTextToText
    made = auto.from_config(config, attn_implementation="eager", experts_implementation="eager")
    adds_one = model_type.startswith(("qwen3_5", "qwen3_next"))  # to a norm's weight
    for name, tensor in made.state_dict().items():
        if name.endswith(("A_log", "dt_bias")):  # so that a state outlasts a scan's chunk
            tensor.normal_(-1.5, 0.8)
        elif tensor.ndim > 1 or "bias" in name:
            tensor.normal_(0, 0.4 if "conv" in name and tensor.ndim == 3 else 0.15)
        else:
            tensor.normal_(0 if adds_one and "linear_attn" not in name else 1, 0.15)
    return made.eval().requires_grad_(False)


def check_steps_against(oracle, model, ids, n_new, backends=("eager", "sdpa", "numba")):
    """The logits of a prompt and of cached steps, against the oracle's for the whole sequence."""
    attentions = engine_of(model).spec.attentions
    known = {}
    for backend in backends:
        if backend == "sdpa" and any(each.sinks or each.softcap for each in attentions):
            continue
        model.use_kernels(backend)
        assert set(model.kernels["attention"]) & {"eager", "sdpa", "numba"} == {backend}
        run = llmlab.trace(model, ids, max_new_tokens=n_new, keep="logits", stop_at_eos=False)
        new = torch.tensor(run.token_ids).view(len(ids), n_new)
        key = str(new.tolist())
        if key not in known:
            known[key] = oracle(torch.cat([ids, new[:, :-1]], 1), use_cache=False).logits
        assert_logits_match(run["logits"], known[key])
        assert torch.equal(new, known[key][:, -n_new:].argmax(-1))
