"""Translates the graphs of `torch.export` to linalg, tensor and nn ops. Importing it loads torch."""
