"""The metadata that llama.cpp's converter writes for the parts that a plain Llama does not have."""

import numpy as np

from llmlab.models.architecture.spec import DeltaRule, LatentAttention, Mamba, Mlp, ShortConv

_STATES_ITS_ROUTER = ("deepseek2", "deepseek32", "glm-dsa", "glm4moe", "nemotron_h_moe")
_STATES_ITS_SCORE = ("deepseek2", "deepseek32", "glm-dsa", "glm4moe", "minimax-m2", "lfm2moe")


def add_parts(draft, spec, config):
    architecture = draft.architecture
    for mixer in {block.mixer for block in spec.blocks}:
        if add := _MIXERS.get(type(mixer)):
            add(draft, spec, mixer, config)
    if experts := next((block.experts for block in spec.blocks if block.experts), None):
        _experts(draft, spec, experts)
    if architecture.startswith("granite"):
        draft.set(
            attention__scale=config["attention_multiplier"],
            embedding_scale=config["embedding_multiplier"],
            residual_scale=config["residual_multiplier"],
            logit_scale=config["logits_scaling"],
        )
    if architecture in ("gpt-oss", "gemma4") or spec.family == "olmo3":
        draft.set(attention__sliding_window=config["sliding_window"])
    if architecture == "gemma4" or spec.family == "olmo3":
        draft.set(attention__sliding_window_pattern=[bool(a.window) for a in spec.attentions])
    if architecture == "gemma4":
        _gemma4(draft, spec)
    if architecture == "mistral3":
        options = config["rope_parameters"]
        draft.set(
            rope__scaling__yarn_log_multiplier=options["mscale_all_dim"],
            attention__temperature_scale=options["llama_4_scaling_beta"],
        )


def mlp_widths(spec):
    """What llama.cpp checks its tensors by: one number, or one for each block."""
    widths = []
    for block in spec.blocks:
        part = block.feed_forward
        if block.experts:
            part = part.shared if part.own_norms else part.expert
        widths.append(part.width if part else 0)
    dense = [block.feed_forward for block in spec.blocks if isinstance(block.feed_forward, Mlp)]
    if spec.family in ("nemotron_h", "gemma4_text"):
        return widths
    return dense[0].width if dense else widths[0]


def _experts(draft, spec, part):
    router = part.router
    draft.set(
        expert_count=router.n_experts,
        expert_used_count=router.k,
        expert_feed_forward_length=part.expert.width,
    )
    if part.shared and not part.own_norms:
        draft.set(expert_shared_feed_forward_length=part.shared.width)
    if draft.architecture in _STATES_ITS_SCORE:
        draft.set(
            expert_gating_func={"softmax": 1, "sigmoid": 2}[router.score],
            leading_dense_block_count=sum(not block.experts for block in spec.blocks),
        )
    if draft.architecture in _STATES_ITS_ROUTER:
        draft.set(
            expert_shared_count=part.shared.width // part.expert.width,
            expert_weights_norm=router.renormalise,
            expert_weights_scale=router.scale,
            expert_group_count=router.groups,
            expert_group_used_count=router.kept_groups,
            moe_latent_size=part.latent,
        )


def _latent(draft, spec, attn, config):
    scaling = config.get("rope_scaling") or {}
    draft.set(
        attention__head_count_kv=1,
        attention__q_lora_rank=attn.q_rank,
        attention__kv_lora_rank=attn.kv_rank,
        attention__key_length=attn.kv_rank + attn.rotary.dims,
        attention__value_length=attn.kv_rank,
        attention__key_length_mla=attn.d_plain + attn.rotary.dims,
        attention__value_length_mla=attn.d_value,
        rope__scaling__yarn_log_multiplier=0.1 * scaling.get("mscale_all_dim", 0) or None,
        attention__indexer__head_count=config.get("index_n_heads"),
        attention__indexer__key_length=config.get("index_head_dim"),
        attention__indexer__top_k=config.get("index_topk"),
    )


def _delta_rule(draft, spec, rule, config):
    _recurrent(draft, rule, rule.n_key_heads, rule.d_key, rule.d_value)
    draft.set(attention__recurrent_layers=[block.mixer == rule for block in spec.blocks])
    if draft.architecture != "qwen3next":
        draft.set(rope__dimension_sections=[11, 11, 10, 0])


def _mamba(draft, spec, mamba, config):
    _recurrent(draft, mamba, mamba.n_groups, mamba.d_state, mamba.d_head)
    _kv_heads_by_block(draft, spec)
    draft.set(rope__scaling__finetuned=False, attention__layer_norm_epsilon=spec.norm.eps)


def _short_conv(draft, spec, conv, config):
    _kv_heads_by_block(draft, spec)
    draft.set(shortconv__l_cache=conv.taps)


def _recurrent(draft, mixer, groups, d_state, d_head):
    draft.set(
        ssm__conv_kernel=mixer.taps,
        ssm__state_size=d_state,
        ssm__group_count=groups,
        ssm__time_step_rank=mixer.n_heads,
        ssm__inner_size=mixer.n_heads * d_head,
    )


def _kv_heads_by_block(draft, spec):
    heads = [block.attention.n_kv_heads if block.attention else 0 for block in spec.blocks]
    draft.set(attention__head_count_kv=heads)


def _gemma4(draft, spec):
    sliding, full = spec.attentions[0], spec.attentions[-1]
    _kv_heads_by_block(draft, spec)
    draft.set(
        attention__key_length=full.d_head,
        attention__value_length=full.d_head,
        attention__key_length_swa=sliding.d_head,
        attention__value_length_swa=sliding.d_head,
        rope__dimension_count_swa=sliding.d_head,
        rope__freq_base_swa=sliding.rotary.base,
        attention__shared_kv_layers=sum(bool(each.borrows) for each in spec.attentions),
        embedding_length_per_layer_input=spec.layer_inputs.width if spec.layer_inputs else 0,
    )
    draft.tensors["rope_freqs.weight"] = np.float32(np.minimum(full.rotary.divisors, 1e30))


_MIXERS = {LatentAttention: _latent, DeltaRule: _delta_rule, Mamba: _mamba, ShortConv: _short_conv}
