"""All that knows transformers. transformers itself is imported only when one of these is called."""

from __future__ import annotations

import re
import warnings
from types import FrameType
from typing import Any

from .fused_loss import fuse_loss_
from .internals import attention_being_loaded
from .names import NAME, register_attention, register_experts
from .switching import switch, unregister_transformers

__all__ = ["fuse_loss_", "register_transformers", "serve_repository_name", "unregister_transformers"]

_OLDEST_TESTED, _NEWEST_TESTED = (5, 17), (5, 27)


def register_transformers(*, model: Any = None, kv_cache: str | None = None) -> None:
    """Makes "lanewise" an attention and an experts implementation, and keeps four-bit checkpoints packed.

    Given a loaded `model`, it also moves every layer that we can serve onto our kernels. With
    `kv_cache="fp8"`, that model's `generate` then keeps its keys and values in half the memory.
    """
    if kv_cache not in (None, "fp8"):
        raise RuntimeError(f'register_transformers: kv_cache is {kv_cache!r}, but must be "fp8" or None')
    if kv_cache and model is None:
        raise RuntimeError("register_transformers: kv_cache is set for one model, so it needs model=model")

    import transformers

    _warn_if_untested(transformers.__version__)  # First, so that it explains an import that fails.

    from .packing import accounting, methods

    register_attention(NAME)
    register_experts()
    methods.register()
    accounting.register()
    if model is not None:
        switch(model, kv_cache)


def serve_repository_name(caller: FrameType) -> None:
    """Registers our attention under "OWNER/NAME", if `caller` is transformers loading us by that name.

    transformers would use its flash-attn wrapper, which mishandles static caches, chunks and documents.
    """
    if name := attention_being_loaded(caller):
        register_attention(name)


def _warn_if_untested(version: str) -> None:
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if not _OLDEST_TESTED <= release <= _NEWEST_TESTED:
        tested = "{}.{} to {}.{}".format(*_OLDEST_TESTED, *_NEWEST_TESTED)
        warnings.warn(
            f"Lanewise is tested with transformers {tested}, but this is {version}. "
            'Compare its logits with those of "eager" before you rely on it.',
            stacklevel=3,
        )
