"""Checks that the ranks' collectives match, and explains it when they do not."""
