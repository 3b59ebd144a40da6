"""Connections within one host: a Unix socket and shared memory."""
