"""The bytes that training's tensors take on the wire, for the planner and the simulator, which have no tensors.

tests/unit/test_wire_sizes.py compares these sizes with the payloads of a real engine.
"""

import math
from typing import NamedTuple

FP32_BYTES = 4
_INT32_BYTES = 4
_BF16_BYTES = 2
INT8_BLOCK = 64  # This many values share a scale.
_WIDTH_PER_OUTLIER = 192
_FLAT_WIDTH = 256  # A long flat tensor counts as rows of this width.
_TOPK_CHUNK = 4096  # Top-k chooses among at most this many values at a time.


class Int8Layout(NamedTuple):
    """How the int8 codec divides a tensor: into rows, each with its scaled blocks and its outliers."""

    rows: int
    width: int
    blocks: int  # in each row
    outliers: int  # in each row

    def section_bytes(self, is_int4: bool = False) -> list[int]:
        """The sizes of the fp32 outliers, their int32 places, the bf16 scales and the int8 values, in that order."""
        outliers = self.rows * self.outliers
        scales = self.rows * self.blocks
        row_bytes = math.ceil(self.width / 2) if is_int4 else self.width
        return [FP32_BYTES * outliers, _INT32_BYTES * outliers, _BF16_BYTES * scales, self.rows * row_bytes]


def int8_layout(shape: tuple[int, ...]) -> Int8Layout:
    width = shape[-1]
    if len(shape) < 3 and width % _FLAT_WIDTH == 0:
        width = _FLAT_WIDTH
    rows = math.prod(shape) // width
    return Int8Layout(rows, width, math.ceil(width / INT8_BLOCK), math.ceil(width / _WIDTH_PER_OUTLIER))


def int8_bytes(shape: tuple[int, ...], is_int4: bool = False) -> int:
    return sum(int8_layout(shape).section_bytes(is_int4))


def hidden_state_bytes(tokens: int, hidden_size: int, compression: str | None = None) -> int:
    """Return the size of a microbatch's hidden states between two stages. Their gradient has the same size.

    Autocast narrows only the products within a block, so uncompressed hidden states are fp32 in every precision.
    """
    if compression in ("int8", "int4"):
        return int8_bytes((1, tokens, hidden_size), is_int4=compression == "int4")
    if compression == "bf16":
        return _BF16_BYTES * tokens * hidden_size
    return FP32_BYTES * tokens * hidden_size


def gradient_bytes(parameters: int, *, is_int8: bool = False) -> int:
    """Return the size of a gradient bucket in an all-reduce. Gradients are summed in fp32 in every precision."""
    if is_int8:
        rows = math.ceil(parameters / _FLAT_WIDTH)  # Buckets are padded to whole rows.
        return int8_bytes((rows, _FLAT_WIDTH))
    return FP32_BYTES * parameters


class TopKLayout(NamedTuple):
    """How the top-k codec divides a flat tensor: into chunks of equal width, each of which keeps some values."""

    chunks: int
    width: int
    kept: int  # in each chunk
    bits: int  # of each value
    low_bits: int  # Elias-Fano code stores this many of each position's as they are. It is 0 for a plain mask.
    mask_bits: int  # in each chunk; 0 if it keeps all its values

    @classmethod
    def of(cls, length: int, density: float, bits: int) -> "TopKLayout":
        chunks = math.ceil(length / _TOPK_CHUNK)
        width = math.ceil(length / chunks)
        kept = max(1, round(density * width))
        low_bits = (width // kept).bit_length() - 1
        mask_bits = kept + ((width - 1) >> low_bits)
        if kept * low_bits + mask_bits >= width or not low_bits:
            return cls(chunks, width, kept, bits, 0, width if kept < width else 0)
        return cls(chunks, width, kept, bits, low_bits, mask_bits)

    @property
    def magnitudes(self) -> int:
        """How many each chunk has. One bit of a value is its sign."""
        return 1 << (self.bits - 1)

    @property
    def chunk_bits(self) -> int:
        return self.kept * (self.bits + self.low_bits) + self.mask_bits

    @property
    def nbytes(self) -> int:
        return _BF16_BYTES * self.chunks * self.magnitudes + math.ceil(self.chunks * self.chunk_bits / 8)
