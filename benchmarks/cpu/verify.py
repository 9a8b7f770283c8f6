"""What `verify` costs beside a float32 trace: `python benchmarks/cpu/verify.py`."""

from functools import partial

import torch
import transformers
from placement import MODEL
from timing import medians, peak_growth

import llmlab

TOKENS = 64


def main() -> None:
    ids = torch.randint(1000, 40_000, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    model = llmlab.load(MODEL, dtype="float32", placement="cpu")
    module = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    whole = dict(llmlab.capture(module, ids))

    def only(*ends: str) -> dict[str, torch.Tensor]:
        return {name: x for name, x in whole.items() if name.endswith(("token_ids", *ends))}

    runs = {
        "trace": partial(llmlab.trace, model, ids),
        "a transformers model, with its weights": partial(llmlab.verify, module, MODEL, ids),
        "a dump of every site": partial(llmlab.verify, whole, MODEL),
        "block outputs and logits": partial(llmlab.verify, only("resid_post", "logits"), MODEL),
        "logits alone": partial(llmlab.verify, only("logits"), MODEL),
    }
    seconds = medians(runs, rounds=3)
    print(f"{MODEL}, {TOKENS} tokens, {torch.get_num_threads()} threads")
    for name, run in runs.items():
        ratio, peak = seconds[name] / seconds["trace"], peak_growth(run) / 2**20
        print(f"{name}: {seconds[name]:.2f} s, {ratio:.1f} times a trace, {peak:.0f} MiB")


if __name__ == "__main__":
    main()
