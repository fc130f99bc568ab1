"""Models of realistic size for the Trainium study. Only their shapes matter."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional


def _double_convolution(inputs: int, outputs: int) -> nn.Module:
    layers = [
        (nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
        for channels in (inputs, outputs)
    ]
    return nn.Sequential(*layers[0], *layers[1])


class UNet(nn.Module):
    """Five levels of 64 to 1,024 channels, with transposed convolutions on the way up."""

    def __init__(self) -> None:
        super().__init__()
        widths = [64, 128, 256, 512, 1024]
        self.down = nn.ModuleList(map(_double_convolution, [3, *widths], widths, strict=False))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.merge = nn.ModuleList(_double_convolution(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(64, 2, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for level, block in enumerate(self.down):
            x = block(functional.max_pool2d(x, 2) if level else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], 1))
        return self.head(x)


class _PerceiverLayer(nn.Module):
    def __init__(self, width: int, source_width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norms = (
            heads,
            nn.ModuleList(map(nn.LayerNorm, (width, source_width, width))),
        )
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.key, self.value = nn.Linear(source_width, width), nn.Linear(source_width, width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x: torch.Tensor, source: torch.Tensor | None = None) -> torch.Tensor:
        normed = self.norms[0](x)
        source = normed if source is None else self.norms[1](source)
        projected = self.query(normed), self.key(source), self.value(source)
        heads = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in projected)
        x = x + self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[2](x))


class Perceiver(nn.Module):
    """256 latents of width 1,280 attend to inputs of width 768, then six times to themselves."""

    def __init__(self) -> None:
        super().__init__()
        self.cross = _PerceiverLayer(1280, 768, 8)
        self.layers = nn.Sequential(*(_PerceiverLayer(1280, 1280, 8) for _ in range(6)))

    def forward(self, latents: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        return self.layers(self.cross(latents, inputs))


class LlamaBlock(nn.Module):
    """Width 2,048, 32 query and 8 key/value heads, a gated MLP of 8,192, rotary positions."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(2048, 1e-5) for _ in range(2))
        sizes = [(2048, 2048), (2048, 512), (2048, 512), (2048, 2048)]
        sizes += [(2048, 8192), (2048, 8192), (8192, 2048)]
        self.maps = nn.ModuleList(nn.Linear(*size, bias=False) for size in sizes)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        *projections, out, gate, up, down = self.maps
        normed = self.norms[0](x)
        q, k, v = (each(normed).unflatten(-1, (-1, 64)).transpose(1, 2) for each in projections)
        q, k = (t * cos + torch.cat([-t[..., 32:], t[..., :32]], -1) * sin for t in (q, k))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + out(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + down(functional.silu(gate(normed)) * up(normed))


def build(name: str) -> tuple[nn.Module, tuple[Any, ...]]:
    """A module and its inputs."""
    torch.manual_seed(0)
    model, shapes = {
        "unet": (UNet, [(1, 3, 256, 256)]),
        "perceiver": (Perceiver, [(1, 256, 1280), (1, 2048, 768)]),
        "llama_block": (LlamaBlock, [(1, 512, 2048), (512, 64), (512, 64)]),
    }[name]
    return model().eval(), tuple(map(torch.randn, shapes))
