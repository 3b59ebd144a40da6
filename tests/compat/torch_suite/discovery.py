"""Finds torch's tests. They are mixins, which need a fixture and a base class."""

import importlib
import unittest

_ROOT = "torch.testing._internal.distributed"
_MIXINS = [
    "rpc.rpc_test:RpcTest",
    "rpc.rpc_test:TensorPipeAgentRpcTest",
    "rpc.dist_autograd_test:DistAutogradTest",
    "rpc.dist_autograd_test:TensorPipeAgentDistAutogradTest",
    "rpc.dist_optimizer_test:DistOptimizerTest",
    "rpc.examples.parameter_server_test:ParameterServerTest",
    "rpc.examples.reinforcement_learning_rpc_test:ReinforcementLearningRpcTest",
    "nn.api.remote_module_test:RemoteModuleTest",
    "nn.api.remote_module_test:ThreeWorkersRemoteModuleTest",
    "ddp_under_dist_autograd_test:DdpUnderDistAutogradTest",
    "ddp_under_dist_autograd_test:DdpComparisonTest",
]
_CUDA_MIXINS = [
    "rpc.rpc_test:CudaRpcTest",
    "rpc.rpc_test:TensorPipeAgentCudaRpcTest",
    "rpc.dist_autograd_test:CudaDistAutogradTest",
    "rpc.dist_autograd_test:TensorPipeCudaDistAutogradTest",
    "nn.api.remote_module_test:CudaRemoteModuleTest",
    "ddp_under_dist_autograd_test:CudaDdpComparisonTest",
]
_FIXTURE = "rpc.tensorpipe_rpc_agent_test_fixture:TensorPipeRpcAgentTestFixture"


def find_tests(cuda=False):
    """Return each test, by "Class.method". Call it after `install`."""
    from torch.testing._internal.common_utils import TestCase

    tests = {}
    for mixin in map(_load, _MIXINS + _CUDA_MIXINS * cuda):
        name = mixin.__name__
        kind = type(name, (mixin, _load(_FIXTURE), TestCase), {"__module__": __name__})
        globals()[name] = kind  # a test may send its own methods to another rank
        for method in unittest.defaultTestLoader.getTestCaseNames(kind):
            tests[f"{name}.{method}"] = kind(method)
    return tests


def _load(path):
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(f"{_ROOT}.{module}"), name)
