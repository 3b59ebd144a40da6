"""Local workers that a driver starts, watches and replaces."""
