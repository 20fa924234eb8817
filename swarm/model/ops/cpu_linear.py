"""A frozen matrix in the layout of the CPU kernels: panels of 32 outputs, each in the order of its inputs."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from swarm.model.kernels import cpu

PANEL = 32
GROUP = 32  # The inputs are a multiple of this.
# These are as in matrix.h. The key is the type of the values, and whether they are multiplied in integers.
_FORMATS = {
    (torch.float32, False): 0,
    (torch.bfloat16, False): 1,
    (torch.float16, False): 2,
    (torch.int8, False): 3,
    (torch.uint8, False): 4,
    (torch.int8, True): 5,
    (torch.uint8, True): 6,
}
_BF12 = 7
_SAMPLE = 1 << 18  # About this many weights decide which high bytes are common.
_WEIGHTS_PER_OUTLIER = 256  # With more outliers than this allows, they would cost more time than the bytes save.


def suits_kernels(device: torch.device, dtype: torch.dtype, inputs: int) -> bool:
    return cpu.serves(device, dtype) and inputs % GROUP == 0


def _by_panel(tensor: Tensor) -> Tensor:
    """Return [panels, PANEL, ...] for [outputs, ...], with zeros after the last output."""
    if missing := -len(tensor) % PANEL:
        tensor = functional.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, missing))
    return tensor.unflatten(0, (-1, PANEL))


def _lay_out(values: Tensor, has_integer_products: bool) -> Tensor:
    """Return [panels, inputs / n, outputs, n], where an instruction takes n inputs of one output together."""
    panels = _by_panel(values)
    if values.dtype == torch.uint8:  # An int4 byte then has outputs j and j + 16, and no longer those inputs.
        groups = panels.unflatten(2, (-1, GROUP // 2))
        low, high = torch.cat([groups & 15, groups >> 4], -1).flatten(2).chunk(2, 1)
        panels = low | high << 4
    elif has_integer_products:
        panels = panels ^ -128  # The kernels read these bytes without a sign, as the weight plus 128.
    together = 1
    if has_integer_products:
        together = 4
    elif values.dtype == torch.bfloat16:
        together = 2
    return panels.unflatten(2, (-1, together)).transpose(1, 2)


class _Compression(NamedTuple):
    """What bf16 weights need beside their 12 bits. bf12.h describes the format."""

    high_bytes: Tensor
    outlier_starts: Tensor
    outliers: Tensor


def _compress(panels: Tensor) -> tuple[Tensor, _Compression] | None:
    """Return bf16 panels in 12 bits a weight, or None if too many would be outliers or the build lacks the format."""
    sample = panels.view(-1)[:: panels.numel() // _SAMPLE | 1].view(torch.int16)
    counts = torch.bincount(sample >> 8 & 255, minlength=256)
    counts[0] = len(sample) + 1  # Outliers are stored as zeros.
    high_bytes = counts.topk(16).indices.to(torch.uint8)
    panel_weights = panels[0].numel()
    values = torch.empty(len(panels), panel_weights * 3 // 2, dtype=torch.uint8)
    starts = torch.empty(len(panels) + 1, dtype=torch.int64)
    outliers = torch.empty(panels.numel() // _WEIGHTS_PER_OUTLIER, dtype=torch.int64)
    addresses = (tensor.data_ptr() for tensor in (high_bytes, values, starts, outliers))
    if not cpu.kernels.compress(panels.data_ptr(), len(panels), panel_weights, *addresses, len(outliers)):
        return None
    return values, _Compression(high_bytes, starts, outliers[: starts[-1]].clone())


@dataclass(eq=False)
class PanelMatrix:
    """The weights, scales and bias of a linear layer. The first dimension of each counts panels."""

    values: Tensor
    scales: Tensor | None
    bias: Tensor | None
    format: int
    outputs: int
    inputs: int
    compression: _Compression | None = None

    def __post_init__(self) -> None:
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in (self.values, self.scales, self.bias)]
        compression = [tensor.data_ptr() for tensor in self.compression or ()]
        self._struct = cpu.KernelMatrix(*pointers, self.format, self.outputs, self.inputs, *compression)
        self.address = ctypes.addressof(self._struct)

    @classmethod
    def of(
        cls, values: Tensor, scales: Tensor | None, bias: Tensor | None, has_integer_products: bool = False
    ) -> "PanelMatrix":
        """Copy a matrix that has a row for each output, as `FrozenLinear` has it."""
        if scales is not None:
            scales = _by_panel(scales)
            scales = scales.transpose(1, 2).contiguous() if values.dtype == torch.uint8 else scales
        if bias is not None:
            bias = _by_panel(bias).contiguous()
        panels = _lay_out(values.detach(), has_integer_products).contiguous()
        shape = (len(values), panels.shape[1] * panels.shape[3])
        if values.dtype == torch.bfloat16 and (compressed := _compress(panels)):
            return cls(compressed[0], None, bias, _BF12, *shape, compressed[1])
        return cls(panels, scales, bias, _FORMATS[values.dtype, has_integer_products], *shape)

    def with_tensors(self, replace: Callable[[Tensor], Tensor]) -> "PanelMatrix":
        scales, bias = (None if tensor is None else replace(tensor) for tensor in (self.scales, self.bias))
        compression = _Compression(*map(replace, self.compression)) if self.compression else None
        return PanelMatrix(replace(self.values), scales, bias, self.format, self.outputs, self.inputs, compression)

    def rows(self, start: int, end: int) -> "PanelMatrix":
        """Return some of the outputs: as a view if they begin a panel, and otherwise as a copy."""
        if start % PANEL:
            return self._copy_rows(start, end)
        panels = slice(start // PANEL, (end + PANEL - 1) // PANEL)
        scales = None if self.scales is None else self.scales[panels]
        bias = None if self.bias is None else self.bias[panels]
        compression = self.compression
        if compression:
            compression = compression._replace(outlier_starts=compression.outlier_starts[panels.start :])
        return PanelMatrix(self.values[panels], scales, bias, self.format, end - start, self.inputs, compression)

    def _copy_rows(self, start: int, end: int) -> "PanelMatrix":
        def moved(tensor: Tensor, output_dimension: int) -> Tensor:
            by_output = tensor.movedim(output_dimension, 1).flatten(0, 1)[start:end]
            return _by_panel(by_output).movedim(1, output_dimension).contiguous()

        if self.compression:
            plain_bias = None if self.bias is None else self.bias.view(-1)[start:end]
            return PanelMatrix.of(self.dense()[start:end].bfloat16(), None, plain_bias)
        if self.values.dtype == torch.uint8:
            low, high = moved(torch.cat([self.values & 15, self.values >> 4], 2), 2).chunk(2, 2)
            values = low | high << 4
        else:
            values = moved(self.values, 2)
        scales = None if self.scales is None else moved(self.scales, 1 if self.scales.ndim == 2 else 2)
        bias = None if self.bias is None else moved(self.bias, 1)
        return PanelMatrix(values, scales, bias, self.format, end - start, self.inputs)

    def dense(self) -> Tensor:
        """Return [outputs, inputs] in fp32."""
        dense = torch.empty(self.outputs, self.inputs, dtype=torch.float32)
        cpu.kernels.widen(self.address, dense.data_ptr(), torch.get_num_threads())
        return dense

    def times(self, x: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Return x @ matrix.T + bias + add, for contiguous rows in fp32."""
        rows = x.shape[0]
        y = x.new_empty(rows, self.outputs) if out is None else out
        summand = None if add is None else add.data_ptr()
        threads = torch.get_num_threads()
        cpu.kernels.multiply(
            self.address, rows, x.data_ptr(), None, 0.0, summand, y.data_ptr(), threads, cpu.OPENMP_THREADS
        )
        return y

    def times_normalized(self, x: Tensor, norm_weight: Tensor | None, epsilon: float) -> Tensor:
        """Return the product after an RMS norm, or after none. It uses the threads that the blocks before it used."""
        rows = x.shape[0]
        y = x.new_empty(rows, self.outputs)
        norm = None if norm_weight is None else norm_weight.data_ptr()
        threads = torch.get_num_threads()
        cpu.kernels.multiply(
            self.address, rows, x.data_ptr(), norm, epsilon, None, y.data_ptr(), threads, cpu.LATEST_THREADS
        )
        return y


def suits_parameter_kernel(weight: Tensor) -> bool:
    return suits_kernels(weight.device, weight.dtype, weight.shape[1]) and len(weight) >= 4 and weight.is_contiguous()


def times_parameter(x: Tensor, weight: Tensor) -> Tensor:
    """Return x @ weight.T, for contiguous rows in fp32 and an ordinary weight that may change."""
    y = x.new_empty(len(x), len(weight))
    threads = torch.get_num_threads()
    cpu.kernels.multiply_parameter(weight.data_ptr(), *weight.shape, len(x), x.data_ptr(), y.data_ptr(), threads)
    return y
