"""Logits that are wider or narrower than the reference's vocabulary."""

from torch import Tensor

from llmlab.inspect.engines.arithmetic import Mismatch
from llmlab.inspect.engines.dump import Dump
from llmlab.inspect.verifying.examination import Examination
from llmlab.inspect.verifying.run import TheirRun


def other_width(exam: Examination, dump: Dump, run: TheirRun) -> tuple[list[Mismatch], list[str]]:
    """Only the ids that both have are judged. That is a note, or a fault if another id wins."""
    size, theirs = exam.reference.spec.vocab_size, dump.sites.get("logits")
    if theirs is None or (width := theirs.shape[-1]) == size:
        return [], []
    assert exam.logits is not None
    assert exam.final is not None
    n, shared = theirs.shape[1], min(size, width)
    if width > size:
        whose, rest, best = "the engine", theirs[..., size:], exam.recorded["logits"].amax(-1)
    else:
        rest = exam.reference.logits_from(width, exam.final[:, -n:])
        whose, best = "the reference", exam.logits.amax(-1)
    wins: Tensor = ~(rest.amax(-1) <= best) & best.isfinite()
    if exam.padding is not None:
        wins &= ~exam.padding[:, -n:]
    sizes = f"engine has {width:,} logits and the reference {size:,}"
    if not wins.any():
        return [], [f"The {sizes}. The first {shared:,} were judged, and no other is ever the best"]
    token, row = wins.T.nonzero()[0].tolist()
    where, choice = run.words(row, run.n_tokens - n + token), int(rest[row, token].argmax())
    words = f"the {sizes}, and after {where} {whose} favours the id {shared + choice:,}"
    return [Mismatch("logits", words)], []
