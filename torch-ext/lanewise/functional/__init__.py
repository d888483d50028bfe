"""The ops' Python bindings: signatures, autocast, autograd and fake kernels. They depend on torch alone."""

from . import checkpoint_formats, sampling

__all__ = ["checkpoint_formats", "sampling"]  # No public name would import them.
