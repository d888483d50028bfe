"""The ops' Python bindings: signatures, autocast, autograd and fake kernels. They depend on torch alone."""
