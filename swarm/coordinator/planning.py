"""From the model and what its workers measured to a layout."""

import secrets
import statistics
from collections.abc import Sequence

from swarm.coordinator.run import Run
from swarm.model.skeleton import EMBEDDING, HEAD, TIED, block_part
from swarm.model.stage import MAX_DEVICE_LOGITS, MAX_LOGITS
from swarm.scheduling.decisions import Policy
from swarm.scheduling.layout import Layout, ModelCosts, Part, plan_layout, stage_count
from swarm.wire import swarm_pb2 as pb

_LOGIT_COPIES = 4  # the logits, their softmax and the gradients of both


def policy_of(run: Run, workers: int) -> Policy:
    timeouts, checkpoint = run.settings.timeouts, run.settings.checkpoint
    return Policy(
        silence=timeouts.silence,
        grace=timeouts.grace,
        hang=timeouts.hang,
        wait=timeouts.wait,
        workers=workers,
        clip_norm=run.settings.optimizer.clip_norm,
        save_every=checkpoint.every,
        save_seconds=checkpoint.seconds,
        milestone_every=checkpoint.keep_every,
        same_device=run.has_dropout,
        activation_bytes=4
        * run.settings.microbatch_size
        * (run.settings.data.seq_len or 0)
        * run.skeleton.config.hidden_size,
        check_rate=run.settings.checks.rate,
        check_tolerance=run.settings.checks.tolerance,
        has_experts=run.skeleton.has_experts,
        dice=secrets.SystemRandom(),
    )


def _precision(run: Run, machines: Sequence[pb.Machine]) -> str:
    """`auto` is what every GPU can do, and fp32 if there is none."""
    if run.settings.precision != "auto":
        return run.settings.precision
    return min((machine.precision for machine in machines), key=["fp16", "bf16", "fp32"].index)


def _costs(run: Run, machines: Sequence[pb.Machine]) -> ModelCosts:
    settings, skeleton = run.settings, run.skeleton

    def parts(*names: str) -> tuple[Part, ...]:
        return tuple(Part(name, skeleton.parts[name].size) for name in names if name in skeleton.parts)

    blocks = parts(*map(block_part, range(len(skeleton.blocks))))
    on_host = all(machine.device.startswith("cpu") for machine in machines)
    # Without a measurement nothing fits, and sizes are only needed to say so.
    guess = pb.Profile(block_seconds=[part.size for part in blocks], block_activation_bytes=[0] * len(blocks))
    profiles = [machine.profile for machine in machines if machine.profile.block_seconds] or [guess]
    typical = statistics.median(sum(profile.block_seconds) for profile in profiles)
    scaled = [[s * typical / sum(p.block_seconds) for s in (*p.block_seconds, p.head_seconds)] for p in profiles]
    *block_seconds, head_seconds = map(statistics.median, zip(*scaled, strict=True))
    tokens = settings.microbatch_size * (settings.data.seq_len or 0)
    logits = min(tokens * skeleton.config.vocab_size, MAX_LOGITS["cpu"] if on_host else MAX_DEVICE_LOGITS)
    return ModelCosts(
        front=parts(EMBEDDING),
        blocks=blocks,
        back=parts(HEAD),
        tied=parts(TIED),
        block_seconds=tuple(block_seconds),
        head_seconds=head_seconds,
        block_activation_bytes=tuple(profiles[0].block_activation_bytes),
        head_activation_bytes=4 * _LOGIT_COPIES * logits,
        bytes_per_parameter=settings.optimizer.bytes_per_parameter(on_host),
    )


def new_layout(run: Run, machines: Sequence[pb.Machine]) -> Layout:
    stages = None if run.settings.stages == "auto" else run.settings.stages
    memories = [machine.memory for machine in machines]
    return plan_layout(_costs(run, machines), stages, memories, _precision(run, machines))


def existing_layout(run: Run, machines: Sequence[pb.Machine], cut: pb.Cut) -> tuple[Layout, bool]:
    """The layout that workers already hold, and whether the run's settings allow it."""
    is_allowed = run.settings.stages in ("auto", stage_count(cut)) and run.settings.precision in ("auto", cut.precision)
    return Layout(_costs(run, machines), cut.bounds, cut.precision), is_allowed
