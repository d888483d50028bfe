"""Every row, by device."""

from __future__ import annotations

import torch

from ..workload import Row
from . import (
    adamw,
    attention,
    attention_decode,
    attention_eight_bit,
    attention_packed,
    attention_training,
    deepseek,
    experts,
    loss,
    matmul,
)


def rows(device: torch.device) -> list[Row]:
    return [
        row
        for family in (
            attention,
            attention_decode,
            attention_packed,
            attention_training,
            attention_eight_bit,
            matmul,
            experts,
            deepseek,
            adamw,
            loss,
        )
        for row in family.rows(device)
    ]
