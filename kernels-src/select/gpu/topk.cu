// Top-k on the GPU. A block takes a row. A radix select finds a bound on the k best sort keys (order.h), and
// the block lists the keys within that bound and sorts the list.
//
// A long row is first partitioned into small groups, whose maxima the whole device finds. The k best values
// lie in the k groups with the best maxima, and are no worse than the least of those maxima. So the row's
// block reads only those groups, and lists little more than k of their columns.
#include "select/gpu/row.cuh"

namespace lanewise {
namespace select {

using namespace gpu;

inline constexpr int kMaximaThreads = 256;
inline constexpr int kMaximaColumns = kMaximaThreads * kQuadsInFlight * kQuad;

// Padded, so that each row of maxima is 16-byte aligned.
LANEWISE_INLINE int64_t maxima_pitch(const TopKPlan& plan) { return round_up(plan.groups, kQuad); }

// The maximum over each aligned group of `lanes` lanes. It is NaN only if they all are.
template <int kWidth = 1>
LANEWISE_DEVICE float max_over_lanes(float value, int lanes) {
  if constexpr (kWidth < kLanes) {
    if (kWidth < lanes) return max_over_lanes<2 * kWidth>(fmaxf(value, shuffle_xor<kWidth>(value)), lanes);
  }
  return value;
}

// Writes each group's maximum, as the value part of a sort key.
__global__ void __launch_bounds__(kMaximaThreads)
    topk_maxima(TopKParams params, TopKPlan plan, uint32_t* maxima) {
  const uint32_t parts = ceil_div(params.columns, kMaximaColumns), row = blockIdx.x / parts;
  int starts[kQuadsInFlight];
  LANEWISE_UNROLL
  for (int i = 0; i < kQuadsInFlight; ++i)
    starts[i] = blockIdx.x % parts * kMaximaColumns + (i * kMaximaThreads + thread_id()) * kQuad;
  pdl_wait_and_trigger();
  Quad quads[kQuadsInFlight];
  Row::of(params, row).load(starts, quads);

  const int lanes = (1 << plan.group_bits) / kQuad;
  LANEWISE_UNROLL
  for (int i = 0; i < kQuadsInFlight; ++i) {
    const float* own = quads[i].values;
    const float max = max_over_lanes(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3])), lanes);
    if ((thread_id() & (lanes - 1)) == 0 && starts[i] < params.columns)
      maxima[row * maxima_pitch(plan) + (starts[i] >> plan.group_bits)] = ~rank_of(max);
  }
}

// Lies at the start of shared memory.
struct alignas(kVectorBytes) SharedState {
  uint32_t warp_totals[kLanes];
  // The k-th key's bin, and the counts of keys without it and with it.
  uint32_t bin, before_bin, through_bin;
  uint32_t listed;
  // For sort(): the list's best value part, complemented, its worst, and the highest index with the worst.
  uint32_t best_complement, worst, last_worst;
};

using OwnBins = AlignedArray<uint32_t, kOwnBins>;

// Shared memory holds a SharedState, a histogram, and two lists of keys.
class Selector {
 public:
  LANEWISE_DEVICE explicit Selector(const TopKPlan& plan)
      : plan_(plan), bin_bits_(width_of(bin_count()) - 1) {}

  static int shared_bytes(const TopKPlan& plan) {
    return sizeof(SharedState) + plan.threads * sizeof(OwnBins) + 2 * plan.capacity * sizeof(SortKey);
  }

  LANEWISE_DEVICE SortKey* list(int which) const {
    return reinterpret_cast<SortKey*>(bins() + bin_count()) + which * plan_.capacity;
  }

  // Radix select. Returns a bound that at least k and at most `room` keys pass. Each pass fixes a few more of
  // its bits: first of the value, and then, among ties, of the index.
  LANEWISE_DEVICE SortKey find_bound(const Columns& columns, uint32_t k) const {
    constexpr SortKey kWorstKey = (SortKey{kNoValue} << 32) - 1;
    if (columns.quads <= plan_.room / kQuad) return kWorstKey;
    SortKey low = 0;
    uint32_t below = 0;
    for (int shift = 64;;) {
      if (shift == 32) shift = width_of(columns.row.columns);
      const bool is_tie = shift < 32;
      const int bits = lesser(bin_bits_, is_tie ? shift : shift - 32);
      shift -= bits;
      own_bins() = {};
      sync_block();
      columns.for_each_batch([&](const KeyBatch& batch) {
        // Keys outside the range are counted into a spare word, which costs less than a branch for each.
        const auto count = [&](uint32_t bin) {
          atomicAdd(bin < 1u << bits ? bins() + bin : state().warp_totals + lane_id(), 1u);
        };
        if (is_tie) {
          LANEWISE_UNROLL
          for (int i = 0; i < batch.kKeys; ++i)
            count(batch.values[i] == value_part(low) ? (batch.index(i) - index_part(low)) >> shift
                                                     : UINT32_MAX);
        } else {
          LANEWISE_UNROLL
          for (const uint32_t value : batch.values) count((value - value_part(low)) >> (shift - 32));
        }
      });
      sync_block();
      const OwnBins counts = own_bins();
      uint32_t before = below + count_before(counts);
      LANEWISE_UNROLL
      for (int i = 0; i < kOwnBins; before += counts.values[i++]) {
        if (before >= k || before + counts.values[i] < k) continue;
        state().bin = thread_id() * kOwnBins + i;
        state().before_bin = before;
        state().through_bin = before + counts.values[i];
      }
      sync_block();
      low += SortKey{state().bin} << shift;
      below = state().before_bin;
      if (state().through_bin <= uint32_t(plan_.room))
        return lesser(low + ((SortKey{1} << shift) - 1), kWorstKey);
    }
  }

  // Lists the keys up to `bound`, in no order, with any ties in the bound's own quad. Returns their count. If
  // that exceeds the capacity, the list is incomplete.
  LANEWISE_DEVICE int collect(const Columns& columns, SortKey bound, SortKey* keys) const {
    if (thread_id() == 0) state().listed = 0;
    sync_block();
    columns.for_each_batch([&](const KeyBatch& batch) {
      const auto is_within = [&](int i) {
        return batch.values[i] < value_part(bound) + (batch.index(i - i % kQuad) <= index_part(bound));
      };
      uint32_t own = 0;
      LANEWISE_UNROLL
      for (int i = 0; i < batch.kKeys; ++i) own += is_within(i);
      uint32_t slot = atomicAdd(&state().listed, own);
      if (slot + own > uint32_t(plan_.capacity)) return;
      LANEWISE_UNROLL
      for (int i = 0; i < batch.kKeys; ++i) {
        if (is_within(i)) keys[slot++] = batch.key(i);
      }
    });
    sync_block();
    const int count = state().listed;
    sync_block();
    return count;
  }

  // Calls write(place, key) for the k best of list 0. It is a bucket sort: keys go into bins that span their
  // range, and each key then counts the few better ones in its own bin.
  template <class Write>
  LANEWISE_DEVICE void sort(int count, uint32_t k, Write write) const {
    const SortKey* keys = list(0);
    SortKey* binned = list(1);
    const auto for_each_listed = [&](const SortKey* from, auto visit) {
      LANEWISE_NO_UNROLL
      for (int i = thread_id(); i < count; i += plan_.threads) visit(from[i]);
    };
    const auto note_max = [&](uint32_t& note, auto part_of) {
      uint32_t max = 0;
      for_each_listed(keys, [&](SortKey key) { max = greater(max, part_of(key)); });
      max = reduce_lanes(max, Max{});
      if (lane_id() == 0) atomicMax(&note, max);
    };

    own_bins() = {};
    if (thread_id() == 0) state().best_complement = state().worst = state().last_worst = 0;
    sync_block();
    note_max(state().best_complement, [](SortKey key) { return ~value_part(key); });
    note_max(state().worst, [](SortKey key) { return value_part(key); });
    sync_block();
    const uint32_t best = ~state().best_complement, worst = state().worst;
    note_max(state().last_worst,
             [&](SortKey key) { return value_part(key) == worst ? index_part(key) : 0u; });
    sync_block();

    // The worst value is often padding, such as -inf, and may be most of the list. So its keys get a quarter
    // of the bins, by index.
    const uint32_t value_bins = bin_count() / 4 * 3;
    const float bins_per_value = (value_bins - 1) * fast_reciprocal(static_cast<float>(worst - best) + 1.0f);
    const int index_shift = greater(width_of(state().last_worst) - (bin_bits_ - 2), 0);
    const auto bin_of = [&](SortKey key) {
      return value_part(key) == worst
                 ? value_bins + (index_part(key) >> index_shift)
                 : static_cast<uint32_t>(static_cast<float>(value_part(key) - best) * bins_per_value);
    };
    for_each_listed(keys, [&](SortKey key) { atomicAdd(bins() + bin_of(key), 1u); });
    sync_block();
    const OwnBins counts = own_bins();
    OwnBins starts{{count_before(counts)}};
    LANEWISE_UNROLL
    for (int i = 1; i < kOwnBins; ++i) starts.values[i] = starts.values[i - 1] + counts.values[i - 1];
    own_bins() = starts;
    sync_block();
    for_each_listed(keys, [&](SortKey key) { binned[atomicAdd(bins() + bin_of(key), 1u)] = key; });
    sync_block();

    for_each_listed(binned, [&](SortKey key) {
      const uint32_t bin = bin_of(key), begin = bin == 0 ? 0 : bins()[bin - 1], end = bins()[bin];
      if (begin >= k) return;
      uint32_t place = begin;
      _Pragma("unroll 4") for (uint32_t i = begin; i < end; ++i) place += binned[i] < key;
      if (place < k) write(place, key);
    });
  }

 private:
  LANEWISE_DEVICE static int width_of(uint32_t value) { return 32 - __clz(value); }
  LANEWISE_DEVICE static SharedState& state() { return *shared_at<SharedState>(0); }
  LANEWISE_DEVICE static uint32_t* bins() { return shared_at<uint32_t>(sizeof(SharedState)); }
  LANEWISE_DEVICE static OwnBins& own_bins() { return shared_at<OwnBins>(sizeof(SharedState))[thread_id()]; }
  LANEWISE_DEVICE uint32_t bin_count() const { return plan_.threads * kOwnBins; }

  // The sum of the bins of all earlier threads.
  LANEWISE_DEVICE static uint32_t count_before(const OwnBins& counts) {
    uint32_t own = 0;
    LANEWISE_UNROLL
    for (const uint32_t count : counts.values) own += count;
    return sum_before(own, state().warp_totals);
  }

  const TopKPlan& plan_;
  int bin_bits_;
};

__global__ void __launch_bounds__(kMaxThreads) topk_rows(TopKParams params, TopKPlan plan, uint32_t* maxima) {
  pdl_wait_and_trigger();
  const Selector selector(plan);
  const Row row = Row::of(params, blockIdx.x);
  const bool is_grouped = plan.group_bits > 0;
  const Row groups = is_grouped ? Row{{maxima + blockIdx.x * maxima_pitch(plan)}, plan.groups} : row;
  Columns columns{groups, ceil_div(plan.groups, kQuad), is_grouped};
  const SortKey bound = selector.find_bound(columns, params.k);
  int count = selector.collect(columns, bound, selector.list(is_grouped));
  if (is_grouped) {
    columns = {row, (count << plan.group_bits) / kQuad, false, selector.list(1), plan.group_bits};
    // Where the best values crowd into few groups, as in a sorted row, the maxima bound them too loosely.
    for (SortKey tighter = bound | UINT32_MAX;; tighter = selector.find_bound(columns, params.k)) {
      count = selector.collect(columns, tighter, selector.list(0));
      if (count <= plan.capacity) break;
    }
  }

  selector.sort(count, params.k, [&](uint32_t place, SortKey key) {
    const int64_t to = int64_t{blockIdx.x} * params.k + place;
    float value = value_of(key);
    if (!(fabsf(value) > 0.0f)) value = load_float(row.values, index_part(key));
    store_float(params.values, params.x.dtype, to, value);
    params.indices[to] = index_part(key);
  });
}

}  // namespace select

Status topk(const TopKParams& params, const gpu::Context& context) {
  using namespace select;
  const TopKPlan plan = choose(params, context.device);
  uint32_t* maxima = nullptr;
  if (plan.group_bits > 0) {
    maxima = context.scratch.allocate<uint32_t>(params.rows * maxima_pitch(plan));
    const int64_t blocks = int64_t{params.rows} * ceil_div(params.columns, kMaximaColumns);
    LANEWISE_TRY(launch<topk_maxima>(context, blocks, kMaximaThreads, 0, params, plan, maxima));
  }
  return launch<topk_rows>(context, params.rows, plan.threads, Selector::shared_bytes(plan), params, plan,
                           maxima);
}

}  // namespace lanewise
