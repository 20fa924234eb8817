from swarm.wire import access_pb2 as _access_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ServedModel(_message.Message):
    __slots__ = ("name", "precision", "has_dropout", "blocks_return_tuples", "has_experts", "is_paged", "quantize", "int8_activations", "quantize_head", "integer_products", "int8_kv_cache")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    HAS_DROPOUT_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_RETURN_TUPLES_FIELD_NUMBER: _ClassVar[int]
    HAS_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    IS_PAGED_FIELD_NUMBER: _ClassVar[int]
    QUANTIZE_FIELD_NUMBER: _ClassVar[int]
    INT8_ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
    QUANTIZE_HEAD_FIELD_NUMBER: _ClassVar[int]
    INTEGER_PRODUCTS_FIELD_NUMBER: _ClassVar[int]
    INT8_KV_CACHE_FIELD_NUMBER: _ClassVar[int]
    name: str
    precision: str
    has_dropout: bool
    blocks_return_tuples: bool
    has_experts: bool
    is_paged: bool
    quantize: str
    int8_activations: bool
    quantize_head: str
    integer_products: bool
    int8_kv_cache: bool
    def __init__(self, name: _Optional[str] = ..., precision: _Optional[str] = ..., has_dropout: bool = ..., blocks_return_tuples: bool = ..., has_experts: bool = ..., is_paged: bool = ..., quantize: _Optional[str] = ..., int8_activations: bool = ..., quantize_head: _Optional[str] = ..., integer_products: bool = ..., int8_kv_cache: bool = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("first", "end")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    first: int
    end: int
    def __init__(self, first: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class Occupancy(_message.Message):
    __slots__ = ("block_seconds", "token_seconds", "sessions", "users", "cache_used", "cache_size")
    BLOCK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    USERS_FIELD_NUMBER: _ClassVar[int]
    CACHE_USED_FIELD_NUMBER: _ClassVar[int]
    CACHE_SIZE_FIELD_NUMBER: _ClassVar[int]
    block_seconds: float
    token_seconds: float
    sessions: int
    users: int
    cache_used: int
    cache_size: int
    def __init__(self, block_seconds: _Optional[float] = ..., token_seconds: _Optional[float] = ..., sessions: _Optional[int] = ..., users: _Optional[int] = ..., cache_used: _Optional[int] = ..., cache_size: _Optional[int] = ...) -> None: ...

class SpanLoaded(_message.Message):
    __slots__ = ("span", "load", "error")
    SPAN_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    span: Span
    load: Occupancy
    error: str
    def __init__(self, span: _Optional[_Union[Span, _Mapping]] = ..., load: _Optional[_Union[Occupancy, _Mapping]] = ..., error: _Optional[str] = ...) -> None: ...

class AdapterEntry(_message.Message):
    __slots__ = ("kind", "block", "name", "shape", "scaling", "dropout")
    KIND_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SCALING_FIELD_NUMBER: _ClassVar[int]
    DROPOUT_FIELD_NUMBER: _ClassVar[int]
    kind: str
    block: int
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    scaling: float
    dropout: float
    def __init__(self, kind: _Optional[str] = ..., block: _Optional[int] = ..., name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., scaling: _Optional[float] = ..., dropout: _Optional[float] = ...) -> None: ...

class AdapterSpec(_message.Message):
    __slots__ = ("hash", "entries")
    HASH_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    hash: bytes
    entries: _containers.RepeatedCompositeFieldContainer[AdapterEntry]
    def __init__(self, hash: _Optional[bytes] = ..., entries: _Optional[_Iterable[_Union[AdapterEntry, _Mapping]]] = ...) -> None: ...

class PositionsAndMask(_message.Message):
    __slots__ = ("positions", "mask", "max_position")
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    MAX_POSITION_FIELD_NUMBER: _ClassVar[int]
    positions: bytes
    mask: bytes
    max_position: int
    def __init__(self, positions: _Optional[bytes] = ..., mask: _Optional[bytes] = ..., max_position: _Optional[int] = ...) -> None: ...

class OpenSession(_message.Message):
    __slots__ = ("id", "session", "span", "rows", "tokens", "adapter", "reorders", "common", "age", "is_for_rounds", "owner", "weights")
    ID_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    REORDERS_FIELD_NUMBER: _ClassVar[int]
    COMMON_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    IS_FOR_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    session: int
    span: Span
    rows: int
    tokens: int
    adapter: AdapterSpec
    reorders: int
    common: int
    age: float
    is_for_rounds: bool
    owner: str
    weights: int
    def __init__(self, id: _Optional[bytes] = ..., session: _Optional[int] = ..., span: _Optional[_Union[Span, _Mapping]] = ..., rows: _Optional[int] = ..., tokens: _Optional[int] = ..., adapter: _Optional[_Union[AdapterSpec, _Mapping]] = ..., reorders: _Optional[int] = ..., common: _Optional[int] = ..., age: _Optional[float] = ..., is_for_rounds: bool = ..., owner: _Optional[str] = ..., weights: _Optional[int] = ...) -> None: ...

class Hop(_message.Message):
    __slots__ = ("peer", "id")
    PEER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    peer: _access_pb2.Peer
    id: bytes
    def __init__(self, peer: _Optional[_Union[_access_pb2.Peer, _Mapping]] = ..., id: _Optional[bytes] = ...) -> None: ...

class Reorder(_message.Message):
    __slots__ = ("number", "rows")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    number: int
    rows: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, number: _Optional[int] = ..., rows: _Optional[_Iterable[int]] = ...) -> None: ...

class SessionStep(_message.Message):
    __slots__ = ("number", "hops", "start", "positions_and_mask", "reorders")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    HOPS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_AND_MASK_FIELD_NUMBER: _ClassVar[int]
    REORDERS_FIELD_NUMBER: _ClassVar[int]
    number: int
    hops: _containers.RepeatedCompositeFieldContainer[Hop]
    start: int
    positions_and_mask: PositionsAndMask
    reorders: _containers.RepeatedCompositeFieldContainer[Reorder]
    def __init__(self, number: _Optional[int] = ..., hops: _Optional[_Iterable[_Union[Hop, _Mapping]]] = ..., start: _Optional[int] = ..., positions_and_mask: _Optional[_Union[PositionsAndMask, _Mapping]] = ..., reorders: _Optional[_Iterable[_Union[Reorder, _Mapping]]] = ...) -> None: ...

class UncachedPass(_message.Message):
    __slots__ = ("id", "mode", "span", "positions_and_mask", "adapter", "trains_adapter", "dropout_seed", "first_row", "with_base_dropout")
    class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FORWARD: _ClassVar[UncachedPass.Mode]
        KEEP: _ClassVar[UncachedPass.Mode]
        BACKWARD: _ClassVar[UncachedPass.Mode]
    FORWARD: UncachedPass.Mode
    KEEP: UncachedPass.Mode
    BACKWARD: UncachedPass.Mode
    ID_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_AND_MASK_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    TRAINS_ADAPTER_FIELD_NUMBER: _ClassVar[int]
    DROPOUT_SEED_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    WITH_BASE_DROPOUT_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    mode: UncachedPass.Mode
    span: Span
    positions_and_mask: PositionsAndMask
    adapter: AdapterSpec
    trains_adapter: bool
    dropout_seed: int
    first_row: int
    with_base_dropout: bool
    def __init__(self, id: _Optional[bytes] = ..., mode: _Optional[_Union[UncachedPass.Mode, str]] = ..., span: _Optional[_Union[Span, _Mapping]] = ..., positions_and_mask: _Optional[_Union[PositionsAndMask, _Mapping]] = ..., adapter: _Optional[_Union[AdapterSpec, _Mapping]] = ..., trains_adapter: bool = ..., dropout_seed: _Optional[int] = ..., first_row: _Optional[int] = ..., with_base_dropout: bool = ...) -> None: ...

class Gradient(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    def __init__(self, id: _Optional[bytes] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("rows", "biases", "seen", "masks")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    BIASES_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    rows: bytes
    biases: bytes
    seen: bytes
    masks: bytes
    def __init__(self, rows: _Optional[bytes] = ..., biases: _Optional[bytes] = ..., seen: _Optional[bytes] = ..., masks: _Optional[bytes] = ...) -> None: ...

class Samples(_message.Message):
    __slots__ = ("tokens", "logprobs", "top_ids", "top_logprobs")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    tokens: bytes
    logprobs: bytes
    top_ids: bytes
    top_logprobs: bytes
    def __init__(self, tokens: _Optional[bytes] = ..., logprobs: _Optional[bytes] = ..., top_ids: _Optional[bytes] = ..., top_logprobs: _Optional[bytes] = ...) -> None: ...

class SamplingParams(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "seed", "bias", "given", "alternatives")
    class BiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    GIVEN_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVES_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    bias: _containers.ScalarMap[int, float]
    given: int
    alternatives: int
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., bias: _Optional[_Mapping[int, float]] = ..., given: _Optional[int] = ..., alternatives: _Optional[int] = ...) -> None: ...

class SampledToken(_message.Message):
    __slots__ = ("token", "logprob", "ids", "logprobs")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    token: int
    logprob: float
    ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, token: _Optional[int] = ..., logprob: _Optional[float] = ..., ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Sample(_message.Message):
    __slots__ = ("id", "picks", "sampling")
    ID_FIELD_NUMBER: _ClassVar[int]
    PICKS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    picks: _containers.RepeatedCompositeFieldContainer[SamplingParams]
    sampling: Sampling
    def __init__(self, id: _Optional[bytes] = ..., picks: _Optional[_Iterable[_Union[SamplingParams, _Mapping]]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ...) -> None: ...

class OpenRoute(_message.Message):
    __slots__ = ("id", "span", "sessions", "next", "copies", "is_last", "samples", "weights")
    ID_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    span: Span
    sessions: bytes
    next: Hop
    copies: bool
    is_last: bool
    samples: bool
    weights: int
    def __init__(self, id: _Optional[bytes] = ..., span: _Optional[_Union[Span, _Mapping]] = ..., sessions: _Optional[bytes] = ..., next: _Optional[_Union[Hop, _Mapping]] = ..., copies: bool = ..., is_last: bool = ..., samples: bool = ..., weights: _Optional[int] = ...) -> None: ...

class Round(_message.Message):
    __slots__ = ("id", "number", "entries", "max_position", "sampling", "samples", "seconds", "tokens")
    ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    MAX_POSITION_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    number: int
    entries: bytes
    max_position: int
    sampling: Sampling
    samples: Samples
    seconds: float
    tokens: bytes
    def __init__(self, id: _Optional[bytes] = ..., number: _Optional[int] = ..., entries: _Optional[bytes] = ..., max_position: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., samples: _Optional[_Union[Samples, _Mapping]] = ..., seconds: _Optional[float] = ..., tokens: _Optional[bytes] = ...) -> None: ...

class FindRound(_message.Message):
    __slots__ = ("id", "number", "has_arrived", "is_queued")
    ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    HAS_ARRIVED_FIELD_NUMBER: _ClassVar[int]
    IS_QUEUED_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    number: int
    has_arrived: bool
    is_queued: bool
    def __init__(self, id: _Optional[bytes] = ..., number: _Optional[int] = ..., has_arrived: bool = ..., is_queued: bool = ...) -> None: ...

class MovePages(_message.Message):
    __slots__ = ("id", "to")
    ID_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    to: Hop
    def __init__(self, id: _Optional[bytes] = ..., to: _Optional[_Union[Hop, _Mapping]] = ...) -> None: ...

class Pages(_message.Message):
    __slots__ = ("id", "first", "total", "digests", "scope")
    ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    first: int
    total: int
    digests: bytes
    scope: bytes
    def __init__(self, id: _Optional[bytes] = ..., first: _Optional[int] = ..., total: _Optional[int] = ..., digests: _Optional[bytes] = ..., scope: _Optional[bytes] = ...) -> None: ...

class Close(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    def __init__(self, id: _Optional[bytes] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("id", "number", "is_kept", "was_pushed", "others", "choices", "samples")
    ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    IS_KEPT_FIELD_NUMBER: _ClassVar[int]
    WAS_PUSHED_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    number: int
    is_kept: bool
    was_pushed: bool
    others: int
    choices: _containers.RepeatedCompositeFieldContainer[SampledToken]
    samples: Samples
    def __init__(self, id: _Optional[bytes] = ..., number: _Optional[int] = ..., is_kept: bool = ..., was_pushed: bool = ..., others: _Optional[int] = ..., choices: _Optional[_Iterable[_Union[SampledToken, _Mapping]]] = ..., samples: _Optional[_Union[Samples, _Mapping]] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("id", "number", "cause", "text")
    class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FAILED: _ClassVar[Refusal.Cause]
        INVALID: _ClassVar[Refusal.Cause]
        UNKNOWN: _ClassVar[Refusal.Cause]
        NOT_HELD: _ClassVar[Refusal.Cause]
        FULL: _ClassVar[Refusal.Cause]
        TOO_LARGE: _ClassVar[Refusal.Cause]
    FAILED: Refusal.Cause
    INVALID: Refusal.Cause
    UNKNOWN: Refusal.Cause
    NOT_HELD: Refusal.Cause
    FULL: Refusal.Cause
    TOO_LARGE: Refusal.Cause
    ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    number: int
    cause: Refusal.Cause
    text: str
    def __init__(self, id: _Optional[bytes] = ..., number: _Optional[int] = ..., cause: _Optional[_Union[Refusal.Cause, str]] = ..., text: _Optional[str] = ...) -> None: ...

class Ping(_message.Message):
    __slots__ = ("number", "id")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    number: int
    id: bytes
    def __init__(self, number: _Optional[int] = ..., id: _Optional[bytes] = ...) -> None: ...

class Pong(_message.Message):
    __slots__ = ("number", "busy_seconds", "run", "stream")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    number: int
    busy_seconds: float
    run: str
    stream: bytes
    def __init__(self, number: _Optional[int] = ..., busy_seconds: _Optional[float] = ..., run: _Optional[str] = ..., stream: _Optional[bytes] = ...) -> None: ...
