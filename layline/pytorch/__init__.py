"""Compiles PyTorch modules and functions. `layline.parser.pytorch` translates their graphs."""
