"""Experts that rest elsewhere are fetched as they are chosen, and no others are."""

import json
import subprocess
import sys
import textwrap

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import llmlab
from llmlab import SimulatedDevice
from llmlab.kernels.formats.blocks import Blocks
from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.layout import parameters
from llmlab.models.architecture.param import stored_shapes
from llmlab.models.checkpoint.formats.mapped_file import MappedFile
from llmlab.models.engine.private import Snapshot, reference_settings
from llmlab.models.generation.sampling import Sampling
from llmlab.models.model import engine_of, start_run
from llmlab.models.program.program import Program
from llmlab.models.tiny_configs import CONFIGS
from tests.models.checkpoint.gguf.converting import checkpoint, convert
from tests.support import GRANITE, load, tiny, use

# Stacked and fused; stacked, transposed and alternating, with biases; and one by one.
STORAGE = ["granitemoe", "gpt_oss", "qwen3_moe"]
GRANITE_DOWN = "model.layers.1.block_sparse_moe.output_linear.weight"


class BytesRead(TorchDispatchMode):
    """Adds up what PyTorch's ops read of the stored experts, and any that are read from a file."""

    def __init__(self, model, monkeypatch):
        super().__init__()
        units = engine_of(model).store.params.values()
        names = {name for unit in units for p in unit.values() if p.routed for name in p.names}
        self.total, self._spans = 0, set()
        view, read = MappedFile.view, MappedFile.read

        def viewed(file, name, rows=None):
            tensor = view(file, name, rows)
            if name in names:
                self._spans.add(range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes))
            return tensor

        def whole(file, name):
            tensor = read(file, name)
            self.total += tensor.nbytes * (name in names)
            return tensor

        monkeypatch.setattr(MappedFile, "view", viewed)
        monkeypatch.setattr(MappedFile, "read", whole)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            tensors = (arg for arg in args if isinstance(arg, torch.Tensor))
            mapped = (x for x in tensors if any(x.data_ptr() in span for span in self._spans))
            self.total += sum(x.nbytes for x in mapped)
        return func(*args, **(kwargs or {}))


def chosen_bytes(model, chosen):
    """Of the float32 checkpoint, for the choices of each block in turn."""
    params = engine_of(model).store.params
    return sum(
        4 * len(numbers.unique()) * param.numel // param.shape[0]
        for block, numbers in enumerate(chosen)
        for param in params[block].values()
        if param.routed
    )


@pytest.mark.parametrize("where", ["experts", "blocks", "streamed"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("layout", STORAGE)
def test_a_pass_reads_only_the_chosen_experts(layout, dtype, where, monkeypatch):
    model, chosen = tiny(layout, dtype=dtype, kernels="eager"), []
    with model.hook("*.moe.chosen", lambda x, site: chosen.append(x.clone())):
        expected = model("hi")
    streamed = {"0-": ("disk", SimulatedDevice("a", "1GiB"))}
    model.place({"experts": {"*.experts": "disk"}, "blocks": "disk", "streamed": streamed}[where])
    with BytesRead(model, monkeypatch) as read:
        assert torch.equal(model("hi"), expected)
    assert read.total == chosen_bytes(model, chosen)
    everything = [torch.arange(engine_of(model).spec.blocks[0].experts.router.n_experts)] * 4
    assert 0 < read.total < chosen_bytes(model, everything)


@pytest.mark.parametrize("layout", STORAGE)
def test_a_private_run_reads_only_the_chosen_experts(layout, monkeypatch):
    model, chosen = tiny(layout, kernels="eager"), []
    with model.hook("*.moe.chosen", lambda x, site: chosen.append(x.clone())):
        expected = model("h")
    engine, batch = engine_of(model), start_run(model, "h", 0, Sampling()).next_batch()
    program = Program(engine.spec, reference_settings(4))
    monkeypatch.setattr(MappedFile, "unmap", lambda file: None)  # so that no address is reused
    with BytesRead(model, monkeypatch) as read:
        assert torch.equal(Snapshot(engine, live=False).forward(program, batch, {}), expected)
    assert read.total == chosen_bytes(model, chosen)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("layout", STORAGE)
def test_a_users_kernel_sees_zeros_for_the_others_and_may_write(layout, streamed):
    model, seen = tiny(layout, kernels="eager"), []
    expected = model("hi")

    def expert_linear(x, chosen, weight, bias):
        seen.append(
            weight.flatten(1).any(1).nonzero().flatten().tolist()
            == sorted(set(chosen.flatten().tolist()))
        )
        out = llmlab.kernels.get("expert_linear")(x, chosen, weight, bias)
        weight.numpy()[:] = torch.nan  # which PyTorch does not count as a write
        return out

    model.place({"*.experts": ("cpu", SimulatedDevice("a", "1GiB")) if streamed else "disk"})
    use(model, "expert_linear", expert_linear, "*")
    assert torch.equal(model("hi"), expected)
    assert torch.equal(model("hi"), expected)
    assert seen == [True] * 24


@pytest.mark.parametrize(
    ("layout", "name"),
    [("granitemoe", GRANITE_DOWN), ("qwen3_moe", "model.layers.1.mlp.experts.2.down_proj.weight")],
)
def test_an_edited_expert_is_used_wherever_it_rests(layout, name):
    model, prompt = tiny(layout), "enough tokens for each expert"
    before = model(prompt)
    model.place({"*.experts": "disk"})
    model.weights[name] *= 2
    edited = model(prompt)
    model.place({"*.experts": None})
    assert torch.equal(model(prompt), edited)
    assert not torch.equal(edited, before)
    del model.weights[name]
    assert torch.equal(model(prompt), before)


@pytest.mark.parametrize("layout", STORAGE[:2])
def test_a_stack_that_cannot_be_viewed_is_read_an_expert_at_a_time(layout, tmp_path, monkeypatch):
    """A header of odd length misaligns every element, so a view would be a copy of them all."""
    model, asked, view = tiny(layout), [], MappedFile.view
    for file in model.path.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    data = (model.path / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    odd = (end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:]
    (tmp_path / "model.safetensors").write_bytes(odd)

    def viewed(file, name, rows=None):
        asked.append(rows)
        return view(file, name, rows)

    on_disk = load(tmp_path, placement={"*.experts": "disk"})
    monkeypatch.setattr(MappedFile, "view", viewed)
    assert torch.equal(on_disk("hi"), model("hi"))
    assert {len(rows) for rows in asked} == {1}


def test_only_the_chosen_experts_of_a_quantised_file_are_widened(tmp_path, monkeypatch):
    draft = convert(checkpoint(tmp_path, "granitemoe")).quantise("Q8_0", "_exps")
    model, chosen = load(draft.write(tmp_path / "model.gguf"), kernels="eager"), []
    with model.hook("*.moe.chosen", lambda x, site: chosen.append(x.clone())):
        expected = model([5, 6])
    model.place({"*.experts": "disk"})
    widened, widen = [], Blocks.widen
    monkeypatch.setattr(Blocks, "widen", lambda *a: widened.append(widen(*a)) or widened[-1])
    assert torch.equal(model([5, 6]), expected)
    assert sum(values.nbytes for values in widened) == chosen_bytes(model, chosen)


def test_a_checkpoint_that_has_changed_is_noticed(tmp_path):
    model = tiny("granitemoe", placement={"1.experts": "disk"})
    path = model.path / "model.safetensors"
    for file in model.path.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    on_disk, in_ram = load(tmp_path, placement=model.placement), load(tmp_path)
    save_file(load_file(path), tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / path.name)
    for call in (lambda: on_disk("hi"), lambda: in_ram.place({"1.experts": "disk"})):
        with pytest.raises(llmlab.CheckpointError, match="has been changed"):
            call()
    assert torch.equal(in_ram("hi"), model("hi"))


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads anonymous memory from /proc")
@pytest.mark.parametrize("layout", ["granitemoe", "qwen3_moe"])
def test_a_token_takes_memory_only_for_its_own_experts(layout, tmp_path):
    sizes = {"num_local_experts": 256, "num_experts": 256, "num_experts_per_tok": 2}
    sizes |= {"intermediate_size": 4096, "moe_intermediate_size": 4096, "num_hidden_layers": 1}
    config = CONFIGS[layout] | sizes | {"dtype": "bfloat16", "vocab_size": 16}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shapes = stored_shapes(parameters(*families.describe(Config(config, "test"))))
    path = tmp_path / "model.safetensors"
    save_file({k: torch.full(v, 0.01, dtype=torch.bfloat16) for k, v in shapes.items()}, path)
    script = """
        import re, sys, llmlab

        def anonymous():
            return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

        @llmlab.kernels.register("expert_linear", "watchful")
        def watchful(*args):
            seen.append(anonymous())
            return llmlab.kernels.get("expert_linear")(*args)

        seen = [anonymous()]
        options = {"placement": {"*.experts": "disk"}, "dtype": "float32", "kernels": "eager"}
        model = llmlab.load(sys.argv[1], **options)
        model.use_kernels("watchful")
        model.generate([1, 2, 3], max_new_tokens=3)
        print(max(seen) - seen[0])
    """
    one_matrix = 256 * 4096 * config["hidden_size"] * 4
    try:
        command = [sys.executable, "-c", textwrap.dedent(script), tmp_path]
        growth = int(subprocess.check_output(command))
    finally:
        path.unlink()
    print(f"One matrix of experts is {one_matrix:,} bytes; anonymous memory grew by {growth:,}")
    assert growth < one_matrix / 4


@pytest.mark.full
def test_granites_experts_go_to_disk_between_two_tokens():
    """It is stored in bfloat16, so the chosen experts are converted for every token."""
    model, prompt = load(GRANITE, dtype="float16"), "The capital of France is"
    logits = []
    with model.hook("logits", lambda x, site: logits.append(x[:, -1].clone())):
        model.generate(prompt, max_new_tokens=5)
        for index, _ in enumerate(model.stream(prompt, max_new_tokens=5)):
            if index == 1:
                assert model.place({"*.experts": "disk"}).bytes == 24 * 32 * 3 * 512 * 1024 * 2
    assert torch.equal(torch.cat(logits[:5]), torch.cat(logits[5:]))
