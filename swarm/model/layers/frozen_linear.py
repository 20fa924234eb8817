"""A frozen weight matrix, as narrow as it can be kept: as it was stored, or quantized."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from swarm.model.layers.grad_accum_linear import product
from swarm.model.ops import linear
from swarm.model.ops.cpu_linear import PANEL, PanelMatrix, suits_kernels
from swarm.model.quantized import cpu_kernels
from swarm.model.quantized.packed_weight import PackedStack, PackedWeight

QUANTIZED_BYTES = {"int8": 1.0, "int4": 0.625}  # The bytes of one weight, with its share of the scales.
GROUP = 32  # This many int4 weights share a scale and a zero point.
_FEW_ROWS = 4
_PACKED_KERNEL_ROWS = 8
_MAX_WIDENED = 1 << 26  # Where no kernel takes a quantized matrix, at most this many weights are widened at a time.
_SLAB = 1 << 24  # This many weights are quantized at a time.


def _quantize(weight: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Return the values and the scales: int8 is symmetric for each row, and int4 is affine for each group.

    In int4, byte j of a group has weights j and j + 16.
    """
    from torchao.quantization import MappingType, choose_qparams_affine, quantize_affine

    weight = weight.float()
    tiny = torch.finfo(torch.float32).tiny
    if kind == "int8":
        block = 1, weight.shape[1]
        scale, zero = choose_qparams_affine(weight, MappingType.SYMMETRIC, block, torch.int8, -127, 127, tiny)
        return quantize_affine(weight, block, scale, zero, torch.int8, -127, 127), scale.reshape(-1)
    weight = functional.pad(weight, (0, -weight.shape[1] % GROUP))
    block = (1, GROUP)
    scale, zero = choose_qparams_affine(weight, MappingType.ASYMMETRIC, block, torch.uint8, 0, 15, tiny, torch.bfloat16)
    values = quantize_affine(weight, block, scale.float(), zero, torch.uint8, 0, 15)
    halves = values.view(len(weight), -1, 2, GROUP // 2)
    pairs = torch.stack([scale, zero.to(scale)], -1).view(len(weight), -1, 2)
    return (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1), pairs


def _take_columns(values: Tensor, scales: Tensor, columns: slice) -> tuple[Tensor, Tensor]:
    """Return some inputs of what `_quantize` returned. In int4 they must begin a group."""
    if values.dtype == torch.int8:
        return values[:, columns].contiguous(), scales
    assert columns.start % GROUP == 0
    groups = slice(columns.start // GROUP, (columns.stop + GROUP - 1) // GROUP)
    by_group = values.unflatten(1, (-1, GROUP // 2))
    return by_group[:, groups].flatten(1).contiguous(), scales[:, groups].contiguous()


class FrozenLinear:
    """A linear layer with frozen weights of shape [outputs, inputs]. Its results are in `dtype`, whatever it holds."""

    def __init__(
        self, values: Tensor, scales: Tensor | None, bias: Tensor | None, inputs: int, dtype: torch.dtype
    ) -> None:
        self.values = values
        self.scales = scales
        self.bias = bias
        self.dtype = dtype
        self.outputs = len(values)
        self.inputs = inputs
        self.gpu_pieces: list[linear.QuantizedMatrix] = []  # This is the GPU kernels' view of quantized weights.
        if values.is_cuda and scales is not None:
            self.gpu_pieces = [linear.QuantizedMatrix.of_frozen(values, scales, inputs, GROUP)]

    @staticmethod
    def of(
        weight: Tensor,
        bias: Tensor | None,
        device: torch.device,
        dtype: torch.dtype,
        quantize: str | None = None,
        integer_products: bool = False,
        columns: slice | None = None,
    ) -> "FrozenLinear":
        """Widening is exact, so a model that is stored in 16 bits gives its fp32 results from half of the bytes.

        With `integer_products`, the CPU kernels round the inputs of a quantized matrix to 8 bits, in groups of 32.
        With `quantize` and `columns`, it keeps only those inputs, with the scales that the whole matrix gets.
        """
        inputs = columns.stop - columns.start if columns else weight.shape[1]
        if bias is not None:
            bias = bias.to(device, dtype)
        has_kernels = suits_kernels(device, dtype, inputs) and len(weight) >= PANEL
        scales = None
        if quantize:
            slab_rows = max(1, _SLAB // weight.shape[1])
            slabs = [_quantize(slab.to(device), quantize) for slab in weight.split(slab_rows)]
            if columns:
                slabs = [_take_columns(*slab, columns) for slab in slabs]
            values = torch.cat([slab_values for slab_values, _ in slabs])
            scales = torch.cat([slab_scales for _, slab_scales in slabs])
        elif has_kernels and weight.dtype in (torch.bfloat16, torch.float16):
            values = weight
        elif device.type == "cpu" and dtype == torch.float32 and not has_kernels:
            values = weight.to(dtype).T.contiguous().T  # PyTorch takes one row through it faster this way round.
        else:
            values = weight.to(device, dtype).contiguous()
        if has_kernels:
            return PanelLinear(PanelMatrix.of(values, scales, bias, integer_products and bool(quantize)))
        return FrozenLinear(values, scales, bias, inputs, dtype)

    def rows(self, start: int, end: int) -> "FrozenLinear":
        """Return a view of some of the outputs."""
        scales = None if self.scales is None else self.scales[start:end]
        bias = None if self.bias is None else self.bias[start:end]
        return FrozenLinear(self.values[start:end], scales, bias, self.inputs, self.dtype)

    def with_tensors(self, replace: Callable[[Tensor], Tensor]) -> "FrozenLinear":
        """Return the same layer on other memory. `replace` gives what stands for each of its tensors."""
        assert type(self) is FrozenLinear
        scales, bias = (None if tensor is None else replace(tensor) for tensor in (self.scales, self.bias))
        return FrozenLinear(replace(self.values), scales, bias, self.inputs, self.dtype)

    def split(self, sizes: Sequence[int]) -> list["FrozenLinear"]:
        return [self.rows(sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]

    def dense(self) -> Tensor:
        """Return the whole matrix in `dtype`."""
        if self.values.dtype == self.dtype:
            return self.values
        if self.scales is None:
            return self.values.to(self.dtype)
        if self.values.dtype == torch.int8:
            return (self.values * self.scales[:, None]).to(self.dtype)
        groups = self.values.view(self.outputs, -1, GROUP // 2)
        scale, zero = self.scales.to(self.dtype).split(1, -1)
        unpacked = torch.cat([groups & 15, groups >> 4], -1)
        return ((unpacked - zero) * scale).flatten(1)[:, : self.inputs]

    def times(self, x: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Return x @ matrix.T + bias + add, for contiguous rows and with no graph.

        The result may be written to `out`, which must be neither `x` nor `add`.
        """
        rows = x.shape[0]
        if self.gpu_pieces and (result := linear.multiply(self.gpu_pieces, x, self.bias, add)) is not None:
            return result
        slab_rows = max(1, _MAX_WIDENED // self.inputs)
        if self.scales is not None and self.outputs > slab_rows:
            slabs = (self.rows(start, start + slab_rows) for start in range(0, self.outputs, slab_rows))
            y = torch.cat([slab.times(x) for slab in slabs], 1)
            return y if add is None else y.add_(add)
        suits_int8_product = self.values.dtype == torch.int8 and self.inputs % 32 == 0 and self.outputs % 32 == 0
        if rows > _FEW_ROWS:
            y = product(x, self.dense())
        elif suits_int8_product and self.scales is not None:
            y = torch._weight_int8pack_mm(x, self.values, self.scales.to(x.dtype))
        else:
            y = x @ self.dense().T
        if self.bias is not None:
            y.add_(self.bias)
        if add is not None:
            y.add_(add)
        return y

    def __call__(self, x: Tensor) -> Tensor:
        """Apply the layer to x of any leading dimensions, with a gradient for x if it needs one."""
        if x.dtype != self.dtype or x.shape[-1] != self.inputs:
            raise TypeError(f"a matrix for {self.inputs} inputs in {self.dtype} got {x.shape[-1]} in {x.dtype}")
        rows = x.reshape(-1, self.inputs).contiguous()
        y = _Frozen.apply(rows, self) if x.requires_grad and torch.is_grad_enabled() else self.times(rows)
        return y.view(*x.shape[:-1], self.outputs)


class PanelLinear(FrozenLinear):
    """A layer whose weights lie in the order in which the CPU kernels read them."""

    def __init__(self, panels: PanelMatrix) -> None:
        self.panels = panels
        self.values = panels.values
        self.scales = panels.scales
        self.bias = None if panels.bias is None else panels.bias.view(-1)[: panels.outputs]
        self.dtype = torch.float32
        self.outputs = panels.outputs
        self.inputs = panels.inputs
        self.gpu_pieces = []

    def rows(self, start: int, end: int) -> FrozenLinear:
        return PanelLinear(self.panels.rows(start, end))

    def with_tensors(self, replace: Callable[[Tensor], Tensor]) -> FrozenLinear:
        return PanelLinear(self.panels.with_tensors(replace))

    def dense(self) -> Tensor:
        return self.panels.dense()

    def times(self, x: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        return self.panels.times(x, add, out)


class PackedLinear(FrozenLinear):
    """A layer whose weights stay as a quantized checkpoint has them, and are widened for each product."""

    def __init__(
        self, pieces: Sequence[PackedWeight], bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        """The pieces lie one below the other."""
        self._pieces = [piece.to(device) for piece in pieces]
        self.values = self._pieces[0].codes
        self.scales = None
        self.bias = None if bias is None else bias.to(device, dtype)
        self.dtype = dtype
        self.outputs = sum(piece.shape[0] for piece in pieces)
        self.inputs = pieces[0].shape[1]
        self.gpu_pieces = [linear.QuantizedMatrix.of_packed(piece) for piece in self._pieces if device.type == "cuda"]
        self._has_kernels = all(cpu_kernels.suits_packed_kernels(piece, dtype) for piece in self._pieces)

    def with_tensors(self, replace: Callable[[Tensor], Tensor]) -> FrozenLinear:
        pieces = [piece.with_tensors(replace) for piece in self._pieces]
        bias = None if self.bias is None else replace(self.bias)
        return PackedLinear(pieces, bias, pieces[0].codes.device, self.dtype)

    def dense(self) -> Tensor:
        pieces = [cpu_kernels.unpack(piece) if self._has_kernels else piece.dense(self.dtype) for piece in self._pieces]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def times(self, x: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        if not self._has_kernels or len(x) > _PACKED_KERNEL_ROWS or len(self._pieces) > 1:
            return super().times(x, add)
        y = cpu_kernels.multiply(x, self._pieces[0])
        if self.bias is not None:
            y.add_(self.bias)
        return y if add is None else y.add_(add)


class JoinedLinear(FrozenLinear):
    """Layers of different forms that take the same inputs, with their outputs side by side."""

    def __init__(self, layers: Sequence[FrozenLinear]) -> None:
        self._layers = list(layers)
        self.values = layers[0].values
        self.dtype = layers[0].dtype
        self.outputs = sum(layer.outputs for layer in layers)
        self.inputs = layers[0].inputs

    def with_tensors(self, replace: Callable[[Tensor], Tensor]) -> FrozenLinear:
        return JoinedLinear([layer.with_tensors(replace) for layer in self._layers])

    def dense(self) -> Tensor:
        return torch.cat([layer.dense() for layer in self._layers])

    def times(self, x: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        y = torch.cat([layer.times(x) for layer in self._layers], 1)
        return y if add is None else y.add_(add)


class _Frozen(torch.autograd.Function):
    """Keeps nothing for the backward pass, where autograd would keep the widened matrix."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: FrozenLinear) -> Tensor:
        ctx.matrix = matrix
        return matrix.times(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return product(gradient.contiguous(), ctx.matrix.dense().T), None


class QuantizedExperts:
    """Stands in for a stack of experts' matrices, of which the family's code takes one at a time."""

    def __init__(
        self, stack: Tensor | PackedStack, device: torch.device, dtype: torch.dtype, quantize: str | None
    ) -> None:
        self.shape = torch.Size(stack.shape)
        self.is_transposed = isinstance(stack, PackedStack) and stack.is_transposed
        self.matrices: list[FrozenLinear]
        if isinstance(stack, PackedStack):
            self.matrices = [PackedLinear(pieces, None, device, dtype) for pieces in stack.experts]
        else:
            self.matrices = [FrozenLinear.of(expert, None, device, dtype, quantize) for expert in stack]

    def __getitem__(self, index: Any) -> Tensor:
        matrix = self.matrices[int(index)].dense()
        return matrix.T if self.is_transposed else matrix

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Llama 4 multiplies by the whole stack at once."""
        if function is not torch.bmm or kwargs:
            return NotImplemented
        inputs, stack = args
        return torch.stack([rows @ stack[expert] for expert, rows in enumerate(inputs)])
