"""From logits to tokens. Temperature, top-k, top-p and min-p run on our kernel, after other processors."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ...functional.sampling import greedy, sample
from .graph import capturing

# In the order in which the kernel applies them.
_WARPERS = {
    TemperatureLogitsWarper: "temperature",
    TopKLogitsWarper: "top_k",
    TopPLogitsWarper: "top_p",
    MinPLogitsWarper: "min_p",
}


class TokenChooser:
    def __init__(self, processors: Any, samples: bool, keeps_scores: bool) -> None:
        self._samples, self._keeps_scores = samples, keeps_scores
        self._processors: Any = LogitsProcessorList(processors)
        self._warpers: dict[str, Any] = {}
        if not samples or keeps_scores:  # The kernel does not write the warped scores out.
            return
        for warper, option in reversed(_WARPERS.items()):
            if self._processors and type(self._processors[-1]) is warper and _is_plain(self._processors[-1]):
                self._warpers[option] = self._processors.pop()

    def choose(self, input_ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens, with -1 for a row that has no distribution, and the scores that they came from."""
        if self._processors or self._keeps_scores:
            logits = self._processors(input_ids, logits.to(torch.float32, copy=True))
        # The kernels take no f64.
        taken = logits.float() if logits.dtype == torch.float64 else logits
        if not self._samples:
            return greedy(taken), logits
        # Read at each step, since the caller may hold a warper and change it.
        options = {option: getattr(warper, option) for option, warper in self._warpers.items()}
        with capturing:  # torch refuses to draw while another thread captures.
            return sample(taken, **options), logits

    def valid(self, tokens: Tensor) -> Tensor:
        return tokens.clamp(min=0) if self._samples else tokens


def _is_plain(warper: Any) -> bool:
    keeps_one = getattr(warper, "min_tokens_to_keep", 1) == 1
    return keeps_one and getattr(warper, "filter_value", -math.inf) == -math.inf
