"""Frozen blocks that serve many callers, each with its own range, KV cache and adapter.

As in a training stage, they run inside the family's own forward pass, which supplies masks and positions. Blocks
before a call's range do nothing, and the last block of the range ends the pass.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from swarm.errors import BadCall
from swarm.model.common import DTYPES, rope_threshold, seed_device
from swarm.model.layers.frozen_linear import FrozenLinear, JoinedLinear, PackedLinear, QuantizedExperts
from swarm.model.layers.grad_accum_linear import is_linear, is_transposed, linear_sizes
from swarm.model.layers.packed_panels import panel_linear, suit_panels
from swarm.model.meta_model import EMBEDDING, MetaModel, block_part
from swarm.model.quantized.packed_weight import Packed, PackedStack, PackedWeight
from swarm.model.recurrent import NO_PREFIX_TUNING, avoid_fused_mixers, block_kinds, has_only_state, is_recurrent
from swarm.model.serving.adapter import Adapter, Dropout
from swarm.model.serving.batch_loras import BatchLoras
from swarm.model.serving.family_hooks import zero_parameter
from swarm.model.serving.fused_llama import FUSED, FusedLlamaBlock, can_fuse
from swarm.model.serving.kv_cache import CACHE, ContiguousKVCache
from swarm.model.serving.span_axes import SpanAxes
from swarm.model.serving.span_shard import SpanShard
from swarm.model.side_inputs import NO_SHARED_PREFIX, input_width, shares_keys_and_values
from swarm.model.weights import derive_seed, rebuild_buffers, set_tensor

Prepared = FrozenLinear | QuantizedExperts  # A span uses these as they are. Such a linear layer adds its own bias.


def avoid_cudnn_attention() -> None:
    """PyTorch prefers cuDNN's attention on an H100, which plans anew for each shape. In serving few shapes recur."""
    torch.backends.cuda.enable_cudnn_sdp(False)


@dataclass(frozen=True)
class ForwardArgs:
    """The inputs of one forward pass through blocks [first, end)."""

    first: int
    end: int
    hidden: Tensor
    positions: Tensor
    mask: Tensor | None = None  # It covers the prefix, the cached tokens and the new ones.
    max_position: int = 0  # The highest position of the whole call that these tokens belong to.
    adapter: Adapter | None = None
    dropout: Dropout | None = None
    with_base_dropout: bool = False
    batch_loras: BatchLoras | None = None  # In a ragged batch, each sequence has its own adapter.

    def to(self, device: torch.device) -> "ForwardArgs":
        mask = None if self.mask is None else self.mask.to(device)
        return replace(self, hidden=self.hidden.to(device), positions=self.positions.to(device), mask=mask)


class _EndOfRange(Exception):
    """Ends the family's forward pass after the call's last block."""


class _OriginalBlock(nn.Module):
    """A block with the forward method that it came with."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block
        self.forward = block.forward


class SpanModel:
    """The blocks that a worker holds. It starts with none, and they are loaded and dropped one by one."""

    is_offloaded = False

    def __init__(
        self,
        config: Any,
        device: torch.device,
        precision: str,
        quantize: str | None = None,
        integer_products: bool = False,
        axes: SpanAxes | None = None,
    ) -> None:
        """With `axes` it is one rank of a device group. It then holds and takes what its `SpanPlan` gives that rank."""
        self.meta_model = meta_model = MetaModel(config)
        self.shard = SpanShard(meta_model, quantize, axes) if axes else None
        self.device = device
        self.dtype = DTYPES[precision]
        self.fused_blocks: dict[int, FusedLlamaBlock] = {}
        self.revision = 0  # It rises whenever a fused block comes or goes.
        self.returns_tuples = False
        self.on_progress: Callable[[], None] = lambda: None  # It is called after each block, forward or backward.
        self._model = meta_model.model.eval().requires_grad_(False)
        self._embedding_width = input_width(self._model)
        self._kinds = block_kinds(config)
        self.quantize = quantize
        self._integer_products = integer_products
        self._matrices: dict[nn.Module, FrozenLinear] = {}
        # These two are set while `run` runs.
        self._call: ForwardArgs
        self._hidden: Tensor | None = None
        if (quantize or meta_model.weight_format) and meta_model.has_experts:
            self._model.config._experts_implementation = "eager"  # It takes one expert's matrix at a time.
        rebuild_buffers(self._model, device)
        for name, parameter in self._model.named_parameters():
            if meta_model.place_of(name) == EMBEDDING:
                set_tensor(self._model, name, zero_parameter(parameter.shape, device, self.dtype))
        for index, block in enumerate(meta_model.blocks):
            block.forward = functools.partial(self._run_block, index, _OriginalBlock(block))
        if rope_threshold(config):
            rotary = meta_model.decoder.rotary_emb
            rotary.forward = functools.partial(self._rope_tables, rotary.forward)

    # Loading and dropping blocks.

    def hold(self, index: int, tensors: Iterable[tuple[str, Tensor | Packed | Prepared]]) -> None:
        """Load one block. It touches no other, so calls to those may run meanwhile."""
        block = self.meta_model.blocks[index]
        linear_tensors: dict[str, Any] = {}
        for full_name, tensor in tensors:
            name = full_name.removeprefix(f"{self.meta_model.blocks_name}.{index}.")
            module_name, _, attribute = name.rpartition(".")
            module = block.get_submodule(module_name)
            if isinstance(tensor, PackedWeight | FrozenLinear):
                linear_tensors[name] = tensor
            elif isinstance(tensor, QuantizedExperts):
                module._parameters.pop(attribute, None)
                setattr(module, attribute, tensor)
                self._model.config._experts_implementation = "eager"
            elif isinstance(tensor, Tensor) and is_linear(module):
                needs_transpose = is_transposed(module) and attribute == "weight"
                linear_tensors[name] = tensor.T if needs_transpose else tensor
            elif isinstance(tensor, PackedStack) or (self.quantize and self.meta_model.is_stack(full_name)):
                module._parameters.pop(attribute, None)
                setattr(module, attribute, QuantizedExperts(tensor, self.device, self.dtype, self.quantize))
            elif full_name in self.meta_model.aliases:
                set_tensor(block, name, nn.Parameter(tensor.to(self.device, self.dtype), False))
            else:
                set_tensor(block, name, tensor.to(self.device))
        if can_fuse(self.meta_model.config):
            matrices = {names: self._load_linears(index, names, linear_tensors) for names in FUSED}
            axis = self.shard.axes.tensor if self.shard else None
            self.fused_blocks[index] = FusedLlamaBlock(index, block, matrices, axis)
            self.revision += 1
        else:
            for name, module in block.named_modules():
                if is_linear(module):
                    self._load_linears(index, [name], linear_tensors)

    def _load_linears(self, index: int, names: Sequence[str], tensors: dict[str, Any]) -> FrozenLinear:
        """Load linear layers as one matrix, of which each gets a view. Their own parameters stay on the meta device."""
        has_packed = any(not isinstance(tensors[f"{name}.weight"], Tensor) for name in names)
        has_panels = suit_panels([tensors[f"{name}.weight"] for name in names], self.device, self.dtype)
        if has_packed and len(names) > 1 and not has_panels:
            return JoinedLinear([self._load_linears(index, [name], tensors) for name in names])
        weights = [tensors.pop(f"{name}.weight") for name in names]
        biases = [tensors.pop(f"{name}.bias") for name in names if f"{name}.bias" in tensors]
        bias = torch.cat(biases) if biases else None
        first_name = f"{self.meta_model.blocks_name}.{index}.{names[0]}.weight"
        quantize = self.quantize if self.meta_model.is_quantizable(first_name) else None
        columns = self.shard.columns_to_keep(first_name) if self.shard else None
        matrix: FrozenLinear
        views: list[FrozenLinear]
        if isinstance(weights[0], FrozenLinear):
            matrix = weights[0]
            views = [matrix]
        elif has_panels:
            matrix = panel_linear(weights, bias, self._integer_products)
            views = matrix.split([weight.shape[0] for weight in weights])
        elif has_packed:
            matrix = PackedLinear(weights, bias, self.device, self.dtype)
            views = [matrix]
        else:
            matrix = FrozenLinear.of(
                torch.cat(weights), bias, self.device, self.dtype, quantize, self._integer_products, columns
            )
            views = matrix.split([len(weight) for weight in weights])
        for name, view in zip(names, views, strict=True):
            module = self.meta_model.blocks[index].get_submodule(name)
            self._matrices[module] = view
            module.forward = functools.partial(self._run_linear, (index, name), module)
        return matrix

    def drop(self, index: int) -> None:
        """Free one block's weights."""
        self.fused_blocks.pop(index, None)
        self.revision += 1
        for module in self.meta_model.blocks[index].modules():
            if self._matrices.pop(module, None):
                del module.forward
            for name, value in list(vars(module).items()):
                if isinstance(value, QuantizedExperts):
                    delattr(module, name)
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(torch.empty_like(parameter, device="meta"), False))

    def block_bytes(self, index: int) -> float:
        """Return the memory of one block's weights."""
        return self.meta_model.frozen_bytes(self.meta_model.parts[block_part(index)], self.dtype, self.quantize)

    # Adapters.

    def check_adapter(self, adapter: Adapter, first: int, end: int) -> None:
        """Raise BadCall unless the adapter fits blocks [first, end)."""
        if any(not first <= entry.block < end for entry in adapter.entries):
            raise BadCall("the adapter names a block outside the range")
        try:
            self._check_adapter_shapes(adapter)
        except BadCall:
            raise
        except (AttributeError, TypeError, ValueError) as error:
            raise BadCall(f"the adapter does not fit the model: {error}") from None
        prefix_lengths = {tensor.shape[2] for pair in adapter.prefix.values() for tensor in pair}
        if adapter.prefix and is_recurrent(self.meta_model.config):
            raise BadCall(NO_PREFIX_TUNING)
        if adapter.prefix and shares_keys_and_values(self.meta_model.config):
            raise BadCall(NO_SHARED_PREFIX)
        if adapter.prefix and (len(adapter.prefix) != end - first or len(prefix_lengths) > 1):
            raise BadCall("a prefix must have the same length in every block")

    def _check_adapter_shapes(self, adapter: Adapter) -> None:
        blocks = self.meta_model.blocks
        for (block, name), loras in adapter.loras.items():
            inputs, outputs = linear_sizes(blocks[block].get_submodule(name))
            for lora in loras:
                rank = len(lora.a)
                if lora.a.shape != (rank, inputs) or lora.b.shape != (outputs, rank):
                    raise BadCall(f"the LoRA on {name} of block {block} has the wrong shape")
        for (block, name), terms in adapter.deltas.items():
            *experts, rows, columns = self._whole_shape(block, name)
            for left, right, _ in terms:
                rank = left.shape[-1]
                if left.shape != (*experts, rows, rank) or right.shape != (*experts, rank, columns):
                    raise BadCall(f"the LoRA on {name} of block {block} has the wrong shape")
        for block, tensors in adapter.parameters.items():
            for name, tensor in tensors.items():
                if tensor.shape != self._whole_shape(block, name):
                    raise BadCall(f"the adapter's {name} of block {block} has the wrong shape")

    def _whole_shape(self, block: int, name: str) -> torch.Size:
        shape = self.meta_model.blocks[block].get_parameter(name).shape  # A rank may hold only a slice.
        return self.meta_model.parts[block_part(block)].shapes.get(
            f"{self.meta_model.blocks_name}.{block}.{name}", shape
        )

    def _base_parameter(self, block: nn.Module, name: str) -> Tensor:
        """Return a parameter's values in the layout of the family's own module."""
        module = block.get_submodule(name.rpartition(".")[0])
        matrix = self._matrices.get(module)
        if matrix is None:
            return block.get_parameter(name)
        return matrix.dense().T if is_transposed(module) else matrix.dense()

    # The forward pass.

    def fetch(self, index: int, blocks: range) -> None:
        """Have a block's weights on the device, in a pass through these blocks. After the last, give their end."""

    def new_cache(self, adapter: Adapter | None) -> ContiguousKVCache:
        return ContiguousKVCache(self.meta_model.config, adapter, self.dtype)

    def run(self, call: ForwardArgs, cache: ContiguousKVCache | None = None) -> Tensor:
        """Return the last block's output, with its graph if gradients are enabled."""
        if cache is None and call.adapter and call.adapter.prefix:
            cache = self.new_cache(call.adapter)
        if self._model.training != call.with_base_dropout:
            self._model.train(call.with_base_dropout)
            avoid_fused_mixers(self._model)
        self._call = call
        self._hidden = call.hidden
        unused_input = call.hidden.new_zeros((*call.hidden.shape[:2], self._embedding_width))
        options = {"attention_mask": call.mask, "position_ids": call.positions, CACHE: cache}
        try:
            self.meta_model.decoder(inputs_embeds=unused_input, use_cache=cache is not None, **options)
            raise RuntimeError("the model skipped a block")
        except _EndOfRange:
            if cache is not None:
                cache.length += call.hidden.shape[1]
            return self._hidden
        finally:
            del self._call
            self._hidden = None

    def _run_block(self, index: int, original: _OriginalBlock, *args: Any, **kwargs: Any) -> Any:
        """Stand in for a block's forward method."""
        call = self._call
        if index < call.first:
            return call.hidden
        if args:
            args = (self._hidden, *args[1:])
        else:
            kwargs["hidden_states"] = self._hidden
        if call.hidden.shape[1] == 1 and call.mask is not None and has_only_state(self._kinds[index]):
            # The families never mask a lone token, but a chunk of a replay may be one token of padding.
            kwargs["attention_mask"] = call.mask[:, -1:]
        if call.with_base_dropout:
            seed_device(self.device, derive_seed(call.dropout, index))
        replaced = None
        if call.adapter:
            replaced = call.adapter.replacements(index, functools.partial(self._base_parameter, original.block))
        if replaced:
            tensors = {f"block.{name}": tensor.to(self.dtype) for name, tensor in replaced.items()}
            result = functional_call(original, tensors, args, kwargs)
        else:
            result = original.forward(*args, **kwargs)
        self.returns_tuples = not isinstance(result, Tensor)
        self._hidden = result[0] if self.returns_tuples else result
        self.on_progress()
        if self._hidden.requires_grad:
            self._hidden.register_hook(lambda _: self.on_progress())
        if index == call.end - 1:
            raise _EndOfRange
        return result

    def _run_linear(self, key: tuple[int, str], module: Any, x: Tensor) -> Tensor:
        """Stand in for a linear layer's forward method, and add the call's LoRAs."""
        matrix = self._matrices[module]
        call = self._call
        weight = module._parameters["weight"]
        if weight.is_meta:
            y = matrix(x)
        else:  # An adapter has replaced the weight.
            bias = module._parameters.get("bias")
            if bias is None or bias.is_meta:
                bias = matrix.bias
            y = nn.functional.linear(x, weight.T if is_transposed(module) else weight, bias)
        if call.adapter:
            for lora in call.adapter.loras.get(key, ()):
                y = lora.add_to(y, x, call.dropout)
        if call.batch_loras:
            call.batch_loras.add_to(y, x, key[0], key[1:], y.shape[-1:])
        return y

    def _rope_tables(self, forward: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        """Give a chunk or a replay the LongRoPE frequencies of the call that its tokens first came in."""
        extended = nn.functional.pad(position_ids, (0, 1), value=self._call.max_position)
        return tuple(table[:, :-1] for table in forward(x, extended))
