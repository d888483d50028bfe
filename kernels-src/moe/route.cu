// The router on the GPU.
