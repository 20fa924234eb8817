"""The generation loop behind the OpenAI API.

The life of a token, in order. Paths are under `swarm/`.

In the coordinator's process, which is a client of its own swarm:
 1. web/openai/routes.py `OpenAiRoutes._complete` takes the HTTP request, and web/openai/protocol.py `parse` checks it.
 2. web/openai/preprocess.py `RequestProcessor.generation_requests` applies the chat template and tokenizes.
 3. `GenerationEngine.complete` starts the loop, `_Generation.run`, on a thread of the request's own.
 4. model/serving/embed_head.py `EmbeddingAndHead.embed` turns ids into hidden states.
 5. client/session/remote_session.py `RemoteSession.run` gets a route from client/client.py `Client.route`, opens a
    KV cache on each hop, and sends the hidden states to the first through client/connection.py.
On each worker of the route:
 6. worker/serving/client_stream.py reads the step, and worker/serving/role.py `ServingRole.handle_request` queues it.
    On later hops it comes from the previous worker, through `ServingRole.message`.
 7. worker/serving/batch_scheduler.py `BatchScheduler.run_iteration` batches it with other sessions' tokens.
 8. model/serving/model_runner.py `ModelRunner.run` runs the blocks (fused_llama.py or span.py), whose attention
    (paged_attention.py) reads and extends the KV cache (page_pool.py).
 9. `ServingRole._deliver` pushes the output to the next hop, and sends the client a copy for its replay log.
Back in the coordinator's process:
10. client/generation/batched_sampler.py `BatchedSampler` runs the LM head and wire/sampler.py `sample`, here or on a
    worker (worker/serving/lm_head.py).
11. client/generation/detokenizer.py turns the sampled token into text, and looks for stop strings.
12. web/openai/responses.py `ResponseBuilder` formats the text, and `OpenAiRoutes._complete` sends it.

The sampled token then goes back to step 4, with any draft tokens from client/generation/speculative.py. The SDK shares
steps 5 to 9, and leaves the others to `transformers`: see client/hf/remote_decoder.py.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from swarm.client.block_inputs import BlockInputs
from swarm.client.client import Client
from swarm.client.generation.batched_sampler import BatchedSampler
from swarm.client.generation.detokenizer import IncrementalDetokenizer, StopChecker
from swarm.client.generation.requests import (
    Deliver,
    EngineStats,
    Finished,
    GenerationRequest,
    ModelEnds,
    Output,
    PromptLogprobs,
    RequestHandle,
    SampledToken,
    TokenOutput,
)
from swarm.client.generation.speculative import DraftModelProposer, Speculator
from swarm.client.session.remote_session import RemoteSession
from swarm.model.common import rope_threshold
from swarm.model.recurrent import is_recurrent
from swarm.model.weights import derive_seed
from swarm.wire import serving_pb2 as sv

_DETOKENIZER_CONTEXT = 8  # The text of a token may depend on this many tokens at the end of the prompt.


Sink = Callable[[Sequence[Output]], None]


class _Handle:
    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self.may_run = threading.Event()
        self.may_run.set()

    def cancel(self) -> None:
        self.cancelled.set()
        self.may_run.set()

    def pause(self) -> None:
        if not self.cancelled.is_set():
            self.may_run.clear()

    def resume(self) -> None:
        self.may_run.set()


class GenerationEngine:
    """What all requests share: the client, the embedding and LM head, and the draft model. Any thread may use it."""

    def __init__(
        self, client: Client, ends: ModelEnds, deliver: Deliver, head: str = "auto", draft_model: Any = None
    ) -> None:
        self.client = client
        self.ends = ends
        self.embed_head = ends.embed_head
        self.draft_model = draft_model
        self.sampler = BatchedSampler(client, ends.embed_head, head)
        self.rope_threshold = rope_threshold(client.config)
        # Each rejected draft token would cost a replay of the whole session.
        self.can_speculate = not is_recurrent(client.config)
        self._deliver = deliver
        self._stats = EngineStats()
        self._handles: set[_Handle] = set()

    @property
    def stats(self) -> EngineStats:
        self._stats.running = len(self._handles)
        self._stats.sampled_here = self.sampler.counts["here"]
        self._stats.sampled_on_workers = self.sampler.counts["workers"]
        return self._stats

    def submit(self, request: GenerationRequest, tag: Any) -> RequestHandle:
        handle = _Handle()
        self._handles.add(handle)
        threading.Thread(target=self._complete, args=(request, tag, handle), daemon=True).start()
        return handle

    def close(self) -> None:
        for handle in list(self._handles):
            handle.cancel()

    def _complete(self, request: GenerationRequest, tag: Any, handle: _Handle) -> None:
        def sink(outputs: Sequence[Output]) -> None:
            self._deliver([(tag, output) for output in outputs])
            handle.may_run.wait()

        session = RemoteSession(self.client, cancelled=handle.cancelled)
        last: Output = Finished(0)
        try:
            with closing(session), torch.inference_mode():
                _Generation(self, request, session, sink).run(handle.cancelled)
        except Exception as error:
            last = error
        self._handles.discard(handle)
        if not handle.cancelled.is_set():
            self._deliver([(tag, last)])


def _plain(sampled: sv.SampledToken) -> SampledToken:
    return SampledToken(sampled.token, sampled.logprob, list(sampled.ids), list(sampled.logprobs))


class _Generation:
    """One request's way through the loop. Each unfinished completion is a row of its session."""

    def __init__(
        self, engine: GenerationEngine, request: GenerationRequest, session: RemoteSession, sink: Sink
    ) -> None:
        self._engine = engine
        self._request = request
        self._session = session
        self._sink = sink
        self._ends = request.ends or engine.ends
        self._sampler = engine.sampler
        if self._ends.embed_head is not engine.embed_head:
            self._sampler = BatchedSampler(engine.client, self._ends.embed_head, "here")
        self._completions = [_Completion(request, number, self._ends.tokenizer) for number in range(request.count)]
        self._draft: list[int] = []  # The draft tokens of the latest step.
        self._speculator = None
        if request.speculate and request.count == 1 and engine.can_speculate:
            # A draft model knows only the base's tokens.
            model = engine.draft_model if self._ends.embed_head.vocabulary == engine.embed_head.vocabulary else None
            model_proposer = DraftModelProposer(model, engine.embed_head.vocabulary) if model else None
            self._speculator = Speculator(request.speculate, model_proposer)

    def run(self, cancelled: threading.Event) -> None:
        hidden = self._prefill()
        if not self._request.max_tokens:
            self._finish_without_tokens()
            return
        while not cancelled.is_set():
            sampled = self._sample(hidden)
            accepted = self._verify_draft(sampled)
            outputs = self._detokenize(accepted)
            self._sink(outputs)
            self._drop_finished()
            if not self._completions:
                return
            self._draft = self._propose_draft()
            hidden = self._decode()

    def _prefill(self) -> Tensor:
        """Run the prompt once for all completions, and return its last hidden state."""
        request = self._request
        hidden = self._forward([request.prompt])
        if request.scores_prompt:
            alternatives = request.prompt_alternatives
            params = [sv.SamplingParams(given=token, alternatives=alternatives) for token in request.prompt[1:]]
            self._sink([PromptLogprobs([_plain(each) for each in self._sampler(hidden[0, :-1], params)])])
        return hidden[:, -1:]

    def _finish_without_tokens(self) -> None:
        self._sink([TokenOutput(each.number, "", None, finish_reason="length") for each in self._completions])

    def _sample(self, hidden: Tensor) -> list[sv.SampledToken]:
        """Sample each completion's next token, and a further one after each draft token."""
        params = [
            completion.sampling_params(self._draft[:drafted])
            for completion in self._completions
            for drafted in range(len(self._draft) + 1)
        ]
        rows = [completion.row for completion in self._completions]
        return self._sampler(hidden[rows].flatten(0, 1), params)

    def _verify_draft(self, sampled: list[sv.SampledToken]) -> list[tuple["_Completion", sv.SampledToken]]:
        """Return the sampled tokens that stand, and take the rejected draft tokens out of the KV caches."""
        draft = self._draft
        if not draft:
            return list(zip(self._completions, sampled, strict=True))
        assert self._speculator
        accepted = 0
        while accepted < len(draft) and draft[accepted] == sampled[accepted].token:
            accepted += 1
        rejected = len(draft) - accepted
        self._session.length -= rejected
        self._speculator.record(len(draft), accepted)
        self._engine.stats.accepted_draft_tokens += accepted
        self._engine.stats.rejected_draft_tokens += rejected
        return [(self._completions[0], token) for token in sampled[: accepted + 1]]

    def _detokenize(self, accepted: list[tuple["_Completion", sv.SampledToken]]) -> list[TokenOutput]:
        """Append the tokens to their completions. A completion may finish in the middle of an accepted draft."""
        return [completion.append(token) for completion, token in accepted if not completion.is_finished]

    def _drop_finished(self) -> None:
        """Leave the session a row for each unfinished completion. After the prefill, they share the prompt's pages."""
        self._completions = [completion for completion in self._completions if not completion.is_finished]
        rows = [completion.row for completion in self._completions]
        if rows and rows != list(range(self._session.rows)):
            self._session.reorder(torch.tensor(rows))
            for row, completion in enumerate(self._completions):
                completion.row = row

    def _propose_draft(self) -> list[int]:
        if self._speculator is None:
            return []
        completion = self._completions[0]
        active_requests = self._engine.stats.running
        draft = self._speculator.propose(
            completion.ids, completion.remaining - 1, active_requests, completion.sampling_params
        )
        threshold = self._engine.rope_threshold
        if threshold and self._session.length < threshold:
            # One step gets one set of rotary frequencies, so it must not cross LongRoPE's threshold.
            return draft[: threshold - self._session.length - 1]
        return draft

    def _decode(self) -> Tensor:
        """Run each completion's newest token, and the draft tokens after it."""
        return self._forward([[completion.ids[-1], *self._draft] for completion in self._completions])

    def _forward(self, rows: list[list[int]]) -> Tensor:
        """Embed new tokens, send them through every block, and return the last block's output."""
        client = self._engine.client
        ids = torch.tensor(rows)
        start = self._session.length
        end = start + ids.shape[1]
        positions = torch.arange(start, end).expand_as(ids)
        hidden = self._ends.embed_head.embed(ids, positions).to("cpu", client.dtype)
        threshold = self._engine.rope_threshold
        max_position = threshold if threshold and end > threshold else 0
        outputs = self._session.run(BlockInputs(hidden, positions, None, max_position, self._request.adapter))
        return outputs[client.blocks[-1]]


class _Completion:
    """The tokens and text of one of a request's completions."""

    def __init__(self, request: GenerationRequest, number: int, tokenizer: Any) -> None:
        self._request = request
        self.number = number
        self.row = 0  # Its row in the session. All completions start from the prompt's row.
        self.ids = list(request.prompt)
        self.is_finished = False
        context = request.prompt[-_DETOKENIZER_CONTEXT:] if request.continues_text else []
        self._detokenizer = IncrementalDetokenizer(tokenizer, context)
        self._stops = StopChecker(request.stops)
        self._token_counts: Counter[int] = Counter()

    @property
    def remaining(self) -> int:
        """How many more tokens it may have."""
        return len(self._request.prompt) + self._request.max_tokens - len(self.ids)

    def sampling_params(self, draft: Sequence[int] = ()) -> sv.SamplingParams:
        """Return the parameters for the token after these draft tokens, with that position's seed and penalties."""
        request = self._request
        given = request.params
        params = sv.SamplingParams(
            temperature=given.temperature,
            top_k=given.top_k,
            top_p=given.top_p,
            min_p=given.min_p,
            bias=given.bias,
            alternatives=given.alternatives,
        )
        params.seed = derive_seed(request.params.seed, self.number, len(self.ids) + len(draft))
        if given.frequency_penalty or given.presence_penalty:
            for token, count in (self._token_counts + Counter(draft)).items():
                params.bias[token] -= given.presence_penalty + count * given.frequency_penalty
        return params

    def append(self, sampled: sv.SampledToken) -> TokenOutput:
        token = sampled.token
        self.ids.append(token)
        self._token_counts[token] += 1
        is_end_token = token in self._request.end_tokens
        is_last = is_end_token or not self.remaining
        token_text = "" if is_end_token else self._detokenizer.add(token)
        new_text = token_text
        if is_last:
            new_text += self._detokenizer.pending_text()
        text = self._stops.add(new_text, is_last)
        finish_reason = None
        if is_end_token or self._stops.is_hit:
            finish_reason = "stop"
        elif is_last:
            finish_reason = "length"
        self.is_finished = finish_reason is not None
        return TokenOutput(self.number, text, _plain(sampled), token_text, finish_reason)
