// The Q4_0 matmul on the GPU.
