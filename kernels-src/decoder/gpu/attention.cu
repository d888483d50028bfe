// A decode step's attention: the portable forward kernel, after a prologue that prepares the new heads.
//
// Each block normalizes and rotates its own queries. A block whose keys include new ones does the same for
// those, and appends them before it reads the cache. Blocks that share a new key write the same bytes.
#include "arch/values.cuh"
#include "attention/dense/gpu/wide_tile.cuh"
#include "decoder/params.h"

namespace lanewise {
namespace attention {

// The members of StepAttentionParams that a Problem lacks.
struct StepOperands {
  HeadRows new_k, new_v;
  const CachePlace* place;
  const int64_t* lengths;
  Norm query_norm, key_norm;
  HeadRows cos, sin;
  int rotated, second_angles;
  bool normalizes_values;
};

constexpr Kernel step_kernel(int channels) {
  if (channels == kWideChannels) return Kernel::kWideHeads;
  return exists(Kernel::kFewRows, kVendor, channels) ? Kernel::kFewRows : Kernel::kManyRows;
}

// Points k and v at the block's sequence.
template <Reading kReading>
LANEWISE_DEVICE void locate_cache(Problem& problem, const StepOperands& step) {
  AttentionParams& params = problem.params;
  const int batch = blockIdx.x / (problem.grid.tiles * problem.grid.splits * params.kv_heads);
  const CachePlace place{read<kReading>(&step.place->address), read<kReading>(&step.place->capacity),
                         read<kReading>(&step.place->first)};
  const CachedSequence cached(params, place, read<kReading>(step.lengths),
                              read<kReading>(step.lengths + 1 + batch), batch);
  params.k = cached.k;
  params.v = cached.v;
  params.keys = cached.keys;
}

// One head, across kChannels / 16 lanes. A lane holds two vectors: one of each half of the rotated channels,
// which rotary mixes, or else one of each half of the other channels.
template <class T, int kChannels>
class NewHead {
 public:
  static constexpr int kHeadLanes = kChannels / 16;

  LANEWISE_DEVICE NewHead(int head_size, int rotated) : head_size_(head_size) {
    const int own = thread_id() % kHeadLanes * kVectorElements,
              rest = round_up((head_size - rotated) / 2, kVectorElements);
    turns_ = own < rotated / 2;
    low_ = own >= rotated / 2 + rest ? head_size : turns_ ? own : own + rotated / 2;
    high_ = low_ + (turns_ ? rotated / 2 : rest);
  }

  // Gives store(channel, vector) each vector. Values take this path too, so that all lanes run together.
  template <class Store>
  LANEWISE_DEVICE void prepare(const StepOperands& step, const uint16_t* from, const void* gains, int batch,
                               int token, bool is_value, Store store) const {
    const Halves heads = load(from, high_), weights = load(is_value ? nullptr : gains, high_);
    const auto angles = [&](const HeadRows& rows) {
      return load(turns_ ? address_of(rows, batch, token, 0) : nullptr, low_ + step.second_angles);
    };
    const Halves cos = angles(step.cos), sin = angles(step.sin);
    F32x8 a = widened<T>(heads.low), b = widened<T>(heads.high);
    if (const Norm& norm = step.query_norm; norm.weight) {
      const float squares = reduce_lanes<kHeadLanes>(sum_of_squares(a) + sum_of_squares(b), Sum{});
      const float scale = rsqrtf(squares / head_size_ + norm.epsilon);
      const float offset = is_value ? 1.0f : norm.weight_offset;
      a = scaled(a, scale, widened<T>(weights.low), offset);
      b = scaled(b, scale, widened<T>(weights.high), offset);
    }
    if (turns_ && !is_value)
      rotate(a, b, widened<T>(cos.low), widened<T>(sin.low), widened<T>(cos.high), widened<T>(sin.high));
    const bool is_unchanged = is_value && !step.normalizes_values;
    if (low_ < head_size_) store(low_, is_unchanged ? heads.low : narrowed<T>(a));
    if (high_ < head_size_) store(high_, is_unchanged ? heads.high : narrowed<T>(b));
  }

 private:
  struct Halves {
    Vector16 low, high;
  };

  LANEWISE_DEVICE Halves load(const void* row, int second) const {
    const uint16_t* channels = static_cast<const uint16_t*>(row);
    return {row && low_ < head_size_ ? load_global<Vector16>(channels + low_) : Vector16{},
            row && high_ < head_size_ ? load_global<Vector16>(channels + second) : Vector16{}};
  }

  int head_size_, low_, high_;  // The last two are channels, and past the head where the lane has no vector.
  bool turns_;
};

// The heads are numbered: the block's queries, and then each new token's key and value.
template <class T, class Kv, int kChannels, int kThreads, class Tile>
LANEWISE_DEVICE void prepare_heads(const AttentionParams& params, const StepOperands& step,
                                   const RowWork& work, Tile tile) {
  using Head = NewHead<T, kChannels>;
  const int first_new = params.keys - params.queries, first_key = greater(work.others.begin, first_new);
  const int count = work.owned + 2 * greater(work.others.end - first_key, 0);
  LANEWISE_NO_UNROLL
  for (int first = 0; first < count; first += kThreads / Head::kHeadLanes) {
    const int own = first + thread_id() / Head::kHeadLanes, index = lesser(own, count - 1);
    const bool is_query = index < work.owned, is_value = !is_query && (index - work.owned) % 2;
    const int key = first_key + (index - work.owned) / 2;
    const Row row = is_query ? work.row_at(work.first + index) : Row{key - first_new, work.kv_head};
    const HeadRows from = is_query ? params.q : is_value ? step.new_v : step.new_k;
    const float descale =
        !kIsE4M3<Kv>
            ? 1.0f
            : (is_value ? Descale{params.v_descale} : Descale{params.k_descale}).at(work.batch, work.kv_head);
    auto* cached = address_of<typename KvTraits<Kv>::Element>(
        is_value ? HeadRows{params.v} : HeadRows{params.k}, 0, key, work.kv_head);
    Head(params.head_size, step.rotated)
        .prepare(step, address_of(from, work.batch, row.token, row.head),
                 is_query ? step.query_norm.weight : step.key_norm.weight, work.batch, row.token, is_value,
                 [&](int channel, const Vector16& vector) {
                   if (own >= count) return;
                   if (is_query) {
                     *shared_at<Vector16>(tile.base + tile.place(index, channel / kVectorElements)) = vector;
                   } else if constexpr (kIsE4M3<Kv>) {
                     store_e4m3(cached + channel, widened<T>(vector), descale);
                   } else {
                     store_global(cached + channel, vector);
                   }
                 });
  }
  sync_block_and_global();
}

template <class Kv, int kChannels>
__global__ void LANEWISE_BLOCKS_OF((Tiling<kChannels, step_kernel(kChannels)>::kThreads),
                                   (Tiling<kChannels, step_kernel(kChannels)>::kBlocks))
    attention_step(Problem problem, Partials partials, StepOperands step) {
  using Shape = Tiling<kChannels, step_kernel(kChannels)>;
  AttentionParams& params = problem.params;
  params.cache = {};  // Already so. Saying it here removes the code for other cases.
  params.query_offsets = {};
  params.kv_format = kIsE4M3<Kv> ? KvFormat::kE4m3 : KvFormat::kAsQueries;
  if (kVendor == Vendor::kNvidia) {
    locate_cache<Reading::kSpeculative>(problem, step);
    const SpeculativeRowWork speculative(params, problem.grid, Shape::kRows, Shape::kKeys);
    prefetch_keys<Kv, Shape::kThreads>(params, speculative, 3 * Shape::kKeys / 2);
    if (thread_id() == 0 && step.query_norm.weight) {
      prefetch(step.query_norm.weight, 2 * params.head_size);
      prefetch(step.key_norm.weight, 2 * params.head_size);
    }
    if (thread_id() == 0 && params.sinks.data)
      prefetch(params.sinks.address(speculative.kv_head * problem.grid.gqa_group));
  }
  // Rows and channels that do not exist stay zero.
  const auto tile = Shape::query_tile();
  for (uint32_t at = thread_id() * kVectorBytes; at < tile.kBytes; at += Shape::kThreads * kVectorBytes)
    *shared_at<Vector16>(tile.base + at) = {};
  sync_block();
  pdl_wait_and_trigger();
  locate_cache<Reading::kAfterWait>(problem, step);
  const RowWork work(params, problem.grid, Shape::kRows, Shape::kKeys);
  if constexpr (!kIsE4M3<Kv>) {
    prepare_heads<Kv, Kv, kChannels, Shape::kThreads>(params, step, work, tile);
  } else if (params.dtype == DType::kBF16) {
    prepare_heads<BF16, Kv, kChannels, Shape::kThreads>(params, step, work, tile);
  } else {
    prepare_heads<F16, Kv, kChannels, Shape::kThreads>(params, step, work, tile);
  }
  if constexpr (kChannels == kWideChannels) {
    attend_wide_tile<Kv, /*kHasMasks=*/false>(problem, work, partials);
  } else {
    attend_tile<Kv, kChannels, Shape::kKind, /*kHasMasks=*/false>(problem, work, partials, [] {});
  }
}

}  // namespace attention

Status step_attention(const StepAttentionParams& step, const gpu::Context& context) {
  using namespace attention;
  const AttentionParams& params = step.attention;
  const Plan plan = plan_for(step_kernel(channels_for(params.head_size)), params, kVendor, context.device);
  const Problem problem{
      params, {plan.tiles, plan.splits, params.query_heads / params.kv_heads}, ScoreScale(params), {}};
  const Partials partials = allocate_partials(params, plan.splits, context);
  const StepOperands operands{
      params.k, params.v, step.place,   step.lengths,       step.query_norm,       step.key_norm,
      step.cos, step.sin, step.rotated, step.second_angles, step.normalizes_values};
  LANEWISE_TRY(with_kv_format(params, [&](auto format) {
    const auto run = [&](auto channels) {
      return launch<attention_step<decltype(format), decltype(channels)::value>>(
          context, plan.blocks, plan.shape.threads(), plan.shape.shared_bytes(), problem, partials, operands);
    };
    return plan.kernel == Kernel::kWideHeads ? run(std::integral_constant<int, kWideChannels>{})
                                             : with_channels(params.head_size, run);
  }));
  return merge_partials(params, partials, plan.splits, context);
}

}  // namespace lanewise
