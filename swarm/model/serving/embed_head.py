"""What lies outside a model's blocks, run by the family's own code: the embedding, the final norm and the LM head."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from swarm.model.common import upload
from swarm.model.layers.frozen_linear import FrozenLinear, PanelLinear
from swarm.model.meta_model import EMBEDDING, HEAD, MetaModel
from swarm.model.quantized.reader import TensorReader
from swarm.model.serving.family_hooks import block_input, block_output, skip_attention_masks, zero_parameter
from swarm.model.side_inputs import input_width, stream_width
from swarm.model.weights import Pretrained, rebuild_buffers, set_tensor

_FINAL_NORMS = "norm", "final_layer_norm", "final_layernorm", "ln_f"


class HeadSettings(Protocol):
    """What a `ServedModel` says about the head."""

    blocks_return_tuples: bool
    quantize_head: str
    integer_products: bool


class _ReachedBlocks(Exception):
    """Ends the family's forward pass at the first block, and carries that block's input."""


class _BlocksPlaceholder(nn.Module):
    """Stands for all of the blocks. It returns the output that this thread has set, or else ends the pass."""

    def __init__(self, first_block: nn.Module, returns_tuples: bool) -> None:
        super().__init__()
        for name in ("attention_type", "block_type"):  # Families choose a block's mask by these.
            setattr(self, name, getattr(first_block, name, None))
        self._returns_tuples = returns_tuples
        self.thread = threading.local()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.thread.output is None:
            raise _ReachedBlocks(block_input(args, kwargs))
        return block_output(self.thread.output, self._returns_tuples)


class EmbeddingAndHead:
    """Turns token ids into the first block's input, and the last block's output into logits. It is thread-safe."""

    def __init__(
        self,
        config: Any,
        reader: TensorReader | None,
        device: torch.device,
        dtype: torch.dtype,
        returns_tuples: bool,
        with_embeddings: bool = True,
        replaced: Mapping[str, Tensor] | None = None,
        quantize: str | None = None,
        integer_products: bool = False,
        with_head: bool = True,
        new_head: Callable[..., FrozenLinear] = FrozenLinear.of,
    ) -> None:
        """`replaced` has tensors that take the place of the stored ones: all, if there is no `reader`.

        `quantize` is for the head, whose matrix `new_head` builds.
        """
        meta_model = MetaModel(config)
        self._model = meta_model.model.eval().requires_grad_(False)
        self._decoder = meta_model.decoder
        self.device = device
        self._dtype = dtype
        head = self._model.get_output_embeddings()
        stored = None if reader is None else Pretrained(meta_model, reader)
        head_weight = self._load(meta_model, stored, with_embeddings, with_head, replaced or {})
        if head_weight is not None:
            self._head = new_head(head_weight, head.bias, device, dtype, quantize, integer_products)
            head.forward = self._head
        self._blocks = _BlocksPlaceholder(meta_model.blocks[0], returns_tuples)
        del meta_model.blocks[1:]
        meta_model.blocks[0] = self._blocks
        skip_attention_masks(self._model.config)
        self._table = self._model.get_input_embeddings()
        self._input_width = input_width(self._model)
        self.vocabulary: int = self._table.num_embeddings
        self._is_plain_lookup = with_embeddings and self._embeds_by_lookup()
        # These are set if they are all that the family applies after its blocks, so that its code can be bypassed.
        self._norm: nn.Module | None = None
        self._rms_norm: tuple[Tensor, float] | None = None  # The weight and epsilon of a norm that the kernels have.
        if with_head:
            self._find_plain_norm()

    @classmethod
    def for_served(
        cls,
        served: HeadSettings,
        config: Any,
        reader: TensorReader,
        device: torch.device,
        dtype: torch.dtype,
        with_embeddings: bool = True,
        replaced: Mapping[str, Tensor] | None = None,
        new_head: Callable[..., FrozenLinear] = FrozenLinear.of,
    ) -> "EmbeddingAndHead":
        """Return the ends of a served model, so that front ends and workers compute the same logits."""
        lossy = (served.quantize_head or None, served.integer_products)
        returns_tuples = served.blocks_return_tuples
        return cls(config, reader, device, dtype, returns_tuples, with_embeddings, replaced, *lossy, new_head=new_head)

    def _load(
        self,
        meta_model: MetaModel,
        stored: Pretrained | None,
        with_embeddings: bool,
        with_head: bool,
        replaced: Mapping[str, Tensor],
    ) -> Tensor | None:
        """Load all but the head's matrix, and return that."""
        model = self._model
        head = model.get_output_embeddings()
        rebuild_buffers(model, self.device)
        head_weight = None
        for name, meta_tensor in model.state_dict(keep_vars=True).items():
            place = meta_model.place_of(name)
            is_parameter = name in meta_model.aliases
            if place == EMBEDDING and is_parameter and not with_embeddings:
                set_tensor(model, name, zero_parameter(meta_tensor.shape, self.device, self._dtype))
            elif place == EMBEDDING or (place == HEAD and with_head):
                own: Iterable[tuple[str, Tensor]] = ()
                if name in replaced:
                    own = [(name, replaced[name])]
                elif stored:
                    own = stored.read([meta_model.aliases.get(name, name)])
                for _, tensor in own:
                    if meta_model.module_of(name) is head and tensor.ndim == 2:
                        head_weight = tensor
                    elif is_parameter:
                        set_tensor(model, name, nn.Parameter(tensor.to(self.device, self._dtype), False))
                    else:
                        set_tensor(model, name, tensor.to(self.device))
        return head_weight

    @torch.inference_mode()
    def _embeds_by_lookup(self) -> bool:
        """Return whether the family adds no positions or scale to its table, so that its code can be bypassed."""
        ids = torch.arange(self.vocabulary)[None, -3:]
        positions = torch.tensor([[0, 1, 5]])
        return torch.equal(self._run_until_blocks(ids, positions), self._table(ids.to(self.device)))

    @torch.inference_mode()
    def _find_plain_norm(self) -> None:
        norm = next((getattr(self._decoder, name) for name in _FINAL_NORMS if hasattr(self._decoder, name)), None)
        width = self._head.inputs
        if not isinstance(norm, nn.Module) or stream_width(self._model.config) != width:
            return
        random = torch.randn(4, width, generator=torch.Generator().manual_seed(0))
        hidden = (random * torch.tensor([[1e-3], [0.1], [1], [30]])).to(self.device, self._dtype)
        normalized = norm(hidden)
        if not torch.equal(self._head(normalized).float(), self.logits(hidden)):
            return
        if not torch.equal(normalized, self.normalize(hidden)):
            return
        self._norm = norm
        epsilon = getattr(norm, "variance_epsilon", None)
        if isinstance(self._head, PanelLinear) and epsilon is not None:
            weight = norm.get_parameter("weight")
            if torch.allclose(functional.rms_norm(hidden, (width,), weight, epsilon), normalized, 1e-5, 0):
                self._rms_norm = (weight, epsilon)

    def _run_until_blocks(self, ids: Tensor, positions: Tensor) -> Tensor:
        self._blocks.thread.output = None
        try:
            self._decoder(
                input_ids=upload(ids, self.device), position_ids=upload(positions, self.device), use_cache=False
            )
        except _ReachedBlocks as reached:
            return reached.args[0]
        raise RuntimeError("the model skipped its blocks")

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Return the first block's input for [rows, tokens] of ids."""
        if not self._is_plain_lookup:
            return self._run_until_blocks(ids, positions)
        if type(self._table) is nn.Embedding:
            return torch.embedding(self._table.weight, upload(ids, self.device))
        return self._table(upload(ids, self.device))

    def logits(self, hidden: Tensor) -> Tensor:
        """Return [tokens, vocabulary] of logits for [tokens, hidden size] of the last block's output."""
        hidden = self._on_device(hidden)
        head = self._head
        if self._norm is None:
            return self._run_after_blocks(self._model, hidden).logits[:, 0].float()
        if hidden.ndim != 2 or hidden.shape[1] != head.inputs:
            raise TypeError(f"a head for rows of {head.inputs} got {tuple(hidden.shape)}")
        if not isinstance(head, PanelLinear):
            return head.times(self._norm(hidden).contiguous()).float()
        if self._rms_norm:
            return head.panels.times_normalized(hidden.contiguous(), *self._rms_norm)
        return head.panels.times_normalized(self._norm(hidden).contiguous(), None, 0.0)

    def normalize(self, hidden: Tensor) -> Tensor:
        """Return the base model's `last_hidden_state` for [tokens, hidden size] of the last block's output."""
        hidden = self._on_device(hidden)
        if self._norm is None:
            return self._run_after_blocks(self._decoder, hidden).last_hidden_state[:, 0]
        return self._norm(hidden)

    def _on_device(self, hidden: Tensor) -> Tensor:
        if hidden.device == self.device and hidden.dtype == self._dtype:
            return hidden
        return upload(hidden, self.device).to(self._dtype)

    def _run_after_blocks(self, module: nn.Module, hidden: Tensor) -> Any:
        unused_input = hidden.new_zeros(len(hidden), 1, self._input_width)
        self._blocks.thread.output = hidden[:, None]
        try:
            return module(inputs_embeds=unused_input, use_cache=False)
        finally:
            self._blocks.thread.output = None
