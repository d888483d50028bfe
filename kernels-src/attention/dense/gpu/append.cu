// Writes new keys and values into the cache.
#include "attention/common/gpu/kv_access.cuh"

namespace lanewise {
namespace attention {

using namespace gpu;

constexpr int kAppendThreads = 128;

// A block takes one token.
__global__ void __launch_bounds__(kAppendThreads) append_tokens(AppendParams append) {
  pdl_wait_and_trigger();
  const AttentionParams& params = append.attention;
  uint32_t batch = blockIdx.x;
  const int token = take_digit(batch, params.cache.appended);
  const int64_t length = params.cache.lengths[batch];
  if (length < 0 || length >= params.keys - token) return;
  const int key = static_cast<int>(length) + token, head_vectors = params.head_size / kVectorElements;
  for (int i = thread_id(); i < params.kv_heads * head_vectors; i += kAppendThreads) {
    const int head = i / head_vectors, channel = i % head_vectors * kVectorElements;
    const auto move = [&](const HeadRows& from, const HeadRows& cache) {
      const RowPointer to = params.cache.page_table.data
                                ? paged_key_pointer(cache, params, batch, key, head, true)
                                : RowPointer{address_of(cache, batch, key, head), true};
      if (to.is_present)
        *reinterpret_cast<Vector16*>(to.start + channel) =
            *reinterpret_cast<const Vector16*>(address_of(from, batch, token, head) + channel);
    };
    move(append.new_k, params.k);
    move(append.new_v, params.v);
  }
}

}  // namespace attention

Status attention_append(const AppendParams& params, const gpu::Context& context) {
  const int64_t tokens = int64_t{params.attention.batch} * params.attention.cache.appended;
  if (tokens == 0) return {};
  return gpu::launch<attention::append_tokens>(context, tokens, attention::kAppendThreads, 0, params);
}

}  // namespace lanewise
