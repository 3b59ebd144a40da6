"""Runs the RPC tests that ship in the torch wheel on one of our backends."""
