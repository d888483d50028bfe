// MXFP4 conversions on the GPU.
