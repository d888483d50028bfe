// Top-k on the GPU. A block takes a row: it bounds the best keys by radix, lists them, and sorts the list.
//
// A long row is first partitioned into small groups, whose maxima the whole device finds. The k best values
// lie in the k groups with the best maxima, and are no worse than the least of those maxima. So the row's
// block reads only those groups, and lists little more than k of their columns.
#include "select/row.cuh"

namespace lanewise {
namespace select {

using namespace gpu;

inline constexpr int kMaximaThreads = 256;
inline constexpr int kMaximaColumns = kMaximaThreads * kQuadsInFlight * kQuad;

// Rows of maxima stay aligned.
LANEWISE_INLINE int64_t maxima_pitch(const TopKPlan& plan) { return round_up(plan.groups, kQuad); }

// Over aligned groups of `lanes`. It is NaN only if they all are.
template <int kWidth = 1>
LANEWISE_DEVICE float max_over_lanes(float value, int lanes) {
  if constexpr (kWidth < kLanes) {
    if (kWidth < lanes) return max_over_lanes<2 * kWidth>(fmaxf(value, shuffle_xor<kWidth>(value)), lanes);
  }
  return value;
}

// Each maximum is left as the value part of a key.
__global__ void __launch_bounds__(kMaximaThreads)
    topk_maxima(TopKParams params, TopKPlan plan, uint32_t* maxima) {
  const uint32_t parts = ceil_div(params.columns, kMaximaColumns), row = blockIdx.x / parts;
  int starts[kQuadsInFlight];
  LANEWISE_UNROLL
  for (int i = 0; i < kQuadsInFlight; ++i)
    starts[i] = blockIdx.x % parts * kMaximaColumns + (i * kMaximaThreads + thread_id()) * kQuad;
  follow_previous_kernel();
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

// What a block's threads tell each other.
struct alignas(kPieceBytes) Notes {
  uint32_t warp_totals[kLanes];
  uint32_t bin, before_bin, through_bin;  // Where the k-th key fell, and how many keys lie up to there.
  uint32_t listed;
  uint32_t best_complement, worst, last_worst;  // Of the list: two value parts, and an index.
};

using OwnBins = Run<uint32_t, kOwnBins>;

// Shared memory holds the notes, a histogram, and two lists of keys.
class Selector {
 public:
  LANEWISE_DEVICE explicit Selector(const TopKPlan& plan)
      : plan_(plan), bin_bits_(width_of(bin_count()) - 1) {}

  static int shared_bytes(const TopKPlan& plan) {
    return sizeof(Notes) + plan.threads * sizeof(OwnBins) + 2 * plan.capacity * sizeof(SortKey);
  }

  LANEWISE_DEVICE SortKey* list(int which) const {
    return reinterpret_cast<SortKey*>(bins() + bin_count()) + which * plan_.capacity;
  }

  // A key that from k to `room` of the columns do not exceed. Each pass settles its next few bits.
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
        // Counting the rest into a spare word costs less than a branch around each.
        const auto count = [&](uint32_t bin) {
          atomicAdd(bin < 1u << bits ? bins() + bin : notes().warp_totals + lane_id(), 1u);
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
        notes().bin = thread_id() * kOwnBins + i;
        notes().before_bin = before;
        notes().through_bin = before + counts.values[i];
      }
      sync_block();
      low += SortKey{notes().bin} << shift;
      below = notes().before_bin;
      if (notes().through_bin <= uint32_t(plan_.room))
        return lesser(low + ((SortKey{1} << shift) - 1), kWorstKey);
    }
  }

  // Lists the keys up to `bound`, and ties in the bound's own quad, in no order. If their count exceeds the
  // capacity, the list is useless.
  LANEWISE_DEVICE int collect(const Columns& columns, SortKey bound, SortKey* keys) const {
    if (thread_id() == 0) notes().listed = 0;
    sync_block();
    columns.for_each_batch([&](const KeyBatch& batch) {
      const auto is_within = [&](int i) {
        return batch.values[i] < value_part(bound) + (batch.index(i - i % kQuad) <= index_part(bound));
      };
      uint32_t own = 0;
      LANEWISE_UNROLL
      for (int i = 0; i < batch.kKeys; ++i) own += is_within(i);
      uint32_t slot = atomicAdd(&notes().listed, own);
      if (slot + own > uint32_t(plan_.capacity)) return;
      LANEWISE_UNROLL
      for (int i = 0; i < batch.kKeys; ++i) {
        if (is_within(i)) keys[slot++] = batch.key(i);
      }
    });
    sync_block();
    const int count = notes().listed;
    sync_block();
    return count;
  }

  // Calls write(place, key) for at least the k best of list 0. Keys are dealt into bins that span their
  // range, and each counts the few better ones in its own bin.
  template <class Write>
  LANEWISE_DEVICE void sort(int count, uint32_t k, Write write) const {
    const SortKey* keys = list(0);
    SortKey* dealt = list(1);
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
    if (thread_id() == 0) notes().best_complement = notes().worst = notes().last_worst = 0;
    sync_block();
    note_max(notes().best_complement, [](SortKey key) { return ~value_part(key); });
    note_max(notes().worst, [](SortKey key) { return value_part(key); });
    sync_block();
    const uint32_t best = ~notes().best_complement, worst = notes().worst;
    note_max(notes().last_worst,
             [&](SortKey key) { return value_part(key) == worst ? index_part(key) : 0u; });
    sync_block();

    // The worst value is often padding, and may be most of the list. It gets a quarter of the bins, by index.
    const uint32_t value_bins = bin_count() / 4 * 3;
    const float bins_per_value = (value_bins - 1) * fast_reciprocal(static_cast<float>(worst - best) + 1.0f);
    const int index_shift = greater(width_of(notes().last_worst) - (bin_bits_ - 2), 0);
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
    for_each_listed(keys, [&](SortKey key) { dealt[atomicAdd(bins() + bin_of(key), 1u)] = key; });
    sync_block();

    for_each_listed(dealt, [&](SortKey key) {
      const uint32_t bin = bin_of(key), begin = bin == 0 ? 0 : bins()[bin - 1], end = bins()[bin];
      if (begin >= k) return;
      uint32_t place = begin;
      _Pragma("unroll 4") for (uint32_t i = begin; i < end; ++i) place += dealt[i] < key;
      if (place < k) write(place, key);
    });
  }

 private:
  LANEWISE_DEVICE static int width_of(uint32_t value) { return 32 - __clz(value); }
  LANEWISE_DEVICE static Notes& notes() { return *shared_at<Notes>(0); }
  LANEWISE_DEVICE static uint32_t* bins() { return shared_at<uint32_t>(sizeof(Notes)); }
  LANEWISE_DEVICE static OwnBins& own_bins() { return shared_at<OwnBins>(sizeof(Notes))[thread_id()]; }
  LANEWISE_DEVICE uint32_t bin_count() const { return plan_.threads * kOwnBins; }

  // The sum of the bins of all earlier threads.
  LANEWISE_DEVICE static uint32_t count_before(const OwnBins& counts) {
    uint32_t own = 0;
    LANEWISE_UNROLL
    for (const uint32_t count : counts.values) own += count;
    return sum_before(own, notes().warp_totals);
  }

  const TopKPlan& plan_;
  int bin_bits_;
};

__global__ void __launch_bounds__(kMaxThreads) topk_rows(TopKParams params, TopKPlan plan, uint32_t* maxima) {
  follow_previous_kernel();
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
