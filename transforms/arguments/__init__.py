"""What is known about the arguments of a function: their values, shapes and lifetimes."""
