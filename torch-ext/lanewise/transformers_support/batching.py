"""Lets a model on our attention run `generate_batch`. Importing this imports transformers.

Continuous batching accepts only its own attentions and flash-attn, and uses the paged KV cache in place only
if the attention's name matches "flash.*[23]". We have flash-attn's signatures. So while a batch runs, we give
the model such a name, and have transformers load this package for it. Neither step has a hook, so we wrap
the two functions that do them.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from transformers import AttentionInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager, ContinuousMixin
from transformers.integrations import hub_kernels
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.masking_utils import AttentionMaskInterface, flash_attention_mask
from transformers.modeling_flash_attention_utils import lazy_import_flash_attention

from .internals import force_implementation, implementation_of
from .names import BATCHING_NAME, is_ours
from .patching import wrap_function

_PAGED_NAME = f"paged|{BATCHING_NAME}"  # transformers 5.17 adds the prefix.


def register() -> None:
    AttentionInterface.register(BATCHING_NAME, flash_attention_forward)
    # For the model's other calls meanwhile. Under a name with no mask function, padding is ignored.
    AttentionMaskInterface.register(BATCHING_NAME, flash_attention_mask)
    if paged := AttentionInterface().get("paged|flash_attention_2"):
        AttentionInterface.register(_PAGED_NAME, paged)
    wrap_function(hub_kernels, "load_and_register_attn_kernel", _load_kernel)
    wrap_function(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _switch_attention)
    wrap_function(ContinuousMixin, "continuous_batching_context_manager", _restoring_attention)


def _load_kernel(original: Any, attn_implementation: str, *args: Any, **kwargs: Any) -> Any:
    if attn_implementation not in (BATCHING_NAME, _PAGED_NAME):
        return original(attn_implementation, *args, **kwargs)
    return importlib.import_module("..", __package__)


def _switch_attention(original: Any, manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    earlier = implementation_of(model.config, "attn")
    if not is_ours(earlier) or earlier in (BATCHING_NAME, _PAGED_NAME):
        return original(manager, model, *args, **kwargs)
    # Bypass the model's setter: gpt-oss's replaces a flash name that it does not know with another kernel.
    name = _PAGED_NAME if _PAGED_NAME in AttentionInterface() else BATCHING_NAME
    force_implementation(model.config, "attn", name)
    lazy_import_flash_attention(name)
    manager._original_attn_impl = earlier  # The manager restores it when it stops.


@contextlib.contextmanager
def _restoring_attention(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """A manager that fails before it starts, as when its cache does not fit, is never stopped."""
    earlier = implementation_of(model.config, "attn")
    try:
        with original(model, *args, **kwargs) as manager:
            yield manager
    except BaseException:
        if is_ours(earlier):
            force_implementation(model.config, "attn", earlier)
        raise
