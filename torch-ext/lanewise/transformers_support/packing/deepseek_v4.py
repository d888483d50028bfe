"""`from_pretrained` for DeepSeek V4's published checkpoints. Importing this imports transformers.

tensors under the layer's name                          the weight
weight (int8 [N, K / 2]), scale (e8m0 [N, K / 32])      a routed expert, in MXFP4: it stays packed
weight (e4m3), scale (e8m0, one for each 128 x 128)     any other layer: it is expanded, exactly in bf16
"""

from __future__ import annotations

from typing import Any

import torch
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from .converting import PublishedLoader
from .slices import Deferred, dtype_of, shape_of

_SCALE_NAMES = ("scale", "weight_scale_inv")  # As it is published, and as transformers saves it.


def fp8_loader(config: Any, pre_quantized: bool = True, **options: Any) -> Any:
    """transformers' own loader still handles `dequantize=True`, and checkpoints whose experts are FP8 too."""
    is_ours = pre_quantized and getattr(config, "expert_dtype", None) == "fp4" and not config.dequantize
    return (DeepseekV4Loader if is_ours else FineGrainedFP8HfQuantizer)(
        config, pre_quantized=pre_quantized, **options
    )


class DeepseekV4Loader(PublishedLoader):
    def sources(self, state_dict: dict[str, Any], transforms: list[Any]) -> dict[str, Any]:
        """Gives the tensors the names and the dtypes that other quantizers use."""
        renamed = {}
        for key, stored in state_dict.items():
            layer, _, name = key.rpartition(".")
            if name in _SCALE_NAMES and f"{layer}.weight" in state_dict:
                renamed[f"{layer}.weight_scale"] = stored
            elif ".experts." in key and dtype_of(stored) == torch.int8:
                renamed[key] = _unsigned(stored)
            else:
                renamed[key] = stored
        return super().sources(renamed, transforms)


def _unsigned(stored: Any) -> Deferred:
    like = torch.empty(shape_of(stored), dtype=torch.uint8, device="meta")
    return Deferred(lambda: stored[...].view(torch.uint8), like)
