{
  description = "Lanewise: attention, MoE, MXFP4 and CPU Adam kernels";

  # The builder is released with `kernels`. Keep this tag at the version that pyproject.toml pins.
  inputs.kernel-builder.url = "github:huggingface/kernels/v0.19.3";

  outputs =
    { self, kernel-builder, ... }:
    kernel-builder.lib.genKernelFlakeOutputs {
      inherit self;
      path = ./.;
    };
}
