// The operands of eight-bit attention on wgmma.
//
// A first kernel lays out each step's keys and values just as shared memory will hold them. It transposes
// e4m3 values, since wgmma cannot. It also permutes the keys, so that a lane's 32 columns of scores are 32
// consecutive keys. Those share one int8 scale, and their probabilities form an A fragment with no shuffle.
#pragma once

#include "arch/hopper/eight_bit.cuh"
#include "attention/common/gpu/epilogue.cuh"
#include "attention/eight_bit/gpu/byte_queries.cuh"

namespace lanewise::attention {

using namespace gpu;

inline constexpr int kStepKeys = 128, kStepBlocks = kStepKeys / kInt8BlockKeys, kStepTiles = kStepKeys / 16;
inline constexpr int kByteChannels = kHopperEightBitChannels, kBytePanels = kByteChannels / kPanelChannels;

using ByteTile = KMajorTile<kStepKeys, kByteChannels / 2>;
using WideValueTile = MnMajorTile<kStepKeys, kByteChannels>;
static_assert(kStepKeys == kByteChannels, "a transposed tile has the same shape");

LANEWISE_INLINE constexpr uint32_t stage_bytes(bool has_byte_values) {
  return ByteTile::kBytes + (has_byte_values ? ByteTile::kBytes : WideValueTile::kBytes);
}

// `head` runs over the KV heads of the whole batch.
struct PackedSteps {
  uint8_t* stages;      // [head, step]: keys, and then values.
  float* key_scales;    // [head, step, block]
  float* value_scales;  // [head, channel]
  int steps;
};

// Where a key of a 32-key block goes: its column in the scores, and its k in the product with e4m3 values.
LANEWISE_DEVICE int column_of(int block, int key) { return key / 2 * 8 + block * 2 + key % 2; }
LANEWISE_DEVICE int k_of(int block, int key) { return key / 4 * 16 + block * 4 + key % 4; }

inline constexpr uint32_t kPackedImage = round_up(sizeof(TokenSharedState), 128);

// A block packs the keys or the values of one step.
template <class Input>
__global__ void __launch_bounds__(kTokenThreads)
    pack_steps(const __grid_constant__ EightBitParams eight_bit, ChannelStatistics statistics,
               PackedSteps packed) {
#if LANEWISE_HAS_WGMMA
  using Bytes = AlignedArray<uint32_t, 2>;
  const AttentionParams& params = eight_bit.attention;
  const bool has_byte_values = kIsE4M3<Input> || eight_bit.rounds_values;
  uint32_t index = blockIdx.x;
  const bool is_values = take_digit(index, 2);
  const int64_t stage = index;
  const int step = take_digit(index, packed.steps), flat_head = index,
            head = take_digit(index, params.kv_heads);
  const HeadReader<Input> reader(is_values ? params.v : params.k, index, head, params.keys, params.head_size);
  const auto token_of = [&](int block) { return step * kStepKeys + block * kInt8BlockKeys + own_token(); };
  pdl_wait_and_trigger();
  typename HeadReader<Input>::Eight loaded[kStepBlocks][kBytePanels];
  LANEWISE_UNROLL
  for (int i = 0; i < kStepBlocks * kBytePanels; ++i)
    loaded[i / kBytePanels][i % kBytePanels] = reader.load(token_of(i / kBytePanels), i % kBytePanels);

  if (!kIsE4M3<Input> && (!is_values || has_byte_values)) {
    const float own =
        statistics.finish(params, index, head, is_values ? statistics.kValueMagnitudes : statistics.kKeySums);
    TokenSharedState::share_channels(is_values ? 1.0f / own : own);
    if (is_values && step == 0 && thread_id() < kByteChannels)
      packed.value_scales[int64_t{flat_head} * kByteChannels + thread_id()] = own;
  }

  const auto to_bytes = [&](int block, Bytes(&bytes)[kBytePanels]) {
    F32x8 panels[kBytePanels];
    LANEWISE_UNROLL
    for (int panel = 0; panel < kBytePanels; ++panel) {
      if constexpr (kIsE4M3<Input>) bytes[panel] = loaded[block][panel];
      panels[panel] = reader.decode(loaded[block][panel]);
    }
    if (kIsE4M3<Input>) return;
    if (!is_values) {
      const float scale = to_int8_codes(panels, token_of(block) < params.keys);
      if (thread_id() == 0) packed.key_scales[stage * kStepBlocks + block] = scale;
    }
    LANEWISE_UNROLL
    for (int i = 0; i < 2 * kBytePanels; ++i) {
      const float* x = panels[i / 2].values + i % 2 * 4;
      const float* by = TokenSharedState::get().channels + own_channel(i / 2) + i % 2 * 4;
      bytes[i / 2].values[i % 2] = is_values
                                       ? pack_e4m3(x[0] * by[0], x[1] * by[1], x[2] * by[2], x[3] * by[3])
                                       : pack_int8(x[0], x[1], x[2], x[3]);
    }
  };
  const auto byte_at = [](int tile_row, int byte) {
    return kPackedImage + ByteTile::place(tile_row, byte / 16) + byte % 16;
  };
  LANEWISE_UNROLL
  for (int block = 0; block < kStepBlocks; ++block) {
    const int column = column_of(block, own_token());
    if constexpr (!kIsE4M3<Input>) {
      if (is_values && !has_byte_values) {
        LANEWISE_UNROLL
        for (int panel = 0; panel < kBytePanels; ++panel) {
          *shared_at<Vector16>(kPackedImage +
                               WideValueTile::place(column, own_channel(panel) / kVectorElements)) =
              bit_cast<Vector16>(loaded[block][panel]);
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
      for (int i = 0; is_values && i < kVectorElements; ++i) {
        *shared_at<uint8_t>(byte_at(own_channel(panel) + i, k_of(block, own_token()))) =
            bytes[panel].values[i / 4] >> i % 4 * 8;
      }
    }
  }
  sync_block();
  const uint32_t size = stage_bytes(has_byte_values), begin = is_values ? ByteTile::kBytes : 0;
  for (uint32_t at = begin + thread_id() * kVectorBytes; at < (is_values ? size : ByteTile::kBytes);
       at += kTokenThreads * kVectorBytes) {
    *reinterpret_cast<Vector16*>(packed.stages + stage * size + at) =
        *shared_at<Vector16>(kPackedImage + at - begin);
  }
#endif
}

}  // namespace lanewise::attention
