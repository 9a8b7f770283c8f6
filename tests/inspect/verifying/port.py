"""A decoder in NumPy, as a porter would write it, with bugs that can be switched on.

It reads a checkpoint's own files and shares no code with llmlab, so that it can test the judge.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tests.inspect.verifying.port_families import read_checkpoint

SCORE_SITES = ("attn.qk", "attn.scores", "attn.pattern")


def to_bfloat16(x):
    """Rounds to the nearest even, and keeps the result in float32."""
    bits = np.ascontiguousarray(x, np.float32).view(np.uint32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return np.where(np.isnan(x), np.float32("nan"), rounded)


ROUNDINGS = {
    "float64": lambda x: np.asarray(x, np.float64),
    "float32": lambda x: np.asarray(x, np.float32),
    "float16": lambda x: np.asarray(x).astype(np.float16).astype(np.float32),
    "bfloat16": to_bfloat16,
}
erf = np.vectorize(math.erf)
ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x / (1 + np.exp(-1.702 * x)),
}


@dataclass(frozen=True)
class Bug:
    kind: str
    sites: tuple[str, ...]  # where it acts, by the name within a block
    value: float | None = None  # the number that the port uses instead
    how: str | None = None  # which form of the bug, if there are several
    block: int | None = None  # None is everywhere


class Port:
    """Every op's result is rounded to `dtype`.

    With `coarse` it rounds inside ops too, and takes ALiBi and the mask as transformers does. With
    `fused` it keeps the scores in float32, and cannot dump them.
    """

    def __init__(self, folder, dtype="float32", *, coarse=False, fused=False):
        self.arch, weights = read_checkpoint(folder)
        self.dtype, self.coarse, self.fused = dtype, coarse, fused
        self.round = ROUNDINGS[dtype]
        self.inner = self.round if coarse else lambda x: x
        self.weights = {name: self.round(weight) for name, weight in weights.items()}

    def run(self, ids, prompt_length=None, bugs=(), new_tokens=0):
        """Every site, in execution order. Tokens after the prompt are decoded with a KV cache.

        It then runs `new_tokens` more, each the favourite of the logits before it.
        """
        self.bugs, self.prompt_length = bugs, prompt_length or len(ids)
        self.total = len(ids) + new_tokens
        self.cache, self.seen = {}, defaultdict(list)
        with np.errstate(all="ignore"):
            self.forward(np.array(ids[: self.prompt_length]), np.arange(self.prompt_length))
            for position in range(self.prompt_length, self.total):
                token = (
                    ids[position] if position < len(ids) else self.seen["logits"][-1][-1].argmax()
                )
                self.forward(np.array([token]), np.array([position]))
        return {name: np.concatenate(parts, -2) for name, parts in self.seen.items()}

    def forward(self, ids, positions):
        arch, self.block, self.positions = self.arch, None, positions
        x = self.weights["embed.weight"][ids]
        x = self.site("embed", x * self.round(arch.embed_scale))
        if "pos_embed.weight" in self.weights:
            table = self.weights["pos_embed.weight"]
            x = self.round(x + self.site("pos_embed", table[self.shifted("pos_embed")]))
        if "embed_ln.weight" in self.weights:
            x = self.norm("embed_ln", x)
        for block in range(arch.blocks):
            self.block = block
            x = self.layer(self.site("resid_pre", x))
        self.block = None
        logits = self.product("logits", self.norm("ln_final", x))
        self.site("logits", self.capped("logits", self.inner(logits), arch.final_cap))

    def layer(self, x):
        attended = self.linear("attn_out", self.attention(self.norm("ln1", x)))
        if self.arch.parallel:
            return self.site("resid_post", self.round(self.mlp(self.norm("ln2", x)) + attended) + x)
        if self.arch.post_norms:
            attended = self.norm("ln1_post", attended)
        x = self.site("resid_mid", x + attended)
        out = self.mlp(self.norm("ln2", x))
        return self.site(
            "resid_post", x + (self.norm("ln2_post", out) if self.arch.post_norms else out)
        )

    def mlp(self, x):
        bug = self.bug("activation", "mlp.post")
        activation = ACTIVATIONS[bug.how if bug else self.arch.activation]
        if not self.arch.gated:
            hidden = activation(self.linear("mlp.pre", x))
        else:
            order = -1 if self.bug("gate_up_swapped", "mlp.pre") else 1
            products = [self.product(local, x) for local in ("mlp.pre", "mlp.pre_linear")[::order]]
            gate, up = self.site("mlp.pre", products[0]), self.site("mlp.pre_linear", products[1])
            if self.bug("gate_up_swapped", "mlp.post"):
                gate, up = up, gate
            hidden = self.inner(activation(gate)) * up
        return self.linear("mlp_out", self.site("mlp.post", hidden))

    def attention(self, x):
        arch, tokens = self.arch, len(x)
        q, k, v = (
            self.site(local, self.product(local, x).reshape(tokens, -1, arch.d).swapaxes(0, 1))
            for local in ("attn.q", "attn.k", "attn.v")
        )
        if arch.qk_norm:
            q, k = self.norm("attn.q_norm", q), self.norm("attn.k_norm", k)
        if arch.rotary_dims:
            q, k = self.rope("attn.rot_q", q), self.rope("attn.rot_k", k)
        if self.block in self.cache:
            k, v = (np.concatenate(x, 1) for x in zip(self.cache[self.block], (k, v), strict=True))
        self.cache[self.block] = k, v
        heads, tiled = np.arange(arch.heads), self.bug("kv_head_order", "attn.qk")
        shared = heads % len(k) if tiled else heads // (arch.heads // len(k))
        qk = self.score_site("attn.qk", q @ k[shared].swapaxes(1, 2), 0)
        scores = self.scores(qk)
        peak = scores.max(-1, keepdims=True)
        shares = np.exp(scores - peak)
        extra = np.exp(-peak) if self.bug("softmax_plus_one", "attn.pattern") else 0
        shares = shares / (shares.sum(-1, keepdims=True) + extra)
        z = self.site("attn.z", self.score_site("attn.pattern", shares, 0) @ v[shared])
        return z.swapaxes(0, 1).reshape(tokens, -1)

    def scores(self, qk):
        arch, keys = self.arch, np.arange(qk.shape[-1])
        distance = self.positions[:, None] - keys
        scores = qk * self.value("attention_scale", "attn.scores", arch.scale)
        scores = self.capped("attn.scores", scores if self.fused else self.inner(scores), arch.cap)
        if arch.slopes is not None:
            bias = arch.slopes[:, None, None] * (keys if self.coarse else -distance)
            scores = scores + self.inner(bias.astype(scores.dtype))
        visible = (distance >= 0) | bool(self.bug("not_causal", "attn.scores"))
        if window := self.value("window", "attn.scores", arch.windows[self.block]):
            visible &= distance < window
        stale = self.bug("stale_cache", "attn.scores")
        if stale and self.positions[0] >= self.prompt_length:
            late = stale.how == "written late"  # otherwise each new token overwrites the last
            visible &= distance > 0 if late else (keys < self.prompt_length) | (distance == 0)
        lowest = {"float16": -65504.0}.get(self.dtype, -3e38) if self.coarse else -math.inf
        return self.score_site("attn.scores", np.where(visible, scores, lowest), lowest)

    def capped(self, local, x, cap):
        cap = self.value("softcap", local, cap)
        return cap * self.inner(np.tanh(self.inner(x / cap))) if cap else x

    def rope(self, local, x):
        dims = self.arch.rotary_dims
        frequency = self.value("rope_base", local, self.arch.base) ** -(
            np.arange(0, dims, 2) / dims
        )
        if bug := self.bug("rope_scaling", local):  # the config's is ignored, or a linear one added
            frequency = frequency / (bug.value or 1)
        else:
            frequency = self.arch.scaled(frequency)
        angles = self.shifted(local)[:, None].astype(x.dtype) * frequency.astype(x.dtype)
        cos, sin = self.inner(np.cos(angles)), self.inner(np.sin(angles))
        first, second = slice(0, dims // 2), slice(dims // 2, dims)
        if self.bug("rope_pairing", local):
            first, second = slice(0, dims, 2), slice(1, dims, 2)
        a, b, out = x[..., first], x[..., second], x.copy()
        out[..., first] = self.inner(a * cos) - self.inner(b * sin)
        out[..., second] = self.inner(b * cos) + self.inner(a * sin)
        return self.site(local, out)

    def shifted(self, local):
        bug = self.bug("position_offset", local)
        if not bug or (bug.how == "in decoding" and self.positions[0] < self.prompt_length):
            return self.positions
        return self.positions + bug.value

    def norm(self, local, x):
        if not self.arch.rms:
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.value("eps", local, self.arch.eps))
        offset = self.value("norm_offset", local, self.arch.norm_offset)
        weight = self.permuted(local, self.weights[self.named(local) + ".weight"])
        return self.site(local, self.inner(x) * (weight + offset) + self.bias(local))

    def linear(self, local, x):
        return self.site(local, self.product(local, x))

    def product(self, local, x):
        weight = self.weights[self.named(local) + ".weight"]  # [out, in]
        if self.bug("weight_transposed", local):
            weight = weight.T
        if self.bug("channel_order", local):
            weight = weight[::-1]
        if self.bug("columns_reversed", local):
            weight = weight[:, ::-1]
        if self.bug("last_tile_skipped", local):
            x, weight = x[:, :-8], weight[:, :-8]
        return self.permuted(local, self.inner(x @ weight.T) + self.bias(local))

    def permuted(self, local, x):
        """Within each head, from the halves of the rotary pairs to pairs side by side."""
        if not self.bug("permuted", local):
            return x
        return x.reshape(*x.shape[:-1], -1, 2, self.arch.d // 2).swapaxes(-1, -2).reshape(x.shape)

    def bias(self, local):
        dropped = self.bug("bias_dropped", local)
        return 0 if dropped else self.weights.get(self.named(local) + ".bias", 0)

    def site(self, local, x):
        x = x * self.value("scale_factor", local, 1)
        if self.bug("heads_rolled", local):
            x = np.roll(x, 1, 0)
        if self.bug("channels_negated", local):
            x = np.where(np.arange(x.shape[-1]) % 7 == 3, -x, x)
        if self.bug("one_token_zeroed", local):
            x = np.where((self.positions == 4)[:, None], 0, x)
        x = self.round(x)
        self.seen[self.named(local)].append(x)
        return x

    def score_site(self, local, x, unseen):
        """`unseen` fills the cells of keys that are not in the cache yet."""
        if self.fused:
            return x
        x = self.round(x)
        future = ((0, 0), (0, 0), (0, self.total - x.shape[-1]))
        self.seen[self.named(local)].append(np.pad(x, future, constant_values=self.round(unseen)))
        return x

    def named(self, local):
        return local if self.block is None else f"blocks.{self.block}.{local}"

    def bug(self, kind, local):
        for bug in self.bugs:
            if bug.kind == kind and local in bug.sites and bug.block in (None, self.block):
                return bug
        return None

    def value(self, kind, local, right):
        bug = self.bug(kind, local)
        return bug.value if bug else right
