"""What a fused loss needs of transformers' Trainer and of TRL's, neither of which has a hook for it.

TRL's SFTTrainer never asks the model for a loss. It runs the backbone, and gives the head's weight to a
function of its own, which our loss then replaces. Any trainer that goes around the loss is reported.
"""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from typing import Any, Callable

import torch
from torch import Tensor

from ..functional.dispatch import autocast_dtype
from ..functional.loss import head_loss
from ..functional.loss_sweep import Options
from . import patching
from .output_heads import dense_product

# A fused model's attribute, which `patching.forget` drops. It names the build, as each wraps the Trainer.
_MARK = "_lanewise_z_loss_weight"
_STATISTICS = ("log_probs", "entropy", "is_top1")

# For each thread, since several may call one model at once: `request` during a fused model's forward,
# `trainer_predicts`, `sft_z_loss_weight` while an SFTTrainer runs a fused model, and `has_trained`.
this_thread = threading.local()


def with_thread(name: str, value: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    earlier = getattr(this_thread, name, None)
    setattr(this_thread, name, value)
    try:
        return function(*args, **kwargs)
    finally:
        setattr(this_thread, name, earlier)


def note_loss() -> None:
    if torch.is_grad_enabled():
        this_thread.has_trained = True


def wrap_trainer() -> None:
    from transformers.trainer import Trainer

    patching.wrap_function(Trainer, "prediction_step", _prediction_step)
    patching.wrap_function(Trainer, "training_step", _training_step)
    patching.wrap_function(Trainer, "evaluation_loop", _serving_trl)


def _prediction_step(
    original: Any,
    trainer: Any,
    model: Any,
    inputs: Any,
    prediction_loss_only: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Records whether the Trainer needs the logits, which it does not tell the model. They may not fit."""
    step = functools.partial(original, trainer, model, inputs, prediction_loss_only)
    return with_thread("trainer_predicts", not prediction_loss_only, step, *args, **kwargs)


def _z_loss_weight(trainer: Any) -> float | None:
    """None if the trainer's model is not fused, or was fused by another build."""
    marks = (vars(module).get(_MARK, {}) for module in trainer.model.modules())
    return next((each[__package__] for each in marks if __package__ in each), None)


def mark(model: Any, z_loss_weight: float) -> None:
    vars(model)[_MARK] = {__package__: z_loss_weight}


def _training_step(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    this_thread.has_trained = False
    loss = _serving_trl(original, trainer, *args, **kwargs)
    if not this_thread.has_trained and (z_loss_weight := _z_loss_weight(trainer)) is not None:
        cause = (
            f"fuse_loss_: this {type(trainer).__name__} computes its loss by itself, as trainers do for "
            "label_smoothing_factor, compute_loss_func, DPO and GRPO"
        )
        if z_loss_weight:
            raise RuntimeError(f"{cause}, so z_loss_weight would have no effect")
        warnings.warn(f"{cause}, so the fused loss does not run", stacklevel=3)
    return loss


def _serving_trl(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    sft_trainer = getattr(sys.modules.get("trl.trainer.sft_trainer"), "SFTTrainer", ())
    z_loss_weight = _z_loss_weight(trainer) if isinstance(trainer, sft_trainer) else None
    if z_loss_weight is not None:
        if z_loss_weight and trainer.args.loss_type == "dft":
            raise RuntimeError(
                'fuse_loss_: z_loss_weight would distort the weights of TRL\'s loss_type "dft"'
            )
        function = getattr(sys.modules["trl.trainer.utils"], "_ChunkedLogProbFunction", None)
        patching.wrap_function(function, "apply", _log_probabilities)
    return with_thread("sft_z_loss_weight", z_loss_weight, original, trainer, *args, **kwargs)


def _log_probabilities(original: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
    """In place of TRL's function. A call that asks for more than SFT does stays TRL's."""
    z_loss_weight = getattr(this_thread, "sft_z_loss_weight", None)
    if z_loss_weight is None or len(arguments) != 12:
        return original(*arguments)
    hidden, weight, bias, labels, temperature, _, softcap, scale, outputs, *token_sets, vocabulary = arguments
    if any(name not in _STATISTICS for name in outputs) or any(ids is not None for ids in token_sets):
        return original(*arguments)

    hidden, weight, bias, _ = dense_product(hidden, weight, bias)
    if vocabulary is not None:
        weight, bias = weight[:vocabulary], None if bias is None else bias[:vocabulary]
    dtype = autocast_dtype("fuse_loss_", "hidden", hidden) or hidden.dtype
    options = Options(
        logit_scale=scale / temperature,
        softcap=(softcap or 0.0) / temperature,
        z_loss_weight=z_loss_weight,
        with_statistics=True,
    )
    bias = None if bias is None else bias.to(dtype)
    losses, entropy, is_top1 = head_loss(hidden, weight.to(dtype), bias, labels, options, "none")
    note_loss()
    if losses.requires_grad:  # SFTTrainer only logs the entropy, but a subclass might train on it.
        entropy = entropy.detach().requires_grad_()
        entropy.register_hook(_refuse_gradient)
    return -losses, entropy, None, None, is_top1.bool(), None


def _refuse_gradient(grad: Tensor | None) -> None:
    if grad is not None and grad.any():  # A compiled graph sends zeros.
        raise RuntimeError("fuse_loss_: the trainer's loss uses the entropy, which has no gradient here")
