"""Wraps `save_pretrained`, `train` and PEFT once a packed module exists. Other models pass through.

transformers and PEFT offer no hook at these places, and may be imported after the model was packed.
"""

from __future__ import annotations

import sys
import warnings
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, Callable

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ...modules.packed import packed_names
from ..patching import wrap_function
from ..wrappers import own_name
from . import adapters, training
from .dense_dtype import follow_dtype
from .saving import prepare_to_save


def install_guards() -> None:
    _watch_for_imports()
    _guard_what_is_imported()


@cache
def _watch_for_imports() -> None:
    # PEFT registers the model as a submodule before adapting it, so this hook runs in time to wrap PEFT.
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, *_: Any) -> None:
    if type(parent) is not nn.ModuleList:  # Each forward pass makes one, as it slices the model's layers.
        _guard_what_is_imported()


def _guard_what_is_imported() -> None:
    for (module, cls), method, wrapper in _WRAPPERS:
        if owner := getattr(sys.modules.get(module), cls, None):
            wrap_function(owner, method, wrapper)


def _checked(check: Callable[..., None], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    check(*args, **kwargs)
    return original(*args, **kwargs)


def _before_saving(pretrained: nn.Module, *_: Any, **__: Any) -> None:
    prepare_to_save(pretrained)


def _inject_adapter(
    original: Callable[..., Any],
    /,
    tuner: Any,
    model: nn.Module,
    adapter_name: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    config = tuner.peft_config[adapter_name]
    _refuse_packed_targets(config, model)
    follow_dtype(model)
    with nullcontext() if adapters.obstacle(config, model) else adapters.dense_names(model):
        return original(tuner, model, adapter_name, *args, **kwargs)


def _refuse_packed_targets(config: Any, model: nn.Module) -> None:
    """PEFT silently skips a target that it cannot find, and a partial adapter would give wrong logits."""
    for target in getattr(config, "target_parameters", None) or ():
        if not (name := _packed_holder(model, target)):
            continue
        if target.rpartition(".")[2] not in getattr(model.get_submodule(name), "projections", ()):
            _refuse(f"target_parameters has {target!r}", name)
        if why := adapters.obstacle(config, model):
            raise RuntimeError(f"Lanewise: the adapter's target_parameters has {target!r}, but {why}")
    for target in getattr(config, "modules_to_save", None) or ():
        for name in packed_names(model):
            if f"{target}." in f"{name}.":
                _refuse(f"modules_to_save has {target!r}", name)


def _drop_implied_targets(tuner: Any, config: Any) -> None:
    """PEFT takes "all-linear" or "up_proj" to mean the experts too, even if they cannot be adapted."""
    if not (why := adapters.obstacle(config, tuner.model)):
        return
    for target in sorted(getattr(config, "target_parameters", None) or ()):
        if name := _packed_holder(tuner.model, target):
            if any(key.endswith(f".{target}") for key, _ in tuner.model.named_parameters()):
                _refuse(f"target_modules implies {target!r}", name)
            config.target_parameters = [other for other in config.target_parameters if other != target]
            message = f"Lanewise: the experts' {target} is packed, and gets no adapter, since {why}"
            warnings.warn(message, stacklevel=2)


def _packed_holder(model: nn.Module, target: str) -> str | None:
    for name in packed_names(model):
        packed: Any = model.get_submodule(name)
        if any(f".{own_name(model, name)}.{key}".endswith(f".{target}") for key in packed.dense_keys):
            return name
    return None


def _refuse(request: str, name: str) -> None:
    raise RuntimeError(
        f"Lanewise: the adapter's {request}, but {name} is packed; call dequantize_(model) first, or leave "
        "that module dense with quantize_'s skip"
    )


_MODEL = "transformers.modeling_utils", "PreTrainedModel"
_TUNER = "peft.tuners.tuners_utils", "BaseTuner"
_PARAMETER = "peft.tuners.lora.layer", "ParamWrapper"
_WRAPPERS: tuple[tuple[tuple[str, str], str, Callable[..., Any]], ...] = (
    (_MODEL, "save_pretrained", partial(_checked, _before_saving)),
    (_MODEL, "train", partial(_checked, training.warn_if_trained_whole)),
    (("peft.utils", "save_and_load"), "get_embedding_layer_name", training.embedding_to_save),
    (_TUNER, "inject_adapter", _inject_adapter),
    (_TUNER, "_check_new_adapter_config", partial(_checked, _drop_implied_targets)),
    (_TUNER, "_check_merge_allowed", partial(_checked, adapters.refuse_merging)),
    (_PARAMETER, "merge", partial(_checked, adapters.refuse_merging)),
    (_PARAMETER, "get_param", adapters.get_param),
    (_PARAMETER, "forward", adapters.forward),
)
