"""Translates the graphs of `torch.export` to linalg, tensor and nn ops. Needs torch."""
