"""Model families that no pass was tuned on, with seeded random weights, each at two sizes.

The realistic size of a transformers model is that of the checkpoint named in its docstring.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

SIZES = ("small", "realistic")

Built = tuple[nn.Module, tuple[Tensor, ...]]


class Positional(nn.Module):
    """One output of a transformers model, from positional inputs."""

    def __init__(self, model: nn.Module, names: tuple[str, ...], output: int | str) -> None:
        super().__init__()
        self.model, self.names, self.output = model, names, output

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[self.output]


def _configured(
    name: str, settings: dict[str, Any], output: int | str = 0, **inputs: Tensor
) -> Built:
    kind = getattr(transformers, name)
    config = kind.config_class(**settings)
    config.use_cache = False
    return Positional(kind(config), tuple(inputs), output), tuple(inputs.values())


def _tokens(length: int, batch: int = 1) -> Tensor:
    return torch.randint(3, 500, (batch, length))


def _image(side: int) -> Tensor:
    return torch.randn(1, 3, side, side)


_SMALL_ENCODER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_SMALL_ENCODER |= {"intermediate_size": 128}


def t5(small: bool) -> Built:
    """t5-small: an encoder and a decoder, with bucketed relative positions."""
    settings = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    source, target = map(_tokens, (24, 8) if small else (128, 32))
    return _configured(
        "T5ForConditionalGeneration",
        settings | {"vocab_size": 500} if small else {},
        input_ids=source,
        attention_mask=torch.ones_like(source),
        decoder_input_ids=target,
    )


def swin(small: bool) -> Built:
    """swin-tiny: attention within shifted windows."""
    settings = {"image_size": 56, "embed_dim": 24, "depths": [2, 2], "num_heads": [2, 4]}
    return _configured(
        "SwinForImageClassification",
        settings if small else {"num_labels": 1000},
        pixel_values=_image(56 if small else 224),
    )


def deberta(small: bool) -> Built:
    """deberta-v3-small: disentangled attention, which gathers scores by relative position."""
    settings = {"hidden_size": 768, "num_hidden_layers": 6, "num_attention_heads": 12}
    settings |= {"intermediate_size": 3072, "vocab_size": 128100, "position_buckets": 256}
    if small:
        settings = _SMALL_ENCODER | {"vocab_size": 500, "position_buckets": 16}
    positions = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
    positions |= {"norm_rel_ebd": "layer_norm", "position_biased_input": False}
    ids = _tokens(24 if small else 128)
    return _configured(
        "DebertaV2Model", settings | positions, input_ids=ids, attention_mask=torch.ones_like(ids)
    )


def wav2vec2(small: bool) -> Built:
    """wav2vec2-base on three seconds of sound: strided and grouped 1-D convolutions."""
    settings = _SMALL_ENCODER | {"conv_dim": [32] * 3, "conv_stride": [5, 2, 2]}
    settings |= {"conv_kernel": [10, 3, 3], "num_conv_pos_embeddings": 16}
    settings |= {"num_conv_pos_embedding_groups": 4}
    sound = torch.randn(1, 800 if small else 48000)
    return _configured("Wav2Vec2ForCTC", settings if small else {}, input_values=sound)


def efficientnet(small: bool) -> Built:
    """efficientnet-b0: depthwise convolutions, with squeeze and excitation."""
    width, depth = (0.25, 0.25) if small else (1.0, 1.0)
    settings = {"width_coefficient": width, "depth_coefficient": depth}
    settings |= {"hidden_dim": int(1280 * width), "num_labels": 1000}
    module, inputs = _configured(
        "EfficientNetForImageClassification", settings, pixel_values=_image(96 if small else 224)
    )
    # The same mean. OpenVINO refuses the model's own window, which is larger than the image.
    module.set_submodule("model.efficientnet.pooler", nn.AdaptiveAvgPool2d(1))
    return module, inputs


def segformer(small: bool) -> Built:
    """segformer-b0 at 512x512: attention to pooled keys, and bilinear upsampling."""
    settings = {"depths": [1] * 4, "hidden_sizes": [16, 32, 40, 64], "decoder_hidden_size": 32}
    return _configured(
        "SegformerForSemanticSegmentation",
        settings if small else {"num_labels": 150},
        pixel_values=_image(64 if small else 512),
    )


def mobilevit(small: bool) -> Built:
    """mobilevit-small: convolutions, and attention across unfolded patches."""
    settings = {"hidden_sizes": [16, 24, 32], "neck_hidden_sizes": [8, 8, 16, 16, 24, 24, 64]}
    return _configured(
        "MobileViTForImageClassification",
        settings if small else {"num_labels": 1000},
        pixel_values=_image(128 if small else 256),
    )


def clip(small: bool) -> Built:
    """clip-vit-base-patch32: scores one image against four captions."""
    text = _SMALL_ENCODER | {"vocab_size": 500, "bos_token_id": 0, "eos_token_id": 1}
    vision = _SMALL_ENCODER | {"image_size": 64, "patch_size": 16}
    settings = {"text_config": text, "vision_config": vision, "projection_dim": 32}
    captions = _tokens(16, batch=4)
    captions[:, -1] = 1 if small else 49407  # The text is pooled at its end token.
    return _configured(
        "CLIPModel",
        settings if small else {},
        "logits_per_image",
        input_ids=captions,
        pixel_values=_image(64 if small else 224),
    )


def mamba(small: bool) -> Built:
    """mamba-130m on 16 tokens: a selective scan, which its Python loop unrolls."""
    settings = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 500}
    return _configured(
        "MambaForCausalLM",
        settings if small else {"num_hidden_layers": 24},
        input_ids=_tokens(8 if small else 16),
    )


class _Tagger(nn.Module):
    def __init__(self, cell: type[nn.LSTM | nn.GRU], width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(10000, width)
        self.recurrent = cell(width, width, num_layers=2, batch_first=True, bidirectional=True)
        self.tags = nn.Linear(2 * width, 48)

    def forward(self, ids: Tensor) -> Tensor:
        return self.tags(self.recurrent(self.embedding(ids))[0])


def lstm(small: bool) -> Built:
    """A tagger with two bidirectional layers."""
    return _Tagger(nn.LSTM, 32 if small else 512), (_tokens(6 if small else 64),)


def gru(small: bool) -> Built:
    """The same tagger, on a batch of sentences."""
    return _Tagger(nn.GRU, 32 if small else 256), (_tokens(6, 2) if small else _tokens(32, 16),)


def _perceptron(*widths: int) -> nn.Sequential:
    layers = (part for sizes in pairwise(widths) for part in (nn.Linear(*sizes), nn.ReLU()))
    return nn.Sequential(*layers)


class _Recommender(nn.Module):
    def __init__(self, tables: int, rows: int, width: int) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))
        self.bottom = _perceptron(13, 8 * width, 4 * width, width)
        self.pairs = nn.Buffer(torch.tril_indices(tables + 1, tables + 1, -1))
        self.top = _perceptron(width + self.pairs.shape[1], 8 * width, 8 * width, 4 * width)
        self.click = nn.Linear(4 * width, 1)

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        bottom = self.bottom(dense)
        bags = (bag(sparse[:, number]) for number, bag in enumerate(self.bags))
        features = torch.stack([bottom, *bags], 1)
        interactions = (features @ features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.click(self.top(torch.cat([bottom, interactions], 1)))


def dlrm(small: bool) -> Built:
    """After DLRM (arXiv 1906.00091): bags of embeddings, and their dot products in pairs."""
    batch, tables, rows, width, bag = (8, 4, 100, 8, 3) if small else (256, 26, 20000, 64, 8)
    inputs = torch.randn(batch, 13), torch.randint(rows, (batch, tables, bag))
    return _Recommender(tables, rows, width), inputs


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        halves = [
            (nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))
            for _ in range(2)
        ]
        self.layers = nn.Sequential(*halves[0], *halves[1])

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


class _ImageDecoder(nn.Module):
    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.stages = nn.Sequential(nn.Conv2d(4, widths[0], 3, padding=1))
        for wide, narrow in pairwise(widths):
            self.stages.extend([_Residual(wide), nn.ConvTranspose2d(wide, narrow, 4, 2, 1)])
        self.norm, self.out = nn.GroupNorm(8, widths[-1]), nn.Conv2d(widths[-1], 3, 3, padding=1)

    def forward(self, latents: Tensor) -> Tensor:
        return self.out(functional.silu(self.norm(self.stages(latents)))).tanh()


def decoder(small: bool) -> Built:
    """Latents to a 256x256 image, by transposed convolutions and group norms."""
    widths, side = ((32, 16, 8), 8) if small else ((256, 128, 64, 32), 32)
    return _ImageDecoder(*widths), (torch.randn(1, 4, side, side),)


_TRANSFORMERS = (t5, swin, deberta, wav2vec2, efficientnet, segformer, mobilevit, clip, mamba)
FAMILIES: dict[str, Callable[[bool], Built]] = {
    make.__name__: make for make in (*_TRANSFORMERS, lstm, gru, dlrm, decoder)
}


@torch.no_grad()
def build(name: str, size: str) -> Built:
    """A module in evaluation mode, and its inputs."""
    torch.manual_seed(0)
    module, inputs = FAMILIES[name](size == "small")
    # Scales start at one and biases at zero, which would hide a mistake in applying them.
    for key, value in module.named_parameters():
        if value.ndim == 1:
            value.uniform_(*((0.5, 1.5) if key.endswith("weight") else (-0.2, 0.2)))
    # Without statistics of real activations, a deep network's signal dies out.
    norms = [part for part in module.eval().modules() if isinstance(part, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        module(*(torch.randn(2, *x.shape[1:]) for x in inputs))
    return module.eval().requires_grad_(False), inputs
