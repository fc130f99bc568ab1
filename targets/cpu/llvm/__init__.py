"""Building, compiling and loading LLVM IR."""
