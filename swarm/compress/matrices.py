"""One view of every kind of matrix: a linear layer's, one that is stored transposed, and an expert's."""

from typing import NamedTuple

from torch import Tensor

from swarm.model.layers.grad_accum_linear import is_transposed
from swarm.model.meta_model import MetaModel, block_part


class MatrixId(NamedTuple):
    name: str  # That of its tensor in the model.
    expert: int = 0


def matrix_names(meta_model: MetaModel, block: int) -> list[str]:
    """Return the tensors of a block that are compressed. Routers are not among them."""
    return list(filter(meta_model.is_quantizable, meta_model.parts[block_part(block)].shapes))


def has_inputs_first(meta_model: MetaModel, name: str) -> bool:
    """Whether the model has a matrix, or each of a stack, as [inputs, outputs]."""
    module = meta_model.module_of(name)
    if meta_model.is_stack(name):
        return bool(getattr(module, "is_transposed", meta_model.config.model_type == "llama4_text"))
    return is_transposed(module)


def as_stack(meta_model: MetaModel, name: str, tensor: Tensor) -> Tensor:
    """Return a view of [experts, inputs, outputs]. A linear layer is one expert."""
    stack = tensor if tensor.ndim == 3 else tensor[None]
    return stack if has_inputs_first(meta_model, name) else stack.mT


def stack_shape(meta_model: MetaModel, name: str) -> tuple[int, ...]:
    return tuple(as_stack(meta_model, name, meta_model.model.get_parameter(name)).shape)


def input_widths(meta_model: MetaModel) -> dict[str, int]:
    """Return the number of inputs of each tensor that is compressed."""
    names = (name for block in range(len(meta_model.blocks)) for name in matrix_names(meta_model, block))
    return {name: stack_shape(meta_model, name)[1] for name in names}
