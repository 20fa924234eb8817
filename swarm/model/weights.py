"""Where a part's tensors come from: stored files, whose names may differ from the model's, or a seed."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from swarm.errors import InputError
from swarm.model.layers.frozen_linear import QuantizedExperts
from swarm.model.layers.grad_accum_linear import is_transposed
from swarm.model.meta_model import STORED_VOCABULARY_KEY, MetaModel, Part
from swarm.model.quantized.packed_weight import Packed, PackedStack
from swarm.model.quantized.reader import TensorReader, WeightReader
from swarm.model.weight_names import NamedTensors, WeightNameMapper

NarrowTensors = Iterator[tuple[str, Tensor | Packed]]


def derive_seed(*key: object) -> int:
    """Return a 63-bit seed that depends only on the key."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]) >> 1


def with_new_rows(table: Tensor, rows: int) -> Tensor:
    """Return an embedding or a head with at least this many rows. New ones are the mean of the others."""
    if len(table) >= rows:
        return table
    mean = table.mean(0, dtype=torch.float32).to(table.dtype)
    return torch.cat([table, mean.expand(rows - len(table), *mean.shape)])


class Pretrained:
    """A pretrained model's weights. It reads only the tensors that it is asked for."""

    def __init__(self, meta_model: MetaModel, files: TensorReader) -> None:
        self._meta_model = meta_model
        self._reader = WeightReader(files, meta_model.weight_format)
        self._stored_vocabulary = getattr(meta_model.config, STORED_VOCABULARY_KEY, None)
        self._mapper = WeightNameMapper(meta_model)
        self._sources = self._mapper.sources(self._reader.names())
        missing = [name for part in meta_model.parts.values() for name in part.shapes if name not in self._sources]
        if missing:
            raise InputError(f"the model's files lack {len(missing)} of its tensors, such as {missing[0]}")
        self._added_biases = self._find_added_biases() if meta_model.weight_format else {}

    def _find_added_biases(self) -> dict[str, str]:
        """Return the biases that a quantizer gave to layers that have none, by the stored names of their weights."""
        used = self._meta_model.model.state_dict().keys() & self._sources.keys()
        placed = {stored for name in used for stored in self._sources[name]}
        unplaced = [stored for stored in self._reader.names() if stored.endswith(".bias") and stored not in placed]
        by_weight = {bias.removesuffix("bias") + "weight": bias for bias in unplaced}
        return {weight: bias for weight, bias in by_weight.items() if weight in placed}

    def _check_added_bias(self, stored_weight: str) -> None:
        """Such a bias is left out, which is right only for zeros."""
        bias = self._added_biases.get(stored_weight)
        if bias and self._reader.read(bias).any():
            raise InputError(f"the model stores {bias}, which is not zero, but its config gives that layer no bias")

    def check(self, stored_shapes: Mapping[str, list[int]]) -> None:
        """Refuse files that do not go with the config, as far as `stored_shapes` tells."""
        shapes = {name: list(shape) for part in self._meta_model.parts.values() for name, shape in part.shapes.items()}
        readable_packed = []
        readable_plain = []
        for name, shape in shapes.items():
            stored = self._sources[name][0]
            if self._stored_vocabulary and self._meta_model.has_token_rows(name):
                shape[0] = self._stored_vocabulary
            if self._reader.is_packed(stored):
                if self._reader.stored_name(stored) in stored_shapes:
                    readable_packed.append(name)
            elif self._mapper.is_plain(stored) and stored in stored_shapes and stored_shapes[stored] != shape:
                raise InputError(f"the model stores {stored} as {stored_shapes[stored]}, but its config says {shape}")
            elif stored in stored_shapes and self._meta_model.weight_format and self._meta_model.is_matrix(name):
                readable_plain.append(name)
        # A weight of each kind shows whether the format is what the config says.
        list(self._read_narrow(readable_packed[:1] + readable_plain[:1]))
        for weight, bias in self._added_biases.items():
            if bias in stored_shapes:
                self._check_added_bias(weight)
        for alias, name in self._meta_model.aliases.items():
            if alias in self._sources and self._sources[alias] != self._sources[name]:
                first = self._reader.read(self._sources[name][0])
                second = self._reader.read(self._sources[alias][0])
                if not torch.equal(first, second):
                    raise InputError(
                        f"the model's {alias} differs from {name}: set config.tie_word_embeddings to false"
                    )

    def unquantized(self) -> list[str]:
        """Return the blocks' matrices that cannot stay packed in memory, mostly because they are not stored so."""
        quantizable = filter(self._meta_model.is_quantizable, self._meta_model.aliases)
        return [name for name in quantizable if not self._stays_packed(name)]

    def tensors(self, part: Part) -> NamedTensors:
        return self.read([*part.shapes, *part.constants])

    def narrow_tensors(self, part: Part) -> NarrowTensors:
        """Yield a part's tensors, with those that are stored quantized still packed."""
        return self._read_narrow([*part.shapes, *part.constants])

    def constants(self, part: Part) -> NamedTensors:
        return self.read(part.constants)

    def read(self, names: Iterable[str]) -> NamedTensors:
        """Yield tensors of the model. Those that are stored quantized come in fp32."""
        stored = ((stored, name) for name in names for stored in self._sources.get(name, ()))
        return self._mapper.to_model((stored_name, self._read_dense(stored_name, name)) for stored_name, name in stored)

    def unused(self, dtype: torch.dtype) -> NamedTensors:
        """Yield the stored tensors that the model has no use for, such as a multimodal model's towers.

        Those that are stored quantized come in `dtype`, and the others as they are.
        """
        used = self._meta_model.model.state_dict().keys()
        added_biases = set(self._added_biases.values())
        for name, (stored, *_) in self._sources.items():
            if name not in used and stored not in added_biases:
                tensor = self._reader.read(stored)
                yield stored, tensor.to(dtype) if self._reader.is_packed(stored) else tensor

    def _read_dense(self, stored: str, name: str) -> Tensor:
        self._check_added_bias(stored)
        tensor = self._reader.read(stored)
        if name not in self._meta_model.aliases:
            return tensor
        if tensor.itemsize == 1 or not tensor.is_floating_point():
            raise InputError(f"the model stores {stored} as {tensor.dtype}, with no scales that its config describes")
        if self._stored_vocabulary and self._meta_model.has_token_rows(name):
            return with_new_rows(tensor, self._meta_model.config.vocab_size)
        if self._reader.is_packed(stored) and is_transposed(self._meta_model.module_of(name)):
            return tensor.T  # Quantizers store every layer as [outputs, inputs].
        return tensor

    def _stays_packed(self, name: str) -> bool:
        sources = self._sources.get(name)
        if not (sources and all(map(self._reader.is_packed, sources)) and self._meta_model.is_quantizable(name)):
            return False
        if self._mapper.is_plain(sources[0]):
            return True
        return self._meta_model.is_stack(name) and self._mapper.by_expert(sources) is not None

    def _read_narrow(self, names: Sequence[str]) -> NarrowTensors:
        packed = [name for name in names if self._stays_packed(name)]
        yield from self.read(name for name in names if name not in packed)
        # A span that has held a stack of experts no longer has its parameter.
        shapes = {name: shape for part in self._meta_model.parts.values() for name, shape in part.shapes.items()}
        for name in packed:
            weight = self._read_packed(self._sources[name])
            expected = tuple(shapes[name])
            if is_transposed(self._meta_model.module_of(name)):
                expected = expected[::-1]
            if weight.shape != expected:
                raise InputError(
                    f"the model stores {name} as {list(weight.shape)}, but its config says {list(expected)}"
                )
            yield name, weight

    def _read_packed(self, sources: list[str]) -> Packed:
        for stored in sources:
            self._check_added_bias(stored)
        stack = self._mapper.by_expert(sources)
        if stack is None:
            return self._reader.read_packed(sources[0])
        experts, is_stack_transposed = stack
        pieces: Any = [[self._reader.read_packed(stored) for stored in expert] for expert in experts]
        return PackedStack(pieces, is_stack_transposed)


class RandomInit:
    """The family's own initialisation, drawn on the CPU with a seed per module, so that any layout gets the same."""

    def __init__(self, meta_model: MetaModel, seed: int) -> None:
        self._meta_model = meta_model
        self._seed = seed

    def tensors(self, part: Part) -> NamedTensors:
        model = MetaModel(self._meta_model.config).model if part.constants else self._meta_model.model
        originals = {name: model.get_parameter(name) for name in part.shapes}
        drawn = {name: nn.Parameter(torch.full(shape, torch.nan), False) for name, shape in part.shapes.items()}
        constants = {name: torch.zeros_like(model.get_buffer(name), device="cpu") for name in part.constants}
        for name, tensor in (drawn | constants).items():
            set_tensor(model, name, tensor)
        with torch.random.fork_rng(devices=[]):
            for name, module in modules_inside_out(model):
                if not name or any(held.startswith(name + ".") for held in drawn):
                    torch.default_generator.manual_seed(derive_seed(self._seed, name))
                    model._init_weights(module)
        for name, tensor in originals.items():
            set_tensor(model, name, tensor)
        for name, tensor in (drawn | constants).items():
            if tensor.isnan().any():
                raise InputError(f"model family {model.config.model_type} does not say how to initialise {name}")
            yield name, tensor.detach()

    def narrow_tensors(self, part: Part) -> NarrowTensors:
        return self.tensors(part)

    def constants(self, part: Part) -> NamedTensors:
        if not part.constants:
            return
        for name, value in self.tensors(part):
            if name in part.constants:
                yield name, value


def set_tensor(model: Any, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def set_experts(model: Any, name: str, experts: QuantizedExperts) -> None:
    """Put quantized experts in the place of their stack."""
    owner, _, attribute = name.rpartition(".")
    model.get_submodule(owner)._parameters.pop(attribute)
    setattr(model.get_submodule(owner), attribute, experts)
    model.config._experts_implementation = "eager"  # This one takes one expert's matrix at a time.


def rebuild_buffers(model: Any, device: torch.device) -> None:
    """Compute buffers such as rotary frequencies, in a model whose parameters are still on the meta device."""
    for _, module in modules_inside_out(model):
        buffers = dict(module.named_buffers(recurse=False))
        for name, buffer in buffers.items():
            setattr(module, name, torch.zeros_like(buffer, device=device))
        if buffers:
            model._init_weights(module)


def modules_inside_out(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield children before parents, as `transformers` initialises them."""
    for child_name, child in module.named_children():
        yield from modules_inside_out(child, f"{name}.{child_name}" if name else child_name)
    yield name, module
