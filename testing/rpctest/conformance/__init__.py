"""The conformance suite, which any backend must pass."""
