"""Finds softmax, normalisation and attention by what they compute."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.extents import remembering_extents
from layline.transforms.functions import open_functions
from layline.transforms.recognize.attention import find_attention
from layline.transforms.recognize.attention_builder import AttentionBuilder
from layline.transforms.recognize.rows import recognize_rows


@dataclass(frozen=True)
class RecognizePass(ModulePass):
    """Replaces generics by `nn.softmax`, `nn.layer_norm`, `nn.rms_norm` and `nn.attention`."""

    name = "layline-recognize"

    @remembering_extents()
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in open_functions(op):
            graph = Dataflow(function)
            recognize_rows(graph)
            builder = AttentionBuilder(graph)
            for candidate in graph.ops():
                if (attention := find_attention(graph, candidate)) is not None:
                    builder.replace(candidate, attention)
