"""Compute ops as immutable values, on which passes and targets match, compose and rewrite."""
