"""The conformance cases, one module a topic."""
