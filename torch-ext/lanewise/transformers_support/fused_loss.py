"""Makes a transformers causal LM compute its loss with `vocab_ce_loss`.

The model's own `forward` still runs, so whatever it adds to the loss is kept. In a call with labels, the
output head returns a placeholder in place of the logits, and our loss function computes the loss from that.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ..functional.loss import head_loss
from ..functional.loss_sweep import Options
from . import patching, trainers
from .output_heads import has_users_hook, head_of, is_whole_only_when_called, product_of, refuse
from .trainers import this_thread, with_thread

LOSS, HEAD = "loss", "loss head"


class _Request(NamedTuple):
    """What the model's forward asks of its head, in one call with labels."""

    head: nn.Module
    options: Options
    keeps_logits: bool


class _UnbuiltLogits:
    """A placeholder for `scale * head(hidden)`, or with `inner` for `scale * tanh(inner * head(hidden))`.

    It allows casts, scaling by a number and one tanh, and nothing else.
    """

    def __init__(
        self,
        request: _Request,
        hidden: Tensor,
        kept: Tensor | None,
        scale: float = 1.0,
        inner: float | None = None,
    ) -> None:
        self.request, self.hidden, self.scale, self.inner = request, hidden, scale, inner
        self.kept = kept  # The real logits, where they are wanted beside the loss.
        self.device, self.dtype = hidden.device, hidden.dtype

    def options(self, ignore_index: int) -> Options:
        options = self.request.options._replace(ignore_index=ignore_index)
        if self.inner is None:
            return options._replace(logit_scale=self.scale)
        return options._replace(logit_scale=self.inner * self.scale, softcap=abs(self.scale))

    def _then(self, method: str, factor: float, *args: Any, **kwargs: Any) -> _UnbuiltLogits:
        kept = None if self.kept is None else getattr(self.kept, method)(*args, **kwargs)
        return _UnbuiltLogits(self.request, self.hidden, kept, self.scale * factor, self.inner)

    def tanh(self) -> _UnbuiltLogits:
        if self.inner is not None:
            refuse("the model caps its logits twice")
        kept = None if self.kept is None else self.kept.tanh()
        return _UnbuiltLogits(self.request, self.hidden, kept, inner=self.scale)

    def __mul__(self, factor: object) -> _UnbuiltLogits:
        return self._then("mul", _number(factor), factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: object) -> _UnbuiltLogits:
        return self._then("div", 1 / _number(divisor), divisor)

    def __add__(self, _: object) -> NoReturn:
        refuse("the model adds to its logits")

    __radd__ = __sub__ = __rsub__ = __add__

    def __getitem__(self, *_: object) -> NoReturn:
        refuse("the model indexes its logits")

    __setitem__ = __getitem__

    def __getattr__(self, name: str) -> Any:
        if name in ("float", "contiguous", "to"):
            return functools.partial(self._then, name, 1.0)
        if not name.startswith("_") and hasattr(Tensor, name):
            refuse(f"the model uses logits.{name}")
        raise AttributeError(name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> _UnbuiltLogits:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        refuse(f"the model applies {function.__name__} to its logits")


def _number(value: object) -> float:
    if not isinstance(value, (int, float)):
        refuse(f"the model multiplies its logits by a {type(value).__name__}")
    return value


def _patched(head: nn.Module) -> nn.Module:
    if HEAD not in patching.kinds_on(head):
        patching.wrap(head, HEAD, _run_head)
    return head


def _run_head(head: nn.Module, inner: Callable[..., Any], input: Tensor, loss_of: Any = None) -> Any:
    if loss_of is not None:
        return loss_of(input)
    request = getattr(this_thread, "request", None)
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

        if getattr(this_thread, "request", None) is not None:
            refuse("the model's logits do not come from calling its output head")
        return ForCausalLMLoss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **options
        )
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)

    head, fused = logits.request.head, logits.options(ignore_index)

    def loss_of(input: Tensor) -> Tensor:
        hidden, weight, bias, trained = product_of(head, input.flatten(0, -2))
        targets = shift_labels.reshape(-1).to(weight.device)
        return head_loss(hidden, weight, bias, targets, fused, "mean", num_items_in_batch, trained)[0]

    if not is_whole_only_when_called(head):
        loss = loss_of(logits.hidden)
    elif has_users_hook(head):  # It would run a second time, and be given the loss.
        refuse("the output head has a hook, and is sharded or offloaded")
    else:
        loss = head(logits.hidden, loss_of=loss_of)
    trainers.note_loss()
    return loss.clone()  # Models add to the loss in place, which a view forbids.


def _without_placeholder(output: Any) -> Any:
    def real(item: Any) -> Any:
        return item.kept if isinstance(item, _UnbuiltLogits) else item

    if isinstance(output, tuple):
        return tuple(item for item in map(real, output) if item is not None)
    return type(output)(**{key: real(item) for key, item in output.items()})


class _FusedForward:
    def __init__(
        self, labels_position: int, z_loss_weight: float, logits_in_eval: bool, skip_ignored: bool = False
    ) -> None:
        trainers.wrap_trainer()
        self.options = labels_position, z_loss_weight, logits_in_eval, skip_ignored

    def __reduce__(self) -> tuple[Any, ...]:
        return _FusedForward, self.options  # Unpickling then wraps the new process's Trainer too.

    def __call__(self, model: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        position, z_loss_weight, logits_in_eval, skip_ignored = self.options
        labels = args[position] if len(args) > position else kwargs.get("labels")
        if labels is None or kwargs.get("fused_lm_head"):  # With that, TRL's forward never calls the head.
            return inner(*args, **kwargs)
        is_predicting = getattr(this_thread, "trainer_predicts", False)
        keeps_logits = is_predicting or (logits_in_eval and not model.training)
        options = Options(z_loss_weight=z_loss_weight, skip_ignored=skip_ignored)
        # An adapter or a resized vocabulary may have replaced the head since the last call.
        request = _Request(_patched(head_of(model)), options, keeps_logits)
        return _without_placeholder(with_thread("request", request, inner, *args, **kwargs))


def fuse_loss_(
    model: Any, *, z_loss_weight: float = 0.0, logits_in_eval: bool = False, skip_ignored: bool = False
) -> Any:
    """From now on a call with labels gives its loss through `vocab_ce_loss`, and `logits` is None.

    The logits are built too where the Trainer predicts, and with `logits_in_eval` in eval mode. Calls without
    labels are as before. The other options are the loss's. Returns the model.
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
    head, names = head_of(inner), list(inspect.signature(type(inner).forward).parameters)[1:]
    if "labels" not in names or inner.loss_function not in (ForCausalLMLoss, causal_lm_loss):
        refuse(f"{type(inner).__name__} has another loss")

    _patched(head)
    patching.wrap(
        inner, LOSS, _FusedForward(names.index("labels"), z_loss_weight, logits_in_eval, skip_ignored)
    )
    trainers.mark(inner, z_loss_weight)
    inner.loss_function = causal_lm_loss
    return model
