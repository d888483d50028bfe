"""An embedding on a packed table."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..functional.quantized import QuantizedWeight
from .matrix import PackedMatrix
from .packed import expanded, without_parameters


class QuantizedEmbedding(PackedMatrix, nn.Embedding):  # type: ignore[override]
    """A frozen `nn.Embedding` that dequantizes only the rows that it is asked for."""

    embed_scale: float | None  # Gemma and others multiply the rows by this. PEFT looks for the name.

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype | None) -> None:
        super().__init__(dtype)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx = self.max_norm = self.embed_scale = None
        self.norm_type, self.scale_grad_by_freq, self.sparse = 2.0, False, False
        # The module that this one replaced, without its weight. A tuple keeps it from being a submodule.
        self._replaced: tuple[nn.Module, ...] = ()
        self._hold(weight)

    @staticmethod
    def from_packed(weight: QuantizedWeight, dtype: torch.dtype | None = None) -> QuantizedEmbedding:
        return QuantizedEmbedding(weight, dtype)

    @staticmethod
    def why_unfit(embedding: nn.Embedding) -> str | None:
        cls = type(embedding)
        is_scaled = cls.__module__.startswith("transformers.") and cls.__name__.endswith(
            "ScaledWordEmbedding"
        )
        if cls is not nn.Embedding and not (is_scaled and _scale_of(embedding)):
            return f"its class is {cls.__name__}, not nn.Embedding"
        return None if embedding.max_norm is None else "it has a max_norm"

    @staticmethod
    def replacing(embedding: nn.Embedding, weight: QuantizedWeight) -> QuantizedEmbedding:
        packed = QuantizedEmbedding(weight, embedding.weight.dtype)
        packed.padding_idx, packed._replaced = embedding.padding_idx, (without_parameters(embedding),)
        packed.embed_scale = None if type(embedding) is nn.Embedding else _scale_of(embedding)
        return packed.train(embedding.training)

    def to_dense(self, dtype: torch.dtype | None = None) -> nn.Module:
        """The module that this one came from, or else an `nn.Embedding`, with the dequantized table."""
        weight = expanded(self.packed(), dtype or self.dense_dtype)
        if not self._replaced:
            return nn.Embedding.from_pretrained(weight, freeze=False).train(self.training)
        dense = without_parameters(self._replaced[0])
        dense.weight = nn.Parameter(weight)
        if "embed_scale" in dense._buffers:  # The kept one may be on "meta", or on another device.
            dense._buffers = {**dense._buffers, "embed_scale": weight.new_tensor(self.embed_scale)}
        return dense.train(self.training)

    def forward(self, input: Tensor) -> Tensor:
        rows = self.packed().map(lambda table: F.embedding(input.reshape(-1), table))
        out = expanded(rows, self.dense_dtype).view(*input.shape, self.embedding_dim)
        return out if self.embed_scale is None else out * out.new_full((), self.embed_scale)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format!r}"


def _scale_of(embedding: Any) -> float | None:
    scale = getattr(embedding, "scalar_embed_scale", getattr(embedding, "embed_scale", None))
    return float(scale) if isinstance(scale, (int, float)) else None
