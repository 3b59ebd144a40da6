"""Serves an `nn.Module`: true gradients, and no trace of a request that fails."""
