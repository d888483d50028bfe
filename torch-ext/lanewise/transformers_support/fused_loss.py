"""Makes a transformers causal LM compute its loss with `vocab_ce_loss`.

The model's own `forward` still runs, so whatever it adds to the loss is kept. In a call with labels, the
output head returns a placeholder in place of the logits, and our loss function computes the loss from that.
"""

from __future__ import annotations

import functools
import inspect
import threading
from typing import Any, Callable, NamedTuple, NoReturn

from torch import Tensor, nn

from ..functional.loss import vocab_ce_loss
from . import patching

LOSS, HEAD = "loss", "loss head"

# Holds `request` and `trainer_predicts` for each thread, since several may call one model at once.
_thread = threading.local()


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"fuse_loss_: {what}, but only the causal LM loss of a linear head, times a number, can be fused"
    )


class _Request(NamedTuple):
    """What the model's forward asks of its head, in one call with labels."""

    head: nn.Linear
    z_loss_weight: float
    keeps_logits: bool


class _UnbuiltLogits:
    """A placeholder for `scale * head(hidden)`. It allows casts and scaling by a number, and nothing else."""

    def __init__(self, request: _Request, hidden: Tensor, kept: Tensor | None, scale: float = 1.0) -> None:
        self.request, self.hidden, self.scale = request, hidden, scale
        self.kept = kept  # The real logits, where they are wanted beside the loss.
        self.device, self.dtype = hidden.device, hidden.dtype

    def _then(self, method: str, factor: float, *args: Any, **kwargs: Any) -> _UnbuiltLogits:
        kept = None if self.kept is None else getattr(self.kept, method)(*args, **kwargs)
        return _UnbuiltLogits(self.request, self.hidden, kept, self.scale * factor)

    def __mul__(self, factor: object) -> _UnbuiltLogits:
        return self._then("mul", _number(factor), factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: object) -> _UnbuiltLogits:
        return self._then("div", 1 / _number(divisor), divisor)

    def __add__(self, _: object) -> NoReturn:
        _refuse("the model adds to its logits")

    __radd__ = __sub__ = __rsub__ = __add__

    def __getitem__(self, *_: object) -> NoReturn:
        _refuse("the model indexes its logits")

    __setitem__ = __getitem__

    def __getattr__(self, name: str) -> Any:
        if name in ("float", "contiguous", "to"):
            return functools.partial(self._then, name, 1.0)
        if not name.startswith("_") and hasattr(Tensor, name):
            _refuse(f"the model uses logits.{name}")
        raise AttributeError(name)

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse(f"the model applies {function.__name__} to its logits")


def _number(value: object) -> float:
    if not isinstance(value, (int, float)):
        _refuse(f"the model multiplies its logits by a {type(value).__name__}")
    return value


def _head_of(model: Any) -> nn.Linear:
    head = model.get_output_embeddings()
    head = getattr(head, "_orig_mod", head)  # If it was compiled by itself.
    if head is None or type(head).forward is not nn.Linear.forward:
        _refuse(f"the output head is a {type(head).__name__}")
    if head.bias is not None:
        _refuse("the output head has a bias")
    if patching.has_foreign_forward(head):
        _refuse("other code has replaced the output head's forward")
    return head


def _patched(head: nn.Linear) -> nn.Linear:
    if HEAD not in patching.kinds_on(head):
        patching.wrap(head, HEAD, _run_head)
    return head


def _run_head(head: nn.Linear, inner: Callable[..., Any], input: Tensor, loss_of: Any = None) -> Any:
    if loss_of is not None:
        return loss_of(input, head.weight)
    request = getattr(_thread, "request", None)
    if request is None or request.head is not head:
        return inner(input)
    return _UnbuiltLogits(request, input, inner(input) if request.keeps_logits else None)


def causal_lm_loss(
    logits: Tensor | _UnbuiltLogits,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """A fused model's `loss_function`, in place of transformers' `ForCausalLMLoss`."""
    if not isinstance(logits, _UnbuiltLogits):
        from transformers.loss.loss_utils import ForCausalLMLoss

        if getattr(_thread, "request", None) is not None:
            _refuse("the model's logits do not come from calling its output head")
        return ForCausalLMLoss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **options
        )
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)

    def loss_of(hidden: Tensor, weight: Tensor) -> Tensor:
        return vocab_ce_loss(
            hidden.flatten(0, -2).to(weight.device),
            weight,
            shift_labels.reshape(-1).to(weight.device),
            z_loss_weight=logits.request.z_loss_weight,
            ignore_index=ignore_index,
            num_items_in_batch=num_items_in_batch,
            logit_scale=logits.scale,
        )

    head = logits.request.head
    if hasattr(head, "unshard") or head.weight.is_meta or len(head.weight) != head.out_features:
        # FSDP, offloading and ZeRO hold the whole weight only during a call of the head, so compute the loss
        # inside one. That runs the head's hooks a second time.
        _refuse_users_hooks(head)
        loss = head(logits.hidden, loss_of=loss_of)
    else:
        loss = loss_of(logits.hidden, head.weight)
    return loss.clone()  # Models add to the loss in place, which a view forbids.


def _refuse_users_hooks(head: nn.Linear) -> None:
    for hook in (*head._forward_pre_hooks.values(), *head._forward_hooks.values()):
        owner = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if not owner.startswith(("torch.distributed.", "deepspeed.", patching.__name__)):
            _refuse("the output head has a hook, and is sharded or offloaded")


def _without_placeholder(output: Any) -> Any:
    def real(item: Any) -> Any:
        return item.kept if isinstance(item, _UnbuiltLogits) else item

    if isinstance(output, tuple):
        return tuple(item for item in map(real, output) if item is not None)
    return type(output)(**{key: real(item) for key, item in output.items()})


def _with_thread(name: str, value: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    earlier = getattr(_thread, name, None)
    setattr(_thread, name, value)
    try:
        return function(*args, **kwargs)
    finally:
        setattr(_thread, name, earlier)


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
    return _with_thread("trainer_predicts", not prediction_loss_only, step, *args, **kwargs)


class _FusedForward:
    def __init__(self, labels_position: int, z_loss_weight: float, logits_in_eval: bool) -> None:
        from transformers.trainer import Trainer

        patching.wrap_function(Trainer, "prediction_step", _prediction_step)
        self.options = labels_position, z_loss_weight, logits_in_eval

    def __reduce__(self) -> tuple[Any, ...]:
        return _FusedForward, self.options  # Unpickling then wraps the new process's Trainer too.

    def __call__(self, model: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        position, z_loss_weight, logits_in_eval = self.options
        if (args[position] if len(args) > position else kwargs.get("labels")) is None:
            return inner(*args, **kwargs)
        keeps_logits = getattr(_thread, "trainer_predicts", False) or (logits_in_eval and not model.training)
        # An adapter or a resized vocabulary may have replaced the head since the last call.
        request = _Request(_patched(_head_of(model)), z_loss_weight, keeps_logits)
        return _without_placeholder(_with_thread("request", request, inner, *args, **kwargs))


def fuse_loss_(model: Any, *, z_loss_weight: float = 0.0, logits_in_eval: bool = False) -> Any:
    """From now on a call with labels gives its loss through `vocab_ce_loss`, and `logits` is None.

    The logits are built too where the Trainer predicts, and with `logits_in_eval` in eval mode. Calls without
    labels are as before. Returns the model.
    """
    from transformers import PreTrainedModel
    from transformers.loss.loss_utils import ForCausalLMLoss

    inner = (
        model.get_base_model()
        if hasattr(model, "peft_config") and hasattr(model, "get_base_model")
        else model
    )
    if not isinstance(inner, PreTrainedModel):
        raise RuntimeError(
            f"fuse_loss_: model is a {type(model).__name__}, but must be a transformers causal LM"
        )
    head, names = _head_of(inner), list(inspect.signature(type(inner).forward).parameters)[1:]
    if "labels" not in names or inner.loss_function not in (ForCausalLMLoss, causal_lm_loss):
        _refuse(f"{type(inner).__name__} has another loss")
    if getattr(inner.config.get_text_config(), "final_logit_softcapping", None):
        _refuse("the model soft-caps its logits")

    _patched(head)
    patching.wrap(inner, LOSS, _FusedForward(names.index("labels"), z_loss_weight, logits_in_eval))
    inner.loss_function = causal_lm_loss
    return model
