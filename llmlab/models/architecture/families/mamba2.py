"""What the families with Mamba-2 mixers share."""

from math import inf

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common
from llmlab.models.architecture.layout import Module, Names, bare

OLD_TYPES = {"mamba": common.LINEAR, "attention": common.FULL}  # of blocks, in older configs
_NO_LIMIT = 1e30  # some configs write 1e308, since JSON has no infinity


def step_limits(config: Config, key: str = "time_step_limit") -> tuple[float, float | None]:
    """The least and the most time step. transformers writes infinity as an object."""
    limits = config.values.get(key)
    if limits is None:
        return 0.0, None
    if type(limits) is list and len(limits) == 2:
        low, high = (inf if each == {"__float__": "Infinity"} else each for each in limits)
        if {type(low), type(high)} <= {int, float} and 0 <= low < min(high, _NO_LIMIT):
            return float(low), None if high >= _NO_LIMIT else float(high)
    raise config.error(key, "must be a lower and a higher limit, neither below zero")


def names(module: str, *, bias: bool, conv_bias: bool) -> Names:
    conv = Module(f"{module}.conv1d", biased=conv_bias, between=(1,))
    return {
        "mamba.z+mamba.x+mamba.b+mamba.c+mamba.dt_raw": Module(f"{module}.in_proj", biased=bias),
        "mamba.conv_x+mamba.conv_b+mamba.conv_c": conv,
        "mamba.dt": bare(f"{module}.dt_bias"),
        "mamba.decay": bare(f"{module}.A_log"),
        "mamba.y": bare(f"{module}.D"),
        "mamba.norm": f"{module}.norm",
        "attn_out": Module(f"{module}.out_proj", biased=bias),
    }
