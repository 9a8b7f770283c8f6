"""What `watch` costs on a transformers model: `python benchmarks/cpu/watch.py`."""

from functools import partial

import torch
import transformers
from placement import MODEL, NEW_TOKENS, PROMPT
from timing import medians

import llmlab


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    padded = tokenizer(["Hi", PROMPT], return_tensors="pt", padding=True, padding_side="left")
    long = torch.randint(1000, (1, 512), generator=torch.Generator().manual_seed(0))
    print(f"{MODEL}, {torch.get_num_threads()} threads")
    for dtype, attention in (("float32", "sdpa"), ("float16", "eager"), ("bfloat16", "sdpa")):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=dtype, attn_implementation=attention
        )
        length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        jobs = {
            f"generate {NEW_TOKENS} tokens": partial(model.generate, **inputs, **length),
            "the same, padded": partial(model.generate, **padded, **length),
            f"a pass over {long.shape[1]} tokens": partial(model, long),
        }
        if dtype == "float32":
            optimizer = torch.optim.AdamW(model.parameters(), lr=0)
            jobs["a training step on 128 tokens"] = partial(train, model, optimizer, long[:, :128])
        for name, job in jobs.items():
            training = job.func is train
            with torch.set_grad_enabled(training):
                seconds = medians(
                    {"plain": job, "watched": partial(watched, model, job, training)}, 3
                )
            print(
                f"{dtype}, {attention}, {name}: {seconds['plain']:.2f} s, watched "
                f"{seconds['watched']:.2f} s, ratio {seconds['watched'] / seconds['plain']:.2f}"
            )


def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer, ids: torch.Tensor) -> None:
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def watched(model: torch.nn.Module, job: partial, backward: bool) -> None:
    with llmlab.watch(model, backward=backward):
        job()


if __name__ == "__main__":
    main()
