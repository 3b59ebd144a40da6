"""The servers of the service's benchmark. Each function starts one, for good."""

import hashlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from torch import nn

from rpcbackends._wire.buffers import keep_freed_memory_warm
from rpcbackends.service import Limits, ModuleHandler, TensorServer

BARE_METHOD, SIGNED_METHOD = "/bench.Bare/Echo", "/bench.Bare/Signed"
BATCH_ROWS, BATCH_WAIT = 16, 0.02
OVERLOAD_QUEUE = 8
OVERLOAD_HANDLER_SECONDS = 0.01

_running: list[grpc.Server] = []  # One that is collected stops.


class Signatures:
    """The Ed25519 work of one end of a call, which no signed protocol can avoid."""

    def __init__(self) -> None:
        self._key = Ed25519PrivateKey.generate()
        self._public_key = self._key.public_key()
        self._header = os.urandom(200)
        self._signature = self._key.sign(self._header)

    def sign(self) -> None:
        self._key.sign(self._header)

    def verify(self) -> None:
        self._public_key.verify(self._signature, self._header)


def serve_bare() -> str:
    def echo(request: bytes, _context: Any) -> bytes:
        hashlib.sha256(request).digest()
        reply = request
        hashlib.sha256(reply).digest()
        return reply

    def signed(request: bytes, context: Any) -> bytes:
        signatures.verify()
        reply = echo(request, context)
        signatures.sign()
        return reply

    signatures = Signatures()
    # The service does this for itself, so its peer gets the same allocator.
    keep_freed_memory_warm()
    server = grpc.server(ThreadPoolExecutor(10), options=[("grpc.so_reuseport", 0)])
    methods: dict[str, Any] = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo),
        "Signed": grpc.unary_unary_rpc_method_handler(signed),
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("bench.Bare", methods)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    _running.append(server)
    return f"127.0.0.1:{port}"


def serve_models(widths: Sequence[int]) -> str:
    torch.set_num_threads(1)
    handlers: dict[str, Any] = {"echo": lambda x: x}
    for width in widths:
        layers = [m for _ in range(4) for m in (nn.Linear(width, width), nn.ReLU())]
        mlp = nn.Sequential(*layers[:-1])
        handlers[f"plain{width}"] = ModuleHandler(mlp)
        handlers[f"batched{width}"] = ModuleHandler(
            mlp, max_batch_size=BATCH_ROWS, batch_wait=BATCH_WAIT
        )
    return str(TensorServer(handlers).start().endpoint)


def serve_slowly(favoured: Sequence[str]) -> str:
    def slow(x: torch.Tensor) -> torch.Tensor:
        time.sleep(OVERLOAD_HANDLER_SECONDS)
        return x[:1]

    server = TensorServer(
        {"slow": slow},
        limits=Limits(max_queue=OVERLOAD_QUEUE),
        priority=lambda request: request.caller in favoured,
    )
    return str(server.start().endpoint)
