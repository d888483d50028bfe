"""Which sequences have ended. Each token comes to the host without waiting for the step queued after it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList


class Stopping:
    """Length and end tokens are checked on the host. Other criteria run where `input_ids` is."""

    def __init__(self, criteria: Any, pad_token: Tensor | None, input_ids: Tensor) -> None:
        self._lengths = [each for each in criteria if type(each) is MaxLengthCriteria]
        ends = [each for each in criteria if type(each) is EosTokenCriteria]
        self._others = StoppingCriteriaList(each for each in criteria if each not in self._lengths + ends)
        self._end_tokens = {token for each in ends for token in each.eos_token_id.flatten().tolist()}
        pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad = int(pad_token) if pads and pad_token is not None else None
        self._positions = {each.max_position_embeddings for each in self._lengths}

        batch, self._device = len(input_ids), input_ids.device
        self._ended = [False] * batch
        self._ended_on_device: Tensor | None = None
        on_gpu = input_ids.is_cuda
        self._tokens, self._verdicts = torch.zeros(
            2, batch, dtype=torch.int64, device="cpu", pin_memory=on_gpu
        )
        self._arrival = torch.cuda.Event() if on_gpu else None
        self._is_last = self.may_go_on = self.is_over = False

    def padded(self, tokens: Tensor) -> Tensor:
        if self._pad is None or self._ended_on_device is None:
            return tokens
        return tokens.masked_fill(self._ended_on_device, self._pad)

    def start(self, input_ids: Tensor, tokens: Tensor, scores: Any) -> None:
        shape_alone = torch.empty(1, input_ids.shape[1], dtype=torch.int64, device="cpu")
        self._is_last = any(each(shape_alone, scores) for each in self._lengths)
        # A step that may not be wanted must not run off the end of a table of learned positions.
        self.may_go_on = not self._is_last and input_ids.shape[1] - 1 not in self._positions
        self._tokens.copy_(tokens, non_blocking=True)
        if self._others:
            self._verdicts.copy_(self._others(input_ids, scores), non_blocking=True)
        if self._arrival:
            self._arrival.record(torch.cuda.current_stream(self._device))

    def finish(self) -> Tensor:
        """Waits for the tokens that `start` was given, and gives them, padded, on the CPU."""
        if self._arrival:
            self._arrival.synchronize()
        tokens = self._tokens.tolist()
        if min(tokens) < 0:
            raise RuntimeError(
                "generate: a row's scores hold NaN, +inf or nothing but -inf, so none can be drawn"
            )
        if self._pad is not None:
            tokens = [self._pad if ended else token for token, ended in zip(tokens, self._ended)]
        rows = zip(self._ended, tokens, self._verdicts.tolist())
        ended = [before or token in self._end_tokens or bool(verdict) for before, token, verdict in rows]
        self.is_over = self._is_last or all(ended)
        if ended != self._ended and not self.is_over:
            self._ended, self._ended_on_device = ended, torch.tensor(ended, device=self._device)
        return torch.tensor(tokens, device="cpu")
