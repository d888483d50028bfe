"""The packed weight formats, as this build's kernels list them."""

from __future__ import annotations

from typing import NamedTuple

from .._ops import ops

UNIT = 32  # The weights that the kernels decode together.
DENSE_CODE = 0


class Format(NamedTuple):
    name: str
    code: int  # What the ops take. It may change between releases, so files store the name.
    bits: int  # Of a weight's code.
    block_size: int  # It divides K.
    ggml_type: int | None
    gguf_block_bytes: int
    can_quantize: bool
    word_shift: int = -1  # A row's scales have a word for each 2**this units, or none if it is -1.
    half_shift: int = -1  # The same, for 16 bits.

    def features(self, code_bytes: int) -> int:
        """K, from the length of a row of codes."""
        return code_bytes // (4 * self.bits) * UNIT

    def row_bytes(self, k: int) -> tuple[int, int]:
        """The lengths of a row of codes and of a row of scales."""
        units = k // UNIT
        if self.name == "mxfp4":
            return 16 * units, units
        words, halves = (
            0 if shift < 0 else (units + 2**shift - 1) // 2**shift
            for shift in (self.word_shift, self.half_shift)
        )
        return (self.bits * units + 3) // 4 * 16, 4 * (words + (halves + 1) // 2)


def _parse(name: str, *fields: str) -> Format:
    code, bits, block_size, ggml_type, block_bytes, can_quantize, *shifts = map(int, fields)
    gguf = None if ggml_type < 0 else ggml_type
    return Format(name, code, bits, block_size, gguf, block_bytes, bool(can_quantize), *shifts)


MXFP4_FORMAT = Format("mxfp4", 1, 4, UNIT, 39, 17, True)
_ALL = [MXFP4_FORMAT, *(_parse(*line.split()) for line in ops.weight_formats().splitlines())]
FORMATS = {each.name: each for each in _ALL}
BY_CODE = {each.code: each for each in _ALL}
BY_GGML_TYPE = {each.ggml_type: each for each in _ALL if each.ggml_type is not None}
