// The GPU kernels' choosers, built for the host so that tests can ask about cards that are not here.
#include "attention/choose.h"
#include "linear/choose.h"

using namespace lanewise;

extern "C" {

struct Card {
  int is_rdna3, sm_count, shared_bytes, has_wgmma;

  gpu::Vendor vendor() const { return is_rdna3 ? gpu::Vendor::kRdna3 : gpu::Vendor::kNvidia; }
  gpu::Device device() const { return {sm_count, shared_bytes, has_wgmma != 0, false}; }
};

struct Choice {
  int is_built, needs_wgmma, is_decode, threads, shared_bytes, splits, blocks;
};

Choice attention_forward_plan(Card card, int batch, int queries, int keys, int head_size, int is_masked) {
  AttentionParams params{};
  params.dtype = DType::kBF16;
  params.batch = batch, params.queries = queries, params.keys = keys;
  params.query_heads = 32, params.kv_heads = 8, params.head_size = head_size;
  params.scale = 1.0f;
  params.window_left = params.window_right = -1;
  params.mask.data = is_masked ? &params : nullptr;
  const attention::Plan plan = attention::choose(params, card.vendor(), card.device());
  return {attention::exists(plan.kernel, card.vendor(), plan.shape.channels),
          plan.kernel == attention::Kernel::kHopper,
          plan.kernel == attention::Kernel::kFewRows,
          plan.shape.threads(),
          plan.shape.shared_bytes(),
          plan.splits,
          static_cast<int>(plan.blocks)};
}

Choice attention_backward_plan(Card card, int tokens, int kv_heads, int head_size) {
  AttentionParams params{};
  params.batch = 1, params.queries = params.keys = tokens;
  params.query_heads = 16, params.kv_heads = kv_heads, params.head_size = head_size;
  params.scale = 1.0f;
  params.window_left = params.window_right = -1;
  const bool wgmma = attention::backward_uses_wgmma(params, card.device());
  const auto shape = attention::backward_shape(card.vendor(), attention::channels_for(head_size), wgmma);
  const bool is_plain = !wgmma && attention::backward_is_plain(params, card.vendor());
  const int shared_bytes = is_plain ? attention::kPlainBackwardBytes : shape.shared_bytes;
  const int splits = attention::backward_splits(params, card.vendor(), card.device());
  const int blocks = ceil_div(tokens, 16 * shape.warps) * kv_heads * splits;  // Those that own keys.
  return {true, wgmma, false, shape.warps * gpu::kLanes, shared_bytes, splits, blocks};
}

Choice linear_plan(Card card, int format, int is_k_major, int tokens, int top_k, int experts, int size_n,
                   int size_k) {
  using namespace linear_gpu;
  const Orientation orientation = is_k_major ? Orientation::kKMajor : Orientation::kNMajor;
  const Workload work{DType::kBF16, static_cast<WeightFormat>(format), orientation, tokens * top_k, experts,
                      top_k};
  const Plan plan = choose(work, card.vendor(), card.device());
  if (plan.kernel == Kernel::kGemv) {
    const GemvShape shape = gemv_shape(card.vendor(), size_k);
    const int blocks = card.sm_count * shape.blocks_per_sm;
    return {true, false, true, shape.warps * gpu::kLanes, shape.shared_bytes, 1, blocks};
  }
  const TileShape shape = tile_shape(card.vendor(), plan.kernel, work);
  const int splits = choose_split_k(shape, plan.max_groups, size_n, size_k, card.device());
  const int blocks = static_cast<int>(plan.max_groups * ceil_div(size_n, shape.outputs()) * splits);
  return {true, is_hopper(plan.kernel), false, shape.threads(), shape.shared_bytes, splits, blocks};
}

Choice w4a4_plan(Card card) {
  const linear_gpu::TileShape shape = linear_gpu::w4a4_tile_shape(card.vendor());
  return {true, false, false, shape.threads(), shape.shared_bytes, 1, 1};
}

}  // extern "C"
