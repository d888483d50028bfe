// Eight-bit attention on wgmma.
//
// A first kernel lays out each step's keys and values just as shared memory will hold them. It transposes
// e4m3 values, since wgmma cannot, and orders the keys so that a lane's 32 columns of scores are 32 keys in a
// row. Those share an int8 scale, and their weights are an Lhs without passing between lanes.
#include "arch/hopper/eight_bit.cuh"
#include "attention/eight_bit.cuh"
#include "attention/output.cuh"

namespace lanewise::attention {

using namespace gpu;

inline constexpr int kStepKeys = 128, kStepBlocks = kStepKeys / kInt8BlockKeys, kStepTiles = kStepKeys / 16;
inline constexpr int kByteChannels = kHopperEightBitChannels, kBytePanels = kByteChannels / kPanelChannels;

using ByteTile = RowTile<kStepKeys, kByteChannels / 2>;
using WideValueTile = ColumnTile<kStepKeys, kByteChannels>;
static_assert(kStepKeys == kByteChannels, "a transposed tile has the same shape");

LANEWISE_INLINE constexpr uint32_t stage_bytes(bool has_byte_values) {
  return ByteTile::kBytes + (has_byte_values ? ByteTile::kBytes : WideValueTile::kBytes);
}

// Heads count across the batch.
struct PackedSteps {
  uint8_t* stages;      // [head, step]: keys, and then values.
  float* key_scales;    // [head, step, block]
  float* value_scales;  // [head, channel]
  int steps;
};

// Where a block's key lies: among the columns of the scores, and along the depth of e4m3 values.
LANEWISE_DEVICE int column_of(int block, int key) { return key / 2 * 8 + block * 2 + key % 2; }
LANEWISE_DEVICE int depth_of(int block, int key) { return key / 4 * 16 + block * 4 + key % 4; }

inline constexpr uint32_t kPackedImage = round_up(sizeof(TokenNotes), 128);

// A block packs the keys or the values of one step.
template <class Input>
__global__ void __launch_bounds__(kTokenThreads)
    pack_steps(const __grid_constant__ EightBitParams eight_bit, ChannelStatistics statistics,
               PackedSteps packed) {
#if LANEWISE_HAS_WGMMA
  using Bytes = Run<uint32_t, 2>;
  const AttentionParams& params = eight_bit.attention;
  const bool has_byte_values = kIsE4M3<Input> || eight_bit.rounds_values;
  uint32_t index = blockIdx.x;
  const bool is_values = take_digit(index, 2);
  const int64_t stage = index;
  const int step = take_digit(index, packed.steps), flat_head = index,
            head = take_digit(index, params.kv_heads);
  const HeadReader<Input> reader(is_values ? params.v : params.k, index, head, params.keys, params.head_size);
  const auto token_of = [&](int block) { return step * kStepKeys + block * kInt8BlockKeys + own_token(); };
  follow_previous_kernel();
  typename HeadReader<Input>::Eight loaded[kStepBlocks][kBytePanels];
  LANEWISE_UNROLL
  for (int i = 0; i < kStepBlocks * kBytePanels; ++i)
    loaded[i / kBytePanels][i % kBytePanels] = reader.load(token_of(i / kBytePanels), i % kBytePanels);

  if (!kIsE4M3<Input> && (!is_values || has_byte_values)) {
    const float own =
        statistics.finish(params, index, head, is_values ? statistics.kValueMagnitudes : statistics.kKeySums);
    TokenNotes::share_channels(is_values ? 1.0f / own : own);
    if (is_values && step == 0 && thread_id() < kByteChannels)
      packed.value_scales[int64_t{flat_head} * kByteChannels + thread_id()] = own;
  }

  const auto to_bytes = [&](int block, Bytes(&bytes)[kBytePanels]) {
    Values panels[kBytePanels];
    LANEWISE_UNROLL
    for (int panel = 0; panel < kBytePanels; ++panel) {
      if constexpr (kIsE4M3<Input>) bytes[panel] = loaded[block][panel];
      panels[panel] = reader.decode(loaded[block][panel]);
    }
    if (kIsE4M3<Input>) return;
    if (!is_values) {
      const float scale = to_int8_codes(panels, Rounding::kInt8Blocks, token_of(block) < params.keys);
      if (thread_id() == 0) packed.key_scales[stage * kStepBlocks + block] = scale;
    }
    LANEWISE_UNROLL
    for (int i = 0; i < 2 * kBytePanels; ++i) {
      const float* x = panels[i / 2].values + i % 2 * 4;
      const float* by = TokenNotes::get().channels + own_channel(i / 2) + i % 2 * 4;
      bytes[i / 2].values[i % 2] = is_values
                                       ? pack_e4m3(x[0] * by[0], x[1] * by[1], x[2] * by[2], x[3] * by[3])
                                       : pack_int8(x[0], x[1], x[2], x[3]);
    }
  };
  const auto byte_at = [](int line, int byte) {
    return kPackedImage + ByteTile::place(line, byte / 16) + byte % 16;
  };
  LANEWISE_UNROLL
  for (int block = 0; block < kStepBlocks; ++block) {
    const int column = column_of(block, own_token());
    if constexpr (!kIsE4M3<Input>) {
      if (is_values && !has_byte_values) {
        LANEWISE_UNROLL
        for (int panel = 0; panel < kBytePanels; ++panel) {
          *shared_at<Piece>(kPackedImage +
                            WideValueTile::place(column, own_channel(panel) / kPieceElements)) =
              bit_cast<Piece>(loaded[block][panel]);
        }
        continue;
      }
    }
    Bytes bytes[kBytePanels];
    to_bytes(block, bytes);
    LANEWISE_UNROLL
    for (int panel = 0; panel < kBytePanels; ++panel) {
      if (!is_values) *shared_at<Bytes>(byte_at(column, own_channel(panel))) = bytes[panel];
      LANEWISE_UNROLL
      for (int i = 0; is_values && i < kPieceElements; ++i) {
        *shared_at<uint8_t>(byte_at(own_channel(panel) + i, depth_of(block, own_token()))) =
            bytes[panel].values[i / 4] >> i % 4 * 8;
      }
    }
  }
  sync_block();
  const uint32_t size = stage_bytes(has_byte_values), begin = is_values ? ByteTile::kBytes : 0;
  for (uint32_t at = begin + thread_id() * kPieceBytes; at < (is_values ? size : ByteTile::kBytes);
       at += kTokenThreads * kPieceBytes) {
    *reinterpret_cast<Piece*>(packed.stages + stage * size + at) =
        *shared_at<Piece>(kPackedImage + at - begin);
  }
#endif
}

// Writes a warp's 16 queries to a tile as bytes, and keeps what turns each row's products into base-2
// exponents.
template <class Input>
struct ByteQueries {
  float factors[Accumulator::kRowSlots];

  template <class Tile>
  LANEWISE_DEVICE ByteQueries(const AttentionParams& params, const RowWork& work, Tile tile) {
    using Element = typename HeadReader<Input>::Element;
    using Four = Run<uint32_t, sizeof(Element)>;
    constexpr int kWords = kByteChannels / 16;
    LANEWISE_UNROLL
    for (int slot = 0; slot < Accumulator::kRowSlots; ++slot) {
      const int line = 16 * warp_id() + Accumulator::row(slot);
      const Row row = work.row_at(work.own(line));
      const HeadReader<Input> reader(params.q, work.batch, row.head, params.queries, params.head_size);
      Four loaded[kWords];
      LANEWISE_UNROLL
      for (int i = 0; i < kWords; ++i) {
        const int channel = 16 * i + 2 * Accumulator::column(0);
        loaded[i] =
            channel < params.head_size
                ? *reinterpret_cast<const Four*>(reader.data + row.token * reader.token_stride + channel)
                : Four{};
      }
      // The queries take the scale's sign, so that the largest product is the largest score.
      const auto word = [&](int i) -> uint32_t& {
        return shared_at<uint32_t>(tile.base + tile.place(line, i))[lane_id() % 4];
      };
      factors[slot] = fabsf(params.scale) * kLog2E;
      if constexpr (kIsE4M3<Input>) {
        LANEWISE_UNROLL
        for (int i = 0; i < kWords; ++i)
          word(i) = loaded[i].values[0] ^ (params.scale < 0.0f ? 0x80808080u : 0);
      } else {
        uint32_t largest = 0;
        LANEWISE_UNROLL
        for (int i = 0; i < 2 * kWords; ++i) {
          const float2 pair = unpack<Input>(loaded[i / 2].values[i % 2]);
          largest = greater(largest, greater(magnitude_bits(pair.x), magnitude_bits(pair.y)));
        }
        const float scale = int8_scale(reduce_lanes<4>(largest, Max{})),
                    by = copysignf(1.0f / scale, params.scale);
        factors[slot] *= scale;
        LANEWISE_UNROLL
        for (int i = 0; i < kWords; ++i) {
          const float2 low = unpack<Input>(loaded[i].values[0]), high = unpack<Input>(loaded[i].values[1]);
          word(i) = pack_int8(low.x * by, low.y * by, high.x * by, high.y * by);
        }
      }
    }
  }
};

// A softmax whose steps each have a maximum of their own. Against the row's, small weights would round to
// zero in e4m3, and small products would fall off the tensor cores' short sums.
class StepSoftmax {
 public:
  // Turns products into weights, the largest of which is 256 in each row. `factors` must be positive.
  LANEWISE_DEVICE void weigh(Accumulator (&scores)[kStepTiles], const float (&factors)[2]) {
    float tops[2][2] = {{-kInfinity, -kInfinity}, {-kInfinity, -kInfinity}};
    for_each_value(scores, [&](float score, int, int i) {
      tops[i / 2 % 2][i % 2] = fmaxf(tops[i / 2 % 2][i % 2], score);
      return score;
    });
    LANEWISE_UNROLL
    for (int slot = 0; slot < 2; ++slot) {
      const float top = Accumulator::across_row(fmaxf(tops[slot][0], tops[slot][1]) * factors[slot], Max{});
      step_[slot] = {fmaxf(top - 8.0f, -FLT_MAX), 0.0f};
    }
    for_each_value(scores, [&](float score, int, int i) {
      ExpSum& row = step_[Accumulator::slot_of(i)];
      const float weight = fast_exp2(fmaf(score, factors[Accumulator::slot_of(i)], -row.max));
      row.sum += weight;
      return weight;
    });
  }

  // Counts the step in, and gives the factor of its weighted values.
  LANEWISE_DEVICE void take_step(Accumulator (&output)[kStepTiles], float (&shares)[2]) {
    Rescale rescale{false, {}};
    LANEWISE_UNROLL
    for (int slot = 0; slot < 2; ++slot) {
      const bool is_outgrown = step_[slot].max > rows_[slot].max + kHeadroom;
      const float max = is_outgrown ? step_[slot].max : rows_[slot].max;
      rescale.is_needed |= is_outgrown;
      rescale.factors[slot] = fast_exp2(rows_[slot].max - max);
      shares[slot] = fast_exp2(step_[slot].max - max);
      rows_[slot] = {max, rows_[slot].sum * rescale.factors[slot] + step_[slot].sum * shares[slot]};
    }
    rescale.is_needed = any_lane(rescale.is_needed);
    rescale.apply(output);
  }

  LANEWISE_DEVICE ExpSum total(int slot) const {
    return {rows_[slot].max, Accumulator::across_row(rows_[slot].sum, Sum{})};
  }

 private:
  static constexpr float kHeadroom = 8.0f;

  ExpSum step_[2], rows_[2];  // Each sum covers this lane's columns alone.
};

template <class Input, bool kHasByteValues>
struct ByteAttention {
  using T = OutputOf<Input>;
  // Weights in 16 bits leave no registers for a third warpgroup.
  static constexpr int kWarps = kHasByteValues ? 12 : 8, kRows = 16 * kWarps, kThreads = kWarps * kLanes;
  // A stage is refilled a whole step after its use, so the thread that asks for it seldom waits.
  static constexpr int kStages = 4, kStepsAhead = kStages - 2;
  static constexpr uint32_t kStageBytes = stage_bytes(kHasByteValues), kSlabs = kStages * kStageBytes;
  static constexpr uint32_t kRing = kSlabs + kWarps * kSlabBytes,
                            kSharedBytes = kRing + StageRing<kStages>::kBytes;

  // The queries borrow the slabs.
  using QueryTile = RowTile<kRows, kByteChannels / 2>;
  static_assert(QueryTile::kBytes <= kWarps * kSlabBytes);

  // lhs(i) gives each 32 of the depth.
  template <class Sums, class LhsAt>
  LANEWISE_DEVICE static void start_bytes(Sums (&sums)[kStepTiles], LhsAt lhs, ByteTile tile) {
    wgmma::multiply_add_bytes<false>(sums, lhs(0), wgmma::describe(tile, 0));
    LANEWISE_UNROLL
    for (int i = 1; i < 4; ++i) wgmma::multiply_add_bytes<true>(sums, lhs(i), wgmma::describe(tile, 16 * i));
    wgmma::commit();
  }

  using Products = std::conditional_t<kIsE4M3<Input>, Accumulator, wgmma::IntegerSums>[kStepTiles];
  using Weights = Lhs[kHasByteValues ? kStepTiles / 2 : kStepTiles];

  LANEWISE_DEVICE static void start_scores(Products& products, int warpgroup, ByteTile keys) {
    wgmma::begin();
    start_bytes(
        products, [&](int i) { return wgmma::describe(QueryTile{{kSlabs}}, 16 * i, 64 * warpgroup); }, keys);
  }

  LANEWISE_DEVICE static void finish_scores(Products& products, Accumulator (&scores)[kStepTiles]) {
    wgmma::wait<0>();
    LANEWISE_UNROLL
    for (auto& tile : products) wgmma::pin(tile);
    for_each_value(scores,
                   [&](float, int tile, int i) { return static_cast<float>(products[tile].values[i]); });
  }

  LANEWISE_DEVICE static void round_weights(const Accumulator (&scores)[kStepTiles], Weights& weights) {
    LANEWISE_UNROLL
    for (int j = 0; j < kStepTiles; ++j) {
      if constexpr (kHasByteValues) {
        const float* own = scores[j].values;
        weights[j / 2].pairs[j % 2 * 2] = pack_e4m3(own[0], own[1], own[4], own[5]);
        weights[j / 2].pairs[j % 2 * 2 + 1] = pack_e4m3(own[2], own[3], own[6], own[7]);
      } else {
        weights[j] = to_lhs<T>(scores[j]);
      }
    }
    wgmma::pin(weights);
  }

  LANEWISE_DEVICE static void weigh_values(Accumulator (&sums)[kStepTiles], Weights& weights,
                                           uint32_t values) {
    wgmma::begin(weights);
    if constexpr (kHasByteValues) {
      start_bytes(sums, [&](int i) { return weights[i]; }, {{values}});
    } else {
      const WideValueTile tile{{values}};
      wgmma::multiply_add<T, false>(sums, weights[0], wgmma::describe(tile, 0));
      LANEWISE_UNROLL
      for (int j = 1; j < kStepTiles; ++j)
        wgmma::multiply_add<T>(sums, weights[j], wgmma::describe(tile, 16 * j));
      wgmma::commit();
    }
    wgmma::wait<0>(sums);
  }

  LANEWISE_DEVICE static void hide(Accumulator (&scores)[kStepTiles], const RowWork& work, int first_key) {
    int counts[2];
    LANEWISE_UNROLL
    for (int slot = 0; slot < 2; ++slot) {
      counts[slot] = work.visible(unhoisted(16 * warp_id() + Accumulator::row(slot))).end - first_key -
                     Accumulator::column(0) / 2 * kInt8BlockKeys;
    }
    for_each_value(scores, [&](float score, int tile, int i) {
      return 4 * tile + i / 4 * 2 + i % 2 < counts[Accumulator::slot_of(i)] ? score : -kInfinity;
    });
  }

  LANEWISE_DEVICE static void run(const Problem& problem, PackedSteps packed, Partials partials) {
    const AttentionParams& params = problem.params;
    const StageRing<kStages> ring{kRing};
    if (thread_id() == 0) {
      ring.initialize(1, kWarps);
      wgmma::publish_shared();
    }
    sync_block();
    const RowWork work(params, problem.grid, kRows, kStepKeys);
    const int64_t head = int64_t{work.batch} * params.kv_heads + work.kv_head;
    const int64_t first_stage = head * packed.steps + work.others.begin / kStepKeys;
    const int steps = ceil_div(work.others.size(), kStepKeys);
    const auto base_of = [](uint32_t step) { return step % kStages * kStageBytes; };
    const auto fill = [&](int step) {
      if (thread_id() == 0 && step < steps) {
        ring.wait_until_free(step);
        fill_stage(ring, step, base_of(step), packed.stages + (first_stage + step) * kStageBytes,
                   kStageBytes);
      }
      sync_warp();
    };
    follow_previous_kernel();
    for (int step = 0; step < kStepsAhead; ++step) fill(step);
    const ByteQueries<Input> queries(params, work, QueryTile{{kSlabs}});
    wgmma::publish_shared();
    sync_block();

    // Left alone, warpgroups fall into step, and the tensor cores idle while all of them exponentiate. A turn
    // covers one step's values and the next one's scores.
    const WarpgroupTurns<kWarps / 4> turns{shuffle(warp_id(), 0) / 4};
    turns.start();
    turns.take();
    StepSoftmax softmax;
    Accumulator output[kStepTiles] = {};
    LANEWISE_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      const float key_scale =
          kIsE4M3<Input> ? 1.0f
                         : packed.key_scales[(first_stage + step) * kStepBlocks + Accumulator::column(0) / 2];
      ring.wait_until_filled(step);
      Accumulator scores[kStepTiles], sums[kStepTiles];
      Products products;
      start_scores(products, turns.own, {{base_of(step)}});
      turns.pass();
      finish_scores(products, scores);
      if (const int first = work.others.begin + step * kStepKeys; work.is_edge(first, kStepKeys))
        hide(scores, work, first);
      // A hidden score stays -inf under a scale of zero, and a NaN stays NaN.
      const auto factor = [&](int slot) { return greater(queries.factors[slot] * key_scale, FLT_MIN); };
      softmax.weigh(scores, {factor(0), factor(1)});
      Weights weights;
      round_weights(scores, weights);
      float shares[2];
      softmax.take_step(output, shares);
      fill(step + kStepsAhead);

      turns.take();
      weigh_values(sums, weights, base_of(step) + ByteTile::kBytes);
      ring.mark_free(step);
      for_each_value(output, [&](float value, int tile, int i) {
        return fmaf(sums[tile].values[i], shares[Accumulator::slot_of(i)], value);
      });
    }

    turns.pass();

    if constexpr (kHasByteValues && !kIsE4M3<Input>) {
      const float* scales = packed.value_scales + head * kByteChannels;
      for_each_value(output, [&](float value, int tile, int i) {
        return value * scales[16 * tile + Accumulator::column(i)];
      });
    }
    sync_block();
    write_rows<T, 1>(problem, work, partials, kSlabs + warp_id() * kSlabBytes, 16 * warp_id(), softmax,
                     output);
  }
};

template <class Input, bool kHasByteValues>
__global__ void __launch_bounds__((ByteAttention<Input, kHasByteValues>::kThreads), 1)
    eight_bit_attention_hopper(const __grid_constant__ Problem problem, PackedSteps packed,
                               Partials partials) {
#if LANEWISE_HAS_WGMMA
  ByteAttention<Input, kHasByteValues>::run(problem, packed, partials);
#endif
}

template <class Input, bool kHasByteValues>
Status pack_and_attend(const EightBitParams& eight_bit, ChannelStatistics statistics,
                       const Context& context) {
  using Attention = ByteAttention<Input, kHasByteValues>;
  const AttentionParams& params = eight_bit.attention;
  const int steps = ceil_div(params.keys, kStepKeys), group = params.query_heads / params.kv_heads;
  const int64_t heads = int64_t{params.batch} * params.kv_heads, stages = heads * steps;
  PackedSteps packed{context.scratch.allocate<uint8_t>(stages * Attention::kStageBytes), nullptr, nullptr,
                     steps};
  if (!kIsE4M3<Input>) {
    packed.key_scales = context.scratch.allocate<float>(stages * kStepBlocks + heads * kByteChannels);
    packed.value_scales = packed.key_scales + stages * kStepBlocks;
  }
  LANEWISE_TRY(launch<pack_steps<Input>>(context, 2 * stages, kTokenThreads,
                                         kPackedImage + Attention::kStageBytes - ByteTile::kBytes, eight_bit,
                                         statistics, packed));

  const int tiles = ceil_div(params.queries * group, Attention::kRows);
  const int splits =
      choose_splits(heads * tiles, context.device.processors, steps, kMaxSplits, /*overhead=*/3, /*merge=*/6);
  const Problem problem{params, {tiles, splits, group}, ScoreScale(params), {}};
  const Partials partials = allocate_partials(params, splits, context);
  LANEWISE_TRY((launch<eight_bit_attention_hopper<Input, kHasByteValues>>(
      context, heads * tiles * splits, Attention::kThreads, Attention::kSharedBytes, problem, packed,
      partials)));
  return merge_partials(params, partials, splits, context);
}

Status launch_hopper_eight_bit(const EightBitParams& params, ChannelStatistics statistics,
                               const Context& context) {
  return with_input_type(params, [&](auto type) {
    using Input = decltype(type);
    if constexpr (!kIsE4M3<Input>) {
      if (!params.rounds_values) return pack_and_attend<Input, false>(params, statistics, context);
    }
    return pack_and_attend<Input, true>(params, statistics, context);
  });
}

}  // namespace lanewise::attention
