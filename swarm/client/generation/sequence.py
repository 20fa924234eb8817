"""What the engine keeps of a request and of each of its completions. Only the engine's thread changes it."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from swarm.client.generation.completion import Completion
from swarm.client.generation.pooling import Pooler
from swarm.client.generation.requests import Constraint, GenerationRequest, ModelEnds, SampledToken
from swarm.client.generation.speculative import Speculator
from swarm.client.retry import RetryState
from swarm.client.session.replay_log import GrowableTensor

if TYPE_CHECKING:
    from swarm.client.generation.route import Hop, Route

_FIRST_ROWS = 32


@dataclass(eq=False)
class Generation:
    """One request, from `submit` to its last output."""

    request: GenerationRequest
    tag: Any
    ends: ModelEnds
    sequences: list["Sequence"] = field(default_factory=list)  # The unfinished ones.
    is_paused = False
    is_over = False
    cached_tokens = 0
    scores: list[SampledToken] = field(default_factory=list)
    pooler: Pooler | None = None
    # How much of it one round may have. Both follow the time that rounds take.
    prefill_tokens = 0.0
    rows: float = _FIRST_ROWS


class Sequence:
    """One completion's place in the swarm."""

    def __init__(self, number: int, generation: Generation, completion: Completion) -> None:
        request = generation.request
        self.number = number
        self.generation = generation
        self.completion = completion
        self.ids = completion.ids
        self.goal = len(self.ids)  # The KV caches have to reach this many tokens.
        self.next_output = self.goal - 1  # The first position whose output has not come yet.
        if request.scores_prompt and not completion.number:
            self.next_output = request.first_scored - 1
        if generation.pooler:
            self.next_output, self.goal = generation.pooler.positions
        elif not request.max_tokens:
            self.goal -= 1

        # Where it runs. It has no route while it waits for one.
        self.route: Route | None = None
        self.sessions: set[Hop] = set()
        self.opening: set[Hop] = set()  # These have yet to answer.
        self.retry: RetryState | None = None  # The failures since its last token.
        self.waiting_since = 0.0
        self.retry_at = 0.0
        self.placed_at = 0.0
        self.first_token_at = 0.0

        # How far it has come on that route.
        self.cached = 0  # The tokens that every hop is known to hold.
        self.sent = 0
        self.reusable = 0  # The leading tokens that no hop is expected to compute.
        self.epoch = 0  # It rises whenever what is in flight becomes void.
        self.awaits_output = False

        # While prefill workers have it: the route that will decode, and the hops that still wait for their pages.
        self.may_hand_over = True
        self.decode_hops: tuple[Hop, ...] = ()
        self.moving: set[Hop] = set()
        self.moved_by = math.inf

        # What the next decoding step needs beside the newest token.
        self.is_preparing = False
        self.speculator: Speculator | None = None
        self.draft: list[int] = []
        self.constraint: Constraint | None = None
        self.constrained = len(self.ids)  # The tokens that the constraint has taken in, or that precede it.
        self.has_slow_masks = False
        self.masks: np.ndarray | None = None

        # With volunteers on its route: the hidden states that went into and out of them, by the next block.
        self.states: dict[int, GrowableTensor] = {}

    def rewind(self, position: int) -> None:
        """Send again from this position, whatever becomes of the tokens in flight."""
        self.epoch += 1
        self.cached = position
        self.sent = position
        self.awaits_output = False

    def max_position(self, start: int, threshold: int | None) -> int:
        """LongRoPE's frequencies depend on where a call ends. A prompt is one call, and so is each later token."""
        if threshold and max(start + 1, len(self.generation.request.prompt)) > threshold:
            return threshold
        return 0
