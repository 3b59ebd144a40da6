"""An optimizer for parameters that are spread over workers. See docs/modules.md."""

from rpcbackends.optim.optimizer import DistributedOptimizer, DistributedScheduler

__all__ = ["DistributedOptimizer", "DistributedScheduler"]
