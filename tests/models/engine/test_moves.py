import json
import random
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import llmlab
from llmlab import OutOfMemoryError, SimulatedDevice
from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.layout import parameters
from llmlab.models.tiny_configs import CONFIGS
from tests.support import DTYPES, LAYOUTS, fused_backend, tiny

UNITS = ["embed", 0, 1, 2, 3, "head"]


def block_bytes(model):
    return sum(weight.nbytes for name, weight in model.weights.items() if ".0." in name)


def assert_moves_change_no_bit(play):
    """`play` generates while it moves units among the devices that it is given, if any."""
    a, b = SimulatedDevice("a", "1GiB"), SimulatedDevice("b", "1GiB")
    devices = [a, b, "cpu", "disk", ("cpu", a), ("disk", b)]
    (ids, logits), (expected_ids, expected) = play(devices), play([])
    assert ids == expected_ids
    assert torch.equal(logits, expected)
    assert a.peak > 0 < b.peak
    assert a.used == b.used == 0


def streamed_logits(model, between_tokens):
    logits = []
    with model.hook("logits", lambda x, site: logits.append(x.float().clone())):
        stream = model.stream(["hi", "there"], max_new_tokens=8, stop_at_eos=False)
        ids = [(token.token_id, between_tokens(index))[0] for index, token in enumerate(stream)]
    return ids, torch.cat(logits, 1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_moves_never_change_the_numbers(layout, seed):
    def play(devices):
        model = tiny(layout)
        changes, moves = random.Random(f"{layout}{seed}"), random.Random(seed)

        def step(_):
            unit = changes.randrange(4)
            if changes.random() < 0.4:
                model.cast(changes.choice(DTYPES), changes.choice([unit, f"{unit}-,head", "embed"]))
            if changes.random() < 0.4:
                backend = changes.choice(["eager", fused_backend(layout), "auto"])
                model.use_kernels(backend, blocks=unit)
            if devices:
                model.place({u: moves.choice(devices) for u in moves.sample(UNITS, 3)})

        step(None)
        return streamed_logits(model, step)

    assert_moves_change_no_bit(play)


def test_the_cache_moves_with_its_block_and_goes_with_the_stream(model):
    device, expected = SimulatedDevice("t4", "1GiB"), model.generate("hello", max_new_tokens=5)
    stream = model.stream("hello", max_new_tokens=5)
    first = next(stream)
    cache = 2 * 2 * 10 * 16 * 4  # keys and values, KV heads, tokens, head size, bytes
    assert model.place({1: device}).bytes == device.used == block_bytes(model) + cache
    assert [token.token_id for token in (first, *stream)] == expected.token_ids
    assert device.used == block_bytes(model)


def test_tied_weights_are_shared_on_one_device_and_copied_on_two():
    model, a, b = tiny("gpt2"), SimulatedDevice("a", "1GiB"), SimulatedDevice("b", "1GiB")
    expected, table, positions, norm = model("hi"), 257 * 96 * 4, 2048 * 96 * 4, 2 * 96 * 4
    for where, used in (
        ({"embed": a, "head": b}, (table + positions, table + norm)),
        ({"head": a}, (table + positions + norm, 0)),
        ({"embed": "disk"}, (table + norm, 0)),
    ):
        model.place(where)
        assert (a.used, b.used) == used
        assert torch.equal(model("hi"), expected)
        assert (
            llmlab.trace(model, "hi").costs.groupby("device").resident_bytes.sum()["a"] == used[0]
        )
    model.place({"embed": a})
    model.cast("float16", "head")
    assert a.used == table + positions + (table + norm) // 2


def test_two_full_devices_trade_blocks_in_the_middle_of_a_stream(model):
    expected = model.generate("hello", max_new_tokens=5).token_ids
    size = 2 * block_bytes(model) + 100_000
    a, b = SimulatedDevice("a", size), SimulatedDevice("b", size)
    model.place({"0-1": a, "2-3": b})
    stream = model.stream("hello", max_new_tokens=5)
    first = next(stream)
    ballast = [device.empty((device.available(),), torch.uint8) for device in (a, b)]
    assert model.place({"0-1": b, "2-3": a}).units == [0, 1, 2, 3]
    assert a.used == b.used == size
    del ballast
    assert [token.token_id for token in (first, *stream)] == expected


def test_a_move_that_cannot_fit_says_by_how_much(model):
    device = SimulatedDevice("t4", 2 * block_bytes(model) - 1024)
    with pytest.raises(OutOfMemoryError, match=r"t4 \(simulated\).*1\.00 KiB too much"):
        model.place({"0-1": device})
    assert (device.peak, set(model.placement.values())) == (0, {"cpu"})


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "also-in-the-undo"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("nth", [0, 5, 17, 19])  # 18 weights arrive, and then two caches
def test_a_change_that_fails_half_way_is_undone(model, monkeypatch, nth, error, lasting):
    a, b = SimulatedDevice("a", "1GiB"), SimulatedDevice("b", "1GiB")
    model.place({"0-1": a})
    _, expected = streamed_logits(model, lambda index: None)
    calls, empty = iter(range(10**6)), SimulatedDevice.empty

    def failing(device, *args):
        call = next(calls)
        if call == nth or (lasting and call > nth):
            raise error("out of memory")
        return empty(device, *args)

    def attempt(index):
        if index == 3:
            before, used = model.settings, a.used
            with monkeypatch.context() as patch:
                patch.setattr(SimulatedDevice, "empty", failing)
                with pytest.raises(error if error is KeyboardInterrupt else OutOfMemoryError):
                    model.apply(before.with_placement({"0-1": b}).with_dtype("bfloat16", "0-1"))
            assert model.settings == before
            assert lasting or (a.used, b.used) == (used, 0)

    assert torch.equal(streamed_logits(model, attempt)[1], expected)
    assert (a.used, b.used) == (2 * block_bytes(model), 0)


def test_a_streamed_device_holds_two_units_at_most(model):
    device, seen = SimulatedDevice("t4", "1GiB"), []
    model.place({"0-3": ("disk", device)})
    assert (model.placement[0], device.used) == ("disk->t4", 0)

    def wait_for_the_next(x, site):
        for _ in range(2000):
            if device.used >= 2 * block_bytes(model):
                return seen.append(site)
            time.sleep(0.005)

    with model.hook("blocks.[012].resid_post", wait_for_the_next):
        model("hi")
    assert len(seen) == 3  # each next block arrived while this one was still running
    assert (device.peak // block_bytes(model), device.used) == (2, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the mappings from /proc")
@pytest.mark.parametrize("op", ["linear", "rms_norm"])
def test_the_files_are_mapped_read_only_and_a_users_kernel_may_write_all_the_same(op):
    def scribbles(x, weight, *rest):
        weight.numpy()[0] = 0  # which PyTorch does not count as a write
        return llmlab.kernels.get(op)(x, weight, *rest)

    model = tiny(placement="disk", kernels="eager")
    expected = model("hi")
    maps = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(model.path) in line
    ]
    assert {line.split()[1][:2] for line in maps} == {"r-"}
    llmlab.kernels.register(op, "mine")(scribbles)
    model.use_kernels("mine")
    assert not torch.equal(model("hi"), expected)
    model.use_kernels("eager")
    assert torch.equal(model("hi"), expected)


def test_disk_writes_nothing(model):
    def files():
        return {path: path.stat().st_mtime_ns for path in model.path.iterdir()}

    before = files()
    model.weights["model.norm.weight"] *= 2
    model.place("disk")
    model.cast("float16")
    model.generate("hi", max_new_tokens=2)
    assert files() == before


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads anonymous memory from /proc")
def test_a_2_gb_checkpoint_generates_from_disk_in_a_quarter_of_that(tmp_path):
    config = {
        **CONFIGS["llama"],
        "vocab_size": 8000,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "intermediate_size": 5632,
        "num_hidden_layers": 21,
        "dtype": "bfloat16",
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    params = parameters(*families.describe(Config(config, "test")))
    path = tmp_path / "model.safetensors"
    save_file(
        {
            p.name: torch.full(p.shape, 0.01, dtype=torch.bfloat16)
            for u in params.values()
            for p in u.values()
        },
        path,
    )
    script = """
        import re, sys, threading, time, torch, llmlab

        def anonymous():
            return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

        def watch():
            while True:
                seen.append(anonymous())
                time.sleep(0.002)

        seen = [anonymous()]
        threading.Thread(target=watch, daemon=True).start()
        model = llmlab.load(sys.argv[1], placement="disk")
        for dtype in ("bfloat16", "float32"):  # in place, and then through converted copies
            model.cast(dtype)
            assert len(model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=3).token_ids) == 3
        print(max(seen) - seen[0])
    """
    size = path.stat().st_size
    try:
        growth = int(
            subprocess.check_output([sys.executable, "-c", textwrap.dedent(script), tmp_path])
        )
    finally:
        path.unlink()
    print(f"{size:,} bytes on disk; anonymous memory grew by {growth:,}")
    assert size > 2**31
    assert growth < size / 4
