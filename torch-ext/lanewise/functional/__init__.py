"""The ops' Python bindings: signatures, autocast, autograd and fake kernels. They depend on torch alone."""

from . import sampling

__all__ = ["sampling"]  # No public name would import it.
