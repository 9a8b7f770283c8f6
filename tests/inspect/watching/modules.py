"""Small modules to watch."""

import torch
from torch import nn

import llmlab


class Fn(nn.Module):
    """Calls `fn` with its arguments, then its weights."""

    def __init__(self, fn, **weights):
        super().__init__()
        self.fn = fn
        for name, value in weights.items():
            self.register_parameter(name, nn.Parameter(value))

    def forward(self, *args):
        return self.fn(*args, *self.parameters(recurse=False))


def watched(module, *args, **kwargs):
    with llmlab.watch(module) as run:
        module(*args, **kwargs)
    return run


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Linear(6, 3))


def facts(onset, *names):
    return tuple(getattr(onset, name) for name in names or ("site", "op", "cause"))
