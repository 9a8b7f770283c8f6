import llmlab
from llmlab.models.program.packed_only import usual_ops
from tests.support import tiny

# As a share of the largest logit. In half precision, fused kernels round in other places.
TOLERANCES = {"float32": 1e-5, "float16": 1e-2, "bfloat16": 8e-2}


def assert_model_matches_eager(layout, backend, dtype="float32", device="cpu"):
    """A padded prompt and a cached step, with a change of dtype before the head."""
    model = tiny(layout, dtype=dtype, kernels="eager", placement=device)
    model.cast("float16" if dtype == "bfloat16" else dtype, "head")
    model.place({"embed": "disk"})

    def run():
        with model.hook("logits", force_a_token):
            return llmlab.trace(model, ["hi", "hello"], max_new_tokens=2, keep="logits")

    def force_a_token(logits, site):  # so that rounding cannot send the two runs different ways
        logits[..., 0] = 100

    expected = run()["logits"][:, 3:, 1:].float()
    model.use_kernels(backend)
    traced = run()
    error = (traced["logits"][:, 3:, 1:] - expected).abs().max() / expected.abs().max()
    assert error <= TOLERANCES[dtype]
    assert traced.onsets == []
    assert set(traced.stats[traced.stats.op.isin(usual_ops(backend))].backend) == {backend}
