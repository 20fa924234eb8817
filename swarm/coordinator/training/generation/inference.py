"""All that a run needs in order to generate or score text, opened and checked before any worker starts."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from swarm.coordinator.training.generation.interfaces import Policy, Serving
from swarm.coordinator.training.generation.rewards import RewardFunctions
from swarm.coordinator.training.generation.teacher import CheckedTeacher
from swarm.coordinator.training.preflight import ResolvedRun
from swarm.data.completions import Completion
from swarm.data.example import Example
from swarm.data.prompts import PromptEncoder, PromptReader
from swarm.errors import BadRow, InputError
from swarm.model.parity_check import check_serving_parity
from swarm.model.weights import derive_seed
from swarm.settings import Grpo, Sampling
from swarm.wire import serving_pb2 as sv


class Inference:
    """A run that needs none of it gets an object that holds nothing."""

    def __init__(self, run: ResolvedRun, serving: Serving, notify: Callable[[str], None]) -> None:
        """Raises InputError for whatever the user must change."""
        settings = run.settings
        objective = settings.objective
        self._run = run
        self._serving = serving
        self.colocated: sv.ServedModel | None = None  # Workers need this in order to generate.
        self.sample_prompts: list[Example] = []
        self.rewards: RewardFunctions | None = None
        self.teacher: CheckedTeacher | None = None
        self.own_invite = ""  # The coordinator sets it once it listens.
        self._policy: Policy | None = None
        self._generating = threading.Lock()
        self._is_closed = False
        with ExitStack() as opened:
            if settings.generates_text:
                if run.tokens.tokenizer is None:
                    raise InputError("generating text needs a tokenizer, and the model has none")
                self.sample_prompts = _sample_prompts(run)
            if isinstance(objective, Grpo):
                self.rewards = opened.enter_context(closing(RewardFunctions(objective)))
            if teacher := objective.served_model:
                self.teacher = opened.enter_context(closing(CheckedTeacher(run, serving, *teacher, notify)))
            if settings.generates_text:
                traits = check_serving_parity(run.meta_model.config)
                self.colocated = sv.ServedModel(
                    precision="fp32", is_paged=traits.is_paged, blocks_return_tuples=traits.returns_tuples
                )
            self._opened = opened.pop_all()

    @property
    def digest(self) -> str:
        """What the settings do not say of the reward functions and the teacher. Without them it is empty."""
        return (self.rewards.digest if self.rewards else "") + (self.teacher.id if self.teacher else "")

    def complete(
        self,
        version: int,
        prompts: Sequence[Example],
        count: int,
        sampling: Sampling,
        occasion: object,
        cancelled: threading.Event,
    ) -> list[list[Completion]]:
        """Generate on the weights that a commit made. The random draws depend only on the seed and the `occasion`."""
        run = self._run
        seeded = [
            (prompt.ids.tolist(), derive_seed(run.settings.seed, occasion, number))
            for number, prompt in enumerate(prompts)
        ]
        with self._generating:
            if self._policy is None:
                timeout = run.settings.timeouts.wait
                self._policy = self._serving.open_policy(self.own_invite, run.tokens.tokenizer, timeout)
                if self._is_closed:
                    self._policy.close()
            return self._policy.complete(version, seeded, count, sampling, run.tokens.stops, cancelled)

    def text_of(self, completion: Completion) -> str:
        """Return a completion without special tokens, and without whatever stopped it."""
        tokens = self._run.tokens
        ids = completion.ids[:-1] if completion.ids[-1] in tokens.stops else completion.ids
        text: str = tokens.tokenizer.decode(ids, skip_special_tokens=True)
        for stop in tokens.stops:
            if isinstance(stop, str):
                text = text.partition(stop)[0]
        return text

    def close(self) -> None:
        self._is_closed = True
        if self._policy:
            self._policy.close()
        self._opened.close()


def _sample_prompts(run: ResolvedRun) -> list[Example]:
    """A prompt that is text becomes a user's turn if the run trains on chats."""
    evaluation = run.settings.eval
    if evaluation is None:
        return []
    tokens = run.tokens
    config = run.meta_model.config
    as_chat = any(source.corpus.sample.chats for source in run.corpus.sources)
    reader = PromptReader({}, tokens.chat.source if tokens.chat else "", as_chat, None)
    encoder = PromptEncoder(tokens.tokenizer, 0, config.vocab_size, tokens.chat)
    context = getattr(config, "max_position_embeddings", None)
    examples = []
    for number, prompt in enumerate(evaluation.prompts):
        where = f"eval.prompts.{number}"
        try:
            examples.append(encoder.example_of(reader.record_of(prompt, {}, {}), where))
        except BadRow as problem:
            raise InputError(f"{where}: {problem}") from None
        length = len(examples[-1].ids)
        if context and length + evaluation.max_completion_length > context:
            raise InputError(
                f"{where}: its {length} tokens and eval.max_completion_length exceed the model's context of {context}"
            )
    return examples
