// Collapse and expand on the GPU. A thread has the same vector of each of a token's streams.
#include "arch/values.cuh"
#include "hyper_connection/params.h"

namespace lanewise {
namespace hyper_connection {

using namespace gpu;

inline constexpr int kStreamThreads = 128;
inline constexpr int kBatch = 4;  // Streams that are loaded, or summed, together.

LANEWISE_INLINE uint32_t blocks_of_a_token(const Residual& x) {
  return ceil_div(x.hidden, kStreamThreads * kVectorElements);
}

struct OwnVector {
  int64_t token;
  int vector, vectors, streams;

  LANEWISE_DEVICE explicit OwnVector(const Residual& x)
      : token(blockIdx.x / blocks_of_a_token(x)),
        vector(blockIdx.x % blocks_of_a_token(x) * kStreamThreads + thread_id()),
        vectors(x.hidden / kVectorElements),
        streams(x.streams) {}

  // The vector's index in a [tokens, hidden] tensor, and in a [tokens, streams, hidden] one.
  LANEWISE_DEVICE int64_t in_row() const { return token * vectors + vector; }
  LANEWISE_DEVICE int64_t in_stream(int stream) const {
    return token * (streams * vectors) + (stream * vectors + vector);
  }

  LANEWISE_DEVICE void load(const void* tensor, int first, Vector16 (&batch)[kBatch]) const {
    LANEWISE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      batch[i] = first + i < streams
                     ? load_streaming(static_cast<const Vector16*>(tensor) + in_stream(first + i))
                     : Vector16{};
    }
  }
};

template <class T, bool kIsGated>
__global__ void __launch_bounds__(kStreamThreads) collapse_streams(CollapseParams params) {
  const OwnVector own(params.x);
  pdl_wait_and_trigger();
  if (own.vector >= own.vectors) return;
  F32x8 sums{};
  LANEWISE_NO_UNROLL
  for (int first = 0; first < own.streams; first += kBatch) {
    Vector16 x[kBatch], gates[kBatch];
    own.load(params.x.data, first, x);
    if (kIsGated) own.load(params.gates, first, gates);
    LANEWISE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const F32x8 terms = widened<T>(x[i]);
      if constexpr (kIsGated) {
        const F32x8 logits = widened<T>(gates[i]);
        LANEWISE_UNROLL
        for (int j = 0; j < kVectorElements; ++j)
          sums.values[j] += fast_sigmoid(logits.values[j]) * terms.values[j];
      } else {
        add_scaled(sums, first + i < own.streams ? params.pre[own.token * own.streams + first + i] : 0.0f,
                   terms);
      }
    }
  }
  LANEWISE_UNROLL
  for (float& sum : sums.values) sum *= params.scale;
  static_cast<Vector16*>(params.out)[own.in_row()] = narrowed<T>(sums);
}

template <class T>
__global__ void __launch_bounds__(kStreamThreads) expand_streams(ExpandParams params) {
  const OwnVector own(params.x);
  pdl_wait_and_trigger();
  if (own.vector >= own.vectors) return;
  const int streams = own.streams;
  const Vector16 y = load_streaming(static_cast<const Vector16*>(params.y) + own.in_row());
  LANEWISE_NO_UNROLL
  for (int first = 0; first < streams; first += kBatch) {
    // A batch may run past the last stream. Such indices are clamped: they load zeros, and store nothing.
    const auto within = [&](int stream) { return lesser(stream, streams - 1); };
    float post[kBatch];
    LANEWISE_UNROLL
    for (int j = 0; j < kBatch; ++j) post[j] = params.post[own.token * streams + within(first + j)];
    F32x8 sums[kBatch] = {};
    Vector16 x[kBatch];
    if (!params.comb) {
      own.load(params.x.data, first, x);
      LANEWISE_UNROLL
      for (int j = 0; j < kBatch; ++j) sums[j] = widened<T>(x[j]);
    }
    LANEWISE_NO_UNROLL
    for (int source = 0; params.comb && source < streams; source += kBatch) {
      own.load(params.x.data, source, x);
      const float* comb = params.comb + own.token * streams * streams;
      LANEWISE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        LANEWISE_UNROLL
        for (int j = 0; j < kBatch; ++j)
          add_scaled(sums[j], comb[within(source + i) * streams + within(first + j)], widened<T>(x[i]));
      }
    }
    LANEWISE_UNROLL
    for (int j = 0; j < kBatch; ++j) {
      add_scaled(sums[j], post[j], widened<T>(y));
      if (first + j < streams)
        static_cast<Vector16*>(params.out)[own.in_stream(first + j)] = narrowed<T>(sums[j]);
    }
  }
}

template <auto kKernel, class Params>
Status launch_on_vectors(const Params& params, const Context& context) {
  return launch<kKernel>(context, int64_t{params.x.tokens} * blocks_of_a_token(params.x), kStreamThreads, 0,
                         params);
}

}  // namespace hyper_connection

Status hyper_connection_collapse(const CollapseParams& params, const gpu::Context& context) {
  using namespace hyper_connection;
  return with_element_type(params.x.dtype, [&](auto type) {
    return params.gates ? launch_on_vectors<collapse_streams<decltype(type), true>>(params, context)
                        : launch_on_vectors<collapse_streams<decltype(type), false>>(params, context);
  });
}

Status hyper_connection_expand(const ExpandParams& params, const gpu::Context& context) {
  using namespace hyper_connection;
  return with_element_type(params.x.dtype, [&](auto type) {
    return launch_on_vectors<expand_streams<decltype(type)>>(params, context);
  });
}

}  // namespace lanewise
