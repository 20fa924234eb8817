"""The quantized formats. Each is read as its makers' library reads it, for the weights alone."""

import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from swarm.errors import InputError
from swarm.model.quantized.packed_weight import Packed, PackedStack, PackedWeight, held_bits, pack_codes
from swarm.model.quantized.weight_format import WeightFormat, block_size, fp4_weight, scale_grid, unpack_words

# A parsed config has its quantization_config under this key, where transformers and PEFT do not act on it.
SETTINGS_KEY = "stored_quantization"
UNQUANTIZED_KEY = "unquantized"  # In those settings, this lists the blocks' matrices that are stored as they were.
_WHOLE_ROW = 128  # A scale for a whole row is counted as one for this many weights.
_GPTQ_WORD_OFFSETS: dict[int, tuple[int, ...]] = {2: (0x55555555,), 4: (0x11111111,), 8: (0x01010101,)}
# GPTQModel before release 7 took these from every three words of 3-bit zero points. They are not a one in each field.
_OLD_3_BIT_OFFSETS = 0x24924924, 0x92492492, 0x49249249


def _integer_bytes(bits: int, group: int | None, scale_bytes: int) -> float:
    return held_bits(bits) / 8 + scale_bytes / (group if group and group > 0 else _WHOLE_ROW)


def _integer_weight(
    codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | int, groups: Tensor | None, sizes: Collection[int]
) -> PackedWeight:
    """Return a matrix of unsigned codes. `groups` is each input's column of the scales, and `sizes` the config's."""
    outputs, inputs = codes.shape
    block = block_size(outputs, len(scales), sizes), block_size(inputs, scales.shape[1], sizes)
    if groups is not None:
        if groups.shape != (inputs,) or groups.min() < 0 or groups.max() >= scales.shape[1]:
            raise ValueError("its g_idx does not go with its scales")
        is_in_order = torch.equal(groups.long(), torch.arange(inputs) // block[1])
        groups = None if is_in_order else groups.int()
    held = held_bits(bits)
    return PackedWeight((outputs, inputs), pack_codes(codes, held), held, scales, block, zeros, groups=groups)


def _byte_weight(codes: Tensor, scales: Tensor, sizes: Collection[int], zeros: Tensor | int = 0) -> Packed:
    """Return a matrix or a stack of 8-bit floats or integers."""
    if codes.ndim == 3:
        experts = zip(codes, scales, strict=True)
        return PackedStack([[_byte_matrix(matrix, own, sizes, zeros)] for matrix, own in experts])
    return _byte_matrix(codes, scales, sizes, zeros)


def _byte_matrix(codes: Tensor, scales: Tensor, sizes: Collection[int], zeros: Tensor | int) -> PackedWeight:
    if codes.itemsize != 1 or codes.dtype == torch.uint8:
        raise ValueError(f"it has scales, but its type is {codes.dtype}")
    outputs, inputs = codes.shape
    scales = scale_grid(scales)
    block = block_size(outputs, len(scales), sizes), block_size(inputs, scales.shape[1], sizes)
    return PackedWeight((outputs, inputs), codes, 8, scales, block, zeros)


def _gptqmodel_release(settings: Mapping[str, Any]) -> int | None:
    """Return the major version of GPTQModel, if that wrote the checkpoint."""
    found = re.search(r"gptqmodel:(\d+)", str((settings.get("meta") or {}).get("quantizer")))
    return int(found[1]) if found else None


class Gptq(WeightFormat):
    """Integers packed along the inputs. With act-order, `g_idx` gives each input its group."""

    markers = (".qweight",)
    endings = ".qweight", ".qzeros", ".scales", ".g_idx"

    def _configure(self, settings: Mapping[str, Any]) -> None:
        layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if settings.get("is_marlin_format"):
            layout = "marlin"
        if layout not in ("gptq", "gptq_v2"):
            self._refuse(f"the {layout} layout")
        if settings.get("pack_dtype", "int32") != "int32":
            self._refuse(f"pack_dtype {settings['pack_dtype']}")
        for option in ("adapter", "rotation"):
            if settings.get(option):
                self._refuse(option)
        self._is_first_version = layout == "gptq"
        release = _gptqmodel_release(settings)
        self._word_offsets = _GPTQ_WORD_OFFSETS
        if release is not None and release < 7:
            self._word_offsets = _GPTQ_WORD_OFFSETS | {3: _OLD_3_BIT_OFFSETS}
        variants = [settings, *({**settings, **changes} for changes in (settings.get("dynamic") or {}).values())]
        if odd := [variant["bits"] for variant in variants if variant["bits"] not in (2, 3, 4, 8)]:
            self._refuse(f"{odd[0]} bits")
        self._sizes = [variant.get("group_size") or -1 for variant in variants]
        self.weight_bytes = max(_integer_bytes(each["bits"], each.get("group_size"), 3) for each in variants)

    def unpack(self, tensors: Mapping[str, Tensor]) -> Packed:
        words = tensors[".qweight"]
        outputs = words.shape[1]
        bits = 32 * tensors[".qzeros"].shape[1] // outputs
        groups = tensors.get(".g_idx")
        inputs = 32 * len(words) // bits if groups is None else len(groups)
        zeros = self._zero_points(tensors[".qzeros"], bits, outputs)
        codes = unpack_words(words.T, bits, inputs)
        return _integer_weight(codes, bits, tensors[".scales"].T, zeros.T, groups, self._sizes)

    def _zero_points(self, words: Tensor, bits: int, outputs: int) -> Tensor:
        """The first version stores each zero point less one.

        That is mostly subtracted from whole words, in which a zero point of 0 has then borrowed from its neighbour.
        """
        if not self._is_first_version:
            return unpack_words(words, bits, outputs)
        if bits not in self._word_offsets:
            return (unpack_words(words, bits, outputs) + 1) & ((1 << bits) - 1)
        cycle = torch.tensor(self._word_offsets[bits])
        offsets = cycle[torch.arange(words.shape[1]) % len(cycle)]
        return unpack_words((words + offsets).int(), bits, outputs)


class Awq(WeightFormat):
    """4-bit integers packed along the outputs, with the even ones of every eight before the odd."""

    markers = (".qweight",)
    endings = ".qweight", ".qzeros", ".scales"

    def _configure(self, settings: Mapping[str, Any]) -> None:
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if layout != "gemm":
            self._refuse(f"the {layout} layout")
        if settings.get("backend") == "llm-awq":
            self._refuse("the llm-awq layout")
        if settings.get("bits", 4) != 4:
            self._refuse(f"{settings['bits']} bits")
        self._sizes = [settings.get("group_size") or -1]
        self.weight_bytes = _integer_bytes(4, settings.get("group_size"), 3)

    def check_names(self, unclaimed: Collection[str]) -> None:
        if scaled := [name for name in unclaimed if name.endswith(".scales")]:
            self._refuse(f"scaled activation functions ({scaled[0]})")

    def unpack(self, tensors: Mapping[str, Tensor]) -> Packed:
        def in_order(words: Tensor) -> Tensor:
            codes = unpack_words(words, 4, 8 * words.shape[1])
            return codes.view(len(words), -1, 2, 4).mT.flatten(1).T

        codes = in_order(tensors[".qweight"])
        return _integer_weight(codes, 4, tensors[".scales"].T, in_order(tensors[".qzeros"]), None, self._sizes)


class Fp8(WeightFormat):
    """8-bit floats, with a scale for the matrix, for each row or for each block."""

    markers = ".weight_scale_inv", ".weight_scale", ".qscale_weight", ".scale", "_scale_inv"
    endings = ".weight", "", *markers

    def _configure(self, settings: Mapping[str, Any]) -> None:
        self._sizes = settings.get("weight_block_size") or []
        self.weight_bytes = 1 + 4 / (math.prod(self._sizes) if self._sizes else _WHOLE_ROW)

    def unpack(self, tensors: Mapping[str, Tensor]) -> Packed:
        codes = tensors[".weight"] if ".weight" in tensors else tensors[""]
        scales = next(tensors[ending] for ending in self.markers if ending in tensors)
        if not codes.is_floating_point():
            raise ValueError(f"its type is {codes.dtype}")
        return _byte_weight(codes, scales, self._sizes)


class Mxfp4(WeightFormat):
    """Stacks of experts in 4-bit floats, with a power of two for every 32 inputs, as gpt-oss has them."""

    markers = ("_blocks",)
    endings = "_blocks", "_scales"

    def _configure(self, settings: Mapping[str, Any]) -> None:
        self.weight_bytes = 0.5 + 1 / 32

    def unpack(self, tensors: Mapping[str, Tensor]) -> Packed:
        experts = zip(tensors["_blocks"], tensors["_scales"], strict=True)
        return PackedStack([[fp4_weight(blocks.flatten(1), scales.clone())] for blocks, scales in experts], True)


class BitsAndBytes(WeightFormat):
    """LLM.int8's integers with a scale for each row, or NF4 or FP4 in blocks that run across the rows."""

    _STATES = ".weight.quant_state.bitsandbytes__nf4", ".weight.quant_state.bitsandbytes__fp4"
    markers = ".SCB", *_STATES
    endings = (
        *(".weight", ".weight_format", *markers),
        *(".weight.absmax", ".weight.quant_map", ".weight.nested_absmax", ".weight.nested_quant_map"),
    )

    def _configure(self, settings: Mapping[str, Any]) -> None:
        is_4_bit = settings.get("load_in_4bit") or settings.get("_load_in_4bit")
        self.weight_bytes = _integer_bytes(4, 64, 4) if is_4_bit else _integer_bytes(8, None, 4)

    def unpack(self, tensors: Mapping[str, Tensor]) -> Packed:
        if ".SCB" not in tensors:
            return self._unpack_4_bits(tensors)
        if tensors.get(".weight_format", 0):
            raise ValueError("its weight_format is a GPU's tiled one")
        return _byte_weight(tensors[".weight"], tensors[".SCB"].float() / 127, ())

    def _unpack_4_bits(self, tensors: Mapping[str, Tensor]) -> PackedWeight:
        state = json.loads(next(tensors[ending] for ending in self._STATES if ending in tensors).numpy().tobytes())
        outputs, inputs = state["shape"]
        scales = tensors[".weight.absmax"]
        if ".weight.nested_absmax" in tensors:  # The scales are themselves quantized, to 8 bits.
            outer = tensors[".weight.nested_absmax"].repeat_interleave(state["nested_blocksize"])[: len(scales)]
            scales = tensors[".weight.nested_quant_map"][scales.long()] * outer + state["nested_offset"]
        pairs = tensors[".weight"].flatten().view(torch.uint8)
        codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten()[: outputs * inputs]
        size = state["blocksize"]
        rows = outputs if inputs % size == 0 else 1
        packed = pack_codes(codes.view(rows, -1), 4)
        table = tensors[".weight.quant_map"].float()
        return PackedWeight((outputs, inputs), packed, 4, scales.view(rows, -1), (1, size), table=table)


class CompressedTensors(WeightFormat):
    """What llm-compressor writes: packed or plain integers, 8-bit floats, NVFP4 and the microscaling formats."""

    _LAYOUTS = (
        *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
        *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
    )
    markers = (".weight_scale",)
    endings = (
        *(".weight_packed", ".weight", ".weight_scale", ".weight_global_scale"),
        *(".weight_zero_point", ".weight_g_idx", ".weight_shape"),
    )

    def _configure(self, settings: Mapping[str, Any]) -> None:
        sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
        if sparsity != "dense":
            self._refuse(f"the {sparsity} layout")
        if settings.get("transform_config"):
            self._refuse("a transform_config")
        if settings.get("moe_sparsity_config"):
            self._refuse("a moe_sparsity_config")
        groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
        self._sizes: list[int] = []
        self._bits = {group["weights"]["num_bits"] for group in groups}
        self.weight_bytes = 0.0
        for group in groups:
            layout = group.get("format") or settings.get("format")
            if layout not in self._LAYOUTS:
                self._refuse(f"the {layout} layout")
            weights = group["weights"]
            block = weights.get("block_structure") or [weights.get("group_size") or -1]
            self._sizes += block
            bits = weights["num_bits"] if "pack" in layout else 8
            scale_bytes = 1 if "fp" in layout else 4  # The CPU kernels hold a zero point in 16 bits, like its scale.
            self.weight_bytes = max(self.weight_bytes, _integer_bytes(bits, math.prod(block), scale_bytes))

    def unpack(self, tensors: Mapping[str, Tensor]) -> Packed:
        scales = tensors[".weight_scale"]
        zeros = tensors.get(".weight_zero_point")
        groups = tensors.get(".weight_g_idx")
        if groups is not None and (groups < 0).all():  # This stands for no reordering.
            groups = None
        words = tensors.get(".weight_packed")
        if words is None:
            if groups is not None:
                raise ValueError("it has a g_idx, but is not packed")
            offsets = 0 if zeros is None else scale_grid(zeros).float()
            return _byte_weight(tensors[".weight"], scales, self._sizes, offsets)
        if words.dtype == torch.uint8:
            return fp4_weight(words, scales, float(tensors.get(".weight_global_scale", 1.0)))
        outputs, inputs = tensors[".weight_shape"].tolist()
        (bits,) = (bits for bits in self._bits if math.ceil(inputs * bits / 32) == words.shape[1])
        middle = 1 << bits - 1  # Signed codes are stored with this added.
        if zeros is not None:
            is_packed = zeros.dtype == torch.int32
            zeros = unpack_words(zeros.T, bits, outputs).T if is_packed else scale_grid(zeros).short() + middle
        codes = unpack_words(words, bits, inputs)
        return _integer_weight(codes, bits, scale_grid(scales), middle if zeros is None else zeros, groups, self._sizes)


FORMATS: dict[str, type[WeightFormat]] = {
    "gptq": Gptq,
    "awq": Awq,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "mxfp4": Mxfp4,
    "bitsandbytes": BitsAndBytes,
}


def weight_format(settings: Any) -> WeightFormat | None:
    """Return the format that a `quantization_config` describes, or None if there is none."""
    if not settings:
        return None
    if not isinstance(settings, Mapping):
        raise InputError(f"the model's quantization_config is not a JSON object: {settings!r}")
    method = settings.get("quant_method")
    if method is None and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        method = "bitsandbytes"
    name = str(method or "a format with no quant_method").lower()
    if name not in FORMATS:
        raise InputError(
            f"the model is quantized as {name}, which is not supported: use its unquantized original, which "
            f"--quantize can shrink, or a copy in one of {', '.join(FORMATS)}"
        )
    try:
        return FORMATS[name](name, settings)
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"the model is quantized as {name}, but its quantization_config is invalid: {error}") from None
