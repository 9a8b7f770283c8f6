"""Small random modules, and their inputs."""

import copy

import torch
from torch import nn

SIZES = {
    "vocab_size": 97,
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def randomised(module, seed=0):
    """Ones and zeros in norms, biases and statistics would hide bugs."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, x in module.state_dict().items():
            if x.is_floating_point():
                noise = torch.randn(x.shape, generator=generator)
                fan_in = x[0].numel() if x.ndim == 4 else x.shape[-1]
                matrix = x.ndim > 1
                x.copy_(noise / fan_in**0.5 if matrix else 0.2 * noise + ("bias" not in name))
    return module.eval()


def causal(family="llama", attention="eager", dtype=torch.float32, **options):
    import transformers

    config = transformers.AutoConfig.for_model(family, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return randomised(model).to(dtype)


def padded(tokens=11, seed=0):
    """Two rows, of which the second starts with four tokens of padding."""
    ids = torch.randint(97, (2, tokens), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[1, :4] = 0
    return {"input_ids": ids, "attention_mask": mask}


def noise(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def twin(module, dtype=torch.float32):
    return copy.deepcopy(module).to(dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(19), nn.Linear(19, 31), nn.Linear(31, 19)
        self.act, self.drop = nn.ReLU(inplace=True), nn.Dropout(0.3)

    def forward(self, x):
        return x + self.drop(self.down(self.act(self.up(self.norm(x)))))


def stack():
    return randomised(nn.Sequential(Block(), Block(), Block()))


def convolutions():
    layers = [nn.Conv2d(3, 7, 3, padding=1), nn.BatchNorm2d(7), nn.ReLU(inplace=True)]
    layers += [nn.MaxPool2d(2), nn.Conv2d(7, 9, 3), nn.GroupNorm(3, 9), nn.AdaptiveAvgPool2d(1)]
    return randomised(nn.Sequential(*layers, nn.Flatten(), nn.Linear(9, 1)))


def replace_forward(module, forward):
    module.__class__ = type("Patched", (type(module),), {"forward": forward})
