// INT8 attention on mma.sync: Q and K multiply in eight bits, and P and V in sixteen.
//
// A first kernel lays out each block of 32 keys, and its values, just as shared memory will hold them. So the
// main loop's copies need no addresses and no bounds.
#include "attention/common/gpu/epilogue.cuh"
#include "attention/eight_bit/gpu/byte_queries.cuh"
#include "attention/eight_bit/gpu/int8_softmax.cuh"

namespace lanewise::attention {

using namespace gpu;

// A tile that is stored fragment by fragment, each in the order in which ldmatrix's lanes address it. That
// has no bank conflicts without a swizzle, so one address register serves every load of the main loop.
template <class Fragment, bool kTranspose, int kRows, int kRowBytes>
struct FragmentTile {
  static constexpr uint32_t kRowVectors = kRowBytes / kVectorBytes, kBytes = kRows * kRowBytes;

  uint32_t base;

  LANEWISE_DEVICE static uint32_t place(uint32_t row, uint32_t vector) {
    constexpr bool kRowsFirst = kTranspose || std::is_same_v<Fragment, FragmentA>;
    const uint32_t fragment = row / 16 * (kRowVectors / 2) + vector / 2;
    const uint32_t matrix = kRowsFirst ? row / 8 % 2 + vector % 2 * 2 : row / 8 % 2 * 2 + vector % 2;
    return (fragment * kLanes + matrix * 8 + row % 8) * kVectorBytes;
  }

  // Rows from 16 i, and bytes from 32 j.
  LANEWISE_DEVICE Fragment load(uint32_t i, uint32_t j) const {
    Fragment fragment;
    ldmatrix_x4<kTranspose>(fragment.pairs, base + lane_id() * kVectorBytes + place(16 * i, 2 * j));
    return fragment;
  }
};

template <int kChannels>
struct KeyBlock {
  using Keys = FragmentTile<FragmentB, false, kInt8BlockKeys, kChannels>;
  using Values = FragmentTile<FragmentB, true, kInt8BlockKeys, 2 * kChannels>;
  static constexpr uint32_t kBytes = Keys::kBytes + Values::kBytes;
  static_assert(kChannels <= kMaxInt8Terms);
};

// Both are [batch, kv_head, block]. Each head is padded with zeros to whole steps.
struct PackedBlocks {
  uint8_t* bytes;
  float* key_scales;
  int per_head;
};

// A thread block packs the keys or the values of one KeyBlock.
template <class T, int kChannels>
__global__ void __launch_bounds__(kTokenThreads)
    pack_key_blocks(const __grid_constant__ EightBitParams eight_bit, ChannelStatistics statistics,
                    PackedBlocks packed) {
  using Block = KeyBlock<kChannels>;
  constexpr int kPanels = kChannels / kPanelChannels;
  const AttentionParams& params = eight_bit.attention;
  uint32_t batch = blockIdx.x;
  const bool is_values = take_digit(batch, 2);
  const int64_t block = batch;
  const int token = take_digit(batch, packed.per_head) * kInt8BlockKeys + own_token();
  const int head = take_digit(batch, params.kv_heads);
  const HeadReader<T> reader(is_values ? params.v : params.k, batch, head, params.keys, params.head_size);
  pdl_wait_and_trigger();
  F32x8 panels[kPanels];
  LANEWISE_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) panels[panel] = reader.decode(reader.load(token, panel));
  if (!is_values || eight_bit.rounds_values) {
    TokenSharedState::share_channels(statistics.finish(
        params, batch, head, is_values ? statistics.kValueMagnitudes : statistics.kKeySums));
  }

  uint8_t* to = packed.bytes + block * Block::kBytes;
  if (is_values) {
    if (eight_bit.rounds_values) round_by_channel(panels);
    LANEWISE_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const uint32_t place = Block::Values::place(own_token(), own_channel(panel) / kVectorElements);
      store_global(to + Block::Keys::kBytes + place, narrowed<T>(panels[panel]));
    }
    return;
  }
  const float scale = to_int8_codes(panels, token < params.keys);
  if (thread_id() == 0) packed.key_scales[block] = scale;
  LANEWISE_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    const float* x = panels[panel].values;
    const int byte = own_channel(panel);
    *reinterpret_cast<uint2*>(to + Block::Keys::place(own_token(), byte / kVectorBytes) +
                              byte % kVectorBytes) = {pack_int8(x[0], x[1], x[2], x[3]),
                                                      pack_int8(x[4], x[5], x[6], x[7])};
  }
}

template <class T, int kChannels>
struct Int8Attention {
  using Block = KeyBlock<kChannels>;
  static constexpr int kWarps = 4, kThreads = kWarps * kLanes;
  static constexpr int kRowTiles = kChannels == 256 ? 1 : 2, kRows = 16 * kRowTiles * kWarps;
  static constexpr int kStepBlocks = kChannels == 256 ? 1 : 2, kStepKeys = kStepBlocks * kInt8BlockKeys;
  static constexpr int kBlocksPerSm = kChannels == 64 ? 3 : 2;

  using QueryTile = FragmentTile<FragmentA, false, kRows, kChannels>;
  using Scores = BlockScores[kRowTiles];

  // Shared memory holds two stages, and where each row's keys end. The queries pass through the second stage.
  static constexpr uint32_t kStageBytes = kStepBlocks * Block::kBytes, kRowEnds = 2 * kStageBytes;
  static constexpr uint32_t kSharedBytes = kRowEnds + kRows * sizeof(int);
  static_assert(QueryTile::kBytes <= kStageBytes && kWarps * kStagingBytes <= kSharedBytes);

  // The main loop has no registers to work these out.
  struct Windows {
    LANEWISE_DEVICE Range visible(int tile_row) const { return {0, shared_at<int>(kRowEnds)[tile_row]}; }
  };

  const RowWork& work;
  const int warp_row, seen_by_all;
  FragmentA queries[kRowTiles][kChannels / 32];
  float query_factors[kRowTiles][2];
  Int8Softmax softmax[kRowTiles];
  Accumulator output[kRowTiles][kChannels / 16] = {};

  LANEWISE_DEVICE explicit Int8Attention(const RowWork& work)
      : work(work),
        warp_row(uniform(warp_id()) * 16 * kRowTiles),
        seen_by_all(uniform(work.visible(0).end)) {}

  LANEWISE_DEVICE static void start_copy(uint32_t to, PackedBlocks packed, uint32_t block) {
    const uint8_t* from = packed.bytes + uint64_t{block} * Block::kBytes;
    // A warp's vectors lie close together, so that immediate offsets reach them.
    const uint32_t own = warp_id() * (kStageBytes / kWarps) + lane_id() * kVectorBytes;
    LANEWISE_UNROLL
    for (uint32_t at = 0; at < kStageBytes / kWarps; at += kLanes * kVectorBytes)
      copy_async(to + own + at, from + own + at, true);
    commit_copies();
  }

  LANEWISE_DEVICE void round_queries(const AttentionParams& params) {
    LANEWISE_UNROLL
    for (int r = 0; r < kRowTiles; ++r) {
      const ByteQueries<T> rounded(params, work, QueryTile{kStageBytes}, warp_row + 16 * r);
      LANEWISE_UNROLL
      for (int slot = 0; slot < 2; ++slot) query_factors[r][slot] = rounded.factors[slot];
    }
    const int tile_row = warp_row + lane_id();
    if (lane_id() < 16 * kRowTiles) shared_at<int>(kRowEnds)[tile_row] = work.visible(tile_row).end;
    sync_warp();
    const QueryTile own{kStageBytes + QueryTile::place(warp_row, 0)};
    LANEWISE_UNROLL
    for (int r = 0; r < kRowTiles; ++r) {
      LANEWISE_UNROLL
      for (int c = 0; c < kChannels / 32; ++c) queries[r][c] = own.load(r, c);
    }
  }

  LANEWISE_DEVICE void multiply_keys(Scores& scores, typename Block::Keys keys) {
    LANEWISE_UNROLL
    for (BlockScores& own : scores) for_each_value(own, [](float, int, int) { return kInt8SumOrigin; });
    LANEWISE_UNROLL
    for (int c = 0; c < kChannels / 32; ++c) {
      LANEWISE_UNROLL
      for (int j = 0; j < kInt8BlockKeys / 16; ++j) {
        const FragmentB key = keys.load(j, c);
        LANEWISE_UNROLL
        for (int r = 0; r < kRowTiles; ++r) multiply_add_int8(scores[r][j], queries[r][c], key);
      }
    }
  }

  // The usual block needs no mask and no new maximum, and takes one branch to find that out.
  LANEWISE_DEVICE void start_softmax(Scores& scores, int first_key, float key_scale) {
    const bool is_edge = first_key + kInt8BlockKeys > seen_by_all;
    bool is_unusual = is_edge;
    LANEWISE_UNROLL
    for (int r = 0; r < kRowTiles; ++r)
      is_unusual |= softmax[r].start(scores[r], query_factors[r], key_scale);
    if (!any_lane(is_unusual)) return;
    LANEWISE_UNROLL
    for (int r = 0; r < kRowTiles; ++r) {
      if (is_edge) mask_by_position(scores[r], Windows{}, warp_row + 16 * r, first_key);
      softmax[r].raise_max(scores[r], output[r]);
    }
  }

  LANEWISE_DEVICE void multiply_values(const Scores& scores, typename Block::Values values) {
    LANEWISE_UNROLL
    for (int j = 0; j < kInt8BlockKeys / 16; ++j) {
      FragmentA probs[kRowTiles];
      LANEWISE_UNROLL
      for (int r = 0; r < kRowTiles; ++r) probs[r] = to_fragment_a<T>(softmax[r].exponentiate(scores[r][j]));
      LANEWISE_UNROLL
      for (int c = 0; c < kChannels / 16; ++c) {
        const FragmentB value = values.load(j, c);
        LANEWISE_UNROLL
        for (int r = 0; r < kRowTiles; ++r) multiply_add<T>(output[r][c], probs[r], value);
      }
    }
  }

  LANEWISE_DEVICE void attend(const AttentionParams& params, PackedBlocks packed) {
    const int begin = uniform(work.others.begin), end = uniform(work.others.end);
    if (begin == end) return;
    // It fits, since the first kernel had a thread block for each.
    uint32_t block =
        uniform((work.batch * params.kv_heads + work.kv_head) * packed.per_head) + begin / kInt8BlockKeys;
    start_copy(0, packed, block);
    round_queries(params);

    uint32_t stage = 0;
    LANEWISE_NO_UNROLL
    for (int first = begin; first < end; first += kStepKeys) {
      wait_for_copies<0>();
      sync_block();
      if (first + kStepKeys < end) start_copy(stage ^ kStageBytes, packed, block + kStepBlocks);
      LANEWISE_NO_UNROLL
      for (int i = 0; i < kStepBlocks; ++i) {
        const uint32_t base = stage + i * Block::kBytes;
        const float key_scale = packed.key_scales[block + i];
        Scores scores;
        multiply_keys(scores, {base});
        start_softmax(scores, first + i * kInt8BlockKeys, key_scale);
        multiply_values(scores, {base + Block::Keys::kBytes});
      }
      stage ^= kStageBytes;
      block += kStepBlocks;
    }
    sync_block();
  }

  LANEWISE_DEVICE void run(const Problem& problem, PackedBlocks packed, Partials partials) {
    attend(problem.params, packed);
    LANEWISE_UNROLL
    for (int r = 0; r < kRowTiles; ++r) {
      write_rows<T, 1, true>(problem, work, partials, warp_id() * kStagingBytes, warp_row + 16 * r,
                             softmax[r], output[r]);
    }
  }
};

template <class T, int kChannels>
__global__ void LANEWISE_BLOCKS_OF((Int8Attention<T, kChannels>::kThreads),
                                   (Int8Attention<T, kChannels>::kBlocksPerSm))
    int8_attention_tile(const __grid_constant__ Problem problem, PackedBlocks packed, Partials partials) {
  using Attention = Int8Attention<T, kChannels>;
  pdl_wait_and_trigger();
  const RowWork work(problem.params, problem.grid, Attention::kRows, Attention::kStepKeys);
  Attention(work).run(problem, packed, partials);
}

template <class T, int kChannels>
Status pack_and_attend_int8(const EightBitParams& eight_bit, ChannelStatistics statistics,
                            const Context& context) {
  using Attention = Int8Attention<T, kChannels>;
  const AttentionParams& params = eight_bit.attention;
  const int steps = ceil_div(params.keys, Attention::kStepKeys), per_head = steps * Attention::kStepBlocks;
  const int64_t heads = int64_t{params.batch} * params.kv_heads, blocks = heads * per_head;
  const PackedBlocks packed{context.scratch.allocate<uint8_t>(blocks * KeyBlock<kChannels>::kBytes),
                            context.scratch.allocate<float>(blocks), per_head};
  LANEWISE_TRY((launch<pack_key_blocks<T, kChannels>>(
      context, 2 * blocks, kTokenThreads, sizeof(TokenSharedState), eight_bit, statistics, packed)));

  const int gqa_group = params.query_heads / params.kv_heads;
  const int tiles = ceil_div(params.queries * gqa_group, Attention::kRows);
  const int splits = choose_splits(heads * tiles, context.device.sm_count * Attention::kBlocksPerSm, steps,
                                   kMaxSplits, /*overhead=*/2, /*merge=*/3);
  const Problem problem{params, {tiles, splits, gqa_group}, ScoreScale(params), {}};
  const Partials partials = allocate_partials(params, splits, context);
  LANEWISE_TRY(
      (launch<int8_attention_tile<T, kChannels>>(context, heads * tiles * splits, Attention::kThreads,
                                                 Attention::kSharedBytes, problem, packed, partials)));
  return merge_partials(params, partials, splits, context);
}

Status launch_nvidia_int8(const EightBitParams& params, ChannelStatistics statistics,
                          const Context& context) {
  return with_element_type(params.attention.dtype, [&](auto type) {
    return with_channels(params.attention.head_size, [&](auto channels) {
      return pack_and_attend_int8<decltype(type), decltype(channels)::value>(params, statistics, context);
    });
  });
}

}  // namespace lanewise::attention
