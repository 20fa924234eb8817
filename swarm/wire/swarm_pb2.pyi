from swarm.wire import access_pb2 as _access_pb2
from swarm.wire import api_pb2 as _api_pb2
from swarm.wire import serving_pb2 as _serving_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LinkRequest(_message.Message):
    __slots__ = ("kind", "secret", "stream")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    kind: str
    secret: bytes
    stream: bytes
    def __init__(self, kind: _Optional[str] = ..., secret: _Optional[bytes] = ..., stream: _Optional[bytes] = ...) -> None: ...

class LinkOffer(_message.Message):
    __slots__ = ("port", "certificate", "card")
    PORT_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    CARD_FIELD_NUMBER: _ClassVar[int]
    port: int
    certificate: bytes
    card: str
    def __init__(self, port: _Optional[int] = ..., certificate: _Optional[bytes] = ..., card: _Optional[str] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Capabilities(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class RunSpec(_message.Message):
    __slots__ = ("run", "settings", "config", "served", "origin", "capabilities", "loss_digest", "colocated")
    RUN_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    SERVED_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    LOSS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    COLOCATED_FIELD_NUMBER: _ClassVar[int]
    run: str
    settings: str
    config: str
    served: _serving_pb2.ServedModel
    origin: ModelSource
    capabilities: _containers.RepeatedScalarFieldContainer[str]
    loss_digest: str
    colocated: _serving_pb2.ServedModel
    def __init__(self, run: _Optional[str] = ..., settings: _Optional[str] = ..., config: _Optional[str] = ..., served: _Optional[_Union[_serving_pb2.ServedModel, _Mapping]] = ..., origin: _Optional[_Union[ModelSource, _Mapping]] = ..., capabilities: _Optional[_Iterable[str]] = ..., loss_digest: _Optional[str] = ..., colocated: _Optional[_Union[_serving_pb2.ServedModel, _Mapping]] = ...) -> None: ...

class ModelSource(_message.Message):
    __slots__ = ("id", "hub", "revision", "url")
    ID_FIELD_NUMBER: _ClassVar[int]
    HUB_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    id: str
    hub: str
    revision: str
    url: str
    def __init__(self, id: _Optional[str] = ..., hub: _Optional[str] = ..., revision: _Optional[str] = ..., url: _Optional[str] = ...) -> None: ...

class FileRequest(_message.Message):
    __slots__ = ("file", "start", "length", "as_digest", "origin")
    FILE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    AS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    file: str
    start: int
    length: int
    as_digest: bool
    origin: str
    def __init__(self, file: _Optional[str] = ..., start: _Optional[int] = ..., length: _Optional[int] = ..., as_digest: bool = ..., origin: _Optional[str] = ...) -> None: ...

class FileBytes(_message.Message):
    __slots__ = ("size", "data")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    size: int
    data: bytes
    def __init__(self, size: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Upload(_message.Message):
    __slots__ = ("save", "part", "data", "is_last")
    SAVE_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    save: int
    part: str
    data: bytes
    is_last: bool
    def __init__(self, save: _Optional[int] = ..., part: _Optional[str] = ..., data: _Optional[bytes] = ..., is_last: bool = ...) -> None: ...

class WorkerInfo(_message.Message):
    __slots__ = ("machine", "state", "blocks", "load", "is_prefill")
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    IS_PREFILL_FIELD_NUMBER: _ClassVar[int]
    machine: Machine
    state: str
    blocks: _containers.RepeatedCompositeFieldContainer[_serving_pb2.Span]
    load: _serving_pb2.Occupancy
    is_prefill: bool
    def __init__(self, machine: _Optional[_Union[Machine, _Mapping]] = ..., state: _Optional[str] = ..., blocks: _Optional[_Iterable[_Union[_serving_pb2.Span, _Mapping]]] = ..., load: _Optional[_Union[_serving_pb2.Occupancy, _Mapping]] = ..., is_prefill: bool = ...) -> None: ...

class ClusterMap(_message.Message):
    __slots__ = ("members", "blocks", "banned", "step", "steps", "loss", "run", "risks")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BANNED_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    RISKS_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[WorkerInfo]
    blocks: int
    banned: _containers.RepeatedScalarFieldContainer[str]
    step: int
    steps: int
    loss: float
    run: str
    risks: _containers.RepeatedCompositeFieldContainer[StageRisk]
    def __init__(self, members: _Optional[_Iterable[_Union[WorkerInfo, _Mapping]]] = ..., blocks: _Optional[int] = ..., banned: _Optional[_Iterable[str]] = ..., step: _Optional[int] = ..., steps: _Optional[int] = ..., loss: _Optional[float] = ..., run: _Optional[str] = ..., risks: _Optional[_Iterable[_Union[StageRisk, _Mapping]]] = ...) -> None: ...

class StageRisk(_message.Message):
    __slots__ = ("blocks", "fallback", "steps")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    blocks: _serving_pb2.Span
    fallback: str
    steps: int
    def __init__(self, blocks: _Optional[_Union[_serving_pb2.Span, _Mapping]] = ..., fallback: _Optional[str] = ..., steps: _Optional[int] = ...) -> None: ...

class Partition(_message.Message):
    __slots__ = ("bounds", "tied", "precision", "shards", "offload", "recompute", "is_packed", "microbatch_size", "casts_each_use", "in_backward", "is_interleaved")
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    TIED_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    OFFLOAD_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_FIELD_NUMBER: _ClassVar[int]
    IS_PACKED_FIELD_NUMBER: _ClassVar[int]
    MICROBATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    CASTS_EACH_USE_FIELD_NUMBER: _ClassVar[int]
    IN_BACKWARD_FIELD_NUMBER: _ClassVar[int]
    IS_INTERLEAVED_FIELD_NUMBER: _ClassVar[int]
    bounds: _containers.RepeatedScalarFieldContainer[int]
    tied: bool
    precision: str
    shards: _containers.RepeatedScalarFieldContainer[int]
    offload: str
    recompute: bool
    is_packed: bool
    microbatch_size: int
    casts_each_use: bool
    in_backward: bool
    is_interleaved: bool
    def __init__(self, bounds: _Optional[_Iterable[int]] = ..., tied: bool = ..., precision: _Optional[str] = ..., shards: _Optional[_Iterable[int]] = ..., offload: _Optional[str] = ..., recompute: bool = ..., is_packed: bool = ..., microbatch_size: _Optional[int] = ..., casts_each_use: bool = ..., in_backward: bool = ..., is_interleaved: bool = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("step", "updates", "loss_scale", "clean_steps", "cursor", "has_diverged", "plateau")
    STEP_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    LOSS_SCALE_FIELD_NUMBER: _ClassVar[int]
    CLEAN_STEPS_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    HAS_DIVERGED_FIELD_NUMBER: _ClassVar[int]
    PLATEAU_FIELD_NUMBER: _ClassVar[int]
    step: int
    updates: int
    loss_scale: float
    clean_steps: int
    cursor: str
    has_diverged: bool
    plateau: Plateau
    def __init__(self, step: _Optional[int] = ..., updates: _Optional[int] = ..., loss_scale: _Optional[float] = ..., clean_steps: _Optional[int] = ..., cursor: _Optional[str] = ..., has_diverged: bool = ..., plateau: _Optional[_Union[Plateau, _Mapping]] = ...) -> None: ...

class Plateau(_message.Message):
    __slots__ = ("step", "loss", "evaluations", "fingerprint")
    STEP_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    EVALUATIONS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    step: int
    loss: float
    evaluations: int
    fingerprint: str
    def __init__(self, step: _Optional[int] = ..., loss: _Optional[float] = ..., evaluations: _Optional[int] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("commit", "base", "progress", "skip", "lr", "gradient_scale", "kind", "copies", "origin", "exchange", "merges")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STEP: _ClassVar[Update.Kind]
        LOCAL: _ClassVar[Update.Kind]
        AVERAGE: _ClassVar[Update.Kind]
        OUTER: _ClassVar[Update.Kind]
    STEP: Update.Kind
    LOCAL: Update.Kind
    AVERAGE: Update.Kind
    OUTER: Update.Kind
    class CopiesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Update.Copy
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Update.Copy, _Mapping]] = ...) -> None: ...
    class MergesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Merge
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Merge, _Mapping]] = ...) -> None: ...
    class Copy(_message.Message):
        __slots__ = ("gradient_scale", "targets", "missed")
        class TargetsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: int
            value: int
            def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
        class MissedEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: int
            value: int
            def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
        GRADIENT_SCALE_FIELD_NUMBER: _ClassVar[int]
        TARGETS_FIELD_NUMBER: _ClassVar[int]
        MISSED_FIELD_NUMBER: _ClassVar[int]
        gradient_scale: float
        targets: _containers.ScalarMap[int, int]
        missed: _containers.ScalarMap[int, int]
        def __init__(self, gradient_scale: _Optional[float] = ..., targets: _Optional[_Mapping[int, int]] = ..., missed: _Optional[_Mapping[int, int]] = ...) -> None: ...
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    SKIP_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_SCALE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    MERGES_FIELD_NUMBER: _ClassVar[int]
    commit: int
    base: int
    progress: Progress
    skip: bool
    lr: float
    gradient_scale: float
    kind: Update.Kind
    copies: _containers.MessageMap[str, Update.Copy]
    origin: int
    exchange: int
    merges: _containers.MessageMap[int, Merge]
    def __init__(self, commit: _Optional[int] = ..., base: _Optional[int] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., skip: bool = ..., lr: _Optional[float] = ..., gradient_scale: _Optional[float] = ..., kind: _Optional[_Union[Update.Kind, str]] = ..., copies: _Optional[_Mapping[str, Update.Copy]] = ..., origin: _Optional[int] = ..., exchange: _Optional[int] = ..., merges: _Optional[_Mapping[int, Merge]] = ...) -> None: ...

class Merge(_message.Message):
    __slots__ = ("terms",)
    class Term(_message.Message):
        __slots__ = ("sender", "share", "scale")
        SENDER_FIELD_NUMBER: _ClassVar[int]
        SHARE_FIELD_NUMBER: _ClassVar[int]
        SCALE_FIELD_NUMBER: _ClassVar[int]
        sender: str
        share: float
        scale: float
        def __init__(self, sender: _Optional[str] = ..., share: _Optional[float] = ..., scale: _Optional[float] = ...) -> None: ...
    TERMS_FIELD_NUMBER: _ClassVar[int]
    terms: _containers.RepeatedCompositeFieldContainer[Merge.Term]
    def __init__(self, terms: _Optional[_Iterable[_Union[Merge.Term, _Mapping]]] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("part", "size", "sha256")
    PART_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    part: str
    size: int
    sha256: str
    def __init__(self, part: _Optional[str] = ..., size: _Optional[int] = ..., sha256: _Optional[str] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("welcome", "load", "hold", "forward", "release", "reduce", "update", "save", "receive_state", "send_state", "end_transfer", "leave", "bans", "span", "prepare_update", "send_copies", "receive_copies", "keep_copies", "probe_link", "exchange")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    FORWARD_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    REDUCE_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    RECEIVE_STATE_FIELD_NUMBER: _ClassVar[int]
    SEND_STATE_FIELD_NUMBER: _ClassVar[int]
    END_TRANSFER_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    BANS_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    PREPARE_UPDATE_FIELD_NUMBER: _ClassVar[int]
    SEND_COPIES_FIELD_NUMBER: _ClassVar[int]
    RECEIVE_COPIES_FIELD_NUMBER: _ClassVar[int]
    KEEP_COPIES_FIELD_NUMBER: _ClassVar[int]
    PROBE_LINK_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    load: Load
    hold: Hold
    forward: Forward
    release: Release
    reduce: Reduce
    update: Update
    save: Save
    receive_state: ReceiveState
    send_state: SendState
    end_transfer: EndTransfer
    leave: Leave
    bans: _access_pb2.Bans
    span: _serving_pb2.Span
    prepare_update: PrepareUpdate
    send_copies: SendCopies
    receive_copies: ReceiveCopies
    keep_copies: KeepCopies
    probe_link: ProbeLink
    exchange: Exchange
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., hold: _Optional[_Union[Hold, _Mapping]] = ..., forward: _Optional[_Union[Forward, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., reduce: _Optional[_Union[Reduce, _Mapping]] = ..., update: _Optional[_Union[Update, _Mapping]] = ..., save: _Optional[_Union[Save, _Mapping]] = ..., receive_state: _Optional[_Union[ReceiveState, _Mapping]] = ..., send_state: _Optional[_Union[SendState, _Mapping]] = ..., end_transfer: _Optional[_Union[EndTransfer, _Mapping]] = ..., leave: _Optional[_Union[Leave, _Mapping]] = ..., bans: _Optional[_Union[_access_pb2.Bans, _Mapping]] = ..., span: _Optional[_Union[_serving_pb2.Span, _Mapping]] = ..., prepare_update: _Optional[_Union[PrepareUpdate, _Mapping]] = ..., send_copies: _Optional[_Union[SendCopies, _Mapping]] = ..., receive_copies: _Optional[_Union[ReceiveCopies, _Mapping]] = ..., keep_copies: _Optional[_Union[KeepCopies, _Mapping]] = ..., probe_link: _Optional[_Union[ProbeLink, _Mapping]] = ..., exchange: _Optional[_Union[Exchange, _Mapping]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("generation",)
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    generation: int
    def __init__(self, generation: _Optional[int] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("partition", "stages", "state", "checkpoint", "shards", "shard_masks", "reuses_weights")
    class ShardMasksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    SHARD_MASKS_FIELD_NUMBER: _ClassVar[int]
    REUSES_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    partition: Partition
    stages: _containers.RepeatedScalarFieldContainer[int]
    state: Update
    checkpoint: str
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    shard_masks: _containers.ScalarMap[int, bytes]
    reuses_weights: bool
    def __init__(self, partition: _Optional[_Union[Partition, _Mapping]] = ..., stages: _Optional[_Iterable[int]] = ..., state: _Optional[_Union[Update, _Mapping]] = ..., checkpoint: _Optional[str] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., shard_masks: _Optional[_Mapping[int, bytes]] = ..., reuses_weights: bool = ...) -> None: ...

class Hold(_message.Message):
    __slots__ = ("stages", "accumulator", "state")
    STAGES_FIELD_NUMBER: _ClassVar[int]
    ACCUMULATOR_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    stages: _containers.RepeatedScalarFieldContainer[int]
    accumulator: int
    state: Update
    def __init__(self, stages: _Optional[_Iterable[int]] = ..., accumulator: _Optional[int] = ..., state: _Optional[_Union[Update, _Mapping]] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("microbatch", "stage", "route")
    MICROBATCH_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    microbatch: int
    stage: int
    route: int
    def __init__(self, microbatch: _Optional[int] = ..., stage: _Optional[int] = ..., route: _Optional[int] = ...) -> None: ...

class ReducePlan(_message.Message):
    __slots__ = ("group", "buckets", "members", "owners", "owed", "shares", "secondaries", "moving")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    OWNERS_FIELD_NUMBER: _ClassVar[int]
    OWED_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    SECONDARIES_FIELD_NUMBER: _ClassVar[int]
    MOVING_FIELD_NUMBER: _ClassVar[int]
    group: int
    buckets: int
    members: _containers.RepeatedCompositeFieldContainer[_access_pb2.Peer]
    owners: _containers.RepeatedScalarFieldContainer[int]
    owed: _containers.RepeatedScalarFieldContainer[int]
    shares: _containers.RepeatedScalarFieldContainer[float]
    secondaries: _containers.RepeatedScalarFieldContainer[int]
    moving: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, group: _Optional[int] = ..., buckets: _Optional[int] = ..., members: _Optional[_Iterable[_Union[_access_pb2.Peer, _Mapping]]] = ..., owners: _Optional[_Iterable[int]] = ..., owed: _Optional[_Iterable[int]] = ..., shares: _Optional[_Iterable[float]] = ..., secondaries: _Optional[_Iterable[int]] = ..., moving: _Optional[_Iterable[int]] = ...) -> None: ...

class Reduce(_message.Message):
    __slots__ = ("attempt", "plans", "resync", "is_traced", "exchange")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    PLANS_FIELD_NUMBER: _ClassVar[int]
    RESYNC_FIELD_NUMBER: _ClassVar[int]
    IS_TRACED_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    plans: _containers.RepeatedCompositeFieldContainer[ReducePlan]
    resync: bool
    is_traced: bool
    exchange: int
    def __init__(self, attempt: _Optional[int] = ..., plans: _Optional[_Iterable[_Union[ReducePlan, _Mapping]]] = ..., resync: bool = ..., is_traced: bool = ..., exchange: _Optional[int] = ...) -> None: ...

class Exchange(_message.Message):
    __slots__ = ("exchange", "fragment", "fragments", "plans", "is_checked")
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    FRAGMENT_FIELD_NUMBER: _ClassVar[int]
    FRAGMENTS_FIELD_NUMBER: _ClassVar[int]
    PLANS_FIELD_NUMBER: _ClassVar[int]
    IS_CHECKED_FIELD_NUMBER: _ClassVar[int]
    exchange: int
    fragment: int
    fragments: int
    plans: _containers.RepeatedCompositeFieldContainer[ReducePlan]
    is_checked: bool
    def __init__(self, exchange: _Optional[int] = ..., fragment: _Optional[int] = ..., fragments: _Optional[int] = ..., plans: _Optional[_Iterable[_Union[ReducePlan, _Mapping]]] = ..., is_checked: bool = ...) -> None: ...

class PrepareUpdate(_message.Message):
    __slots__ = ("update",)
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    update: Update
    def __init__(self, update: _Optional[_Union[Update, _Mapping]] = ...) -> None: ...

class Save(_message.Message):
    __slots__ = ("save", "step", "parts", "shard_masks")
    class ShardMasksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    SAVE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    SHARD_MASKS_FIELD_NUMBER: _ClassVar[int]
    save: int
    step: int
    parts: _containers.RepeatedScalarFieldContainer[str]
    shard_masks: _containers.ScalarMap[int, bytes]
    def __init__(self, save: _Optional[int] = ..., step: _Optional[int] = ..., parts: _Optional[_Iterable[str]] = ..., shard_masks: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class ReceiveState(_message.Message):
    __slots__ = ("transfer", "partition", "plans", "commit", "seed")
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    PLANS_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    transfer: int
    partition: Partition
    plans: _containers.RepeatedCompositeFieldContainer[ReducePlan]
    commit: int
    seed: int
    def __init__(self, transfer: _Optional[int] = ..., partition: _Optional[_Union[Partition, _Mapping]] = ..., plans: _Optional[_Iterable[_Union[ReducePlan, _Mapping]]] = ..., commit: _Optional[int] = ..., seed: _Optional[int] = ...) -> None: ...

class SendState(_message.Message):
    __slots__ = ("transfer", "joiner", "plans", "seed")
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    JOINER_FIELD_NUMBER: _ClassVar[int]
    PLANS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    transfer: int
    joiner: _access_pb2.Peer
    plans: _containers.RepeatedCompositeFieldContainer[ReducePlan]
    seed: int
    def __init__(self, transfer: _Optional[int] = ..., joiner: _Optional[_Union[_access_pb2.Peer, _Mapping]] = ..., plans: _Optional[_Iterable[_Union[ReducePlan, _Mapping]]] = ..., seed: _Optional[int] = ...) -> None: ...

class EndTransfer(_message.Message):
    __slots__ = ("transfer",)
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    transfer: int
    def __init__(self, transfer: _Optional[int] = ...) -> None: ...

class SendCopies(_message.Message):
    __slots__ = ("transfer", "version", "orders", "piece_size", "window")
    class Order(_message.Message):
        __slots__ = ("receiver", "parts", "is_gradient", "is_from_copy", "buckets", "mask")
        RECEIVER_FIELD_NUMBER: _ClassVar[int]
        PARTS_FIELD_NUMBER: _ClassVar[int]
        IS_GRADIENT_FIELD_NUMBER: _ClassVar[int]
        IS_FROM_COPY_FIELD_NUMBER: _ClassVar[int]
        BUCKETS_FIELD_NUMBER: _ClassVar[int]
        MASK_FIELD_NUMBER: _ClassVar[int]
        receiver: _access_pb2.Peer
        parts: _containers.RepeatedScalarFieldContainer[str]
        is_gradient: bool
        is_from_copy: bool
        buckets: int
        mask: bytes
        def __init__(self, receiver: _Optional[_Union[_access_pb2.Peer, _Mapping]] = ..., parts: _Optional[_Iterable[str]] = ..., is_gradient: bool = ..., is_from_copy: bool = ..., buckets: _Optional[int] = ..., mask: _Optional[bytes] = ...) -> None: ...
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ORDERS_FIELD_NUMBER: _ClassVar[int]
    PIECE_SIZE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    transfer: int
    version: int
    orders: _containers.RepeatedCompositeFieldContainer[SendCopies.Order]
    piece_size: int
    window: int
    def __init__(self, transfer: _Optional[int] = ..., version: _Optional[int] = ..., orders: _Optional[_Iterable[_Union[SendCopies.Order, _Mapping]]] = ..., piece_size: _Optional[int] = ..., window: _Optional[int] = ...) -> None: ...

class ReceiveCopies(_message.Message):
    __slots__ = ("transfer", "state", "parts", "gradient_parts", "base", "senders", "is_on_disk")
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_PARTS_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    SENDERS_FIELD_NUMBER: _ClassVar[int]
    IS_ON_DISK_FIELD_NUMBER: _ClassVar[int]
    transfer: int
    state: Update
    parts: _containers.RepeatedScalarFieldContainer[str]
    gradient_parts: _containers.RepeatedScalarFieldContainer[str]
    base: int
    senders: _containers.RepeatedScalarFieldContainer[str]
    is_on_disk: bool
    def __init__(self, transfer: _Optional[int] = ..., state: _Optional[_Union[Update, _Mapping]] = ..., parts: _Optional[_Iterable[str]] = ..., gradient_parts: _Optional[_Iterable[str]] = ..., base: _Optional[int] = ..., senders: _Optional[_Iterable[str]] = ..., is_on_disk: bool = ...) -> None: ...

class KeepCopies(_message.Message):
    __slots__ = ("versions", "transfers")
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    versions: _containers.RepeatedScalarFieldContainer[int]
    transfers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, versions: _Optional[_Iterable[int]] = ..., transfers: _Optional[_Iterable[int]] = ...) -> None: ...

class ProbeLink(_message.Message):
    __slots__ = ("serial", "peer", "max_bytes", "is_responder")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    IS_RESPONDER_FIELD_NUMBER: _ClassVar[int]
    serial: int
    peer: _access_pb2.Peer
    max_bytes: int
    is_responder: bool
    def __init__(self, serial: _Optional[int] = ..., peer: _Optional[_Union[_access_pb2.Peer, _Mapping]] = ..., max_bytes: _Optional[int] = ..., is_responder: bool = ...) -> None: ...

class Leave(_message.Message):
    __slots__ = ("reason", "is_error")
    REASON_FIELD_NUMBER: _ClassVar[int]
    IS_ERROR_FIELD_NUMBER: _ClassVar[int]
    reason: str
    is_error: bool
    def __init__(self, reason: _Optional[str] = ..., is_error: bool = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("hello", "heartbeat", "loaded", "accumulated", "released", "reduced", "applied", "saved", "unreachable", "draining", "span_loaded", "state_sketches", "complaint", "error_log", "copies_taken", "copied", "link_ready", "link_measured", "earlier")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    ACCUMULATED_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    REDUCED_FIELD_NUMBER: _ClassVar[int]
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    SPAN_LOADED_FIELD_NUMBER: _ClassVar[int]
    STATE_SKETCHES_FIELD_NUMBER: _ClassVar[int]
    COMPLAINT_FIELD_NUMBER: _ClassVar[int]
    ERROR_LOG_FIELD_NUMBER: _ClassVar[int]
    COPIES_TAKEN_FIELD_NUMBER: _ClassVar[int]
    COPIED_FIELD_NUMBER: _ClassVar[int]
    LINK_READY_FIELD_NUMBER: _ClassVar[int]
    LINK_MEASURED_FIELD_NUMBER: _ClassVar[int]
    EARLIER_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    heartbeat: Heartbeat
    loaded: Loaded
    accumulated: Accumulated
    released: Released
    reduced: Reduced
    applied: Applied
    saved: Saved
    unreachable: Unreachable
    draining: Draining
    span_loaded: _serving_pb2.SpanLoaded
    state_sketches: StateSketches
    complaint: Complaint
    error_log: ErrorLog
    copies_taken: CopiesTaken
    copied: Copied
    link_ready: LinkReady
    link_measured: LinkMeasured
    earlier: _containers.RepeatedCompositeFieldContainer[Report]
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., loaded: _Optional[_Union[Loaded, _Mapping]] = ..., accumulated: _Optional[_Union[Accumulated, _Mapping]] = ..., released: _Optional[_Union[Released, _Mapping]] = ..., reduced: _Optional[_Union[Reduced, _Mapping]] = ..., applied: _Optional[_Union[Applied, _Mapping]] = ..., saved: _Optional[_Union[Saved, _Mapping]] = ..., unreachable: _Optional[_Union[Unreachable, _Mapping]] = ..., draining: _Optional[_Union[Draining, _Mapping]] = ..., span_loaded: _Optional[_Union[_serving_pb2.SpanLoaded, _Mapping]] = ..., state_sketches: _Optional[_Union[StateSketches, _Mapping]] = ..., complaint: _Optional[_Union[Complaint, _Mapping]] = ..., error_log: _Optional[_Union[ErrorLog, _Mapping]] = ..., copies_taken: _Optional[_Union[CopiesTaken, _Mapping]] = ..., copied: _Optional[_Union[Copied, _Mapping]] = ..., link_ready: _Optional[_Union[LinkReady, _Mapping]] = ..., link_measured: _Optional[_Union[LinkMeasured, _Mapping]] = ..., earlier: _Optional[_Iterable[_Union[Report, _Mapping]]] = ...) -> None: ...

class Profile(_message.Message):
    __slots__ = ("block_seconds", "head_seconds", "block_activation_bytes", "flops", "tokens", "forward_share", "fixed_share")
    BLOCK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HEAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_ACTIVATION_BYTES_FIELD_NUMBER: _ClassVar[int]
    FLOPS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    FORWARD_SHARE_FIELD_NUMBER: _ClassVar[int]
    FIXED_SHARE_FIELD_NUMBER: _ClassVar[int]
    block_seconds: _containers.RepeatedScalarFieldContainer[float]
    head_seconds: float
    block_activation_bytes: _containers.RepeatedScalarFieldContainer[int]
    flops: float
    tokens: int
    forward_share: float
    fixed_share: float
    def __init__(self, block_seconds: _Optional[_Iterable[float]] = ..., head_seconds: _Optional[float] = ..., block_activation_bytes: _Optional[_Iterable[int]] = ..., flops: _Optional[float] = ..., tokens: _Optional[int] = ..., forward_share: _Optional[float] = ..., fixed_share: _Optional[float] = ...) -> None: ...

class Degrees(_message.Message):
    __slots__ = ("tensor", "context", "expert", "fsdp", "zero")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    EXPERT_FIELD_NUMBER: _ClassVar[int]
    FSDP_FIELD_NUMBER: _ClassVar[int]
    ZERO_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    context: int
    expert: int
    fsdp: int
    zero: int
    def __init__(self, tensor: _Optional[int] = ..., context: _Optional[int] = ..., expert: _Optional[int] = ..., fsdp: _Optional[int] = ..., zero: _Optional[int] = ...) -> None: ...

class Machine(_message.Message):
    __slots__ = ("peer", "host", "pid", "device", "precision", "memory", "profile", "capacity", "is_volunteer", "invite", "round_trip", "byte_seconds", "node", "host_memory", "capabilities", "offload", "parallel")
    PEER_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    IS_VOLUNTEER_FIELD_NUMBER: _ClassVar[int]
    INVITE_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_FIELD_NUMBER: _ClassVar[int]
    BYTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    HOST_MEMORY_FIELD_NUMBER: _ClassVar[int]
    CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    OFFLOAD_FIELD_NUMBER: _ClassVar[int]
    PARALLEL_FIELD_NUMBER: _ClassVar[int]
    peer: _access_pb2.Peer
    host: str
    pid: int
    device: str
    precision: str
    memory: int
    profile: Profile
    capacity: int
    is_volunteer: bool
    invite: str
    round_trip: float
    byte_seconds: float
    node: str
    host_memory: int
    capabilities: _containers.RepeatedScalarFieldContainer[str]
    offload: str
    parallel: Degrees
    def __init__(self, peer: _Optional[_Union[_access_pb2.Peer, _Mapping]] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., device: _Optional[str] = ..., precision: _Optional[str] = ..., memory: _Optional[int] = ..., profile: _Optional[_Union[Profile, _Mapping]] = ..., capacity: _Optional[int] = ..., is_volunteer: bool = ..., invite: _Optional[str] = ..., round_trip: _Optional[float] = ..., byte_seconds: _Optional[float] = ..., node: _Optional[str] = ..., host_memory: _Optional[int] = ..., capabilities: _Optional[_Iterable[str]] = ..., offload: _Optional[str] = ..., parallel: _Optional[_Union[Degrees, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("machine", "generation", "partition", "stages", "state", "summed", "error", "damaged_shard", "span", "shard_masks", "next_shard_masks", "parts", "copies")
    class ShardMasksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    class NextShardMasksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    class Copies(_message.Message):
        __slots__ = ("state", "parts")
        STATE_FIELD_NUMBER: _ClassVar[int]
        PARTS_FIELD_NUMBER: _ClassVar[int]
        state: Update
        parts: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, state: _Optional[_Union[Update, _Mapping]] = ..., parts: _Optional[_Iterable[str]] = ...) -> None: ...
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SUMMED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_SHARD_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    SHARD_MASKS_FIELD_NUMBER: _ClassVar[int]
    NEXT_SHARD_MASKS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    machine: Machine
    generation: int
    partition: Partition
    stages: _containers.RepeatedScalarFieldContainer[int]
    state: Update
    summed: int
    error: str
    damaged_shard: str
    span: _serving_pb2.Span
    shard_masks: _containers.ScalarMap[int, bytes]
    next_shard_masks: _containers.ScalarMap[int, bytes]
    parts: _containers.RepeatedScalarFieldContainer[str]
    copies: _containers.RepeatedCompositeFieldContainer[Hello.Copies]
    def __init__(self, machine: _Optional[_Union[Machine, _Mapping]] = ..., generation: _Optional[int] = ..., partition: _Optional[_Union[Partition, _Mapping]] = ..., stages: _Optional[_Iterable[int]] = ..., state: _Optional[_Union[Update, _Mapping]] = ..., summed: _Optional[int] = ..., error: _Optional[str] = ..., damaged_shard: _Optional[str] = ..., span: _Optional[_Union[_serving_pb2.Span, _Mapping]] = ..., shard_masks: _Optional[_Mapping[int, bytes]] = ..., next_shard_masks: _Optional[_Mapping[int, bytes]] = ..., parts: _Optional[_Iterable[str]] = ..., copies: _Optional[_Iterable[_Union[Hello.Copies, _Mapping]]] = ...) -> None: ...

class CopiesTaken(_message.Message):
    __slots__ = ("transfer", "seconds")
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    transfer: int
    seconds: float
    def __init__(self, transfer: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class Copied(_message.Message):
    __slots__ = ("transfer", "error")
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    transfer: int
    error: str
    def __init__(self, transfer: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("activity", "busy_seconds", "load", "tokens", "worked_seconds", "memory_used", "saved_chunks")
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    WORKED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_FIELD_NUMBER: _ClassVar[int]
    SAVED_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    activity: int
    busy_seconds: float
    load: _serving_pb2.Occupancy
    tokens: int
    worked_seconds: float
    memory_used: int
    saved_chunks: int
    def __init__(self, activity: _Optional[int] = ..., busy_seconds: _Optional[float] = ..., load: _Optional[_Union[_serving_pb2.Occupancy, _Mapping]] = ..., tokens: _Optional[int] = ..., worked_seconds: _Optional[float] = ..., memory_used: _Optional[int] = ..., saved_chunks: _Optional[int] = ...) -> None: ...

class Loaded(_message.Message):
    __slots__ = ("commit", "transfer")
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    commit: int
    transfer: int
    def __init__(self, commit: _Optional[int] = ..., transfer: _Optional[int] = ...) -> None: ...

class Trace(_message.Message):
    __slots__ = ("input", "output", "output_gradient", "input_gradient", "weights")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    INPUT_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    input: _containers.RepeatedScalarFieldContainer[float]
    output: _containers.RepeatedScalarFieldContainer[float]
    output_gradient: _containers.RepeatedScalarFieldContainer[float]
    input_gradient: _containers.RepeatedScalarFieldContainer[float]
    weights: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, input: _Optional[_Iterable[float]] = ..., output: _Optional[_Iterable[float]] = ..., output_gradient: _Optional[_Iterable[float]] = ..., input_gradient: _Optional[_Iterable[float]] = ..., weights: _Optional[_Iterable[float]] = ...) -> None: ...

class Accumulated(_message.Message):
    __slots__ = ("microbatch", "stage", "route", "loss", "seconds", "trace", "scalars", "log_probs")
    MICROBATCH_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    SCALARS_FIELD_NUMBER: _ClassVar[int]
    LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    microbatch: int
    stage: int
    route: int
    loss: float
    seconds: float
    trace: Trace
    scalars: _containers.RepeatedCompositeFieldContainer[Scalar]
    log_probs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, microbatch: _Optional[int] = ..., stage: _Optional[int] = ..., route: _Optional[int] = ..., loss: _Optional[float] = ..., seconds: _Optional[float] = ..., trace: _Optional[_Union[Trace, _Mapping]] = ..., scalars: _Optional[_Iterable[_Union[Scalar, _Mapping]]] = ..., log_probs: _Optional[_Iterable[float]] = ...) -> None: ...

class Scalar(_message.Message):
    __slots__ = ("name", "totals", "divisor", "is_vector")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    DIVISOR_FIELD_NUMBER: _ClassVar[int]
    IS_VECTOR_FIELD_NUMBER: _ClassVar[int]
    name: str
    totals: _containers.RepeatedScalarFieldContainer[float]
    divisor: float
    is_vector: bool
    def __init__(self, name: _Optional[str] = ..., totals: _Optional[_Iterable[float]] = ..., divisor: _Optional[float] = ..., is_vector: bool = ...) -> None: ...

class Released(_message.Message):
    __slots__ = ("microbatch", "stage", "route")
    MICROBATCH_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    microbatch: int
    stage: int
    route: int
    def __init__(self, microbatch: _Optional[int] = ..., stage: _Optional[int] = ..., route: _Optional[int] = ...) -> None: ...

class ReduceSketch(_message.Message):
    __slots__ = ("group", "sender", "contribution", "sum", "squared_norm")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    SQUARED_NORM_FIELD_NUMBER: _ClassVar[int]
    group: int
    sender: str
    contribution: _containers.RepeatedScalarFieldContainer[float]
    sum: _containers.RepeatedScalarFieldContainer[float]
    squared_norm: float
    def __init__(self, group: _Optional[int] = ..., sender: _Optional[str] = ..., contribution: _Optional[_Iterable[float]] = ..., sum: _Optional[_Iterable[float]] = ..., squared_norm: _Optional[float] = ...) -> None: ...

class DonorSketch(_message.Message):
    __slots__ = ("group", "donor", "sketch")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    DONOR_FIELD_NUMBER: _ClassVar[int]
    SKETCH_FIELD_NUMBER: _ClassVar[int]
    group: int
    donor: int
    sketch: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, group: _Optional[int] = ..., donor: _Optional[int] = ..., sketch: _Optional[_Iterable[float]] = ...) -> None: ...

class StateSketches(_message.Message):
    __slots__ = ("transfer", "commit", "shares")
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    transfer: int
    commit: int
    shares: _containers.RepeatedCompositeFieldContainer[DonorSketch]
    def __init__(self, transfer: _Optional[int] = ..., commit: _Optional[int] = ..., shares: _Optional[_Iterable[_Union[DonorSketch, _Mapping]]] = ...) -> None: ...

class Complaint(_message.Message):
    __slots__ = ("worker", "what")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    WHAT_FIELD_NUMBER: _ClassVar[int]
    worker: str
    what: str
    def __init__(self, worker: _Optional[str] = ..., what: _Optional[str] = ...) -> None: ...

class Reduced(_message.Message):
    __slots__ = ("attempt", "squared_norm", "receipts", "is_prepare", "update_receipts")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SQUARED_NORM_FIELD_NUMBER: _ClassVar[int]
    RECEIPTS_FIELD_NUMBER: _ClassVar[int]
    IS_PREPARE_FIELD_NUMBER: _ClassVar[int]
    UPDATE_RECEIPTS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    squared_norm: float
    receipts: _containers.RepeatedCompositeFieldContainer[ReduceSketch]
    is_prepare: bool
    update_receipts: _containers.RepeatedCompositeFieldContainer[UpdateReceipt]
    def __init__(self, attempt: _Optional[int] = ..., squared_norm: _Optional[float] = ..., receipts: _Optional[_Iterable[_Union[ReduceSketch, _Mapping]]] = ..., is_prepare: bool = ..., update_receipts: _Optional[_Iterable[_Union[UpdateReceipt, _Mapping]]] = ...) -> None: ...

class UpdateReceipt(_message.Message):
    __slots__ = ("group", "sender", "sha256", "norm", "cosine")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    COSINE_FIELD_NUMBER: _ClassVar[int]
    group: int
    sender: str
    sha256: bytes
    norm: float
    cosine: float
    def __init__(self, group: _Optional[int] = ..., sender: _Optional[str] = ..., sha256: _Optional[bytes] = ..., norm: _Optional[float] = ..., cosine: _Optional[float] = ...) -> None: ...

class Applied(_message.Message):
    __slots__ = ("commit",)
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    commit: int
    def __init__(self, commit: _Optional[int] = ...) -> None: ...

class Saved(_message.Message):
    __slots__ = ("save", "shards", "error")
    SAVE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    save: int
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    error: str
    def __init__(self, save: _Optional[int] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., error: _Optional[str] = ...) -> None: ...

class Unreachable(_message.Message):
    __slots__ = ("worker",)
    WORKER_FIELD_NUMBER: _ClassVar[int]
    worker: str
    def __init__(self, worker: _Optional[str] = ...) -> None: ...

class Draining(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LinkReady(_message.Message):
    __slots__ = ("serial",)
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    serial: int
    def __init__(self, serial: _Optional[int] = ...) -> None: ...

class LinkMeasured(_message.Message):
    __slots__ = ("serial", "transport", "round_trip", "size", "seconds")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    serial: int
    transport: str
    round_trip: float
    size: int
    seconds: float
    def __init__(self, serial: _Optional[int] = ..., transport: _Optional[str] = ..., round_trip: _Optional[float] = ..., size: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class ErrorLog(_message.Message):
    __slots__ = ("entry",)
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    entry: str
    def __init__(self, entry: _Optional[str] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("header", "data", "bundle")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    header: PeerMessage
    data: bytes
    bundle: _containers.RepeatedCompositeFieldContainer[Frame]
    def __init__(self, header: _Optional[_Union[PeerMessage, _Mapping]] = ..., data: _Optional[bytes] = ..., bundle: _Optional[_Iterable[_Union[Frame, _Mapping]]] = ...) -> None: ...

class TensorType(_message.Message):
    __slots__ = ("dtype", "shape", "is_int8", "is_int4", "is_on_device")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    IS_INT8_FIELD_NUMBER: _ClassVar[int]
    IS_INT4_FIELD_NUMBER: _ClassVar[int]
    IS_ON_DEVICE_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    is_int8: bool
    is_int4: bool
    is_on_device: bool
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., is_int8: bool = ..., is_int4: bool = ..., is_on_device: bool = ...) -> None: ...

class PeerMessage(_message.Message):
    __slots__ = ("forward", "backward", "contribution", "sum", "state_bucket", "update_bucket", "open", "step", "uncached_pass", "gradient", "close", "output", "refusal", "ping", "pong", "sample", "weights", "piece", "piece_received", "open_route", "round", "find_round", "move_pages", "pages", "probe", "sparse_update", "tensors")
    FORWARD_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    STATE_BUCKET_FIELD_NUMBER: _ClassVar[int]
    UPDATE_BUCKET_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    UNCACHED_PASS_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    PONG_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    PIECE_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    OPEN_ROUTE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    FIND_ROUND_FIELD_NUMBER: _ClassVar[int]
    MOVE_PAGES_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    SPARSE_UPDATE_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    forward: Forward
    backward: Backward
    contribution: Contribution
    sum: Sum
    state_bucket: StateBucket
    update_bucket: UpdateBucket
    open: _serving_pb2.OpenSession
    step: _serving_pb2.SessionStep
    uncached_pass: _serving_pb2.UncachedPass
    gradient: _serving_pb2.Gradient
    close: _serving_pb2.Close
    output: _serving_pb2.Output
    refusal: _serving_pb2.Refusal
    ping: _serving_pb2.Ping
    pong: _serving_pb2.Pong
    sample: _serving_pb2.Sample
    weights: Weights
    piece: Piece
    piece_received: PieceReceived
    open_route: _serving_pb2.OpenRoute
    round: _serving_pb2.Round
    find_round: _serving_pb2.FindRound
    move_pages: _serving_pb2.MovePages
    pages: _serving_pb2.Pages
    probe: Probe
    sparse_update: SparseUpdate
    tensors: _containers.RepeatedCompositeFieldContainer[TensorType]
    def __init__(self, forward: _Optional[_Union[Forward, _Mapping]] = ..., backward: _Optional[_Union[Backward, _Mapping]] = ..., contribution: _Optional[_Union[Contribution, _Mapping]] = ..., sum: _Optional[_Union[Sum, _Mapping]] = ..., state_bucket: _Optional[_Union[StateBucket, _Mapping]] = ..., update_bucket: _Optional[_Union[UpdateBucket, _Mapping]] = ..., open: _Optional[_Union[_serving_pb2.OpenSession, _Mapping]] = ..., step: _Optional[_Union[_serving_pb2.SessionStep, _Mapping]] = ..., uncached_pass: _Optional[_Union[_serving_pb2.UncachedPass, _Mapping]] = ..., gradient: _Optional[_Union[_serving_pb2.Gradient, _Mapping]] = ..., close: _Optional[_Union[_serving_pb2.Close, _Mapping]] = ..., output: _Optional[_Union[_serving_pb2.Output, _Mapping]] = ..., refusal: _Optional[_Union[_serving_pb2.Refusal, _Mapping]] = ..., ping: _Optional[_Union[_serving_pb2.Ping, _Mapping]] = ..., pong: _Optional[_Union[_serving_pb2.Pong, _Mapping]] = ..., sample: _Optional[_Union[_serving_pb2.Sample, _Mapping]] = ..., weights: _Optional[_Union[Weights, _Mapping]] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ..., piece_received: _Optional[_Union[PieceReceived, _Mapping]] = ..., open_route: _Optional[_Union[_serving_pb2.OpenRoute, _Mapping]] = ..., round: _Optional[_Union[_serving_pb2.Round, _Mapping]] = ..., find_round: _Optional[_Union[_serving_pb2.FindRound, _Mapping]] = ..., move_pages: _Optional[_Union[_serving_pb2.MovePages, _Mapping]] = ..., pages: _Optional[_Union[_serving_pb2.Pages, _Mapping]] = ..., probe: _Optional[_Union[Probe, _Mapping]] = ..., sparse_update: _Optional[_Union[SparseUpdate, _Mapping]] = ..., tensors: _Optional[_Iterable[_Union[TensorType, _Mapping]]] = ...) -> None: ...

class StageOwner(_message.Message):
    __slots__ = ("peer", "accumulator")
    PEER_FIELD_NUMBER: _ClassVar[int]
    ACCUMULATOR_FIELD_NUMBER: _ClassVar[int]
    peer: _access_pb2.Peer
    accumulator: int
    def __init__(self, peer: _Optional[_Union[_access_pb2.Peer, _Mapping]] = ..., accumulator: _Optional[int] = ...) -> None: ...

class Tokens(_message.Message):
    __slots__ = ("rows", "ids", "labels", "lengths", "row_lengths", "per_target", "per_sequence", "per_step")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    ROW_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    PER_TARGET_FIELD_NUMBER: _ClassVar[int]
    PER_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    PER_STEP_FIELD_NUMBER: _ClassVar[int]
    rows: int
    ids: bytes
    labels: bytes
    lengths: _containers.RepeatedScalarFieldContainer[int]
    row_lengths: _containers.RepeatedScalarFieldContainer[int]
    per_target: _containers.RepeatedCompositeFieldContainer[NamedTensor]
    per_sequence: _containers.RepeatedCompositeFieldContainer[NamedTensor]
    per_step: _containers.RepeatedCompositeFieldContainer[NamedTensor]
    def __init__(self, rows: _Optional[int] = ..., ids: _Optional[bytes] = ..., labels: _Optional[bytes] = ..., lengths: _Optional[_Iterable[int]] = ..., row_lengths: _Optional[_Iterable[int]] = ..., per_target: _Optional[_Iterable[_Union[NamedTensor, _Mapping]]] = ..., per_sequence: _Optional[_Iterable[_Union[NamedTensor, _Mapping]]] = ..., per_step: _Optional[_Iterable[_Union[NamedTensor, _Mapping]]] = ...) -> None: ...

class NamedTensor(_message.Message):
    __slots__ = ("name", "shape", "is_integer", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    IS_INTEGER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    is_integer: bool
    data: bytes
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., is_integer: bool = ..., data: _Optional[bytes] = ...) -> None: ...

class Forward(_message.Message):
    __slots__ = ("commit", "step", "microbatch", "route", "hops", "stage", "first_backward", "loss_weight", "tokens", "is_traced", "is_check", "signature", "report_bundle", "is_scoring", "without_adapter")
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MICROBATCH_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    HOPS_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    FIRST_BACKWARD_FIELD_NUMBER: _ClassVar[int]
    LOSS_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    IS_TRACED_FIELD_NUMBER: _ClassVar[int]
    IS_CHECK_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    REPORT_BUNDLE_FIELD_NUMBER: _ClassVar[int]
    IS_SCORING_FIELD_NUMBER: _ClassVar[int]
    WITHOUT_ADAPTER_FIELD_NUMBER: _ClassVar[int]
    commit: int
    step: int
    microbatch: int
    route: int
    hops: _containers.RepeatedCompositeFieldContainer[StageOwner]
    stage: int
    first_backward: int
    loss_weight: float
    tokens: Tokens
    is_traced: bool
    is_check: bool
    signature: bytes
    report_bundle: int
    is_scoring: bool
    without_adapter: bool
    def __init__(self, commit: _Optional[int] = ..., step: _Optional[int] = ..., microbatch: _Optional[int] = ..., route: _Optional[int] = ..., hops: _Optional[_Iterable[_Union[StageOwner, _Mapping]]] = ..., stage: _Optional[int] = ..., first_backward: _Optional[int] = ..., loss_weight: _Optional[float] = ..., tokens: _Optional[_Union[Tokens, _Mapping]] = ..., is_traced: bool = ..., is_check: bool = ..., signature: _Optional[bytes] = ..., report_bundle: _Optional[int] = ..., is_scoring: bool = ..., without_adapter: bool = ...) -> None: ...

class Probe(_message.Message):
    __slots__ = ("serial", "number")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    serial: int
    number: int
    def __init__(self, serial: _Optional[int] = ..., number: _Optional[int] = ...) -> None: ...

class Backward(_message.Message):
    __slots__ = ("microbatch", "stage", "route", "sender")
    MICROBATCH_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    microbatch: int
    stage: int
    route: int
    sender: str
    def __init__(self, microbatch: _Optional[int] = ..., stage: _Optional[int] = ..., route: _Optional[int] = ..., sender: _Optional[str] = ...) -> None: ...

class Contribution(_message.Message):
    __slots__ = ("attempt", "group", "bucket", "sender")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    group: int
    bucket: int
    sender: str
    def __init__(self, attempt: _Optional[int] = ..., group: _Optional[int] = ..., bucket: _Optional[int] = ..., sender: _Optional[str] = ...) -> None: ...

class Sum(_message.Message):
    __slots__ = ("attempt", "group", "bucket", "sender")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    group: int
    bucket: int
    sender: str
    def __init__(self, attempt: _Optional[int] = ..., group: _Optional[int] = ..., bucket: _Optional[int] = ..., sender: _Optional[str] = ...) -> None: ...

class SparseUpdate(_message.Message):
    __slots__ = ("exchange", "group", "bucket", "sender", "data")
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    exchange: int
    group: int
    bucket: int
    sender: str
    data: bytes
    def __init__(self, exchange: _Optional[int] = ..., group: _Optional[int] = ..., bucket: _Optional[int] = ..., sender: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class Weights(_message.Message):
    __slots__ = ("attempt", "group", "bucket", "sender")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    group: int
    bucket: int
    sender: str
    def __init__(self, attempt: _Optional[int] = ..., group: _Optional[int] = ..., bucket: _Optional[int] = ..., sender: _Optional[str] = ...) -> None: ...

class StateBucket(_message.Message):
    __slots__ = ("transfer", "group", "bucket", "sender")
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    transfer: int
    group: int
    bucket: int
    sender: str
    def __init__(self, transfer: _Optional[int] = ..., group: _Optional[int] = ..., bucket: _Optional[int] = ..., sender: _Optional[str] = ...) -> None: ...

class UpdateBucket(_message.Message):
    __slots__ = ("transfer", "group", "bucket", "update", "sender", "sparse_updates")
    class SparseUpdatesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    SPARSE_UPDATES_FIELD_NUMBER: _ClassVar[int]
    transfer: int
    group: int
    bucket: int
    update: Update
    sender: str
    sparse_updates: _containers.ScalarMap[str, bytes]
    def __init__(self, transfer: _Optional[int] = ..., group: _Optional[int] = ..., bucket: _Optional[int] = ..., update: _Optional[_Union[Update, _Mapping]] = ..., sender: _Optional[str] = ..., sparse_updates: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("transfer", "part", "start", "length", "part_length", "sha256", "source", "sender")
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    PART_LENGTH_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    transfer: int
    part: str
    start: int
    length: int
    part_length: int
    sha256: bytes
    source: _access_pb2.Peer
    sender: str
    def __init__(self, transfer: _Optional[int] = ..., part: _Optional[str] = ..., start: _Optional[int] = ..., length: _Optional[int] = ..., part_length: _Optional[int] = ..., sha256: _Optional[bytes] = ..., source: _Optional[_Union[_access_pb2.Peer, _Mapping]] = ..., sender: _Optional[str] = ...) -> None: ...

class PieceReceived(_message.Message):
    __slots__ = ("transfer", "part", "start", "sender")
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    transfer: int
    part: str
    start: int
    sender: str
    def __init__(self, transfer: _Optional[int] = ..., part: _Optional[str] = ..., start: _Optional[int] = ..., sender: _Optional[str] = ...) -> None: ...
