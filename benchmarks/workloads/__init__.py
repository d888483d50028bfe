"""Every row, by device."""

from __future__ import annotations

import torch

from ..settings import Settings
from ..workload import Row
from . import (
    adamw,
    attention,
    attention_decode,
    attention_eight_bit,
    attention_packed,
    attention_training,
    deepseek,
    delta_rule,
    experts,
    generate,
    generate_deepseek,
    generate_gemma,
    host_time,
    loss,
    matmul,
    portable,
    training,
    training_experts,
)


def rows(device: torch.device, settings: Settings) -> list[Row]:
    ops = [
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
            delta_rule,
            adamw,
            loss,
        )
        for row in family.rows(device)
    ]
    ops += portable.rows(ops, device)
    # The models come last, because the latest one stays in memory.
    models = generate.rows(settings) + generate_deepseek.rows(settings) + generate_gemma.rows(settings)
    return ops + host_time.rows() + training.rows(device, settings) + training_experts.rows() + models
