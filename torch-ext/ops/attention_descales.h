// The arguments that come with an FP8 cache.
#pragma once

#include "ops/attention.h"

#pragma GCC visibility push(hidden)
namespace lanewise::binding {

inline KvFormat format_of_cache(const Call& call, const Argument& cache) {
  if (cache.dtype == torch_e4m3()) return KvFormat::kE4m3;
  call.check(kernel_dtype(cache.dtype).has_value(), cache, " must have q's dtype, or be float8_e4m3fn");
  return KvFormat::kAsQueries;
}

struct Descales {
  const OptionalTensor &k, &v;
};

// Call it once params has its format and its sizes.
inline void describe_descales(const Call& call, const Argument& q, Descales descales,
                              AttentionParams& params) {
  const bool is_e4m3 = params.kv_format == KvFormat::kE4m3;
  call.check(!is_e4m3 || !call.on_gpu() || params.dtype != DType::kF32, q,
             " must be bfloat16 or float16 beside a float8_e4m3fn cache on a GPU");
  const auto describe = [&](const char* name, const OptionalTensor& tensor) -> Descale {
    if (!tensor) return {};
    const Argument descale = call.argument(name, *tensor);
    call.check(is_e4m3, descale, " must be None, since the cache is not float8_e4m3fn");
    call.check_dtype(descale, torch_dtype(DType::kF32));
    call.check_shape(descale, {params.batch, params.kv_heads}, "[batch, kv_heads]");
    return {static_cast<const float*>(descale.data()), descale.strides[0], descale.strides[1]};
  };
  params.k_descale = describe("k_descale", descales.k);
  params.v_descale = describe("v_descale", descales.v);
}

}  // namespace lanewise::binding
#pragma GCC visibility pop
