// Sparse attention for a few queries, in one launch. A cluster takes 16 heads of one query, and its blocks
// split the list. They then merge through distributed shared memory: each block owns some channels, and the
// others send it their partial sums for those.
#include "arch/hopper/cluster.cuh"
#include "arch/hopper/wgmma.cuh"
#include "attention/sparse/gpu/sparse.cuh"

namespace lanewise::attention {

using namespace gpu;

struct SparseDecode {
  static constexpr int kBlocks = 16, kWarps = 4, kThreads = kWarps * kLanes, kKeys = 48;
  static constexpr int kMostSteps = 4;  // Copies do not overlap compute here, so longer lists go elsewhere.
  using Shape = SparseShape<kWarps, kKeys, kWarps>;

  // A fragment here is 16 x 8, half of an Accumulator: a lane has two channels of two rows. Each warp of the
  // cluster merges one.
  static constexpr int kFragmentChannels = 8, kWarpFragments = kSliceChannels / kFragmentChannels;
  static_assert(kBlocks * kWarps * kFragmentChannels == kMaxSparseHeadSize);
  using Totals = AlignedArray<ExpSum, Accumulator::kRowSlots>;
  using Shares = float[Accumulator::kRowSlots][kBlocks];

  // A warp trades its scores through the memory that held its part of the queries.
  static constexpr uint32_t kQueries = Shape::Tile::kBytes, kTradeBytes = Shape::QueryTile::kBytes / kWarps;
  static constexpr uint32_t kFragments = kQueries + Shape::QueryTile::kBytes;
  static constexpr uint32_t kTotals = kFragments + kBlocks * kThreads * sizeof(float4);
  static constexpr uint32_t kInboxes = kTotals + kBlocks * Shape::kRows * sizeof(ExpSum);
  static constexpr uint32_t kSharedBytes = kInboxes + 2 * Inbox::kBytes;

  LANEWISE_DEVICE static Inbox totals_inbox() { return {kInboxes}; }
  LANEWISE_DEVICE static Inbox fragments_inbox() { return {kInboxes + Inbox::kBytes}; }
  LANEWISE_DEVICE static uint32_t totals_from(int sender) {
    return kTotals + sender * Shape::kRows * sizeof(ExpSum) + Accumulator::row(0) * sizeof(Totals);
  }
  LANEWISE_DEVICE static uint32_t fragment_from(int sender, int warp) {
    return kFragments + (sender * kThreads + warp * kLanes + lane_id()) * sizeof(float4);
  }

  LANEWISE_DEVICE static void open_inboxes() {
    if (thread_id() == 0) {
      totals_inbox().initialize();
      fragments_inbox().initialize();
    }
    sync_cluster();
    if (thread_id() == 0) {
      totals_inbox().expect(kInboxes - kTotals);
      fragments_inbox().expect(kTotals - kFragments);
    }
  }

  LANEWISE_DEVICE static void prefetch_inputs(const SparseAttentionParams& params, const RowWork& work) {
    if (thread_id() == 0 && work.split < work.owned)
      prefetch(head_pointer(params, work, work.split).start, 2 * params.head_size);
    if (thread_id() == 0 && params.sinks.data) prefetch(params.sinks.address(work.first));
  }

  // Sixteen threads hold the same two rows' totals, and each sends them to a different block.
  LANEWISE_DEVICE static void send_totals(int rank, const OnlineSoftmax& softmax) {
    const Totals totals{{softmax.total(0), softmax.total(1)}};
    totals_inbox().send(4 * warp_id() + lane_id() % 4, totals_from(rank), bit_cast<float4>(totals));
  }

  // Sends half of a warp's fragments. A block receives only so many bytes a cycle, so the senders start at
  // different blocks.
  template <int kFirst, int kStagger = 0>
  LANEWISE_DEVICE static void send_fragments(int rank, const Shape::Output& output) {
    if constexpr (kStagger + kWarps < kWarpFragments) {
      if (rank >= kStagger + kWarps) return send_fragments<kFirst, kStagger + kWarps>(rank, output);
    }
    LANEWISE_UNROLL
    for (int i = 0; i < kWarpFragments / 2; ++i) {
      const int fragment = (kFirst + kStagger + i) % kWarpFragments;
      const float* sums = output[0][fragment / 2].values + fragment % 2 * 4;
      fragments_inbox().send((warp_id() * kWarpFragments + fragment) / kWarps,
                             fragment_from(rank, fragment % kWarps), {sums[0], sums[1], sums[2], sums[3]});
    }
  }

  LANEWISE_DEVICE static void find_shares(const Totals (&parts)[kBlocks], Totals sinks, Shares& shares) {
    LANEWISE_UNROLL
    for (int slot = 0; slot < Accumulator::kRowSlots; ++slot) {
      ExpSum total = sinks.values[slot];
      float top = total.max;
      LANEWISE_UNROLL
      for (const Totals& part : parts) top = fmaxf(top, part.values[slot].max);
      total.add({top, 0.0f});
      LANEWISE_UNROLL
      for (int sender = 0; sender < kBlocks; ++sender) {
        shares[slot][sender] = fast_exp2(parts[sender].values[slot].max - top);
        total.sum += shares[slot][sender] * parts[sender].values[slot].sum;
      }
      const float top_share = total.share_of(top);
      LANEWISE_UNROLL
      for (float& share : shares[slot]) share *= top_share;
    }
  }

  // Gives this warp's fragment of the result.
  LANEWISE_DEVICE static float4 merge(int rank, const OnlineSoftmax& softmax, const Shape::Output& output,
                                      Totals sinks) {
    send_totals(rank, softmax);
    send_fragments<0>(rank, output);
    // A shared-memory load queues behind the sends. So the totals are read after half of them, and their
    // shares are computed while the other half is in flight.
    totals_inbox().wait();
    Totals parts[kBlocks];
    LANEWISE_UNROLL
    for (int sender = 0; sender < kBlocks; ++sender) parts[sender] = *shared_at<Totals>(totals_from(sender));
    send_fragments<kWarpFragments / 2>(rank, output);
    Shares shares;
    find_shares(parts, sinks, shares);

    fragments_inbox().wait();
    sync_warp();
    end_cluster_traffic();
    float4 merged{};
    LANEWISE_UNROLL
    for (int sender = 0; sender < kBlocks; ++sender) {
      const float4 sums = *shared_at<float4>(fragment_from(sender, warp_id()));
      merged.x += shares[0][sender] * sums.x, merged.y += shares[0][sender] * sums.y;
      merged.z += shares[1][sender] * sums.z, merged.w += shares[1][sender] * sums.w;
    }
    return merged;
  }
};

template <class T>
__global__ void LANEWISE_BLOCKS_OF(SparseDecode::kThreads, 2)
    sparse_attention_decode(const __grid_constant__ Problem problem,
                            const __grid_constant__ SparseAttentionParams params) {
#if LANEWISE_HAS_WGMMA
  using Decode = SparseDecode;
  using Shape = Decode::Shape;
  const Shape own{warp_id()};
  const RowWork work(problem.params, problem.grid, Shape::kRows, /*step_size=*/1);
  const Shape::QueryTile query_tile{{Decode::kQueries}};
  TileCopy<Shape::QueryTile, Decode::kThreads> query_copy;
  static_assert(query_copy.kOwnRows == 1);
  const RowPointer query = head_pointer(params, work, query_copy.row(0));
  Decode::prefetch_inputs(params, work);
  // The list is usually written by now. So read it speculatively, start the first gather from that, and check
  // it while the gather runs.
  StepRows rows(StepEntries<Shape::kKeys, Reading::kSpeculative>(params, work, 0));
  TileCopy<Shape::Tile, Decode::kThreads> keys;
  RowPointer speculated[keys.kOwnRows];
  LANEWISE_UNROLL
  for (int i = 0; i < keys.kOwnRows; ++i)
    speculated[i] = listed_pointer(params, work, rows(keys.row(i * keys.kPanels)));
  Decode::open_inboxes();
  pdl_wait_and_trigger();

  const StepEntries<Shape::kKeys> entries(params, work, 0);
  const auto gather = [&] {
    start_rows(keys, Shape::tile(0), params, work, rows);
    commit_copies();
  };
  start_row_copies(query_copy, query_tile, params.head_size, [&](int) { return query; });
  commit_copies();
  start_row_copies(keys, Shape::tile(0), params.head_size,
                   [next = &speculated[0]](int) mutable { return *next++; });
  commit_copies();
  // Each lane loads one sink, and they shuffle later. With two loads each, the barrier would wait for one
  // after the other.
  const float lane_sink =
      params.sinks.data ? load_float(params.sinks, work.own(lane_id() % Shape::kRows)) * kLog2E : -kInfinity;
  wait_for_copies<1>();
  sync_block();
  Shape::Queries queries;
  own.load(queries, query_tile);
  if (rows.differ_from(StepRows(entries))) {
    rows = StepRows(entries);
    wait_for_copies<0>();
    gather();
  }

  Decode::Totals sinks;
  LANEWISE_UNROLL
  for (int slot = 0; slot < Accumulator::kRowSlots; ++slot)
    sinks.values[slot] = {shuffle(lane_sink, Accumulator::row(slot)), 1.0f};

  OnlineSoftmax softmax;
  Shape::Output output = {};
  LANEWISE_NO_UNROLL
  for (int next = Shape::kKeys;; next += Shape::kKeys) {
    const uint64_t present = rows.present();
    wait_for_copies<0>();
    sync_block();
    own.attend<T, Decode::kTradeBytes>(queries, Shape::tile(0), present, problem.scale, Decode::kQueries,
                                       softmax, output, /*is_first=*/next == Shape::kKeys);
    if (next >= work.others.size()) break;
    rows = StepRows(StepEntries<Shape::kKeys>(params, work, next));
    sync_block();
    gather();
  }

  const int channel =
      (work.split * Decode::kWarps + own.warp) * Decode::kFragmentChannels + Accumulator::column(0);
  uint16_t* out = address_of(problem.params.out, work.batch, 0, work.first) + channel;
  const float4 merged = Decode::merge(work.split, softmax, output, sinks);
  const uint32_t pairs[] = {pack<T>(merged.x, merged.y), pack<T>(merged.z, merged.w)};
  LANEWISE_UNROLL
  for (int slot = 0; slot < Accumulator::kRowSlots; ++slot) {
    if (Accumulator::row(slot) < work.owned && channel < params.head_size)
      *reinterpret_cast<uint32_t*>(out + Accumulator::row(slot) * params.out.head_stride) = pairs[slot];
  }
  sync_warp();
  outlast_cluster_traffic();
#endif
}

static int64_t count_clusters(const SparseAttentionParams& params) {
  return int64_t{params.batch} * params.queries * ceil_div(params.heads, SparseDecode::Shape::kRows);
}

bool suits_sparse_decode(const SparseAttentionParams& params, const Device& device) {
  using Decode = SparseDecode;
  static const int resident = count_resident_clusters<sparse_attention_decode<BF16>>(
      device, Decode::kBlocks, Decode::kThreads, Decode::kSharedBytes);
  // Each step gets slower as clusters share SMs.
  const int64_t clusters = count_clusters(params),
                steps = ceil_div(params.listed, Decode::kBlocks * Decode::kKeys);
  return clusters <= resident && steps <= Decode::kMostSteps && clusters * steps <= 2 * resident;
}

Status launch_sparse_decode(const SparseAttentionParams& params, const Context& context) {
  using Decode = SparseDecode;
  const AttentionParams lists = as_attention(params);
  const Grid grid{ceil_div(params.heads, Decode::Shape::kRows), Decode::kBlocks, params.heads};
  return with_element_type(params.dtype, [&](auto type) {
    return launch_clusters<sparse_attention_decode<decltype(type)>>(
        context, count_clusters(params) * Decode::kBlocks, Decode::kBlocks, Decode::kThreads,
        Decode::kSharedBytes, Problem{lists, grid, ScoreScale(lists), {}}, params);
  });
}

}  // namespace lanewise::attention
