"""What `swarm compress` is asked to do. This loads no torch, so a mistake is reported at once."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from swarm.errors import InputError

BITS = {"int4": 4, "int8": 8}
GROUP_SIZES = 8, 16, 32, 64, 128
MAX_TOKENS = 1 << 26  # This limits the calibration data, and the held-out data too.
_MAX_SPARSITY = 0.95


class Sparsity(NamedTuple):
    """This share of each output's weights is zero, in every run of so many inputs if the pattern is fixed."""

    share: float
    run: int | None = None


@dataclass(frozen=True)
class CompressOptions:
    """The command's options, under the names of its flags."""

    data: list[str]
    eval_data: list[str] = field(default_factory=list)
    data_option: list[str] = field(default_factory=list)
    samples: int = 128
    eval_samples: int = 16
    seq_len: int | None = None
    quantize: str | None = None
    group_size: int | None = None
    sparsity: str | None = None
    drop_blocks: int = 0
    width: float = 1.0
    revision: str = "main"

    def __post_init__(self) -> None:
        if not (self.quantize or self.sparsity or self.drop_blocks or self.width != 1):
            raise InputError("there is nothing to do: give --quantize, --sparsity, --drop-blocks or --width")
        if self.quantize and self.quantize not in BITS:
            raise InputError(f"--quantize is int4 or int8, not {self.quantize!r}")
        if self.group_size is not None and not self.quantize:
            raise InputError("--group-size needs --quantize")
        if self.group_size not in (None, *GROUP_SIZES):
            raise InputError(f"--group-size is one of {', '.join(map(str, GROUP_SIZES))}, not {self.group_size}")
        if not 0 < self.width <= 1:
            raise InputError(f"--width is the share to keep, above 0 and up to 1, not {self.width:g}")
        self.parsed_sparsity()

    def parsed_sparsity(self) -> Sparsity | None:
        if self.sparsity is None:
            return None
        if self.sparsity == "2:4":
            return Sparsity(0.5, 4)
        try:
            share = float(self.sparsity)
        except ValueError:
            share = 0.0
        if not 0 < share <= _MAX_SPARSITY:
            raise InputError(f"--sparsity is 2:4, or a share above 0 and up to {_MAX_SPARSITY}, not {self.sparsity!r}")
        return Sparsity(share)

    @property
    def changes_matrices(self) -> bool:
        return bool(self.quantize or self.sparsity or self.width < 1)

    @property
    def prunes(self) -> bool:
        return bool(self.drop_blocks or self.sparsity or self.width < 1)

    def identity(self) -> dict[str, Any]:
        """Return the options that a resume must not change, apart from those that the tokens follow from."""
        sparsity = self.parsed_sparsity()
        return {
            "--quantize": self.quantize,
            "--group-size": self.group_size,
            "--sparsity": sparsity and list(sparsity),
            "--drop-blocks": self.drop_blocks,
            "--width": self.width,
        }
