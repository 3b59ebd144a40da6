"""Forward and backward passes between peers that do not trust each other.

A `TensorServer` offers named handlers. A `TensorClient` calls one server, and a
`ClientPool` calls many at once. A call of a handler is a *Forward*, and the call that
asks for its gradients is a *Backward*. Both are signed, and neither carries a pickle.

Arguments and outputs are tensors, NumPy arrays, None, bools, ints, floats, strings and
bytes, nested in lists, tuples and dicts. An array of bools or numbers counts as a
tensor in schemas, batches and lists of gradients, but gets no gradient. A dataclass or
a Hugging Face output arrives as a `Record`, and a named tuple as a tuple with the same
attributes.

The logger `rpcbackends.service` has a debug line for each call.
"""

from rpcbackends.service.calling.client import RemoteHandler, Result, TensorClient
from rpcbackends.service.calling.peer import HandlerInfo
from rpcbackends.service.calling.policy import Backoff, Policy
from rpcbackends.service.calling.pool import ClientPool, PoolResult
from rpcbackends.service.codes import Outcome, ReturnCode, ServiceError
from rpcbackends.service.identity import Endpoint, Identity, Tls
from rpcbackends.service.schema import IMAGE, TENSOR, TEXT, Schema, TensorSpec
from rpcbackends.service.serializer import Modality, deserialize, serialize
from rpcbackends.service.serving.admission import Limits
from rpcbackends.service.serving.allow_list import AllowList
from rpcbackends.service.serving.handlers import Handler
from rpcbackends.service.serving.modules.handler import ModuleHandler
from rpcbackends.service.serving.padding import Padding
from rpcbackends.service.serving.request import Request, current_requests
from rpcbackends.service.serving.server import TensorServer
from rpcbackends.service.serving.state_file import StateFile
from rpcbackends.service.stats import CallStats, Stats
from rpcbackends.service.structure import Record

__all__ = [
    "IMAGE",
    "TENSOR",
    "TEXT",
    "AllowList",
    "Backoff",
    "CallStats",
    "ClientPool",
    "Endpoint",
    "Handler",
    "HandlerInfo",
    "Identity",
    "Limits",
    "Modality",
    "ModuleHandler",
    "Outcome",
    "Padding",
    "Policy",
    "PoolResult",
    "Record",
    "RemoteHandler",
    "Request",
    "Result",
    "ReturnCode",
    "Schema",
    "ServiceError",
    "StateFile",
    "Stats",
    "TensorClient",
    "TensorServer",
    "TensorSpec",
    "Tls",
    "current_requests",
    "deserialize",
    "serialize",
]
