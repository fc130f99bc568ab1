"""Target-independent passes, the evaluator, and the interface of a target."""
