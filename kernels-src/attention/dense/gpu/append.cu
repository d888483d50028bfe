// Writes new keys and values into the cache.
#include "attention/common/gpu/kv_access.cuh"
#include "attention/common/gpu/staging.cuh"

namespace lanewise {
namespace attention {

using namespace gpu;

constexpr int kAppendThreads = 128;

// A block takes one token. An Element of one byte is e4m3.
template <class Element>
__global__ void __launch_bounds__(kAppendThreads) append_tokens(AppendParams append) {
  pdl_wait_and_trigger();
  using Given = ElementOf<Element>;
  constexpr int kElements = kVectorBytes / sizeof(Given);
  const AttentionParams& params = append.attention;
  uint32_t batch = blockIdx.x;
  const int token = take_digit(batch, params.cache.appended);
  const int64_t length = params.cache.lengths[batch];
  if (length < 0 || length >= params.keys - token) return;
  const int key = static_cast<int>(length) + token, head_vectors = params.head_size / kElements;
  for (int i = thread_id(); i < params.kv_heads * head_vectors; i += kAppendThreads) {
    const int head = i / head_vectors, channel = i % head_vectors * kElements;
    const auto move = [&](const HeadRows& from, const HeadRows& cache, const Descale& descale) {
      const RowOf<Element> to = key_pointer<Element>(cache, params, batch, key, head);
      if (!to.is_present) return;
      const Vector16 vector =
          *reinterpret_cast<const Vector16*>(address_of<Given>(from, batch, token, head) + channel);
      if constexpr (sizeof(Element) == 1) {
        store_e4m3(to.start + channel,
                   params.dtype == DType::kBF16 ? widened<BF16>(vector) : widened<F16>(vector),
                   descale.at(batch, head));
      } else {
        *reinterpret_cast<Vector16*>(to.start + channel) = vector;
      }
    };
    move(append.new_k, params.k, params.k_descale);
    move(append.new_v, params.v, params.v_descale);
  }
}

}  // namespace attention

Status attention_append(const AppendParams& params, const gpu::Context& context) {
  const int64_t tokens = int64_t{params.attention.batch} * params.attention.cache.appended;
  if (tokens == 0) return {};
  const auto run = [&](auto element) {
    return gpu::launch<attention::append_tokens<decltype(element)>>(context, tokens,
                                                                    attention::kAppendThreads, 0, params);
  };
  if (params.attention.dtype == DType::kF32) return run(float{});
  return params.attention.kv_format == KvFormat::kE4m3 ? run(uint8_t{}) : run(uint16_t{});
}

}  // namespace lanewise
