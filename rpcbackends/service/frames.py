"""The frames that carry a signed header and its payload."""

from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.service.payload import FrameError, Payload, cut

PROTOCOL_VERSION = 2
# Requests are alike in both, and a server answers in the request's version. Version 2
# only asks more of a server: that it act on every field of the header.
SERVED_VERSIONS = 1, PROTOCOL_VERSION
SERVICE_NAME = "rpcbackends.service.v1.TensorService"
METHOD_NAMES = {
    pb.METHOD_DESCRIBE: "Describe",
    pb.METHOD_FORWARD: "Forward",
    pb.METHOD_BACKWARD: "Backward",
}

# Signed ahead of a header, so that a signature has no second meaning.
REQUEST_CONTEXT = b"rpcbackends.service.request\0"
REPLY_CONTEXT = b"rpcbackends.service.reply\0"

NONCE_BYTES = 16
MAX_HEADER_BYTES = 16 << 10
CHUNK_BYTES = 2 << 20
MAX_FRAME_BYTES = 4 << 20
DEFAULT_MAX_PAYLOAD_BYTES = 256 << 20
# gRPC cannot carry a larger message, and a reply may be asked for as one.
MAX_PAYLOAD_BYTES = (2 << 30) - (1 << 20)

_SHORT_FRAME_BYTES = 16 << 10
_FIELD_TAGS = bytes(field.number << 3 | 2 for field in pb.Frame.DESCRIPTOR.fields)
_DATA_TAG = bytes([pb.Frame.DATA_FIELD_NUMBER << 3 | 2])


def write_frames(
    header: bytes, signature: bytes, payload: Payload, chunk_bytes: int = CHUNK_BYTES
) -> Iterator[bytes]:
    """Yield serialized frames. Writing `data` by hand saves three copies of it."""
    head = pb.Frame(header=header, signature=signature).SerializeToString()
    if payload.size <= chunk_bytes:
        yield b"".join([head, _DATA_TAG, _varint(payload.size), *payload.pieces])
        return
    for parts in cut(payload.pieces, chunk_bytes):
        yield b"".join([head, _DATA_TAG, _varint(sum(map(len, parts))), *parts])
        head = b""


def _varint(number: int) -> bytearray:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return encoded


class Frame(NamedTuple):
    header: bytes
    signature: bytes
    data: bytes | memoryview


def parse_frame(message: bytes) -> Frame:
    # Finding `data` by hand pays only when there is much of it.
    is_long = len(message) > _SHORT_FRAME_BYTES
    start, data = _find_last_data(message) if is_long else (len(message), None)
    try:
        frame = pb.Frame.FromString(message[:start])
    except DecodeError as error:
        raise FrameError("a frame is not valid protobuf") from error
    if len(frame.header) > MAX_HEADER_BYTES:
        raise FrameError(f"the header is over {MAX_HEADER_BYTES} bytes")
    return Frame(frame.header, frame.signature, frame.data if data is None else data)


def _find_last_data(message: bytes) -> tuple[int, memoryview | None]:
    """Find `data` where encoders put it, last, since protobuf would copy it twice."""
    start = 0
    for _ in pb.Frame.DESCRIPTOR.fields:
        tag = message[start : start + 1]
        if not tag or tag not in _FIELD_TAGS:
            break
        size, body = 0, start + 1
        for index, byte in enumerate(message[body : body + 5]):
            size |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                body += index + 1
                break
        else:
            break
        if tag == _DATA_TAG and body + size == len(message):
            return start, memoryview(message)[body:]
        start = body + size
    return len(message), None
