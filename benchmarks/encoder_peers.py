"""Two BERT-style encoders, and the ways in which other libraries can run them on ragged batches.

Every contender's `fetch` gives the real tokens' hidden states, in order. Peers that sort, split or
pack the batch do so before they are timed, and leave their results in that form.
"""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from onnx_peers import bound_session, onnx_runtime_session, openvino_request
from timing import Contender
from torch.nn import functional

MODELS = {
    "minilm": {"width": 384, "heads": 12, "inner": 1536, "layers": 6, "embeds": True},
    "layer512": {"width": 512, "heads": 8, "inner": 2048, "layers": 1, "embeds": False},
}


class Batch(NamedTuple):
    """Padded on the right."""

    data: torch.Tensor
    mask: torch.Tensor

    @property
    def lengths(self) -> list[int]:
        return self.mask.sum(1).tolist()

    def real(self, padded: Any) -> torch.Tensor:
        return torch.as_tensor(padded)[self.mask.bool()]

    def part(self, rows: Sequence[int]) -> Batch:
        longest = int(self.mask[rows].sum(1).max())
        return Batch(*(x[rows, :longest].contiguous() for x in self))


class Encoder(torch.nn.Module):
    """Hugging Face's `BertModel` with seeded weights, or only its layers."""

    def __init__(self, width: int, heads: int, inner: int, layers: int, embeds: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        config = transformers.BertConfig(
            hidden_size=width,
            num_attention_heads=heads,
            intermediate_size=inner,
            num_hidden_layers=layers,
            use_cache=False,
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=False)
        self.width, self.heads, self.inner, self.embeds = width, heads, inner, embeds
        self.requires_grad_(False).eval()
        for name, value in self.named_parameters():
            if value.ndim == 1:  # Ones and zeros would hide a mistake in applying them.
                value.uniform_(*((0.5, 1.5) if name.endswith("weight") else (-0.3, 0.3)))

    def forward(self, data: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        if self.embeds:
            return self.bert(data, mask).last_hidden_state
        bias = (1.0 - mask[:, None, None, :].float()) * torch.finfo(torch.float32).min
        return self.bert.encoder(data, bias).last_hidden_state

    def batch(self, lengths: np.ndarray) -> Batch:
        mask = (torch.arange(int(lengths.max())) < torch.from_numpy(lengths)[:, None]).long()
        if self.embeds:
            return Batch(torch.randint(1, self.bert.config.vocab_size, mask.shape) * mask, mask)
        return Batch(torch.randn(*mask.shape, self.width), mask)

    def useful_flop(self, lengths: Sequence[int]) -> int:
        products = sum(lengths) * (8 * self.width**2 + 4 * self.width * self.inner)
        attention = 4 * self.width * sum(length**2 for length in lengths)
        return len(self.bert.encoder.layer) * (products + attention)

    def parts(self) -> list[list[tuple[torch.Tensor, torch.Tensor]]]:
        """Weight and bias of each layer's QKV, projection, norm, two linear maps, and norm."""
        layers = []
        for layer in self.bert.encoder.layer:
            own, out = layer.attention.self, layer.attention.output
            qkv = [(each.weight, each.bias) for each in (own.query, own.key, own.value)]
            rest = (out.dense, out.LayerNorm, layer.intermediate.dense, layer.output.dense)
            pairs = [(each.weight, each.bias) for each in (*rest, layer.output.LayerNorm)]
            layers.append([tuple(map(torch.cat, zip(*qkv, strict=True))), *pairs])
        return layers

    def export(self, batch: Batch, path: Path, dynamic: bool) -> str:
        axes = {name: {0: "batch", 1: "length"} for name in batch._fields} if dynamic else None
        self.bert.set_attn_implementation("eager")  # The form that both runtimes fuse.
        with warnings.catch_warnings(action="ignore"):
            options = {"input_names": [*batch._fields], "dynamic_axes": axes, "opset_version": 20}
            torch.onnx.export(self, tuple(batch), path, dynamo=False, **options)
        self.bert.set_attn_implementation("sdpa")
        return str(path)


def by_sequence(encoder: Encoder, batch: Batch) -> np.ndarray:
    """The right answer: each sequence alone, so that no mask is involved."""
    return torch.cat([encoder(*batch.part([row]))[0] for row in range(len(batch.mask))]).numpy()


def _keeping(run: Callable[[], Any], tokens: Callable[[Any], torch.Tensor]) -> Contender:
    return Contender(run, (), lambda: tokens(run()).float().numpy())


def padded(model: Callable[..., Any], batch: Batch) -> Contender:
    return _keeping(lambda: model(*batch), batch.real)


def nested(encoder: Encoder, batch: Batch) -> Contender:
    """`nn.TransformerEncoder`'s fast path, which turns a padded batch into a nested tensor."""
    eps, parts = encoder.bert.config.layer_norm_eps, encoder.parts()
    sizes = encoder.width, encoder.heads, encoder.inner
    layer = torch.nn.TransformerEncoderLayer(*sizes, 0.0, "gelu", eps, batch_first=True)
    stack = torch.nn.TransformerEncoder(layer, len(parts), mask_check=False)
    names = (
        "self_attn.in_proj_",
        "self_attn.out_proj.",
        "norm1.",
        "linear1.",
        "linear2.",
        "norm2.",
    )
    stack.requires_grad_(False).eval().load_state_dict(
        {
            f"layers.{number}.{name}{kind}": value
            for number, pairs in enumerate(parts)
            for name, pair in zip(names, pairs, strict=True)
            for kind, value in zip(("weight", "bias"), pair, strict=True)
        }
    )
    hidden = batch.mask == 0

    def run() -> torch.Tensor:
        x = encoder.bert.embeddings(batch.data) if encoder.embeds else batch.data
        return stack(x, src_key_padding_mask=hidden)

    return _keeping(run, batch.real)


def by_hand(encoder: Encoder, batch: Batch, dtype: torch.dtype) -> Contender:
    """Packed tokens through oneDNN's fused products on prepacked weights; attention one by one."""
    ops, eps, lengths = torch.ops.mkldnn, encoder.bert.config.layer_norm_eps, batch.lengths
    linear, with_residual = ops._linear_pointwise.default, ops._linear_pointwise.binary

    def prepared(weight: torch.Tensor) -> torch.Tensor:
        weight = weight.to(dtype)
        return ops._reorder_linear_weight(weight, sum(lengths)) if weight.ndim == 2 else weight

    layers = [[tuple(map(prepared, pair)) for pair in pairs] for pairs in encoder.parts()]
    data = batch.real(batch.data)
    data = data if encoder.embeds else data.to(dtype)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]

    def run() -> torch.Tensor:
        x = data
        if encoder.embeds:
            x = encoder.bert.embeddings(data[None], torch.zeros_like(positions), positions)
            x = x[0].to(dtype)
        for qkv, projection, first_norm, up, down, last_norm in layers:
            heads = linear(x, *qkv, "none", [], "").view(1, len(x), 3, encoder.heads, -1)
            mixed = [
                functional.scaled_dot_product_attention(*part).transpose(1, 2)
                for part in heads.permute(2, 0, 3, 1, 4).split(lengths, 3)
            ]
            x = with_residual(torch.cat(mixed, 1).view_as(x), x, *projection, "add")
            x = functional.layer_norm(x, x.shape[1:], *first_norm, eps)
            x = with_residual(linear(x, *up, "gelu", [], "none"), x, *down, "add")
            x = functional.layer_norm(x, x.shape[1:], *last_norm, eps)
        return x

    return _keeping(run, lambda x: x)


Runner = Callable[[Batch], Contender]
"""Makes a contender for one padded batch, whose `fetch` gives the padded result."""


def onnx_runtime_runner(path: str, threads: int) -> Runner:
    session = onnx_runtime_session(path, threads)
    return lambda batch: bound_session(session, [x.numpy() for x in batch])


def openvino_runner(path: str, threads: int, precision: str) -> Runner:
    from openvino import Tensor

    request = openvino_request(path, threads, precision)
    infer = super(type(request), request).infer  # Without the layer that sorts out arguments.

    def runner(batch: Batch) -> Contender:
        feed = {number: Tensor(x.numpy()) for number, x in enumerate(batch)}
        return Contender(infer, (feed, True, False), lambda: [request.get_output_tensor().data])

    return runner


def in_groups(runner: Runner, batch: Batch, size: int) -> Contender:
    """Sorted by length, and run `size` sequences at a time, each group padded to its longest."""
    lengths = batch.lengths
    order = np.argsort(lengths, kind="stable").tolist()
    groups = [order[start : start + size] for start in range(0, len(order), size)]
    contenders = [runner(batch.part(rows)) for rows in groups]

    def run() -> None:
        for function, arguments, _ in contenders:
            function(*arguments)

    def fetch() -> np.ndarray:
        found: dict[int, np.ndarray] = {}
        for rows, (function, arguments, results) in zip(groups, contenders, strict=True):
            function(*arguments)
            assert results is not None
            found |= {r: x[: lengths[r]].copy() for r, x in zip(rows, results()[0], strict=True)}
        return np.concatenate([found[row] for row in range(len(lengths))])

    return Contender(run, (), fetch)
