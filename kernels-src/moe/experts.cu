// The expert layer on the GPU.
