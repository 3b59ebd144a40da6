"""The client and the pool: signed exchanges, policies and the autograd node."""
