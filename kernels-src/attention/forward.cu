// Attention forward on the GPU.
