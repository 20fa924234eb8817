"""From a run's settings, its model and what its workers measured to a layout."""

import copy
import functools
import itertools
import math
import secrets
import statistics
import sys
from collections.abc import Sequence

from swarm.coordinator.training.preflight import ResolvedRun
from swarm.coordinator.training.rank_slices import ModelSlicer
from swarm.errors import InputError
from swarm.model.common import DTYPES
from swarm.model.meta_model import EMBEDDING, HEAD, TIED, MetaModel, block_part, experts_per_token
from swarm.model.side_inputs import stream_width
from swarm.model.training.head import MAX_DEVICE_LOGITS, MAX_LOGITS
from swarm.model.training.lora import frozen_bytes, trained_parts
from swarm.model.training.profiler import copied_bytes, estimate_costs
from swarm.model.training.stage import StageOptions
from swarm.precision import training_precision
from swarm.scheduling.decisions import BUCKET_SIZE, SchedulerConfig
from swarm.scheduling.training.planning.cost_model import GroupShape, ModelCosts, PartSize, parameter_bytes
from swarm.scheduling.training.planning.layout import Layout, capacity, in_units, stage_count, what_would_fit
from swarm.scheduling.training.planning.links import WorkerLinks
from swarm.scheduling.training.planning.replicas import WorkerSpec
from swarm.scheduling.training.planning.search import (
    Estimate,
    LayoutOptions,
    SearchSpace,
    estimates,
    even_replicas,
    ranked,
)
from swarm.settings import TrainSettings, overridden
from swarm.wire import swarm_pb2 as pb
from swarm.wire.degrees import is_on_cpu
from swarm.wire.sizes import FP32_BYTES, TopKLayout, gradient_bytes, hidden_state_bytes

_LOGIT_COPIES = 4  # the logits, their softmax and the gradients of both
_GPU_MEMORY_SPEED = 4e11  # bytes a second
_MIN_FORWARD_SHARE = 0.2  # A profile's share outside this range is noise.
_MAX_FORWARD_SHARE = 0.5
# When a model does not fit, the user is told which of these changes would each be enough.
_REMEDIES = (
    "microbatch_size=1",
    "recompute=true",
    "optimizer.shard=true",
    "optimizer.name=adamw8bit",
    "offload.optimizer=disk",
    "lora.r=8",
    "lora.quantize=int4",
)


def _all_reduce_bytes(settings: TrainSettings) -> float:
    compression = settings.compression
    size = gradient_bytes(BUCKET_SIZE, is_int8=compression.gradients == "int8") / BUCKET_SIZE
    if settings.fragments:
        size = TopKLayout.of(BUCKET_SIZE, compression.density, compression.bits).nbytes / BUCKET_SIZE
    if settings.optimizer.shard:  # With ZeRO-1, the second half of the traffic is weights, which stay in fp32.
        size = (size + FP32_BYTES) / 2
    if settings.local_steps:
        size /= settings.local_steps.every
    return size


def make_scheduler_config(run: ResolvedRun, workers: int) -> SchedulerConfig:
    settings = run.settings
    timeouts = settings.timeouts
    checkpoint = settings.checkpoint
    return SchedulerConfig(
        silence=timeouts.silence,
        grace=timeouts.grace,
        hang=timeouts.hang,
        wait=timeouts.wait,
        workers=workers,
        clip_norm=settings.optimizer.clip_norm,
        save_every=None if checkpoint.every == "auto" else checkpoint.every,
        is_saving_auto=checkpoint.every == "auto",
        last_step=run.steps,
        backup=settings.backup,
        state_rows=1 + len(settings.slots),
        rebalance=settings.rebalance,
        is_stage_count_fixed=settings.stages != "auto",
        all_reduce_bytes=_all_reduce_bytes(settings),
        save_seconds=checkpoint.seconds,
        milestone_every=checkpoint.keep_every,
        same_device=run.has_dropout,
        magnifies_rounding=settings.optimizer.magnifies_rounding,
        local_steps=settings.local_steps.every if settings.local_steps else 0,
        fragments=settings.fragments,
        bars_volunteers=settings.bars_volunteers,
        check_rate=settings.checks.rate,
        check_tolerance=settings.checks.tolerance,
        has_experts=run.meta_model.has_experts,
        activation_compression=settings.compression.activations,
        dice=secrets.SystemRandom(),
    )


def _token_seconds(profile: pb.Profile) -> float:
    return sum(profile.block_seconds) / profile.tokens


def _typical_profile(profiles: Sequence[pb.Profile]) -> pb.Profile:
    """Return the first profile with the median speed, and with each block's and the head's median share of the time."""
    typical = pb.Profile()
    typical.CopyFrom(profiles[0])
    total = statistics.median(map(_token_seconds, profiles)) * typical.tokens
    block_shares = []
    head_shares = []
    for profile in profiles:
        own_total = sum(profile.block_seconds)
        block_shares.append([seconds / own_total for seconds in profile.block_seconds])
        head_shares.append(profile.head_seconds / own_total)
    typical.block_seconds[:] = [total * statistics.median(shares) for shares in zip(*block_shares, strict=True)]
    typical.head_seconds = total * statistics.median(head_shares)
    return typical


class Planner:
    """Builds the cost model of a run on some machines, and searches it for a layout."""

    def __init__(
        self,
        settings: TrainSettings,
        meta_model: MetaModel,
        machines: Sequence[pb.Machine],
        links: Sequence[WorkerLinks] = (),
        casts_each_use: bool = False,
    ) -> None:
        """`links` has an entry for each machine. Without it, all links are assumed."""
        self._settings = settings
        self._meta_model = meta_model
        self._machines = machines
        self._links = links
        self._casts_each_use = casts_each_use
        self._trained = trained_parts(meta_model, settings.lora)
        self._seq_len = settings.data.seq_len or 0
        self._is_cpu = all(map(is_on_cpu, machines))
        self._precision = training_precision(settings.precision, [machine.precision for machine in machines])
        if settings.optimizer.in_backward and self._may_drop_copies():  # A step's one microbatch gains little by them.
            self._casts_each_use = True
        self._stage_options = StageOptions(self._precision, lora=settings.lora)
        self._profile = self._find_profile()
        self._extra_bytes = functools.cache(self._find_extra_bytes)
        self._slicer = ModelSlicer(meta_model, self._trained)
        self.workers = self._worker_specs()
        self.space = self._search_space()

    def on(self, machines: Sequence[pb.Machine], links: Sequence[WorkerLinks]) -> "Planner":
        """Return a planner for other workers with the same kinds of device, which shares this one's cost model."""
        other = copy.copy(self)
        other._machines = machines
        other._links = links
        other.workers = other._worker_specs()
        return other

    def plan(self) -> list[Estimate]:
        """Return the layouts that fit, the chosen one first. If none does, raise an InputError that says what would."""
        found = ranked(self.space, self.workers)
        if not found and self._may_drop_copies():
            frugal = self._without_copies()
            found = ranked(frugal.space, frugal.workers)
        if not found:
            raise InputError(self._explain_no_fit())
        return found

    def _may_drop_copies(self) -> bool:
        """Whether workers could round weights for each product, which is slower but saves 2 bytes a parameter."""
        has_copies = self._precision in ("bf16", "fp16") and not self._settings.lora
        return has_copies and not self._meta_model.has_experts

    def _without_copies(self) -> "Planner":
        return Planner(self._settings, self._meta_model, self._machines, self._links, casts_each_use=True)

    def has_choice(self) -> bool:
        """Whether several numbers of stages are allowed and fit."""
        if self.space.stages:
            return False
        counts = (len(found.layout.stages) for found in estimates(self.space, self.workers))
        first = next(counts, None)
        return any(count != first for count in counts)

    def existing(self, partition: pb.Partition) -> tuple[Layout, bool]:
        """Return the layout that workers already hold, and whether the run's settings allow it."""
        if partition.casts_each_use and not self._casts_each_use:
            return self._without_copies().existing(partition)
        stages = stage_count(partition)
        microbatch_size = partition.microbatch_size or self._settings.microbatch_sizes[0]
        options = LayoutOptions(partition.offload, partition.recompute, microbatch_size)
        depth = stages // 2 if partition.is_interleaved else stages
        model = self.space.costs(options, even_replicas(len(self.workers), depth))

        wanted = self._partition(options)
        if self._settings.stages == "auto":
            wanted.is_interleaved = partition.is_interleaved
        if self._settings.precision == "auto":
            wanted.precision = partition.precision
        is_same = Layout(model, partition.bounds, wanted).partition == partition
        is_allowed = is_same and options in self.space.options and self.space.stages in (None, stages)
        return Layout(model, partition.bounds, partition), is_allowed

    # The workers.

    def _find_profile(self) -> pb.Profile:
        """If no worker could measure the model, its costs are estimated from its shapes."""
        profiles = [machine.profile for machine in self._machines if machine.profile.block_seconds]
        if not profiles:
            estimated = estimate_costs(self._meta_model, self._seq_len, self._stage_options)
            profiles = [pb.Profile(**estimated._asdict())]
        return _typical_profile(profiles)

    def _worker_specs(self) -> list[WorkerSpec]:
        with_links = itertools.zip_longest(self._machines, self._links)
        return [self._worker_spec(machine, own or WorkerLinks()) for machine, own in with_links]

    def _worker_spec(self, machine: pb.Machine, links: WorkerLinks) -> WorkerSpec:
        pace = 1.0
        if machine.profile.tokens:
            pace = _token_seconds(machine.profile) / _token_seconds(self._profile)
        worker = WorkerSpec.of(machine, pace)._replace(links=links)
        if is_on_cpu(machine):
            return worker
        return worker._replace(memory_speed=_GPU_MEMORY_SPEED)

    # The search space.

    def _search_space(self) -> SearchSpace:
        settings = self._settings
        recomputes = [False, True] if settings.recompute == "auto" else [settings.recompute]
        combinations = itertools.product(self._offloads(), recomputes, settings.microbatch_sizes)
        return SearchSpace(
            options=[LayoutOptions(*combination) for combination in combinations],
            stages=None if settings.stages == "auto" else settings.stages,
            costs=functools.cache(self._costs),
            partition=self._partition,
            microbatches=lambda options: math.ceil(settings.batch_size / options.microbatch_size),
            all_reduce_bytes=_all_reduce_bytes(settings),
            overlaps_all_reduce=not settings.local_steps or bool(settings.fragments),
        )

    def _offloads(self) -> list[str]:
        """List the places that the optimizer state may lie in. The empty one is the device."""
        setting = self._settings.offload.optimizer
        if setting == "none":
            return [""]
        if setting != "auto":
            return [setting]
        return [""] if self._is_cpu else ["", "host"]

    def _partition(self, options: LayoutOptions) -> pb.Partition:
        """Return a partition without bounds, as `Layout` takes it."""
        settings = self._settings
        partition = pb.Partition(
            precision=self._precision,
            offload=options.offload,
            recompute=options.recompute,
            is_packed=bool(settings.packing),
            casts_each_use=self._casts_each_use,
            in_backward=settings.optimizer.in_backward,
        )
        if settings.optimizer.shard:
            partition.shards.append(1)  # `Layout` fills in the real counts.
        if settings.microbatch_size == "auto":
            partition.microbatch_size = options.microbatch_size
        return partition

    # The cost model.

    def _costs(self, options: LayoutOptions, replicas: int) -> ModelCosts:
        settings = self._settings
        config = self._meta_model.config
        profile = self._profile
        tokens = options.microbatch_size * settings.objective.sequences_per_example * self._seq_len
        is_offloaded = bool(options.offload)
        blocks = self._part_sizes(*map(block_part, range(len(profile.block_seconds))))

        activations = self._block_activation_bytes(tokens)
        working = 0
        if options.recompute:  # Activation checkpointing keeps each block's input, and rebuilds one block at a time.
            working = max(activations)
            activations = [FP32_BYTES * tokens * stream_width(config)] * len(blocks)
        if settings.optimizer.in_backward:  # The blocks take turns in one gradient buffer.
            working += FP32_BYTES * max(part.size for part in blocks)
        has_snapshot_on_disk = options.offload == "disk" or settings.optimizer.in_backward
        if self._is_cpu and has_snapshot_on_disk:  # A checkpoint passes through memory a part at a time.
            largest_part = max(part.size for part in self._trained.values())
            working += FP32_BYTES * (1 + len(settings.slots)) * largest_part

        front, back, tied = (self._extra_bytes(name, is_offloaded) for name in (EMBEDDING, HEAD, TIED))
        forward_share, weight_share = self._pass_shares(options.recompute)
        return ModelCosts(
            front=self._part_sizes(EMBEDDING),
            blocks=blocks,
            back=self._part_sizes(HEAD),
            tied=self._part_sizes(TIED),
            block_seconds=self._block_seconds(tokens, options.recompute),
            head_seconds=profile.head_seconds * tokens / profile.tokens,
            block_activation_bytes=tuple(activations),
            head_activation_bytes=self._head_bytes(tokens),
            parameter_bytes=parameter_bytes(
                settings, self._precision, options.offload, self._is_cpu, self._casts_each_use
            ),
            shard_share=min(1.0, 2 / replicas),  # Each shard has two copies.
            block_extra_bytes=tuple(self._extra_bytes(part.name, is_offloaded) for part in blocks),
            end_extra_bytes=(front, back, tied),
            working_bytes=working,
            boundary_bytes=hidden_state_bytes(tokens, stream_width(config), settings.compression.activations),
            profiled_seconds=sum(profile.block_seconds),
            forward_share=forward_share,
            weight_share=weight_share,
            host_snapshot_bytes=self._host_snapshot_bytes(options.offload),
            shape=self._group_shape(options),
        )

    def _head_bytes(self, tokens: float) -> int:
        max_logits = MAX_LOGITS["cpu"] if self._is_cpu else MAX_DEVICE_LOGITS
        return int(FP32_BYTES * _LOGIT_COPIES * min(tokens * self._meta_model.config.vocab_size, max_logits))

    def _group_shape(self, options: LayoutOptions) -> GroupShape:
        config = self._meta_model.config
        profile = self._profile
        tokens = options.microbatch_size * self._seq_len
        query_width, key_width = self._slicer.attention_widths
        growing = (1 - profile.fixed_share) * tokens / profile.tokens
        return GroupShape(
            rows=options.microbatch_size,
            tokens=tokens,
            is_packed=bool(self._settings.packing),
            width=stream_width(config),
            query_width=query_width,
            key_width=key_width,
            experts_per_token=experts_per_token(config),
            value_bytes=DTYPES[self._precision].itemsize,
            recompute=options.recompute,
            fixed_share=profile.fixed_share / (profile.fixed_share + growing),
            is_cpu=self._is_cpu,
            head_bytes=self._head_bytes,
            slices=self._slicer.slices,
        )

    def _pass_shares(self, recompute: bool) -> tuple[float, float]:
        """Return the shares of a microbatch's time that its forward pass and its deferred weight pass take."""
        forward = min(max(self._profile.forward_share, _MIN_FORWARD_SHARE), _MAX_FORWARD_SHARE)
        if recompute:
            return forward / (1 + forward), 0.0
        if self._settings.lora or self._settings.optimizer.in_backward:
            return forward, 0.0
        return forward, (1 - forward) / 2

    def _host_snapshot_bytes(self, offload: str) -> float:
        """A CPU's snapshot, and that of offloaded state, are part of `parameter_bytes` already."""
        if self._is_cpu or offload:
            return 0.0
        if self._settings.optimizer.in_backward:  # Only a CPU's waits on disk.
            return FP32_BYTES + self._settings.optimizer.slot_bytes
        return parameter_bytes(self._settings, self._precision, offload, is_cpu=True).snapshot

    def _part_sizes(self, *names: str) -> tuple[PartSize, ...]:
        """Return the sizes of those of these parts that are trained."""
        return tuple(PartSize(name, self._trained[name].size) for name in names if name in self._trained)

    def _block_seconds(self, tokens: int, recompute: bool) -> tuple[float, ...]:
        """Scale the profile's times to a microbatch of so many tokens."""
        profile = self._profile
        factor = profile.fixed_share + (1 - profile.fixed_share) * tokens / profile.tokens
        if recompute:
            factor *= 1 + profile.forward_share
        return tuple(seconds * factor for seconds in profile.block_seconds)

    def _block_activation_bytes(self, tokens: int) -> list[int]:
        """Scale the profile's activations to so many tokens, and add the copies of weights that a pass keeps."""
        profile = self._profile
        copies = copied_bytes(self._meta_model, self._stage_options)
        sizes = zip(profile.block_activation_bytes, copies, strict=True)
        return [size * tokens // profile.tokens + copy for size, copy in sizes]

    def _find_extra_bytes(self, name: str, is_offloaded: bool) -> int:
        """Return the bytes of a part that `parameter_bytes` does not count."""
        part = self._meta_model.parts.get(name)
        lora = self._settings.lora
        if part is None:
            return 0
        if lora:
            return frozen_bytes(self._meta_model, part, DTYPES[self._precision], lora)
        if name not in (EMBEDDING, HEAD, TIED):
            return 0
        each = 0
        if self._settings.optimizer.in_backward:  # These keep a gradient, and the tied ones may need a reduce buffer.
            each += 2 * FP32_BYTES if name == TIED and self._settings.stages != 1 else FP32_BYTES
        if is_offloaded:  # These stay in fp32 where the blocks get narrow copies.
            narrow = DTYPES[self._precision].itemsize
            has_rounded_copy = name != EMBEDDING and narrow < FP32_BYTES and not self._casts_each_use
            each += FP32_BYTES if has_rounded_copy else FP32_BYTES - narrow
        return each * part.size

    # When nothing fits.

    def _explain_no_fit(self) -> str:
        parallel = max(self.workers, key=capacity).parallel
        memories = [worker.memory for worker in self.workers if worker.parallel == parallel]
        stages = self.space.stages or min(len(self._meta_model.blocks), len(memories))
        text = what_would_fit(self._leanest_costs(stages), stages, memories, parallel)
        remedies = [change for change in _REMEDIES if self._would_fit(change)]
        if host_memory := self._host_memory_remedy():
            remedies.insert(0, host_memory)
        if remedies:
            text += f". These workers would do with {', or '.join(remedies)}"
        return text

    def _leanest_costs(self, stages: int) -> ModelCosts:
        """Return the costs under the allowed options that need least memory, without the host's if possible."""
        replicas = even_replicas(len(self.workers), stages)
        candidates = [self.space.costs(options, replicas) for options in self.space.options]
        without_host = [model for model in candidates if not model.parameter_bytes.host]
        if not without_host:
            return self.space.costs(self.space.options[0], 1)
        return min(without_host, key=lambda model: model.memory([(0, len(model.blocks))]))

    def _host_memory_remedy(self) -> str | None:
        """Say how much host memory would make the model fit, if any amount would."""
        unlimited = [worker._replace(host_memory=sys.maxsize) for worker in self.workers]
        needs = [max(map(found.layout.host_memory, found.held)) for found in estimates(self.space, unlimited)]
        if not needs:
            return None
        have = min(capacity(worker)[1] for worker in self.workers)
        return f"{in_units(min(needs))} of their hosts' memory each to offload to (they have {in_units(have)})"

    def _would_fit(self, change: str) -> bool:
        packing = self._settings.packing
        if change.startswith("microbatch_size") and packing and packing.tokens:
            return False  # `packing.tokens` overrides the microbatch size.
        try:
            planner = Planner(overridden(self._settings, [change]), self._meta_model, self._machines)
        except InputError:
            return False
        return any(estimates(planner.space, planner.workers))
