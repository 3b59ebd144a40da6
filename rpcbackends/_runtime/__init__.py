"""The agent: links, membership, calls and shutdown, over any transport."""
