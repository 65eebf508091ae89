from fp8d.v1 import buffer_pb2 as _buffer_pb2
from fp8d.v1 import layer_pb2 as _layer_pb2
from fp8d.v1 import quantize_pb2 as _quantize_pb2
from fp8d.v1 import run_pb2 as _run_pb2
from fp8d.v1 import session_pb2 as _session_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetServerInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Device(_message.Message):
    __slots__ = ("name", "description", "memory_limit_bytes", "memory_used_bytes", "uuid")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    name: str
    description: str
    memory_limit_bytes: int
    memory_used_bytes: int
    uuid: bytes
    def __init__(self, name: _Optional[str] = ..., description: _Optional[str] = ..., memory_limit_bytes: _Optional[int] = ..., memory_used_bytes: _Optional[int] = ..., uuid: _Optional[bytes] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_message_bytes", "max_call_tensors", "max_call_operations", "max_rank", "max_name_bytes", "max_history_len", "max_slots", "max_sessions", "max_session_bytes", "max_queued_bytes", "max_lease_seconds", "max_session_objects", "max_unread_bytes", "max_shared_buffers")
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_CALL_TENSORS_FIELD_NUMBER: _ClassVar[int]
    MAX_CALL_OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    MAX_RANK_FIELD_NUMBER: _ClassVar[int]
    MAX_NAME_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_HISTORY_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_SLOTS_FIELD_NUMBER: _ClassVar[int]
    MAX_SESSIONS_FIELD_NUMBER: _ClassVar[int]
    MAX_SESSION_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MAX_SESSION_OBJECTS_FIELD_NUMBER: _ClassVar[int]
    MAX_UNREAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_SHARED_BUFFERS_FIELD_NUMBER: _ClassVar[int]
    max_message_bytes: int
    max_call_tensors: int
    max_call_operations: int
    max_rank: int
    max_name_bytes: int
    max_history_len: int
    max_slots: int
    max_sessions: int
    max_session_bytes: int
    max_queued_bytes: int
    max_lease_seconds: float
    max_session_objects: int
    max_unread_bytes: int
    max_shared_buffers: int
    def __init__(self, max_message_bytes: _Optional[int] = ..., max_call_tensors: _Optional[int] = ..., max_call_operations: _Optional[int] = ..., max_rank: _Optional[int] = ..., max_name_bytes: _Optional[int] = ..., max_history_len: _Optional[int] = ..., max_slots: _Optional[int] = ..., max_sessions: _Optional[int] = ..., max_session_bytes: _Optional[int] = ..., max_queued_bytes: _Optional[int] = ..., max_lease_seconds: _Optional[float] = ..., max_session_objects: _Optional[int] = ..., max_unread_bytes: _Optional[int] = ..., max_shared_buffers: _Optional[int] = ...) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ("version", "devices", "limits", "session_count", "instance_id", "draining", "stores_sessions")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    SESSION_COUNT_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    STORES_SESSIONS_FIELD_NUMBER: _ClassVar[int]
    version: str
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    limits: Limits
    session_count: int
    instance_id: str
    draining: bool
    stores_sessions: bool
    def __init__(self, version: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., session_count: _Optional[int] = ..., instance_id: _Optional[str] = ..., draining: bool = ..., stores_sessions: bool = ...) -> None: ...
