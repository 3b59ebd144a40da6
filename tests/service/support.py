"""Peers that can break the protocol on purpose, and ways to wait for events."""

import contextlib
import hashlib
import os
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import grpc
import torch

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.service import Endpoint, Identity, ReturnCode, ServiceError, serialize

PATIENCE = 60
SERVICE = "rpcbackends.service.v1.TensorService"
X = torch.ones(2, 3)


def echo(x):
    return x


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1)


class Apply(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def fail_with(error):
    def handler(*args):
        raise error

    return handler


def wait_until(predicate):
    deadline = time.monotonic() + PATIENCE
    while not predicate():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def code_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except ServiceError as error:
        assert error.message
        return error.code
    return ReturnCode.SUCCESS


def in_thread(function, *args) -> Future:
    executor = ThreadPoolExecutor(1)
    future = executor.submit(function, *args)
    executor.shutdown(wait=False)
    return future


def enqueue(server, function, *args):
    """Start a call, and return its future once it waits in the server's queue."""
    depth = server.queue_depth
    future = in_thread(function, *args)
    wait_until(lambda: server.queue_depth > depth or future.done())
    return future


class Gatekeeper:
    def __init__(self):
        self.seen = []
        self._open = threading.Event()

    def __call__(self, x, *gradients):
        self.seen.append(x)
        assert self._open.wait(PATIENCE)
        return x

    def occupy(self, module, x=X):
        future = in_thread(module, x)
        wait_until(lambda: self.seen)
        return future

    def let_go(self):
        self._open.set()


class Relay:
    """Forwards connections, and can drop them without a word, as a router does."""

    def __init__(self, target):
        self._port = int(target.address.rpartition(":")[2])
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self._forgotten = set()
        address = f"127.0.0.1:{self._sockets[0].getsockname()[1]}"
        self.endpoint = Endpoint(address, target.public_key)
        in_thread(self._accept)

    def _accept(self):
        while True:
            near = self._sockets[0].accept()[0]
            far = socket.create_connection(("127.0.0.1", self._port))
            self._sockets += near, far
            in_thread(self._pump, near, far)
            in_thread(self._pump, far, near)

    def _pump(self, source, target):
        while data := source.recv(1 << 16):
            if source not in self._forgotten:
                target.sendall(data)

    def forget(self):
        self._forgotten.update(self._sockets)

    def close(self):
        for end in self._sockets:
            with contextlib.suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)


def sha256(data):
    return hashlib.sha256(data).digest()


class RawClient:
    def __init__(self, server):
        self.identity = Identity.generate()
        self.recipient = bytes.fromhex(server.endpoint.public_key)
        self.channel = grpc.insecure_channel(
            server.endpoint.address, [("grpc.enable_http_proxy", 0)]
        )
        self.session = b""
        describe = self.frame(b"", method=pb.METHOD_DESCRIBE)
        self.session = self.send(describe, method="Describe").session

    def frame(self, payload=None, **fields):
        payload = serialize([[X], {}]) if payload is None else payload
        defaults = {
            "version": 1,  # and no optional field, like the least of clients
            "sender": bytes.fromhex(self.identity.public_key),
            "recipient": self.recipient,
            "method": pb.METHOD_FORWARD,
            "handler": "f",
            "session": self.session,
            "deadline_ms": int((time.time() + PATIENCE) * 1000),
            "nonce": os.urandom(16),
            "payload_size": len(payload),
            "payload_sha256": sha256(payload),
        }
        header = pb.RequestHeader(**defaults | fields).SerializeToString()
        signature = self.identity.sign(b"rpcbackends.service.request\0" + header)
        return pb.Frame(header=header, signature=signature, data=payload)

    def start(self, frames, method="Forward"):
        def encode(frame):
            return frame if isinstance(frame, bytes) else frame.SerializeToString()

        stub = self.channel.stream_stream(f"/{SERVICE}/{method}", encode)
        return stub(iter(frames), timeout=PATIENCE)

    def send(self, *frames, method="Forward"):
        return header_of(self.start(frames, method))

    def close(self):
        self.channel.close()


def header_of(replies):
    return pb.ReplyHeader.FromString(pb.Frame.FromString(list(replies)[0]).header)


class RogueServer:
    """Answers all but Describe with `answer(reply, request, context)`."""

    def __init__(self, answer):
        self._answer = answer
        self._identity = Identity.generate()
        self._server = grpc.server(ThreadPoolExecutor(4))
        method = grpc.stream_stream_rpc_method_handler(
            self._serve, pb.Frame.FromString, pb.Frame.SerializeToString
        )
        methods = dict.fromkeys(["Describe", "Forward", "Backward"], method)
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE, methods)]
        )
        port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()
        self.endpoint = Endpoint(f"127.0.0.1:{port}", self._identity.public_key)

    def _serve(self, frames, context):
        encoded = next(frames).header

        def reply(payload=None, signer=self._identity, data=None, **fields):
            payload = serialize(X) if payload is None else payload
            defaults = {
                "version": 2,
                "sender": bytes.fromhex(self._identity.public_key),
                "request_sha256": sha256(encoded),
                "code": pb.SUCCESS,
                "payload_size": len(payload),
                "payload_sha256": sha256(payload),
                "session": b"rogue",
            }
            header = pb.ReplyHeader(**defaults | fields).SerializeToString()
            signature = signer.sign(b"rpcbackends.service.reply\0" + header)
            return pb.Frame(header=header, signature=signature, data=data or payload)

        request = pb.RequestHeader.FromString(encoded)
        if request.method == pb.METHOD_DESCRIBE:
            yield reply(b"")
        else:
            yield self._answer(reply, request, context)

    def close(self):
        self._server.stop(None).wait()
