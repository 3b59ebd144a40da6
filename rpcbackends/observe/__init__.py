"""A view inside a running job, and the guard that keeps observers from breaking it.

Importing this package does not import torch.
"""

from rpcbackends.observe.guard import Guard, GuardStatus, guard_statuses

__all__ = ["Guard", "GuardStatus", "guard_statuses"]
