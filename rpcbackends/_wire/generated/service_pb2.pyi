from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Sequel(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SEQUEL_UNSPECIFIED: _ClassVar[Sequel]
    SEQUEL_NONE: _ClassVar[Sequel]
    SEQUEL_BACKWARD: _ClassVar[Sequel]

class Method(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    METHOD_UNSPECIFIED: _ClassVar[Method]
    METHOD_DESCRIBE: _ClassVar[Method]
    METHOD_FORWARD: _ClassVar[Method]
    METHOD_BACKWARD: _ClassVar[Method]

class ReturnCode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NO_RETURN: _ClassVar[ReturnCode]
    SUCCESS: _ClassVar[ReturnCode]
    TIMEOUT: _ClassVar[ReturnCode]
    BACKOFF: _ClassVar[ReturnCode]
    UNAVAILABLE: _ClassVar[ReturnCode]
    NOT_IMPLEMENTED: _ClassVar[ReturnCode]
    EMPTY_REQUEST: _ClassVar[ReturnCode]
    EMPTY_RESPONSE: _ClassVar[ReturnCode]
    INVALID_RESPONSE: _ClassVar[ReturnCode]
    INVALID_REQUEST: _ClassVar[ReturnCode]
    REQUEST_SHAPE: _ClassVar[ReturnCode]
    RESPONSE_SHAPE: _ClassVar[ReturnCode]
    REQUEST_SERIALIZATION: _ClassVar[ReturnCode]
    RESPONSE_SERIALIZATION: _ClassVar[ReturnCode]
    REQUEST_DESERIALIZATION: _ClassVar[ReturnCode]
    RESPONSE_DESERIALIZATION: _ClassVar[ReturnCode]
    NOT_SERVING: _ClassVar[ReturnCode]
    HANDLER_TIMEOUT: _ClassVar[ReturnCode]
    OVERLOADED: _ClassVar[ReturnCode]
    WRONG_VERSION: _ClassVar[ReturnCode]
    WRONG_RESPONSE_VERSION: _ClassVar[ReturnCode]
    SENDER_UNKNOWN: _ClassVar[ReturnCode]
    HANDLER_ERROR: _ClassVar[ReturnCode]
    UNAUTHENTICATED: _ClassVar[ReturnCode]
    RATE_LIMITED: _ClassVar[ReturnCode]
    DENIED: _ClassVar[ReturnCode]
    REPLAYED: _ClassVar[ReturnCode]
    STALE: _ClassVar[ReturnCode]
    MISADDRESSED: _ClassVar[ReturnCode]
    TOO_LARGE: _ClassVar[ReturnCode]
    NON_FINITE: _ClassVar[ReturnCode]
    CANCELLED: _ClassVar[ReturnCode]
    UNKNOWN_ERROR: _ClassVar[ReturnCode]

class Compression(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    COMPRESSION_NONE: _ClassVar[Compression]
    COMPRESSION_FLOAT16: _ClassVar[Compression]
    COMPRESSION_BFLOAT16: _ClassVar[Compression]

class Modality(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MODALITY_UNSPECIFIED: _ClassVar[Modality]
    MODALITY_TEXT: _ClassVar[Modality]
    MODALITY_IMAGE: _ClassVar[Modality]
    MODALITY_TENSOR: _ClassVar[Modality]
SEQUEL_UNSPECIFIED: Sequel
SEQUEL_NONE: Sequel
SEQUEL_BACKWARD: Sequel
METHOD_UNSPECIFIED: Method
METHOD_DESCRIBE: Method
METHOD_FORWARD: Method
METHOD_BACKWARD: Method
NO_RETURN: ReturnCode
SUCCESS: ReturnCode
TIMEOUT: ReturnCode
BACKOFF: ReturnCode
UNAVAILABLE: ReturnCode
NOT_IMPLEMENTED: ReturnCode
EMPTY_REQUEST: ReturnCode
EMPTY_RESPONSE: ReturnCode
INVALID_RESPONSE: ReturnCode
INVALID_REQUEST: ReturnCode
REQUEST_SHAPE: ReturnCode
RESPONSE_SHAPE: ReturnCode
REQUEST_SERIALIZATION: ReturnCode
RESPONSE_SERIALIZATION: ReturnCode
REQUEST_DESERIALIZATION: ReturnCode
RESPONSE_DESERIALIZATION: ReturnCode
NOT_SERVING: ReturnCode
HANDLER_TIMEOUT: ReturnCode
OVERLOADED: ReturnCode
WRONG_VERSION: ReturnCode
WRONG_RESPONSE_VERSION: ReturnCode
SENDER_UNKNOWN: ReturnCode
HANDLER_ERROR: ReturnCode
UNAUTHENTICATED: ReturnCode
RATE_LIMITED: ReturnCode
DENIED: ReturnCode
REPLAYED: ReturnCode
STALE: ReturnCode
MISADDRESSED: ReturnCode
TOO_LARGE: ReturnCode
NON_FINITE: ReturnCode
CANCELLED: ReturnCode
UNKNOWN_ERROR: ReturnCode
COMPRESSION_NONE: Compression
COMPRESSION_FLOAT16: Compression
COMPRESSION_BFLOAT16: Compression
MODALITY_UNSPECIFIED: Modality
MODALITY_TEXT: Modality
MODALITY_IMAGE: Modality
MODALITY_TENSOR: Modality

class Frame(_message.Message):
    __slots__ = ("header", "signature", "data")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    header: bytes
    signature: bytes
    data: bytes
    def __init__(self, header: _Optional[bytes] = ..., signature: _Optional[bytes] = ..., data: _Optional[bytes] = ...) -> None: ...

class RequestHeader(_message.Message):
    __slots__ = ("version", "sender", "recipient", "method", "handler", "session", "deadline_ms", "nonce", "payload_size", "payload_sha256", "forward_nonce", "reply_compression", "max_reply_bytes", "single_frame_reply", "segmented_digest", "accepts_segmented_digest", "sequel", "finished_forwards", "receipt", "accepts_non_finite", "evaluation")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    RECIPIENT_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    HANDLER_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_MS_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SHA256_FIELD_NUMBER: _ClassVar[int]
    FORWARD_NONCE_FIELD_NUMBER: _ClassVar[int]
    REPLY_COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    MAX_REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    SINGLE_FRAME_REPLY_FIELD_NUMBER: _ClassVar[int]
    SEGMENTED_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ACCEPTS_SEGMENTED_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SEQUEL_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FORWARDS_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    ACCEPTS_NON_FINITE_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    version: int
    sender: bytes
    recipient: bytes
    method: Method
    handler: str
    session: bytes
    deadline_ms: int
    nonce: bytes
    payload_size: int
    payload_sha256: bytes
    forward_nonce: bytes
    reply_compression: Compression
    max_reply_bytes: int
    single_frame_reply: bool
    segmented_digest: bool
    accepts_segmented_digest: bool
    sequel: Sequel
    finished_forwards: _containers.RepeatedScalarFieldContainer[bytes]
    receipt: bytes
    accepts_non_finite: bool
    evaluation: bool
    def __init__(self, version: _Optional[int] = ..., sender: _Optional[bytes] = ..., recipient: _Optional[bytes] = ..., method: _Optional[_Union[Method, str]] = ..., handler: _Optional[str] = ..., session: _Optional[bytes] = ..., deadline_ms: _Optional[int] = ..., nonce: _Optional[bytes] = ..., payload_size: _Optional[int] = ..., payload_sha256: _Optional[bytes] = ..., forward_nonce: _Optional[bytes] = ..., reply_compression: _Optional[_Union[Compression, str]] = ..., max_reply_bytes: _Optional[int] = ..., single_frame_reply: bool = ..., segmented_digest: bool = ..., accepts_segmented_digest: bool = ..., sequel: _Optional[_Union[Sequel, str]] = ..., finished_forwards: _Optional[_Iterable[bytes]] = ..., receipt: _Optional[bytes] = ..., accepts_non_finite: bool = ..., evaluation: bool = ...) -> None: ...

class ReplyHeader(_message.Message):
    __slots__ = ("version", "sender", "request_sha256", "code", "message", "payload_size", "payload_sha256", "session", "time_ms", "max_timeout_ms", "revision", "segmented_digest", "accepts_segmented_digest", "receipt")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    REQUEST_SHA256_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SHA256_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TIME_MS_FIELD_NUMBER: _ClassVar[int]
    MAX_TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    SEGMENTED_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ACCEPTS_SEGMENTED_DIGEST_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    version: int
    sender: bytes
    request_sha256: bytes
    code: ReturnCode
    message: str
    payload_size: int
    payload_sha256: bytes
    session: bytes
    time_ms: int
    max_timeout_ms: int
    revision: int
    segmented_digest: bool
    accepts_segmented_digest: bool
    receipt: bytes
    def __init__(self, version: _Optional[int] = ..., sender: _Optional[bytes] = ..., request_sha256: _Optional[bytes] = ..., code: _Optional[_Union[ReturnCode, str]] = ..., message: _Optional[str] = ..., payload_size: _Optional[int] = ..., payload_sha256: _Optional[bytes] = ..., session: _Optional[bytes] = ..., time_ms: _Optional[int] = ..., max_timeout_ms: _Optional[int] = ..., revision: _Optional[int] = ..., segmented_digest: bool = ..., accepts_segmented_digest: bool = ..., receipt: _Optional[bytes] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("version", "structure", "tensors", "modality", "arrays", "records")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STRUCTURE_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    MODALITY_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    version: int
    structure: bytes
    tensors: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    modality: Modality
    arrays: _containers.RepeatedScalarFieldContainer[int]
    records: _containers.RepeatedCompositeFieldContainer[RecordKind]
    def __init__(self, version: _Optional[int] = ..., structure: _Optional[bytes] = ..., tensors: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ..., modality: _Optional[_Union[Modality, str]] = ..., arrays: _Optional[_Iterable[int]] = ..., records: _Optional[_Iterable[_Union[RecordKind, _Mapping]]] = ...) -> None: ...

class RecordKind(_message.Message):
    __slots__ = ("fields", "containers")
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    CONTAINERS_FIELD_NUMBER: _ClassVar[int]
    fields: _containers.RepeatedScalarFieldContainer[str]
    containers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, fields: _Optional[_Iterable[str]] = ..., containers: _Optional[_Iterable[int]] = ...) -> None: ...

class TensorInfo(_message.Message):
    __slots__ = ("dtype", "shape", "requires_grad", "compression")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    REQUIRES_GRAD_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    requires_grad: bool
    compression: Compression
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., requires_grad: bool = ..., compression: _Optional[_Union[Compression, str]] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("handlers", "max_request_bytes", "max_reply_bytes")
    HANDLERS_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    handlers: _containers.RepeatedCompositeFieldContainer[HandlerInfo]
    max_request_bytes: int
    max_reply_bytes: int
    def __init__(self, handlers: _Optional[_Iterable[_Union[HandlerInfo, _Mapping]]] = ..., max_request_bytes: _Optional[int] = ..., max_reply_bytes: _Optional[int] = ...) -> None: ...

class HandlerInfo(_message.Message):
    __slots__ = ("name", "has_backward", "schema")
    NAME_FIELD_NUMBER: _ClassVar[int]
    HAS_BACKWARD_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    name: str
    has_backward: bool
    schema: Schema
    def __init__(self, name: _Optional[str] = ..., has_backward: bool = ..., schema: _Optional[_Union[Schema, _Mapping]] = ...) -> None: ...

class Schema(_message.Message):
    __slots__ = ("structure", "tensors", "modality", "max_sizes")
    class MaxSizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    STRUCTURE_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    MODALITY_FIELD_NUMBER: _ClassVar[int]
    MAX_SIZES_FIELD_NUMBER: _ClassVar[int]
    structure: bytes
    tensors: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    modality: Modality
    max_sizes: _containers.ScalarMap[str, int]
    def __init__(self, structure: _Optional[bytes] = ..., tensors: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., modality: _Optional[_Union[Modality, str]] = ..., max_sizes: _Optional[_Mapping[str, int]] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("dtype", "shape")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedCompositeFieldContainer[Dimension]
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[_Union[Dimension, _Mapping]]] = ...) -> None: ...

class Dimension(_message.Message):
    __slots__ = ("size", "name")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    size: int
    name: str
    def __init__(self, size: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...
