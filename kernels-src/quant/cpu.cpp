// CPU kernels.
