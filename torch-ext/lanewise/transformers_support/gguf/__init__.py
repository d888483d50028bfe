"""Opens llama.cpp's GGUF files. gguf and transformers are imported only when one of these is called."""

from __future__ import annotations

import os
from typing import Any

import torch


def load_gguf(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    progress: bool = True,
) -> Any:
    """The file's causal language model, switched to Lanewise, with its weights packed as they are stored.

    `path` may name any part of a split file. `dtype` is that of the activations and of the weights that are
    not packed. The model's `generation_config` has the file's stop tokens and sampling settings.
    """
    from .file import GGUFFile
    from .loading import load_model

    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise RuntimeError(f"load_gguf: dtype is {dtype!r}, but must be torch.bfloat16, float16 or float32")
    # This gives "cuda" its index, which the reading threads would not inherit.
    return load_model(GGUFFile(path), torch.empty(0, device=device).device, dtype, progress)


def load_gguf_tokenizer(path: str | os.PathLike[str]) -> Any:
    """The file's tokenizer, with its chat template. It gives llama.cpp's tokens."""
    from .file import GGUFFile
    from .tokenizer import load_tokenizer

    return load_tokenizer(GGUFFile(path))
