"""Lets `quantize_` take over a model that another of transformers' quantizers loaded."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..pretrained import outermost_pretrained
from .saving import forget_quantizer, other_method

_COMPRESSED_TENSORS = "compressed-tensors"
_QUANTIZERS_CODE = ("compressed_tensors.", "transformers.quantizers.", "transformers.integrations.")


def check_other_quantizers(model: nn.Module) -> None:
    """config.json records one quantization method, so a model that keeps another could not be saved."""
    for pretrained in outermost_pretrained(model):
        method = other_method(pretrained)
        has_its_own_modules = any(
            type(each).__module__.startswith(_QUANTIZERS_CODE) for each in model.modules()
        )
        can_expand = method == _COMPRESSED_TENSORS and hasattr(pretrained, "hf_quantizer")
        if method and (has_its_own_modules or not can_expand):
            raise RuntimeError(
                f"quantize_: the model is already quantized with {method}; call model.dequantize(), or "
                "load it with dequantize=True in its quantization config"
            )


def remove_other_quantizers(model: nn.Module) -> bool:
    """Expands what compressed-tensors loaded, as the first forward would, and leaves plain layers."""
    compressed = [
        pretrained
        for pretrained in outermost_pretrained(model)
        if other_method(pretrained)
        or any("quantization_scheme" in vars(each) for each in pretrained.modules())
    ]
    for pretrained in compressed:
        _decompress(pretrained)
        forget_quantizer(pretrained)
    return bool(compressed)


def _decompress(pretrained: Any) -> None:
    from compressed_tensors.offload import remove_dispatch
    from compressed_tensors.quantization import QuantizationMetadata

    if hasattr(pretrained, "hf_quantizer"):  # Without one, the weights are dense beside their old scales.
        pretrained.hf_quantizer.compressor.decompress_model(pretrained)
    remove_dispatch(pretrained, onload_tensors=True)
    for module in pretrained.modules():
        if hasattr(module, "quantization_scheme"):
            QuantizationMetadata.clear_quantization(module)
            for left_over in ("forward", "quantization_status"):
                vars(module).pop(left_over, None)
