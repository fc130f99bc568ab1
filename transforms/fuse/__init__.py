"""Decides which ops run as one kernel."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.extents import remembering_extents
from layline.transforms.functions import open_functions
from layline.transforms.fuse.concatenations import push_into_concatenations
from layline.transforms.fuse.groups import find_epilogues, form_groups
from layline.transforms.fuse.masks import absorb_mask_views
from layline.transforms.fuse.producers import fuse_elementwise, fuse_into_reductions


@dataclass(frozen=True)
class FusePass(ModulePass):
    """Merges elementwise ops into their consumers, and groups the rest around reductions."""

    name = "layline-fuse"

    @remembering_extents()
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in open_functions(op):
            graph = Dataflow(function)
            absorb_mask_views(graph)
            erasures = -1
            while erasures != graph.erasures:
                erasures = graph.erasures
                fuse_elementwise(graph)
                push_into_concatenations(graph)
            # Work that can go into an earlier kernel's store is free there, so it stays.
            fuse_into_reductions(graph, keep=set(find_epilogues(graph).values()))
            form_groups(graph)
