"""The LM head and sampling on a worker of the fleet, next to the last block."""

import functools
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from swarm.errors import BadCall
from swarm.logs import log_exception
from swarm.model.layers.frozen_linear import FrozenLinear
from swarm.model.ops import gpu_sampling
from swarm.model.ops.sampling import sample
from swarm.model.ops.sampling_batch import SamplingBatch
from swarm.model.serving.embed_head import EmbeddingAndHead
from swarm.storage.model_files import ModelFiles
from swarm.wire import serving_pb2 as sv
from swarm.wire.rounds import MAX_SAMPLES, decode_sampling, encode_samples
from swarm.worker.role import WorkerServices
from swarm.worker.serving.client_stream import ClientStream
from swarm.worker.serving.context import ServingContext
from swarm.worker.serving.group.group_head import GroupHead
from swarm.worker.serving.group.group_span import GroupSpan
from swarm.worker.serving.memory_budget import Allocation
from swarm.worker.serving.refusals import RequestRefused

_LOGIT_BYTES = 8  # A logit exists in 16 bits, and then widened.


class RemoteLMHead:
    """Loads the head when it is first asked for. The head may be evicted once it is idle."""

    def __init__(
        self, context: ServingContext, services: WorkerServices, served: sv.ServedModel, files: Callable[[], ModelFiles]
    ) -> None:
        self._context = context
        self._services = services
        self._served = served
        self._files = files
        self._allocation: Allocation | None = None
        self._head: EmbeddingAndHead | None = None
        self._why_missing = ""

    def is_ready(self) -> bool:
        """Return whether it can sample now. If not, it starts loading as soon as there is room."""
        if self._allocation is None:
            try:
                self._allocation = self._start_loading()
            except RequestRefused as refusal:
                self._why_missing = str(refusal)
                return False
        self._context.budget.hold(self._allocation)
        return self._head is not None

    def sample(self, hidden: Tensor, batch: SamplingBatch) -> sv.Samples:
        """Sample a token for each hidden state. It must be ready."""
        assert self._head
        return encode_samples(sample(self._head.logits(hidden), batch))

    def answer(self, stream: ClientStream, request: sv.Sample, tensors: Sequence[Tensor]) -> None:
        """Sample for a route whose own last hop may not."""
        if len(tensors) != 1:
            raise BadCall("the request has the wrong number of tensors")
        self._context.check_hidden(tensors[0][None])
        batch = decode_sampling(request.sampling, len(tensors[0]), self._context.span.meta_model.config.vocab_size)
        if not self.is_ready():
            raise RequestRefused(sv.Refusal.FULL, self._why_missing)
        with torch.inference_mode():
            stream.answer(sv.Output(id=request.id, samples=self.sample(tensors[0], batch)))

    def _start_loading(self) -> Allocation:
        span = self._context.span
        config = span.meta_model.config
        ranks = span.ranks.count if isinstance(span, GroupSpan) else 1
        size = config.vocab_size * (config.hidden_size * span.dtype.itemsize / ranks + MAX_SAMPLES * _LOGIT_BYTES)
        self._context.budget.make_room(size)
        allocation = Allocation(size, self._drop, is_optional=False)
        self._why_missing = "it is loading the head"
        divided = GroupHead(span) if isinstance(span, GroupSpan) else None
        threading.Thread(target=self._load, args=(allocation, divided), name="head", daemon=True).start()
        return allocation

    def _load(self, allocation: Allocation, divided: GroupHead | None) -> None:
        """Read the head on a thread of its own, and hand it to the compute thread."""
        span = self._context.span
        head = None
        why_missing = ""
        try:
            head = EmbeddingAndHead.for_served(
                self._served,
                span.meta_model.config,
                self._files(),
                span.device,
                span.dtype,
                with_embeddings=False,
                new_head=divided.load if divided else FrozenLinear.of,
            )
            if divided:
                divided.connect()
            gpu_sampling.has_kernel(span.device, head.vocabulary)  # Compiling it later would stall every stream.
        except Exception as error:
            why_missing = f"it cannot load the head: {log_exception(error, 'loading the LM head')}"
        self._services.post(functools.partial(self._install, allocation, head, why_missing))

    def _install(self, allocation: Allocation, head: EmbeddingAndHead | None, why_missing: str) -> None:
        if self._allocation is allocation:  # Otherwise it was evicted while it loaded.
            self._head = head
            self._why_missing = why_missing

    def _drop(self) -> None:
        self._allocation = None
        self._head = None
