"""One module per subcommand, with `add_arguments(parser)` and `run(arguments)`.

A module's docstring is its help. It imports torch only inside `run`, so that
`--help` answers at once.
"""
