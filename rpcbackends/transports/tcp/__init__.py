"""The `tcp` backend: plain sockets, with or without mutual TLS."""
