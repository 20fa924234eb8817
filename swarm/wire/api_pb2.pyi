from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class KeyLimits(_message.Message):
    __slots__ = ("requests_per_minute", "tokens_per_minute", "concurrency")
    REQUESTS_PER_MINUTE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_MINUTE_FIELD_NUMBER: _ClassVar[int]
    CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    requests_per_minute: int
    tokens_per_minute: int
    concurrency: int
    def __init__(self, requests_per_minute: _Optional[int] = ..., tokens_per_minute: _Optional[int] = ..., concurrency: _Optional[int] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("requests", "refused", "prompt_tokens", "completion_tokens")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    requests: int
    refused: int
    prompt_tokens: int
    completion_tokens: int
    def __init__(self, requests: _Optional[int] = ..., refused: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., completion_tokens: _Optional[int] = ...) -> None: ...

class KeyUsage(_message.Message):
    __slots__ = ("proof", "total")
    PROOF_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    proof: bytes
    total: Usage
    def __init__(self, proof: _Optional[bytes] = ..., total: _Optional[_Union[Usage, _Mapping]] = ...) -> None: ...

class ActiveKey(_message.Message):
    __slots__ = ("verifier", "limits")
    VERIFIER_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    verifier: bytes
    limits: KeyLimits
    def __init__(self, verifier: _Optional[bytes] = ..., limits: _Optional[_Union[KeyLimits, _Mapping]] = ...) -> None: ...

class AdapterInfo(_message.Message):
    __slots__ = ("name", "digest", "size", "error", "is_temporary")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    IS_TEMPORARY_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    size: int
    error: str
    is_temporary: bool
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ..., size: _Optional[int] = ..., error: _Optional[str] = ..., is_temporary: bool = ...) -> None: ...

class FrontEndReport(_message.Message):
    __slots__ = ("version", "waiting", "running", "usage", "adapters", "is_last")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    version: str
    waiting: int
    running: int
    usage: _containers.RepeatedCompositeFieldContainer[KeyUsage]
    adapters: _containers.RepeatedCompositeFieldContainer[AdapterInfo]
    is_last: bool
    def __init__(self, version: _Optional[str] = ..., waiting: _Optional[int] = ..., running: _Optional[int] = ..., usage: _Optional[_Iterable[_Union[KeyUsage, _Mapping]]] = ..., adapters: _Optional[_Iterable[_Union[AdapterInfo, _Mapping]]] = ..., is_last: bool = ...) -> None: ...

class ApiConfig(_message.Message):
    __slots__ = ("version", "keys", "adapters", "adapters_version")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_VERSION_FIELD_NUMBER: _ClassVar[int]
    version: str
    keys: _containers.RepeatedCompositeFieldContainer[ActiveKey]
    adapters: _containers.RepeatedCompositeFieldContainer[AdapterInfo]
    adapters_version: str
    def __init__(self, version: _Optional[str] = ..., keys: _Optional[_Iterable[_Union[ActiveKey, _Mapping]]] = ..., adapters: _Optional[_Iterable[_Union[AdapterInfo, _Mapping]]] = ..., adapters_version: _Optional[str] = ...) -> None: ...

class AdapterChunk(_message.Message):
    __slots__ = ("name", "file", "data", "digest")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    name: str
    file: str
    data: bytes
    digest: str
    def __init__(self, name: _Optional[str] = ..., file: _Optional[str] = ..., data: _Optional[bytes] = ..., digest: _Optional[str] = ...) -> None: ...

class AdapterList(_message.Message):
    __slots__ = ("adapters",)
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    adapters: _containers.RepeatedCompositeFieldContainer[AdapterInfo]
    def __init__(self, adapters: _Optional[_Iterable[_Union[AdapterInfo, _Mapping]]] = ...) -> None: ...

class KeyRequest(_message.Message):
    __slots__ = ("name", "limits")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    name: str
    limits: KeyLimits
    def __init__(self, name: _Optional[str] = ..., limits: _Optional[_Union[KeyLimits, _Mapping]] = ...) -> None: ...

class KeyInfo(_message.Message):
    __slots__ = ("name", "limits", "usage", "created", "revoked", "last_used", "invites")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    REVOKED_FIELD_NUMBER: _ClassVar[int]
    LAST_USED_FIELD_NUMBER: _ClassVar[int]
    INVITES_FIELD_NUMBER: _ClassVar[int]
    name: str
    limits: KeyLimits
    usage: Usage
    created: float
    revoked: float
    last_used: float
    invites: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., limits: _Optional[_Union[KeyLimits, _Mapping]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., created: _Optional[float] = ..., revoked: _Optional[float] = ..., last_used: _Optional[float] = ..., invites: _Optional[_Iterable[str]] = ...) -> None: ...

class KeyList(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedCompositeFieldContainer[KeyInfo]
    def __init__(self, keys: _Optional[_Iterable[_Union[KeyInfo, _Mapping]]] = ...) -> None: ...

class Rollout(_message.Message):
    __slots__ = ("unconfirmed", "errors", "secret", "silent")
    UNCONFIRMED_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    SILENT_FIELD_NUMBER: _ClassVar[int]
    unconfirmed: int
    errors: _containers.RepeatedScalarFieldContainer[str]
    secret: str
    silent: int
    def __init__(self, unconfirmed: _Optional[int] = ..., errors: _Optional[_Iterable[str]] = ..., secret: _Optional[str] = ..., silent: _Optional[int] = ...) -> None: ...
