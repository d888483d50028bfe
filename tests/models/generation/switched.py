"""A switched model beside an eager one, and what its `generate` did."""

import importlib

import torch
import transformers

from tests.models.tiny import DECODER, DECODERS, Pair

_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    # A first token's head is q . k times v, whose rounding the gated norm blows up where q . k is near 0.
    "rms_norm_eps": 1e-3,
}
_SHARED_EXPERT = DECODERS["qwen3_moe"] | {"shared_expert_intermediate_size": 96}
HYBRIDS = {
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _SHARED_EXPERT,
    "qwen3_next": _HYBRID | _SHARED_EXPERT | {"mlp_only_layers": [1]},
}
SETTINGS = (
    DECODERS
    | HYBRIDS
    | {
        "qwen2_moe": _SHARED_EXPERT,
        "granite": {"residual_multiplier": 0.3, "attention_multiplier": 0.3},
        "granitemoe": {"residual_multiplier": 0.3, **DECODERS["granitemoe"]},
    }
)
PADDED = ("0001111", "1111111")
_OUTPUTS = transformers.generation.GenerateDecoderOnlyOutput.__dataclass_fields__
CACHE = "cache" if "cache" in _OUTPUTS else "past_key_values"  # Its name in transformers 5.17.


class Switched(Pair):
    """`steps` lists the tokens of each step of ours that reached the cache, and `captures` each capture."""

    def __init__(self, target, monkeypatch, kind, packed, settings):
        super().__init__(target, kind, DECODER | SETTINGS.get(kind, {}) | settings)
        for ours, eager in zip(self.ours.buffers(), self.eager.buffers(), strict=True):
            eager.copy_(ours)  # Sixteen bits round the rotary's frequencies, which tells in a long text.
        if packed:
            self.pack("nvfp4" if packed is True else packed)
        self.lanewise.register_transformers(model=self.ours)
        self._monkeypatch = monkeypatch
        self.steps = self.spy(self.module("buffers").Buffers, "commit", lambda _, tokens: tokens)
        self.captures = self.spy(self.module("session").Session, "_capture")

    def module(self, name, package="transformers_support.generation"):
        return importlib.import_module(f"{self.lanewise.__name__}.{package}.{name}")

    def spy(self, owner, name, note=lambda *_, **__: 1, notes=None):
        notes, function = [] if notes is None else notes, getattr(owner, name)

        def noted(*args, **kwargs):
            notes.append(note(*args, **kwargs))
            return function(*args, **kwargs)

        self._monkeypatch.setattr(owner, name, noted)
        return notes

    @property
    def why_not(self):
        """None if `describe` knows of no obstacle but the lack of a GPU."""
        why_not = self.lanewise.describe(self.ours)["why_not_replayed"]
        assert why_not or self.device.type == "cuda"
        return None if why_not == "the CPU has no graphs" else why_not

    def generate(self, prompt, new_tokens, **options):
        options = {"attention_mask": torch.ones_like(prompt), "output_logits": True, **options}
        return self.ours.generate(prompt, max_new_tokens=new_tokens, return_dict_in_generate=True, **options)

    def check_logits(self, output, mask):
        """Against one eager pass over the whole text, which needs no cache, and which no near tie diverts."""
        count, text = len(output.logits), output.sequences.to(self.device)[:, :-1]
        mask = torch.nn.functional.pad(mask.to(self.device), (0, count - 1), value=1)
        eager = self.eager(
            input_ids=text, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)
        )
        self.assert_close(torch.stack(output.logits, 1).to(self.device), eager.logits[:, -count:])

    def check_greedy(self, rows=PADDED, new_tokens=4, *, why_not=None, **options):
        """Every step must be ours, or else `describe` must give `why_not` and none may be."""
        mask, before = self.padding(*rows), len(self.steps)
        output = self.generate(self.tokens(*mask.shape), new_tokens, attention_mask=mask, **options)
        self.check_logits(output, mask)
        assert output.sequences[:, mask.shape[1] :].equal(torch.stack(output.logits, 1).argmax(-1))
        assert why_not in (self.why_not or "") if why_not else self.why_not is None, self.why_not
        assert self.steps[before:] == ([] if why_not else [1] * (new_tokens - 1))
        return output


class Streamer:
    """Keeps what it is given. Once it has `at` new tokens, it calls `act`."""

    def __init__(self, act=None, at=3):
        self.chunks, self.ends, self._act, self._at = [], 0, act, at

    def put(self, tokens):
        self.chunks.append(tokens)
        if self._act and len(self.chunks) == 1 + self._at:
            self._act()

    def end(self):
        self.ends += 1


def script(prompt_length, *rows):
    """Options that make each row say these tokens, whatever its logits are."""
    return {"prefix_allowed_tokens_fn": lambda row, so_far: [rows[row][len(so_far) - prompt_length]]}
