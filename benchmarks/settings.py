"""What a run may change about its rows. Nothing here needs torch."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

MODELS = ("gpt-oss-20b", "qwen3-30b-a3b")
GGUF_MODELS = ("gpt-oss-20b.gguf", "qwen3-30b-a3b.gguf", "qwen3.5-35b-a3b.gguf")
BF16_MODELS = ("gemma-4-26b-a4b", "deepseek-v4-flash")  # The last has only b1 and 32k.
PHASES = ("b1", "b8", "32k", "sampled")
STOCK_ATTENTIONS = ("cuDNN", "sdpa", "eager", "flex_attention")


@dataclass(frozen=True)
class Settings:
    peers: bool = True
    # The generate rows.
    context: int = 1024  # The prompt's length. The 32k phase has 32 times as many tokens.
    decode_steps: int = 128
    layers: int | None = None
    tiny: bool = False
    dense: bool = False  # Ours on bf16 weights too.
    stock_attentions: tuple[str, ...] = STOCK_ATTENTIONS
    compiled_phases: tuple[str, ...] = PHASES
    count_launches: bool = True
    # The training step.
    training_tokens: int = 4096

    def changes(self) -> dict[str, Any]:
        """Those that are not at their defaults, for a run's record."""
        defaults = asdict(Settings())
        return {key: value or "none" for key, value in asdict(self).items() if value != defaults[key]}
