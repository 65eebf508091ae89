from fp8d.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BufferKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BUFFER_KIND_UNSPECIFIED: _ClassVar[BufferKind]
    BUFFER_KIND_PRIVATE: _ClassVar[BufferKind]
    BUFFER_KIND_SHARED_HOST: _ClassVar[BufferKind]
    BUFFER_KIND_SHARED_CUDA: _ClassVar[BufferKind]
BUFFER_KIND_UNSPECIFIED: BufferKind
BUFFER_KIND_PRIVATE: BufferKind
BUFFER_KIND_SHARED_HOST: BufferKind
BUFFER_KIND_SHARED_CUDA: BufferKind

class CreateBufferRequest(_message.Message):
    __slots__ = ("session_id", "size", "kind")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    size: int
    kind: BufferKind
    def __init__(self, session_id: _Optional[str] = ..., size: _Optional[int] = ..., kind: _Optional[_Union[BufferKind, str]] = ...) -> None: ...

class CreateBufferResponse(_message.Message):
    __slots__ = ("buffer_id", "size", "streams")
    BUFFER_ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    buffer_id: str
    size: int
    streams: bool
    def __init__(self, buffer_id: _Optional[str] = ..., size: _Optional[int] = ..., streams: bool = ...) -> None: ...

class HandoverRequest(_message.Message):
    __slots__ = ("session_id", "buffer_id", "authorization")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    BUFFER_ID_FIELD_NUMBER: _ClassVar[int]
    AUTHORIZATION_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    buffer_id: str
    authorization: str
    def __init__(self, session_id: _Optional[str] = ..., buffer_id: _Optional[str] = ..., authorization: _Optional[str] = ...) -> None: ...

class HandoverResponse(_message.Message):
    __slots__ = ("code", "message", "size")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    size: int
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...

class WriteBufferRequest(_message.Message):
    __slots__ = ("session_id", "to", "data")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    to: _tensor_pb2.BufferRange
    data: bytes
    def __init__(self, session_id: _Optional[str] = ..., to: _Optional[_Union[_tensor_pb2.BufferRange, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class WriteBufferResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReadBufferRequest(_message.Message):
    __slots__ = ("session_id", "source", "size")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    source: _tensor_pb2.BufferRange
    size: int
    def __init__(self, session_id: _Optional[str] = ..., source: _Optional[_Union[_tensor_pb2.BufferRange, _Mapping]] = ..., size: _Optional[int] = ...) -> None: ...

class ReadBufferResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class DeleteBufferRequest(_message.Message):
    __slots__ = ("session_id", "buffer_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    BUFFER_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    buffer_id: str
    def __init__(self, session_id: _Optional[str] = ..., buffer_id: _Optional[str] = ...) -> None: ...

class DeleteBufferResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
