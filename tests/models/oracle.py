"""transformers, as the judge of what a checkpoint computes."""

import copy

import torch
import transformers

from tests.support import assert_logits_match


def reference(source, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, attn_implementation="eager"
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
