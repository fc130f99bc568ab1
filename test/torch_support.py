"""Small PyTorch modules for tests."""

import torch
from torch import nn

import layline


def module_of(forward, **members):
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        is_buffer = isinstance(member, torch.Tensor) and not isinstance(member, nn.Parameter)
        module.register_buffer(name, member) if is_buffer else setattr(module, name, member)
    return module


def compiled(module, *examples, target="reference", **options):
    return layline.compile(module, example_inputs=examples, target=target, **options)


def mlp():
    return nn.Sequential(nn.Linear(6, 40), nn.GELU(), nn.Linear(40, 3))
