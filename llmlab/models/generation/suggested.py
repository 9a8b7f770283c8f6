"""The options in `generation_config.json`. transformers applies them, and llmlab only warns."""

import sys
import warnings
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from types import FrameType

from llmlab.models.generation.sampling import Sampling

FILE = "generation_config.json"
_PACKAGE = Path(__file__).parents[2]

# Each option that changes the tokens, and the value at which it does nothing. Neither does null,
# or an empty list. Lengths and end-of-text ids are not here: `max_new_tokens` has its own default,
# and the ids are applied.
_ALWAYS: dict[str, object] = {
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "token_healing": False,
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id")),
    **dict.fromkeys(("exponential_decay_length_penalty", "dola_layers", "watermarking_config")),
}
_WHEN_SAMPLING: dict[str, object] = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "top_h": None,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}


class Suggested:
    """One model's file, and which of its options the user has been warned of."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values = values
        self._warned: set[str] = set()

    def warn_of_unapplied(self, name: str, sampling: Sampling) -> None:
        """An option that the call gives is the user's choice, whatever the file says."""
        samples = bool(self._values.get("do_sample") or sampling.temperature)
        neutral = _ALWAYS | (_WHEN_SAMPLING if samples else {})
        if not sampling.temperature:
            neutral = {"do_sample": False} | neutral
        unapplied = {
            option: value
            for option, off in neutral.items()
            if (value := self._values.get(option)) not in (off, None, [], {})
            and not getattr(sampling, option, None)
        }
        if unapplied.keys() <= self._warned:
            return
        self._warned |= unapplied.keys()
        offered = unapplied.keys() & {field.name for field in fields(Sampling)}
        arguments = {option: value for option, value in unapplied.items() if option in offered}
        if "do_sample" in unapplied:
            arguments = {"temperature": 1.0} | arguments
        lacking = [option for option in unapplied if option not in (*offered, "do_sample")]
        warnings.warn(
            f"The {FILE} of {name} sets {_spell(unapplied)}. transformers applies that and llmlab "
            "does not, so their tokens may differ."
            + f" To apply it, pass {_spell(arguments)}." * bool(arguments)
            + f" llmlab has no {', '.join(lacking)}." * bool(lacking),
            stacklevel=_callers_level(),
        )


def _spell(options: Mapping[str, object]) -> str:
    return ", ".join(f"{option}={value!r:.40}" for option, value in options.items())


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside llmlab. The tools call from several depths."""
    level = 1
    frame: FrameType | None = sys._getframe(1)
    while frame and Path(frame.f_code.co_filename).is_relative_to(_PACKAGE):
        level, frame = level + 1, frame.f_back
    return level
