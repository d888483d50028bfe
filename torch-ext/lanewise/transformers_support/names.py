"""The names under which transformers knows our attention and experts."""

from __future__ import annotations

from .attention import attend
from .experts import run_experts
from .masks import make_mask

NAME = "lanewise"
BATCHING_NAME = "lanewise_as_flash_attn_2"  # batching.py says why.
FP8_CACHE = "fp8 cache"  # The kind of its patches.
_attention_names = {NAME, BATCHING_NAME}


def is_ours(implementation: str | None) -> bool:
    return (implementation or "").removeprefix("paged|") in _attention_names


def register_attention(name: str) -> None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    from . import batching

    for interface, function in ((ALL_ATTENTION_FUNCTIONS, attend), (ALL_MASK_ATTENTION_FUNCTIONS, make_mask)):
        interface.register(name, function)
        if name != NAME:  # transformers will next `register` its own wrapper, which this entry overrides.
            interface[name] = function
    _attention_names.add(name)
    batching.register()


def register_experts() -> None:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(NAME, run_experts)
