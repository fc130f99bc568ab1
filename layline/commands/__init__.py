"""The subcommands of `layline`. Each has `add_arguments(parser)` and `run(args)`."""
