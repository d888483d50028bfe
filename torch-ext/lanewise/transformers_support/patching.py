"""The one way in which Lanewise changes a module: a patch over one of its methods.

A patch is an attribute of the instance, so the class stays free for parametrizations and FSDP to replace.
Unlike a bound method it refers to its module weakly, which makes no cycle, and it survives pickling.
"""

from __future__ import annotations

import inspect
import uuid
import weakref
from collections.abc import Container
from functools import partial, wraps
from types import MethodType
from typing import Any, Callable

from torch import nn

from .wrappers import forward_under_trl

_PREFIX = "_lanewise"  # Of every attribute that we leave on a module.
_PATCHES, _HOOK, _COPY = f"{_PREFIX}_patches", f"{_PREFIX}_hook", f"{_PREFIX}_copy"
AFTER_SWAP = f"{_PREFIX}_after_swap"  # A function of the model, which patches the modules that are new in it.
# Where accelerate keeps the forward that it wrapped: in a hook, and in mixed precision.
_UNDER_HOOK, _UNDER_AUTOCAST = "_old_forward", "_original_forward"


class Patch:
    """Acts as a bound method. Once removed, it forwards the calls of any code that still holds it."""

    # With no __dict__, `functools.wraps` copies nothing of ours into a wrapper.
    _FIELDS = ("kind", "method", "function", "inner", "key", "__wrapped__")
    __slots__ = ("__weakref__", "_first_method", "_module", *_FIELDS)
    __wrapped__: Any  # What accelerate's `unwrap_model` restores in place of this patch, if it is set.

    def __init__(self, module: nn.Module, kind: str, method: str, function: Any, inner: Any) -> None:
        self._module = weakref.ref(module)
        self.kind, self.method, self.function = kind, method, function
        self.inner = inner  # The callable beneath the patch, or None for the class's own method.
        self.key = uuid.uuid4().hex  # Shared by its copies.
        self._first_method: Any = self.own_method

    @property
    def module(self) -> Any:
        module = self._module()
        if module is None:
            raise ReferenceError(f"lanewise: the module of this {self.method} was freed; keep the module")
        return module

    @property
    def own_method(self) -> Callable[..., Any]:
        return getattr(type(self.module), self.method)

    @property
    def __name__(self) -> str:
        return self.method

    @property
    def __signature__(self) -> inspect.Signature:
        """The Trainer and `generate` read the signature to choose which inputs to pass."""
        return inspect.signature(MethodType(self.own_method, self.module))

    def __getstate__(self) -> tuple[nn.Module, dict[str, Any], bool]:
        fields = {name: getattr(self, name) for name in self._FIELDS if hasattr(self, name)}
        return self.module, fields, self._first_method is self.own_method

    def __setstate__(self, state: tuple[nn.Module, dict[str, Any], bool]) -> None:
        module, fields, has_first_method = state  # The method itself may not pickle.
        self._module = weakref.ref(module)
        for name, value in fields.items():
            setattr(self, name, value)
        self._first_method = self.own_method if has_first_method else None


class _Replacement(Patch):
    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # `__func__` again, without its properties: a prefill waits for the host, and makes hundreds of these.
        module, function = self._module(), self.function
        if function is None or getattr(type(module), "forward", None) is not self._first_method:
            module, function = self.module, self.own_method
        return function(module, *args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """Our function, unless the class has since been given another forward. `kernels` reads this too."""
        own_method = self.own_method
        return own_method if self.function is None or own_method is not self._first_method else self.function


class _Wrapper(Patch):
    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(kwargs.pop(_COPY) if _COPY in kwargs else self.module, args, kwargs)

    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        inner = partial(getattr(type(module), self.method), module) if self.inner is None else self.inner
        if self.function is None:
            return inner(*args, **kwargs)
        return self.function(module, inner, *args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate's mixed precision rebinds this, so it must run on whichever module it is given."""
        if self.inner is not None:
            raise AttributeError("__func__")
        key, own_method = self.key, self.own_method

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            for patch in _patches(module):
                if patch.key == key:
                    return patch.run(module, args, kwargs)
            return own_method(module, *args, **kwargs)

        vars(forward).update(key=key, __signature__=inspect.signature(own_method))
        return forward

    def __eq__(self, other: object) -> bool:
        """Equal to its `__func__`, since `unwrap_model` restores a forward only if it meets it again."""
        return self is other or (inspect.isfunction(other) and vars(other).get("key") == self.key)

    __hash__ = Patch.__hash__


def _name_shallow_copy(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """A pre-hook that tells a patch its caller, as a shallow copy (`compile_regions`) shares the patches."""
    patch = vars(module).get("forward")
    if isinstance(patch, _Wrapper) and patch._module() is not module:
        return args, {**kwargs, _COPY: module}
    return None


def kinds_on(module: nn.Module) -> list[str]:
    return [patch.kind for patch in _patches(module)]


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether other code has replaced the forward. accelerate's hooks, TRL's and ours do not count."""
    forward = _held(module, _slot(module, "forward"), "forward")
    while forward is not None and not _is_own_method(forward, module, "forward"):
        if isinstance(forward, Patch):
            forward = forward.inner
            continue
        forward = forward_under_trl(forward)
        owner = forward._module() if isinstance(forward, Patch) else getattr(forward, "__self__", None)
        if owner is not module:  # In a deep copy, TRL's forward still calls the first model.
            return True
    return False


def is_under_autocast(module: nn.Module) -> bool:
    """Whether accelerate's mixed precision has wrapped the forward. A `Trainer` leaves that in place."""
    return _UNDER_AUTOCAST in vars(module)


def replace(module: nn.Module, kind: str, function: Callable[..., Any]) -> None:
    """`function(module, ...)` takes the place of the class's forward, which must be the one in use."""
    patch, slot = _recorded(_Replacement(module, kind, "forward", function, None)), _slot(module, "forward")
    outer = _held(module, slot, "forward")
    if isinstance(outer, _Wrapper):
        outer.inner = patch
    else:
        vars(module)[slot] = patch


def drop_forward_from(packages: Container[str], module: nn.Module) -> None:
    """Returns to the class's forward, if a method from one of these packages has taken its place."""
    slot = _slot(module, "forward")
    held = vars(module).get(slot)
    if isinstance(held, MethodType) and held.__module__.partition(".")[0] in packages:
        del vars(module)[slot]
        if slot == _UNDER_HOOK:
            vars(module)[slot] = MethodType(type(module).forward, module)


def wrap(module: nn.Module, kind: str, function: Callable[..., Any], method: str = "forward") -> None:
    """`function(module, inner, ...)` runs around `inner`, the bound method that is in use."""
    if earlier := [each for each in _patches(module) if (each.kind, each.method) == (kind, method)]:
        for patch in earlier:
            patch.function = function
        return

    def cover(slot: str) -> Patch:
        vars(module)[slot] = _recorded(_Wrapper(module, kind, method, function, _held(module, slot, method)))
        return vars(module)[slot]

    slot = _slot(module, method)
    patch = cover(slot)
    if method == "forward":
        vars(module)[_HOOK] = module.register_forward_pre_hook(_name_shallow_copy, with_kwargs=True)
    if slot == "forward" and _UNDER_AUTOCAST in vars(module):
        patch.__wrapped__ = cover(_UNDER_AUTOCAST)


def remove(module: nn.Module, *kinds: str) -> None:
    attributes = vars(module)
    patches = attributes.pop(_PATCHES, ())
    if kept := tuple(patch for patch in patches if patch.kind not in kinds):
        attributes[_PATCHES] = kept
    for patch in (patch for patch in patches if patch.kind in kinds):
        patch.function = None
        if isinstance(patch, _Wrapper) and patch.method == "forward" and _HOOK in attributes:
            attributes.pop(_HOOK).remove()
        if patch.inner is not None:
            patch.__wrapped__ = patch.inner
        for outer in patches:
            if outer.inner is patch:
                outer.inner = patch.inner
        for slot in [slot for slot, value in attributes.items() if value is patch]:
            if slot == patch.method and patch.inner is None:
                del attributes[slot]
            else:
                attributes[slot] = patch.inner or MethodType(patch.own_method, module)


def modules_were_swapped(model: nn.Module) -> None:
    for module in model.modules():
        if patch_anew := vars(module).get(AFTER_SWAP):
            patch_anew(module)


def forget(module: nn.Module) -> None:
    """Drops our attributes, apart from those of the patches that remain."""
    for name in [name for name in vars(module) if name.startswith(_PREFIX) and name not in (_PATCHES, _HOOK)]:
        del vars(module)[name]


def wrap_function(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Puts `wrapper(original, ...)` around a library's function that has no hook, once for each build."""
    original = getattr(owner, name, None)
    builds = getattr(original, "_lanewise_builds", ())
    if original is None or __package__ in builds:  # An untested version may lack it.
        return

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    wrapped._lanewise_builds = (*builds, __package__)  # type: ignore[attr-defined]
    setattr(owner, name, wrapped)


def _patches(module: nn.Module) -> tuple[Any, ...]:
    return vars(module).get(_PATCHES, ())


def _slot(module: nn.Module, method: str) -> str:
    return _UNDER_HOOK if method == "forward" and _UNDER_HOOK in vars(module) else method


def _held(module: nn.Module, slot: str, method: str) -> Any:
    """The instance's attribute `slot`, or None if it is absent or is only the class's own method."""
    held: Any = vars(module).get(slot)
    return None if _is_own_method(held, module, method) else held


def _is_own_method(held: Any, module: nn.Module, method: str) -> bool:
    """accelerate's `unwrap_model` also strips the method's decorators."""
    if not isinstance(held, MethodType) or held.__self__ is not module:
        return False
    own = getattr(type(module), method)
    return held.__func__ is own or held.__func__ is inspect.unwrap(own)


def _recorded(patch: Patch) -> Patch:
    vars(patch.module)[_PATCHES] = (*_patches(patch.module), patch)
    return patch
