"""A range of blocks, run inside the family's own forward pass.

The model is left whole on the meta device, so masks, positions and scaling stay the family's business. Blocks before
the range do nothing, the first held block is handed the stage's input, and the last one ends the pass.
"""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swarm.model.common import DTYPES, is_parameter, seed_device, upload_by_type
from swarm.model.layers.frozen_linear import QuantizedExperts
from swarm.model.layers.fusion import fuse_block
from swarm.model.layers.grad_accum_linear import (
    DeferredGradient,
    PlainProducts,
    Products,
    WeightGradients,
    accumulate_in_place,
    is_linear,
    is_transposed,
    skip_padding_on_device,
)
from swarm.model.layers.rounded_weight import RoundedWeight, is_experts, round_experts
from swarm.model.losses.base import CrossEntropy, Loss, Scalar
from swarm.model.meta_model import EMBEDDING, HEAD, MetaModel, block_part
from swarm.model.recurrent import avoid_fused_mixers
from swarm.model.side_inputs import has_side_inputs, input_width
from swarm.model.training.attention import choose_attention, packed_arguments, packing_tensors, padded_arguments
from swarm.model.training.head import HeadPass, head_chunk_tokens
from swarm.model.training.lora import AdapterSwitch, adapt, set_frozen
from swarm.model.training.loss_call import LossCall, NamedTensors, find_targets
from swarm.model.training.new_tokens import use_token_rows
from swarm.model.training.routers import Routers, router_tensors
from swarm.model.training.vocabulary import Vocabulary
from swarm.model.weights import derive_seed, rebuild_buffers, set_tensor
from swarm.settings import Lora


@dataclass(frozen=True)
class StageInputs:
    """One microbatch at one stage. The ids and labels are on the host, and a stage uploads what it needs of them."""

    ids: Tensor  # They are padded on the right, which a causal model never looks at, so there is no mask.
    labels: Tensor
    hidden: Tensor | None  # The previous stage's output.
    dropout_key: tuple[int, ...] | None  # It seeds the dropout masks, and is None without dropout.
    lengths: Sequence[int] = ()  # With packing, the lengths of the sequences in the one row.
    row_lengths: Sequence[int] = ()  # Without packing, the rows' lengths before padding. If empty, none is padded.
    loss: Loss = field(default_factory=CrossEntropy)
    named: NamedTensors = field(default_factory=NamedTensors)  # They are on the host too.
    without_adapter: bool = False  # The LoRA is switched off.
    loss_weight: float = (
        0.0  # The step's loss has this much of the microbatch's. It is 0 unless the pass is for training.
    )
    keeps_on_host: bool = False  # The activations of `forward` wait for the backward pass in the host's memory.


@dataclass(frozen=True)
class StageOptions:
    """How a stage computes. `recompute` is activation checkpointing, for each block."""

    precision: str = "fp32"
    recompute: bool = False
    is_packed: bool = False
    lora: Lora | None = None
    is_compiled: bool = False
    casts_each_use: bool = False  # Linear layers then keep no rounded copy of their weights.


class _EndOfStage(Exception):
    """Raised after the stage's last block, to end the family's forward pass."""


class PipelineStage:
    """Blocks [first, end) of a model, with the embedding if they are the first and the head if they are the last."""

    def __init__(
        self, config: Any, first: int, end: int, tensors: Mapping[str, Any], device: torch.device, options: StageOptions
    ) -> None:
        """`tensors` has the stage's parameters, whose `.grad` is the accumulator, and what is frozen or constant."""
        meta_model = MetaModel(config)
        self._model = meta_model.model
        self._decoder = meta_model.decoder
        self.is_first = first == 0
        self.is_last = end == len(meta_model.blocks)
        self.blocks = {block_part(index): meta_model.blocks[index] for index in range(first, end)}
        self._device = device
        self._input_width = input_width(self._model)
        self._dtype = DTYPES[options.precision]
        self._weight_gradients = WeightGradients()
        self._rounded: list[Products | RoundedWeight] = []
        self._adapter = AdapterSwitch()
        self.vocabulary = Vocabulary(options.is_compiled)
        self.scalars: dict[str, Scalar] = {}  # Whatever runs in a forward pass may add to these.
        self.head_chunk_tokens = head_chunk_tokens(config.vocab_size, device)
        self._inputs: StageInputs | None = None
        self._output: Tensor | None = None
        rebuild_buffers(self._model, device)
        self._bind(meta_model, tensors, first, end)
        self._reroute_layers(meta_model, options)
        if options.lora:
            for name, module in self._model.named_modules():
                adapt(module, name, tensors, options.lora, self._adapter)
            use_token_rows(meta_model, tensors, options.lora)
        avoid_fused_mixers(self._model)
        choose_attention(self._model, options.is_packed, device)
        if options.is_compiled:
            for block in meta_model.blocks[first:end]:
                fuse_block(block, self._dtype)
        if options.recompute:
            for block in meta_model.blocks[first:end]:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        self._routers = Routers(meta_model, first, end)
        for block in meta_model.blocks[:first]:
            block.forward = self._skip_block
        for index in range(first, end):
            meta_model.blocks[index].register_forward_pre_hook(functools.partial(self._enter_block, index))
        if not self.is_first:
            meta_model.blocks[first].register_forward_pre_hook(self._inject, with_kwargs=True)
        if not self.is_last:
            meta_model.blocks[end - 1].register_forward_hook(self._leave)

    def _bind(self, meta_model: MetaModel, tensors: Mapping[str, Any], first: int, end: int) -> None:
        places = {block_part(index) for index in range(first, end)}
        if self.is_first:
            places.add(EMBEDDING)
        if self.is_last:
            places.add(HEAD)
        token_table = self._model.get_input_embeddings().weight
        runs_embeddings = not has_side_inputs(meta_model.config)
        for name, placeholder in self._model.state_dict(keep_vars=True).items():
            place = meta_model.place_of(name)
            source = meta_model.aliases.get(name, name)
            if place in places and (name in meta_model.aliases or name in tensors):
                set_frozen(self._model, name, tensors[source])
            elif (
                place == EMBEDDING and name in meta_model.aliases and placeholder is not token_table and runs_embeddings
            ):
                # Position tables and the like still run before the blocks, and their result is discarded.
                set_tensor(self._model, name, nn.Parameter(torch.zeros_like(placeholder, device=self._device), False))

    def _reroute_layers(self, meta_model: MetaModel, options: StageOptions) -> None:
        for name, module in self._model.named_modules():
            if isinstance(module, nn.Embedding):
                module.sparse = True  # Its gradient then has only the rows that were looked up, which saves memory too.
            elif is_linear(module) and not module.weight.is_meta:
                products = self._products(module, meta_model.is_quantizable(f"{name}.weight"), options)
                accumulate_in_place(module, products, self._weight_gradients)
                self._rounded.append(products)
            elif self._dtype != torch.float32 and is_experts(module):
                self._rounded += round_experts(module, self._dtype)
        skip_padding_on_device(self._model.get_input_embeddings())

    def _products(self, layer: Any, is_quantizable: bool, options: StageOptions) -> Products:
        if options.precision == "fp8" and is_quantizable:
            from swarm.model.layers.float8_linear import Float8Products, suits_float8  # Importing torchao is slow.

            if suits_float8(layer.weight):
                return Float8Products(layer.weight, is_transposed(layer), options.is_compiled)
        copy_dtype = layer.weight.dtype if options.casts_each_use else self._dtype
        return PlainProducts(layer.weight, is_transposed(layer), copy_dtype)

    @property
    def model(self) -> Any:
        """The family's whole model, of which only this stage's modules have weights."""
        return self._model

    def refresh_weights(self) -> None:
        """Round the weights to the stage's precision again. Call this after they change, before the next pass."""
        for rounded in self._rounded:
            rounded.refresh()

    def release(self) -> None:
        """Let go of the tensors now: hooks tie the model in cycles that only a full collection would free."""
        self._rounded.clear()
        for module in self._model.modules():
            vars(module).pop("forward", None)
            module._parameters.clear()
            for name in [name for name, value in vars(module).items() if isinstance(value, QuantizedExperts)]:
                delattr(module, name)

    def _skip_block(self, *_args: Any, **_kwargs: Any) -> Tensor | None:
        assert self._inputs
        return self._inputs.hidden

    def _inject(self, _block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        assert self._inputs
        hidden = self._inputs.hidden
        if args:
            return (hidden, *args[1:]), kwargs
        return args, kwargs | {"hidden_states": hidden}

    def _enter_block(self, index: int, *_args: Any) -> None:
        assert self._inputs
        if self._inputs.dropout_key is not None:
            seed_device(self._device, derive_seed(*self._inputs.dropout_key, index))

    def _leave(self, _block: nn.Module, _args: tuple, output: Any) -> None:
        self._output = output if isinstance(output, Tensor) else output[0]
        raise _EndOfStage

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32)

    def _upload(self, inputs: StageInputs, others: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tensors = {}
        if inputs.hidden is None:
            tensors["ids"] = inputs.ids
        if inputs.lengths:
            tensors.update(packing_tensors(inputs.lengths))
        tensors.update(others)
        return upload_by_type(tensors, self._device)

    def router_tensors(self, inputs: StageInputs) -> dict[str, Tensor]:
        """Return what a pass must upload for the routers, which is nothing unless it trains a mixture of experts."""
        if not (self._routers.are_present and inputs.loss_weight):
            return {}
        lengths = inputs.lengths or inputs.row_lengths
        return router_tensors(inputs.labels, lengths, bool(inputs.lengths), inputs.loss.mean_over == "targets")

    def _run_decoder(self, inputs: StageInputs, uploaded: Mapping[str, Tensor]) -> Any:
        training = inputs.dropout_key is not None
        if self._model.training != training:
            self._model.train(training)
            avoid_fused_mixers(self._model)
        if inputs.hidden is not None:
            inputs.hidden.requires_grad_(torch.is_grad_enabled())
        self._inputs = inputs
        self._adapter.is_on = not inputs.without_adapter
        self.scalars = {}
        self._enter_block(-1)  # This seeds the embedding's dropout.
        if inputs.lengths:
            arguments = packed_arguments(inputs.lengths, uploaded)
        else:
            arguments = padded_arguments(self._model.config, inputs.ids.shape, self._device)
        if inputs.hidden is None:
            arguments["input_ids"] = uploaded["ids"]
        else:  # Only its shape matters, as the first held block is handed the stage's input.
            arguments["inputs_embeds"] = torch.empty((*inputs.ids.shape, self._input_width), device=self._device)
        if "router_sequence" in uploaded:
            self._routers.begin(uploaded, inputs.loss_weight, self.scalars)
        try:
            with self._autocast():
                return self._decoder(use_cache=False, **arguments)
        except _EndOfStage:
            return self._output
        finally:
            self._inputs = None
            self._output = None
            self._adapter.is_on = True
            self._routers.end()

    def forward(self, inputs: StageInputs) -> Tensor:
        """Return the stage's hidden states, with their graph if gradients are enabled."""
        with keeping_on_host(self._device) if inputs.keeps_on_host else nullcontext():
            result = self._run_decoder(inputs, self._upload(inputs, self.router_tensors(inputs)))
        return result.last_hidden_state if self.is_last else result

    def backward(
        self,
        output: Tensor | list[Tensor],
        gradient: Tensor | list[Tensor] | None,
        hidden: Tensor | None,
        add: bool,
        deferred: list[DeferredGradient] | None = None,
    ) -> Tensor | None:
        """Return the gradient of the input `hidden`; add the parameters' to their accumulators only if `add`.

        With a `deferred` list, the linear layers' weight gradients are left in it for later.
        """
        self._weight_gradients.enabled = add
        self._weight_gradients.deferred = deferred
        try:
            if add or hidden is not None:
                torch.autograd.backward(output, gradient, inputs=None if add else hidden)
        finally:
            self._weight_gradients.deferred = None
        return None if hidden is None else hidden.grad

    def loss(
        self, inputs: StageInputs, weight: float, add: bool, deferred: list[DeferredGradient] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Run the last stage, and return the microbatch's summed loss and the gradient of the stage's input.

        With gradients enabled, the backward pass starts from `weight` times the loss. `add` and `deferred` are as in
        `backward`, but the head never defers, as that would keep the gradient of all its logits.
        """
        call = LossCall(inputs.loss, inputs.labels, inputs.lengths, inputs.named)
        uploaded = self._upload(inputs, call.host_tensors() | self.router_tensors(inputs))
        states, head = self._run_to_head(inputs, uploaded, call.candidates(uploaded), add)
        total = call.run(head, uploaded, weight)
        self.scalars.update(call.scalars)
        if not torch.is_grad_enabled():
            return total, None
        return total, self.backward(states, head.states_gradient(), inputs.hidden, add, deferred)

    def score(self, inputs: StageInputs) -> Tensor:
        """Run the last stage without gradients, and return each target's log-probability at the loss's temperature."""
        predicting, targets = find_targets(inputs.labels)
        uploaded = self._upload(inputs, {"predicting": predicting, "targets": targets})
        wanted = Loss()
        wanted.temperature = inputs.loss.temperature
        with torch.no_grad():
            _, head = self._run_to_head(inputs, uploaded, None, add=False)
            return head.all_quantities(wanted)["log_probs"]

    def take_scalars(self) -> dict[str, Scalar]:
        """Return the named scalars of the pass that has just run."""
        scalars = self.scalars
        self.scalars = {}
        return scalars

    def _run_to_head(
        self, inputs: StageInputs, uploaded: Mapping[str, Tensor], candidates: Tensor | None, add: bool
    ) -> tuple[Tensor, HeadPass]:
        """Run the blocks, and return the hidden states that predict a target, and the head's pass over them."""
        result = self._run_decoder(inputs, uploaded)
        states = result.last_hidden_state.flatten(0, 1).index_select(0, uploaded["predicting"])

        def logits_of(chunk: Tensor) -> Tensor:
            with self._autocast(), self._decoder_returning(result, chunk[None]):
                return self._model(inputs_embeds=chunk[None]).logits.squeeze(0)

        def backward(outputs: list[Tensor], gradients: list[Tensor] | None, chunk: Tensor) -> Any:
            return self.backward(outputs, gradients, chunk, add)

        targets = uploaded["targets"]
        head = HeadPass(states, targets, candidates, self.head_chunk_tokens, self.vocabulary, logits_of, backward)
        return states, head

    @contextmanager
    def _decoder_returning(self, result: Any, states: Tensor) -> Iterator[None]:
        """Lets the family's own code turn hidden states into logits, with whatever scale or cap it applies."""
        result = copy.copy(result)
        result.last_hidden_state = states
        self._decoder.forward = lambda *_args, **_kwargs: result
        try:
            yield
        finally:
            del self._decoder.forward


def keeping_on_host(device: torch.device) -> AbstractContextManager[None]:
    """Graphs built inside keep their activations in the host's memory. PyTorch's own hooks would copy weights too."""

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        if is_parameter(tensor) or tensor.device.type != device.type:
            return tensor.detach(), tensor.device
        return tensor.detach().to("cpu", non_blocking=device.type == "cuda", copy=True), tensor.device

    def unpack(saved: tuple[Tensor, torch.device]) -> Tensor:
        tensor, original_device = saved
        return tensor.to(original_device, non_blocking=True)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def trainable(value: Tensor, accumulator: Tensor) -> nn.Parameter:
    """Return a parameter over `value` whose gradients add up in `accumulator`."""
    parameter = nn.Parameter(value)
    parameter.grad_dtype = accumulator.dtype
    parameter.grad = accumulator
    return parameter
