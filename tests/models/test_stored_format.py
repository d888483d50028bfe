"""What docs/storage.md describes keeps its meaning. Never edit the reader or the saved folder."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers

from .tiny import OURS

SAVED = Path(__file__).parent / "saved_format_2"
TOKENS = torch.tensor([[5, 9, 3, 17, 30, 4, 11, 8]])
IQ4 = torch.tensor([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
INT4_SCALES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
ROW = 2**20


class Row:
    """Each attribute has an entry for each of the row's weights."""

    def __init__(self, codes, scales, k, bits, word_run, half_run):
        self.j, self.runs = torch.arange(k), (word_run, half_run)
        words = 4 * math.ceil(k / word_run) if word_run else 0
        halves = 2 * math.ceil(k / half_run) if half_run else 0
        self.lengths = -(-k * sum(bits) // 128) * 16, -(-(words + halves) // 4) * 4
        self.codes, self.planes, self.bits = codes.long(), (scales[:words], scales[words:][:halves]), bits

    def plane(self, start, width):
        unit, j = self.j // 32, self.j % 32
        return (
            self.codes[start + 4 * width * unit + j % (4 * width)] >> j // (4 * width) * width & 2**width - 1
        )

    @property
    def q(self):
        low, *high = self.bits
        if low == 8:
            return self.codes[self.j % 32 // 16 * len(self.j) // 2 + self.j // 32 * 16 + self.j % 16]
        return self.plane(0, low) + (self.plane(len(self.j) * low // 8, *high) << low if high else 0)

    def field(self, plane, dtype, index=0):
        values = self.planes[plane].clone().view(dtype).double()
        return values[self.j // self.runs[plane] * ((4, 2)[plane] // dtype.itemsize) + index]

    def w(self, index):
        return self.field(0, torch.float16, index)

    def h(self, index):
        return self.field(1, torch.uint8, index)

    def hs(self, dtype=torch.int8):
        return self.field(1, dtype, self.j % self.runs[1] * 2 // self.runs[1])

    def half(self, dtype=torch.float16):
        return self.field(1, dtype)


def nvfp4(row):
    q = row.codes[row.j // 2] >> row.j % 2 * 4 & 15
    return E2M1[q] * row.field(0, torch.float32) * row.hs(torch.float8_e4m3fn)


def int4(dtype, group):
    is_wide = dtype == torch.float32

    def read(row):
        zero = row.planes[is_wide].long()[row.j // group // 2] >> row.j // group % 2 * 4 & 15
        return (row.q - zero) * row.field(not is_wide, dtype)

    return (4,), *((group, 4 * group) if is_wide else (8 * group, group)), read


LAYOUTS = {
    "q4_0": ((4,), 0, 32, lambda r: (r.q - 8) * r.half()),
    "q5_0": ((4, 1), 0, 32, lambda r: (r.q - 16) * r.half()),
    "q8_0": ((8,), 0, 32, lambda r: (r.q - 128) * r.half()),
    "q4_1": ((4,), 32, 0, lambda r: r.q * r.w(0) + r.w(1)),
    "q5_1": ((4, 1), 32, 0, lambda r: r.q * r.w(0) + r.w(1)),
    "q3_k": ((2, 1), 256, 32, lambda r: (r.q - 4) * r.w(0) * r.hs()),
    "q6_k": ((4, 2), 256, 32, lambda r: (r.q - 32) * r.w(0) * r.hs()),
    "q4_k": ((4,), 256, 32, lambda r: r.q * r.w(0) * r.h(0) - r.w(1) * r.h(1)),
    "q5_k": ((4, 1), 256, 32, lambda r: r.q * r.w(0) * r.h(0) - r.w(1) * r.h(1)),
    "iq4_nl": ((4,), 0, 32, lambda r: IQ4[r.q] * r.half()),
    "iq4_xs": ((4,), 256, 64, lambda r: IQ4[r.q] * r.w(0) * r.hs()),
    "nvfp4": ((4,), ROW, 32, nvfp4),
    **{
        f"int4_{name}_g{group}": int4(dtype, group)
        for name, dtype in INT4_SCALES.items()
        for group in (32, 64, 128, 256)
    },
}
LAYOUTS |= {
    f"{name}_g128": (bits, 128, *rest)
    for name, (bits, run, *rest) in LAYOUTS.items()
    if run == 256 and "int4" not in name
}


def test_every_format_has_a_stored_layout(lanewise):
    assert set(lanewise.functional.formats.FORMATS) == {"mxfp4", *LAYOUTS}


@pytest.mark.parametrize("format", LAYOUTS)
def test_the_planar_layout(cpu, format):
    *layout, read = LAYOUTS[format]
    has_blocks = format.removesuffix("_g128").endswith(("_k", "_xs"))
    k = 2304 if has_blocks else 2336  # The second ends in a short run, and in padding.
    lengths = Row(torch.empty(0), torch.empty(0), k, *layout).lengths
    codes, scales = (torch.randint(256, (8, length), dtype=torch.uint8) for length in lengths)
    expected = torch.stack([read(Row(*row, k, *layout)) for row in zip(codes, scales, strict=True)])
    values = cpu.lanewise.dequantize(cpu.lanewise.QuantizedWeight(codes, scales, format), torch.float32)
    largest = expected.abs().unflatten(1, (-1, 32)).amax(-1).repeat_interleave(32, 1)
    is_ordinary = (largest > 1e-30) & (largest < 1e30)  # Random scales may be NaN, or overflow.
    assert is_ordinary.float().mean() > 0.3
    assert ((values - expected).abs() <= 2**-21 * largest)[is_ordinary].all()


def test_format_2_keeps_opening(lanewise):
    """The logits are eager transformers' on the dequantized weights."""
    lanewise.register_transformers()
    model = transformers.AutoModelForCausalLM.from_pretrained(SAVED, dtype=torch.float32, **OURS)
    expected = torch.tensor(json.loads((SAVED / "last_logits.json").read_text()))
    torch.testing.assert_close(model(TOKENS).logits[0, -1], expected, rtol=0, atol=2e-4)
    assert model.lm_head.weight_scales is model.model.embed_tokens.weight_scales


def test_a_state_dict_of_another_format_with_the_same_shapes_is_refused(lanewise, tmp_path):
    codes, scales = torch.ones(4, 32, dtype=torch.uint8), torch.ones(4, 4, dtype=torch.uint8)
    q4_0, iq4_nl = (
        torch.nn.Sequential(
            lanewise.modules.QuantizedLinear.from_packed(lanewise.QuantizedWeight(codes, scales, each))
        )
        for each in ("q4_0", "iq4_nl")
    )
    torch.save(q4_0.state_dict(), tmp_path / "state.pt")
    q4_0.load_state_dict(state := torch.load(tmp_path / "state.pt"))
    with pytest.raises(RuntimeError, match=r"0.weight was saved from a module in \['q4_0'\], but .*iq4_nl"):
        iq4_nl.load_state_dict(state)
