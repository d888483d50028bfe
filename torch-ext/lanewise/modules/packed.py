"""What the packed modules share: making, loading and expanding their bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ..functional.formats import FORMATS
from ..functional.mxfp4 import BLOCK_BYTES, BLOCK_DTYPES, BLOCK_SIZE, FLOAT_DTYPES, SCALE_DTYPES
from ..functional.quantized import QuantizedWeight, dequantize, quantize

# Each runs whenever a packed module is made or unpickled. transformers_support installs its guards this way.
creation_hooks: list[Callable[[], None]] = []

_BOUND_TO_THE_INSTANCE = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl")


def is_packed(module: nn.Module) -> bool:
    return getattr(type(module), "is_lanewise_packed", False)


def packed_names(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules(remove_duplicate=False) if is_packed(module)]


def portable_attributes(module: nn.Module) -> dict[str, Any]:
    """Its attributes, except bound forwards and patches, which would keep its dense weights alive."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _BOUND_TO_THE_INSTANCE and not name.startswith("_lanewise")
    }


def without_parameters(module: nn.Module) -> Any:
    shell = object.__new__(type(module))
    vars(shell).update(portable_attributes(module))
    shell._parameters = dict.fromkeys(module._parameters)
    return shell


def frozen(tensor: Tensor) -> nn.Parameter:
    """Bytes that are a parameter already stay that object, which is how two modules are tied."""
    if isinstance(tensor, nn.Parameter) and tensor.dtype == torch.uint8:
        return tensor
    return nn.Parameter(tensor.detach(), requires_grad=False)


def zero_weight(shape: Sequence[int], format: str, device: Any) -> QuantizedWeight:
    codes, scales = (
        torch.zeros(*shape[:-1], width, dtype=torch.uint8, device=device)
        for width in FORMATS[format].row_bytes(shape[-1])
    )
    return QuantizedWeight(codes, scales, format)


def rounded(weight: Tensor, format: str, device: Any = None) -> QuantizedWeight:
    """`quantize`, on `device`. A stack that must be moved or transposed is copied a matrix at a time."""
    weight, device = weight.detach(), torch.device(weight.device if device is None else device)
    if weight.is_meta:  # This serves the formats that `quantize` cannot make, too.
        return zero_weight(weight.shape, format, "meta")
    if weight.dim() == 2 or (weight.is_contiguous() and weight.device == device):
        return quantize(weight.to(device), format)
    stack = zero_weight(weight.shape, format, device)
    for codes, scales, matrix in zip(stack.codes, stack.scales, weight):
        codes[:], scales[:], _ = rounded(matrix, format, device)
    return stack


def expanded(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """`dequantize`, to any floating-point dtype."""
    return dequantize(weight, dtype if dtype in FLOAT_DTYPES else torch.float32).to(dtype)


def check_whole_blocks(module: str, **sizes: int) -> None:
    for name, size in sizes.items():
        if size % BLOCK_SIZE:
            raise RuntimeError(f"{module}: {name} is {size}, but must be a multiple of {BLOCK_SIZE}")


def as_bytes(caller: str, key: str, stored: Tensor, other_dtypes: tuple[torch.dtype, ...]) -> Tensor:
    if stored.dtype != torch.uint8 and stored.dtype not in other_dtypes:
        allowed = " or ".join(map(str, (torch.uint8, *other_dtypes)))
        raise RuntimeError(
            f"{caller}: {key} is {stored.dtype}, but must hold packed bytes, as {allowed}; dense weights "
            "are loaded before quantize_"
        )
    return stored.view(torch.uint8)


class Packed(nn.Module):
    """The base of modules whose weights are bytes, which `.to(dtype)` and loading must not cast."""

    # Stands in for isinstance, which would miss the same class from another build.
    is_lanewise_packed = True
    formats: tuple[str, ...]  # One for each packed weight, as are the keys.
    block_keys: tuple[str, ...]
    scale_keys: tuple[str, ...]
    dense_keys: tuple[str, ...]  # The parameters of the dense module that can no longer train.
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

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Some formats have the same shapes, so the metadata that `torch.save` keeps names them."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        getattr(destination, "_metadata", {}).get(prefix[:-1], {})["formats"] = list(self.formats)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        # PEFT loads with strict=False, which would silently drop these.
        if adapters := [
            key for key in state_dict if key.startswith(prefix) and "lora_" in key[len(prefix) :]
        ]:
            raise RuntimeError(
                f"{type(self).__name__}: {adapters[0]} has no adapter to go to; the adapter's config must "
                "name this module in target_modules or target_parameters"
            )
        for names, dtypes in ((self.block_keys, BLOCK_DTYPES), (self.scale_keys, SCALE_DTYPES)):
            for name in names:
                stored, own = state_dict.get(prefix + name), self.get_parameter(name)
                if not isinstance(stored, Tensor):
                    continue
                stored = as_bytes(type(self).__name__, prefix + name, stored, dtypes)
                if dtypes is BLOCK_DTYPES and own.shape in _other_block_shapes(stored):
                    stored = stored.reshape(own.shape)
                state_dict[prefix + name] = stored
        self._refuse_mxfp4_for_another_format(state_dict, prefix)
        saved = metadata.get("formats", list(self.formats))
        if saved != list(self.formats) and (key := prefix + self.block_keys[0]) in state_dict:
            raise RuntimeError(
                f"{type(self).__name__}: {key} was saved from a module in {saved}, but this one is in "
                f"{list(self.formats)}"
            )
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def _refuse_mxfp4_for_another_format(self, state_dict: dict[str, Any], prefix: str) -> None:
        """A state dict may not name its format, and torch would speak only of a size mismatch."""
        for format, blocks, scales in zip(self.formats, self.block_keys, self.scale_keys):
            stored = [state_dict.get(prefix + key) for key in (blocks, scales)]
            sizes = [each.numel() for each in stored if isinstance(each, Tensor)]
            is_as_mxfp4 = len(sizes) == 2 and sizes[0] == BLOCK_BYTES * sizes[1]
            if format != "mxfp4" and is_as_mxfp4 and sizes[1] != self.get_parameter(scales).numel():
                raise RuntimeError(
                    f"{type(self).__name__}: {prefix}{scales} has the size of MXFP4's scales, but the module "
                    f'is in {format}; pack the model with format="mxfp4"'
                )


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
