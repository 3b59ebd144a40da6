"""A client of the tensor service, written from service.proto alone.

It sends the tensor [1, -2, 3] to a handler, and prints the float32 tensor that returns:

    protoc --python_out=. service.proto
    python example_client.py PUBLIC_KEY@HOST:PORT HANDLER
"""

import hashlib
import os
import struct
import sys
import time
from typing import Any

import grpc
import msgpack
import service_pb2 as pb
from cryptography.hazmat.primitives.asymmetric import ed25519


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


class Client:
    def __init__(self, endpoint: str) -> None:
        server_hex, address = endpoint.split("@")
        self.server = ed25519.Ed25519PublicKey.from_public_bytes(
            bytes.fromhex(server_hex)
        )
        self.key = ed25519.Ed25519PrivateKey.generate()
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])

    def call(
        self, method: str, payload: bytes, now_ms: int, **fields: Any
    ) -> tuple[pb.ReplyHeader, bytes]:
        """Send a request that fits one frame, and return the verified reply."""
        header = pb.RequestHeader(
            version=2,
            sender=self.key.public_key().public_bytes_raw(),
            recipient=self.server.public_bytes_raw(),
            method=f"METHOD_{method.upper()}",
            deadline_ms=now_ms + 30_000,
            nonce=os.urandom(16),
            payload_size=len(payload),
            payload_sha256=sha256(payload),
            **fields,
        ).SerializeToString()
        signature = self.key.sign(b"rpcbackends.service.request\0" + header)
        stub = self.channel.stream_stream(
            f"/rpcbackends.service.v1.TensorService/{method}",
            pb.Frame.SerializeToString,
            pb.Frame.FromString,
        )
        request = pb.Frame(header=header, signature=signature, data=payload)
        frames = list(stub(iter([request]), timeout=30))
        signed = b"rpcbackends.service.reply\0" + frames[0].header
        self.server.verify(frames[0].signature, signed)
        reply = pb.ReplyHeader.FromString(frames[0].header)
        data = b"".join(frame.data for frame in frames)
        digests = reply.request_sha256, reply.payload_sha256
        if digests != (sha256(header), sha256(data)):
            sys.exit("the reply is not genuine")
        return reply, data


def encode_arguments(values: list[float]) -> bytes:
    """Return the payload of [args, kwargs], with one vector as the only argument."""
    manifest = pb.Manifest(
        version=1,
        structure=msgpack.packb([[msgpack.ExtType(1, b"")], {}]),
        tensors=[pb.TensorInfo(dtype="float32", shape=[len(values)])],
    ).SerializeToString()
    head = struct.pack("<I", len(manifest)) + manifest
    return head + bytes(-len(head) % 16) + struct.pack(f"<{len(values)}f", *values)


def decode_output(payload: bytes) -> list[float]:
    end = 4 + struct.unpack_from("<I", payload)[0]
    return [value for (value,) in struct.iter_unpack("<f", payload[end + -end % 16 :])]


def main(endpoint: str, handler: str) -> None:
    client = Client(endpoint)
    # Even a refusal gives the server's session and its clock.
    hello, _ = client.call("Describe", b"", int(time.time() * 1000))
    payload = encode_arguments([1, -2, 3])
    reply, output = client.call(
        "Forward", payload, hello.time_ms, session=hello.session, handler=handler
    )
    if reply.code != pb.SUCCESS:
        sys.exit(f"{pb.ReturnCode.Name(reply.code)}: {reply.message}")
    print(decode_output(output))


if __name__ == "__main__":
    main(*sys.argv[1:])
