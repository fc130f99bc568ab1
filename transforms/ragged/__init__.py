"""Lowers `ragged.map` as CoRa does ("The CoRa Tensor Compiler", arXiv 2110.10221)."""
