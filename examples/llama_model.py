"""A Llama-3.2-style model that Layline compiles once, for both prefill and decoding.

Its keys and values live in buffers that `forward` writes to, so they become the compiled model's
state: updated in place, in a layout that the solver picks.
"""

import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Self

import ml_dtypes
import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional

import layline
from layline.dialects.weights import Weight

DTYPES = {"f32": (torch.float32, np.float32), "bf16": (torch.bfloat16, ml_dtypes.bfloat16)}


@dataclass(frozen=True)
class Config:
    """The settings of Hugging Face's `config.json` that matter here."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope: dict[str, Any]
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        given = json.loads((folder / "config.json").read_bytes())
        if given.get("model_type") != "llama" or given.get("hidden_act", "silu") != "silu":
            raise ValueError(f"{folder} does not hold a Llama model with SwiGLU")
        given = {name: value for name, value in given.items() if value is not None}
        given.setdefault("num_key_value_heads", given["num_attention_heads"])
        given.setdefault("head_dim", given["hidden_size"] // given["num_attention_heads"])
        given["rope"] = {
            "rope_theta": given.get("rope_theta", 10000.0),
            **given.get("rope_scaling", {}),
            **given.get("rope_parameters", {}),
        }
        return cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given})

    def frequencies(self) -> Tensor:
        """The angle by which each pair of a head's numbers turns from one position to the next."""
        rope = self.rope
        plain = 1.0 / rope["rope_theta"] ** (torch.arange(0, self.head_dim, 2) / self.head_dim)
        match kind := rope.get("rope_type", rope.get("type", "default")):
            case "default":
                return plain
            case "linear":
                return plain / rope["factor"]
            case "llama3":  # Slows only the pairs that turn few times in the original context.
                turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
                low, high = rope["low_freq_factor"], rope["high_freq_factor"]
                kept = ((turns - low) / (high - low)).clamp(0, 1)
                return torch.lerp(plain / rope["factor"], plain, kept)
        raise ValueError(f"RoPE scaling of the kind '{kind}' is not supported")


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Attention(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, config: Config, context: int) -> None:
        super().__init__()
        self.size, width = config.head_dim, config.hidden_size
        heads, groups = config.num_attention_heads, config.num_key_value_heads
        linear = partial(nn.Linear, bias=config.attention_bias)
        self.q_proj = linear(width, heads * self.size)
        self.k_proj = linear(width, groups * self.size)
        self.v_proj = linear(width, groups * self.size)
        self.o_proj = linear(heads * self.size, width)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(context, groups, self.size), persistent=False)

    def forward(self, x: Tensor, start: int, angles: Sequence[Tensor], mask: Tensor) -> Tensor:
        """The heads side by side, before the output projection."""
        q, k, v = (
            p(x).unflatten(1, (-1, self.size)) for p in (self.q_proj, self.k_proj, self.v_proj)
        )
        operands = rotate(q, *angles), *self.remember(rotate(k, *angles), v, start)
        heads = (each.transpose(0, 1)[None] for each in operands)
        mixed = functional.scaled_dot_product_attention(*heads, mask, enable_gqa=True)
        return mixed[0].transpose(0, 1).flatten(1)

    def remember(self, keys: Tensor, values: Tensor, start: int) -> list[Tensor]:
        """Writes to the caches, and gives the whole of each. Attention skips the masked rest."""
        pairs = (self.keys, keys), (self.values, values)
        return [
            cache.copy_(cache.slice_scatter(new, 0, start, start + new.shape[0]))
            for cache, new in pairs
        ]


class SwiGLU(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        narrow, wide, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate_proj, self.up_proj = nn.Linear(narrow, wide, bias), nn.Linear(narrow, wide, bias)
        self.down_proj = nn.Linear(wide, narrow, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: Config, context: int) -> None:
        super().__init__()
        self.self_attn, self.mlp = Attention(config, context), SwiGLU(config)
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, *place: Any, is_last: bool) -> Tensor:
        mixed = self.self_attn(self.input_layernorm(x), *place)
        if is_last:  # From here on, only the last token matters.
            x, mixed = x[-1], mixed[-1]
        x = x + self.self_attn.o_proj(mixed)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """Parameters have Hugging Face's names, less the prefix `model.`."""

    def __init__(self, config: Config, context: int) -> None:
        super().__init__()
        self.context = context
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config, context) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.config = config
        self.finish()

    def finish(self) -> None:
        """Sets up what no weight file holds."""
        self.frequencies = self.config.frequencies()
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        """The logits of what follows `tokens`, the first of which is at `position`."""
        start: Any = position.item()
        torch._check(start >= 0)
        torch._check(start + tokens.shape[0] <= self.context)
        return self.logits(tokens, position + torch.arange(tokens.shape[0]), start)

    def logits(self, tokens: Tensor, positions: Tensor, start: int) -> Tensor:
        x = self.embed_tokens(tokens)
        turned = positions[:, None, None] * self.frequencies
        angles = turned.cos().to(x.dtype), turned.sin().to(x.dtype)
        mask = torch.arange(self.context) <= positions[:, None]
        for layer in self.layers:
            x = layer(x, start, angles, mask, is_last=layer is self.layers[-1])
        return self.lm_head(self.norm(x)).float()


def read_weights(folder: Path, dtype: Any) -> dict[str, Weight]:
    """Each weight is read when Layline packs it, so a file is never in memory as a whole."""

    def read(file: Path, name: str) -> np.ndarray:
        with safe_open(file, "numpy") as tensors:
            return tensors.get_tensor(name)

    weights: dict[str, Weight] = {}
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, "numpy") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                shape = tensors.get_slice(name).get_shape()
                weights[name.removeprefix("model.")] = Weight.lazy(
                    shape, dtype, partial(read, file, name)
                )
    return weights


def compile_module(module: Llama, **options: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """`options` are those of `layline.compile`."""
    example = torch.zeros(min(64, module.context), dtype=torch.int64), torch.tensor(0)
    return layline.compile(module.eval(), example_inputs=example, **options)


def compile_folder(
    folder: Path, context: int, dtype: str = "f32", **options: Any
) -> Callable[[Tensor, Tensor], Tensor]:
    """Compiles the model in a Hugging Face folder, for up to `context` tokens."""
    torch_dtype, numpy_dtype = DTYPES[dtype]
    config, stored = Config.read(folder), read_weights(folder, numpy_dtype)
    with torch.device("meta"):
        module = Llama(config, context).to(torch_dtype)
    module.to_empty(device="cpu").finish()  # The parameters' pages are never touched.
    for cache in module.buffers():  # Zeros that take no memory.
        cache.set_(
            torch.from_numpy(np.zeros(cache.nbytes, np.uint8)).view(cache.dtype).view_as(cache)
        )
    names = [name for name, _ in module.named_parameters()]
    if missing := [name for name in names if name not in stored]:
        raise ValueError(f"no .safetensors file in {folder} holds {missing[0]}")
    return compile_module(module, weights={name: stored[name] for name in names}, **options)


def generate(
    model: Callable[[Tensor, Tensor], Tensor], prompt: Sequence[int], stop: Collection[int] = ()
) -> Iterator[int]:
    """The likeliest next token, again and again. The cache needs no clearing between prompts."""
    tokens, position = list(prompt), 0
    while True:
        logits = model(torch.tensor(tokens), torch.tensor(position))
        tokens, position = [int(logits.numpy().argmax())], position + len(tokens)
        if tokens[0] in stop:
            return
        yield tokens[0]
