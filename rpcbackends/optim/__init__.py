"""An optimizer and its schedulers, for parameters that are spread over workers."""

from rpcbackends.optim.optimizer import DistributedOptimizer, DistributedScheduler

__all__ = ["DistributedOptimizer", "DistributedScheduler"]
