"""What the MXFP4 modules share: making, loading and expanding their bytes."""

from __future__ import annotations

from typing import Any, Callable, ClassVar

import torch
from torch import Tensor, nn

from ..functional.mxfp4 import (
    BLOCK_BYTES,
    BLOCK_DTYPES,
    BLOCK_SIZE,
    FLOAT_DTYPES,
    SCALE_DTYPES,
    mxfp4_dequantize,
)

# Each runs whenever a packed module is made or unpickled. transformers_support installs its guards this way.
creation_hooks: list[Callable[[], None]] = []

_BOUND_TO_THE_INSTANCE = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl")


def is_packed(module: nn.Module) -> bool:
    return getattr(type(module), "is_mxfp4", False)


def packed_names(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules(remove_duplicate=False) if is_packed(module)]


def portable_attributes(module: nn.Module) -> dict[str, Any]:
    """Its attributes, except bound forwards and patches, which would keep its dense weights alive."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _BOUND_TO_THE_INSTANCE and not name.startswith("_lanewise")
    }


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)


def zero_bytes(*shape: int, device: Any) -> nn.Parameter:
    return frozen(torch.zeros(shape, dtype=torch.uint8, device=device))


def check_whole_blocks(module: str, **sizes: int) -> None:
    for name, size in sizes.items():
        if size % BLOCK_SIZE:
            raise RuntimeError(f"{module}: {name} is {size}, but must be a multiple of {BLOCK_SIZE}")


def as_bytes(caller: str, key: str, stored: Tensor, other_dtypes: tuple[torch.dtype, ...]) -> Tensor:
    if stored.dtype != torch.uint8 and stored.dtype not in other_dtypes:
        allowed = " or ".join(map(str, (torch.uint8, *other_dtypes)))
        raise RuntimeError(
            f"{caller}: {key} is {stored.dtype}, but must hold MXFP4 bytes, as {allowed}; dense weights "
            "are loaded before quantize_"
        )
    return stored.view(torch.uint8)


class Packed(nn.Module):
    """The base of modules whose weights are bytes, which `.to(dtype)` and loading must not cast."""

    is_mxfp4 = True  # Stands in for isinstance, which would miss the same class from another build.
    _block_keys: ClassVar[tuple[str, ...]]
    _scale_keys: ClassVar[tuple[str, ...]]
    dense_keys: ClassVar[tuple[str, ...]]  # The parameters of the dense module that can no longer train.
    dense_dtype: torch.dtype  # The dtype that the weights would have now, had they stayed dense.

    def __init__(self, dtype: torch.dtype | None) -> None:
        nn.Module.__init__(self)  # nn.Linear's own would allocate a dense weight.
        self.dense_dtype = dtype or torch.get_default_dtype()
        _run_creation_hooks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _run_creation_hooks()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.dense_dtype = fn(torch.empty(0, dtype=self.dense_dtype, device="cpu")).dtype
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # PEFT loads with strict=False, which would silently drop these.
        if adapters := [
            key for key in state_dict if key.startswith(prefix) and "lora_" in key[len(prefix) :]
        ]:
            raise RuntimeError(
                f"{type(self).__name__}: {adapters[0]} has no adapter to go to; call dequantize_(model) "
                "before the adapter is added"
            )
        for names, dtypes in ((self._block_keys, BLOCK_DTYPES), (self._scale_keys, SCALE_DTYPES)):
            for name in names:
                stored, own = state_dict.get(prefix + name), self.get_parameter(name)
                if not isinstance(stored, Tensor):
                    continue
                stored = as_bytes(type(self).__name__, prefix + name, stored, dtypes)
                if names is self._block_keys and own.shape in _other_block_shapes(stored):
                    stored = stored.reshape(own.shape)
                state_dict[prefix + name] = stored
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _dense(self, blocks: Tensor, scales: Tensor, dtype: torch.dtype | None) -> Tensor:
        dtype = dtype or self.dense_dtype
        return mxfp4_dequantize((blocks, scales), dtype if dtype in FLOAT_DTYPES else torch.float32).to(dtype)


def _run_creation_hooks() -> None:
    for hook in creation_hooks:
        hook()


def _other_block_shapes(blocks: Tensor) -> list[tuple[int, ...]]:
    """[..., K/32, 16] as [..., K/2], and the other way."""
    if blocks.dim() < 2:
        return []
    *outer, rows, width = blocks.shape
    if width == BLOCK_BYTES:
        return [(*outer, rows * width), (*outer, rows, 1, width)]
    return [(*outer, rows, width // BLOCK_BYTES, BLOCK_BYTES)] if width % BLOCK_BYTES == 0 else []
