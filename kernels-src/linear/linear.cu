// The linear op on the GPU.
