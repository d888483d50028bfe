"""What code gets when it reads a packed layer's `.weight`."""

from __future__ import annotations

from types import FrameType
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def wants_stored_bytes(reader: FrameType) -> bool:
    """Whether the code that reads `.weight` is moving parameters about, and not computing with a weight.

    Loaders, offloading and sharding call `getattr` on each of a module's parameter names, and need the
    parameter itself. A model or an adapter spells `weight` out. accelerate spells it out too, but
    needs the parameter.
    """
    spelled = "weight" in reader.f_code.co_names or "weight" in reader.f_code.co_consts
    return not spelled or reader.f_globals.get("__name__", "").startswith("accelerate.")


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "Lanewise: a packed weight cannot be changed or trained; call dequantize_(model) first, or leave "
        "the layer dense with quantize_'s skip"
    )


class DenseView(Tensor):
    """A read-only tensor that knows its dtype, shape and device, and dequantizes for each op on it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_hf_initialized = True  # transformers' initializers skip it.

    expand_values: Callable[[], Tensor]
    packed_blocks: Tensor

    def __new__(cls, values: Callable[[], Tensor], shape: Any, **layout: Any) -> DenseView:
        view = Tensor._make_wrapper_subclass(cls, shape, **layout)
        view.expand_values = values
        return view

    @classmethod
    def _like(cls, tensor: Tensor, values: Callable[[], Tensor]) -> DenseView:
        return cls(values, tensor.shape, strides=tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given = {**dict(zip((argument.name for argument in op._schema.arguments), args)), **kwargs}
        written = [given.get(argument.name) for argument in op._schema.arguments if argument.is_write]
        if any(isinstance(tensor, cls) for tensor in tree_leaves(written)):
            refuse_write()
        if op is torch.ops.aten.detach.default:
            return cls._like(args[0], args[0].expand_values)
        args, kwargs = tree_map_only(cls, lambda view: view.expand_values(), (args, kwargs))
        result = op(*args, **kwargs)

        def protect(out: Tensor) -> Tensor:
            """A write to a slice would be lost, so slices are read-only too."""
            is_slice = out.untyped_storage() is args[0].untyped_storage()
            return cls._like(out, lambda: out) if is_slice else out

        return tree_map_only(Tensor, protect, result) if op.is_view else result

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            refuse_write()
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> DenseView:
        self.requires_grad = mode
        return self

    # These read memory without going through an op.
    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DenseView({self.clone()!r})"
