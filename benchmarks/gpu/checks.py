"""The report's checks of one backend. It exits with 1 if one fails."""

import sys
import tempfile
from pathlib import Path

import torch

import llmlab
from benchmarks.gpu.common import ONE_BILLION, arguments, refusal
from benchmarks.gpu.report import NOT_RUN
from llmlab import gpus
from llmlab.dtypes import DTYPES
from llmlab.inspect.comparing.comparison import Comparison
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS
from tests.inspect import campaign
from tests.kernels.repeats import SHAPES, SMALL_SHAPES, unsteady
from tests.kernels.whole_model import TOLERANCES
from tests.support import CAPPED_LAYOUTS, LAYOUTS, MIXED_LAYOUTS, random_ids, tiny


def conformance(backend: str, dtype: str, device: str) -> bool:
    report = llmlab.kernels.check(backend, dtype=dtype, device=device)
    cells = "; ".join(f"{op} {tally}" for op, tally in report.matrix[dtype].items())
    print(f"{cells}.", *(f"- {failure}" for failure in report.failures[:10]), sep="\n")
    return not report.failures


def races(backend: str, dtype: str, device: str) -> bool:
    shapes, repeats = (SMALL_SHAPES, 4) if device == "cpu" else (SHAPES, 5000)
    found = unsteady(backend, dtype, device, shapes, repeats)
    print(
        f"{repeats} repeats of {len(shapes)} shapes, of which {len(found)} failed.",
        *(f"- {line}" for line in found),
        sep="\n",
    )
    return not found


def placements(backend: str, dtype: str, device: str) -> bool:
    """A padded batch and three cached steps, against `eager` in the same dtype on the CPU."""
    last = gpus.usable()[-1] if device != "cpu" else "disk"
    choices: list[object] = [device, {"*": device, "1": "cpu", "2": "disk", "3,head": last}]
    if device.startswith("cuda"):
        choices += [f"cpu->{device}", f"disk->{device}"]
    layouts = [x for x in LAYOUTS if backend != "sdpa" or x not in CAPPED_LAYOUTS]
    if backend == "liger":  # it lacks the options of most layouts
        layouts = ["llama", "llama_mha", "phi3"]
    # The newer ops have no GPU kernel but `eager`, and in half precision rounding changes experts.
    mixed = MIXED_LAYOUTS if (backend, dtype) == ("eager", "float32") else []
    worst, failures = 0.0, []
    for layout in [*layouts, *mixed] if device != "cpu" else [*layouts[:1], *mixed[:1]]:
        model = tiny(layout, dtype=dtype, kernels="eager")
        plain, expected = model.settings, _logits(model)
        apart = [{"*": device, "*.experts": "cpu", "1.experts": "disk"}]
        for where in choices + apart * ("1.experts" in model.placement):
            placed = plain.with_placement(where)
            there = ",".join(str(unit) for unit, name in placed.placement.items() if device in name)
            model.apply(placed.with_kernels(backend, blocks=there))
            error = float((_logits(model) - expected).abs().max() / expected.abs().max())
            worst = max(worst, error)
            if not error <= TOLERANCES[dtype]:
                failures.append(f"- {layout} on {where} is off by {error:.2g}")
    print(
        f"{len(choices)} placements. The logits differ by up to {worst:.2g} of the largest, where "
        f"{TOLERANCES[dtype]:g} is allowed.",
        *failures,
        sep="\n",
    )
    return not failures


def packed(backend: str, dtype: str, device: str) -> bool:
    """Packed weights and a rounded cache, under `compare`, which must find no fault."""
    alarms, took = [], set()
    formats = [("q8_0", "q4_0"), ("q4_0", "fp8"), ("fp8", "q8_0")]
    for weights, cache in formats[: 1 if device == "cpu" else None]:
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), CONFIGS["llama"] | {"intermediate_size": 160}, 0)
            model = llmlab.load(folder, dtype=dtype, placement=device, kernels=backend)
            model.quantize(weights)
            model.cast_cache(cache)
            first = llmlab.compare(model, ["hi", "hello"], max_new_tokens=3).first
        alarms += [f"- {weights} with a {cache} cache: {first}"] if first else []
        took.add(model.kernels.linear[0])
    print(
        f"linear ran with {', '.join(sorted(took))}: {len(alarms)} false alarms.", *alarms, sep="\n"
    )
    return not alarms


def _logits(model: llmlab.Model) -> torch.Tensor:
    def force_a_token(logits: torch.Tensor, site: str) -> None:
        logits[..., 0] = 100  # so that rounding cannot send two runs different ways

    with model.hook("logits", force_a_token):
        run = llmlab.trace(model, ["hi", "hello"], max_new_tokens=4, keep="logits")
    return run["logits"][:, 3:, 1:].float() * (torch.nan if run.onsets else 1)


def healthy(backend: str, dtype: str, device: str) -> bool:
    """`compare` must find no fault in correct kernels, on tiny models and at a real width."""
    seeds = range(list(DTYPES).index(dtype), len(CONFIGS) * len(DTYPES), len(DTYPES))
    if backend == "liger":
        seeds = seeds[:0]  # most layouts need options that it lacks
    trials = [campaign.healthy(s, device, backend) for s in seeds[: 1 if device == "cpu" else None]]
    alarms, closest = [t.first for t in trials if t.first], [t.change for t in trials]
    wide = {"vocab_size": 1000, "num_hidden_layers": 1}
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(
            Path(folder), CONFIGS["llama"] if device == "cpu" else ONE_BILLION | wide, 0
        )
        model = llmlab.load(folder, dtype=dtype, placement=device, kernels=backend)
        result = llmlab.compare(
            model, random_ids(1, 9 if device == "cpu" else 300), max_new_tokens=3
        )
    alarms += [result.first] if result.first else []
    print(
        f"{len(trials) + 1} healthy runs, {len(alarms)} false alarms. The closest op came to "
        f"{max([*closest, _closest(result)]):.0%} of its limit.",
        *(f"- {alarm}" for alarm in alarms),
        sep="\n",
    )
    return not alarms


def _closest(result: Comparison) -> float:
    return float((result.table.own / result.table.limit).max())


if __name__ == "__main__":
    asked = arguments(__doc__, "check", "backend", "dtype")
    if why := refusal(asked.backend, asked.device):
        print(f"It {why}.")
        sys.exit(NOT_RUN)
    checks = {each.__name__: each for each in (conformance, races, placements, healthy, packed)}
    sys.exit(not checks[asked.check](asked.backend, asked.dtype, asked.device))
