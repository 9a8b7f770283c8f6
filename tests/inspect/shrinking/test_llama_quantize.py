import ctypes
import os
import shlex

import gguf
import pytest

import llmlab
from llmlab.inspect.shrinking.llama_quantize import as_converted
from llmlab.models.model import engine_of
from tests.inspect.engines.gguf_files import tiny_file
from tests.inspect.shrinking.test_shrink import SEEN, least
from tests.models.checkpoint.gguf.converting import checkpoint, convert
from tests.support import MIXED_LAYOUTS, load


@pytest.mark.parametrize("layout", ["llama", "phi3", "gpt2", "qwen3_next", *MIXED_LAYOUTS])
def test_the_matrices_have_the_names_that_they_get_in_a_file(layout, tmp_path):
    folder = checkpoint(tmp_path, layout)
    engine = engine_of(load(folder, placement="disk", kernels="eager"))
    stored = convert(folder, vocabulary=False).tensors.keys()
    spellings = [
        {p.name for own in params.values() for p in own.values() if p.packable}
        for params in as_converted(engine.spec, engine.store.params)
    ]
    assert any({"token_embd.weight"} < names <= stored for names in spellings)


def test_matrices_that_the_converter_joins_get_one_format(tmp_path):
    model = load(checkpoint(tmp_path, "qwen3_5"), kernels="eager")
    result = llmlab.shrink(model, SEEN[:1], size=least(model) + 50_000)
    for pair in (("qkv", "z"), ("b", "a")):
        first, second = (result.table.format.filter(like=f"in_proj_{x}.") for x in pair)
        assert list(first) == list(second) != []
    assert "attn_qkv_gate" in " ".join(result.llama_quantize)


def run_quantiser(command, source, target):
    """Reads the options as `llama-quantize` does, and calls the function that it calls."""
    import llama_cpp

    params, overrides = llama_cpp.llama_model_quantize_default_params(), []
    params.ftype, params.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{command[-1]}"), 1
    words = iter(command[1:-3])
    for option in words:
        field = option.removeprefix("--").replace("-", "_")
        if field in ("pure", "allow_requantize"):
            setattr(params, field, True)
            continue
        pattern, _, kind = next(words).lower().rpartition("=")
        number = gguf.GGMLQuantizationType[kind.upper()]
        if field == "tensor_type":
            overrides.append((pattern.encode(), number))
        else:
            assert field in ("token_embedding_type", "output_tensor_type")
            setattr(params, field, number)
    listed = (llama_cpp.llama_model_tensor_override * (len(overrides) + 1))(*overrides)
    params.tt_overrides = ctypes.cast(listed, ctypes.POINTER(llama_cpp.llama_model_tensor_override))
    assert llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), params) == 0


@pytest.mark.full
@pytest.mark.parametrize(
    ("layout", "spare"),
    [
        ("llama", 3_000),
        *((x, 40_000) for x in ("llama", "phi3", "gpt2", "granitemoe", "deepseek_v3")),
    ],
)
def test_llama_cpp_makes_the_same_model(layout, spare, tmp_path):
    source, target = tiny_file(tmp_path, layout), tmp_path / "out.gguf"
    model = load(source.parent, kernels="eager")
    result = llmlab.shrink(model, SEEN, size=least(model) + spare)
    assert result.table.format.nunique() > 2
    assert spare > 3_000 or "mxfp4" in set(result.table.format)
    printed = repr(result).partition("\n\n")[2].replace("# ", "").replace("\\\n", "")
    assert shlex.split(printed) == result.llama_quantize
    run_quantiser(result.llama_quantize, source, target)

    model.apply(result.settings)
    made = load(target, kernels="eager")

    def formats(each):
        engine = engine_of(each)
        units = engine.program.units.items()
        return {(n, r): p.format for n, unit in units for r, p in engine.store.held(unit).items()}

    assert formats(made) == formats(model)
    assert sum(tensor.n_bytes for tensor in gguf.GGUFReader(target).tensors) == result.bytes
    assert llmlab.scan(made, SEEN, reference=model).kl < result.kl / 100
