"""Everything that reads: MLIR text and problem files."""
