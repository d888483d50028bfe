// The kernels that build the tile map.
#include "attention/common/gpu/tile_map.cuh"

namespace lanewise::attention {

using namespace gpu;

constexpr int kMapWarps = 4;
constexpr int kLaneKeys = 8, kWarpKeys = kLaneKeys * kLanes, kGranuleLanes = kGranuleKeys / kLaneKeys;

constexpr int kDocumentThreads = kLanes * kLanes, kMaxDocumentBlocks = 64;

// No id returns after a gap if the ids rise all the way round a circle, with a single fall. That covers
// sorted ids, and padding of any id at either end. All the block's threads must call this.
LANEWISE_DEVICE bool may_be_scattered(Indices ids, int64_t first, int tokens, int* warp_falls) {
  int falls = thread_id() == 0 && ids[first] <= ids[first + tokens - 1];
#pragma unroll 4
  for (int token = thread_id() + 1; token < tokens; token += kDocumentThreads)
    falls += ids[first + token] < ids[first + token - 1];
  falls = reduce_lanes(falls, Sum{});
  if (lane_id() == 0) warp_falls[warp_id()] = falls;
  sync_block();
  return reduce_lanes(warp_falls[lane_id()], Sum{}) > 1;
}

// Bisects both ways for the ends of a token's run.
LANEWISE_DEVICE Range run_of(Indices ids, int64_t first, int tokens, int token) {
  const int64_t id = ids[first + token];
  int low = token, high = token;
  for (int stride = 1 << (31 - __clz(tokens)); stride > 0; stride /= 2) {
    const int lower = greater(low - stride, 0), higher = lesser(high + stride, tokens - 1);
    if (ids[first + lower] == id) low = lower;
    if (ids[first + higher] == id) high = higher;
  }
  return {low, high + 1};
}

// A sequence has `blocks` blocks, and each reads all its ids, which spares a second launch. Then a warp takes
// one granule of tokens at a time.
__global__ void __launch_bounds__(kDocumentThreads)
    map_documents(AttentionParams params, TileMap map, Range* documents, int blocks) {
  pdl_wait_and_trigger();
  uint32_t batch = blockIdx.x;
  const int block = take_digit(batch, blocks), tokens = params.queries;
  const int64_t first = int64_t{batch} * tokens;
  const bool is_scattered =
      may_be_scattered(params.doc_ids, first, tokens, shared_at<int>(kDocumentThreads * sizeof(int64_t)));
  if (block == 0 && thread_id() == 0) map.is_scattered[batch] = is_scattered;

  int64_t* warp_ids = shared_at<int64_t>(0) + warp_id() * kLanes;
  for (int granule = block * kLanes + warp_id(); granule < map.token_granules; granule += blocks * kLanes) {
    const int token = lesser(granule * kGranuleTokens + lane_id(), tokens - 1);
    const int64_t id = params.doc_ids[first + token];
    map.ids[first + token] = id;
    documents[first + token] = is_scattered ? Range{0, tokens} : run_of(params.doc_ids, first, tokens, token);
    if (!is_scattered) continue;
    warp_ids[lane_id()] = id;
    sync_warp();
    IdBounds bounds{id, id};
    for (int i = 0; i < kLanes; ++i) bounds.add({warp_ids[i], warp_ids[i]});
    if (lane_id() == 0) map.bounds[int64_t{batch} * map.token_granules + granule] = bounds;
    sync_warp();
  }
}

// A bit for each of a lane's keys: whether the mask keeps it, and whether it hides it or adds a bias.
struct KeyBits {
  uint32_t kept, changed;
};

template <class Bits>
LANEWISE_DEVICE KeyBits read_keys(const AttentionMask& mask, int64_t start, int count) {
  const Bits* from = static_cast<const Bits*>(mask.data) + start;
  AlignedArray<Bits, kLaneKeys> run{};
  if (count >= kLaneKeys && reinterpret_cast<uintptr_t>(from) % alignof(decltype(run)) == 0) {
    run = *reinterpret_cast<const decltype(run)*>(from);
  } else {
    LANEWISE_UNROLL
    for (int i = 0; i < kLaneKeys; ++i) run.values[i] = from[lesser(i, count - 1)];
  }
  const uint32_t hidden = sizeof(Bits) == 1            ? 0
                          : sizeof(Bits) == 4          ? 0xFF800000u
                          : mask.dtype == DType::kBF16 ? 0xFF80
                                                       : 0xFC00;
  KeyBits bits{};
  LANEWISE_UNROLL
  for (int i = 0; i < kLaneKeys; ++i) {
    const Bits value = run.values[i];
    bits.kept |= (value != hidden) << i;
    bits.changed |= (sizeof(Bits) == 1 ? value == 0 : static_cast<Bits>(value << 1) != 0) << i;
  }
  return bits;
}

struct MapSizes {
  int heads, token_granules, key_blocks;
};

// A warp takes one granule of tokens by 256 keys.
template <class Bits>
__global__ void LANEWISE_BLOCKS_OF(kMapWarps* kLanes, 8)
    map_mask(AttentionParams params, TileMap map, MapSizes sizes) {
  pdl_wait_and_trigger();
  const AttentionMask& mask = params.mask;
  uint32_t batch = blockIdx.x;
  const int key =
      (take_digit(batch, sizes.key_blocks) * kMapWarps + warp_id()) * kWarpKeys + lane_id() * kLaneKeys;
  const int granule = take_digit(batch, sizes.token_granules), kv_head = take_digit(batch, sizes.heads);
  const int gqa_group = mask.head_stride == 0 ? 1 : params.query_heads / params.kv_heads;
  // A mask that all queries share gets a single row of granules, which ignores the window. That is safe: each
  // key that the mask keeps is either seen by some query, or lies before every window, where no step goes.
  const bool per_query = map.query_stride != 0, has_documents = per_query && map.ids;
  const int first_token = granule * kGranuleTokens,
            tokens = per_query ? lesser(params.queries - first_token, kGranuleTokens) : 1;
  const int64_t* ids = map.ids + int64_t{batch} * params.queries;

  uint32_t seen = 0, changed = 0;
  for (int head = kv_head * gqa_group; head < (kv_head + 1) * gqa_group && key < params.keys; ++head) {
#pragma unroll 4
    for (int token = first_token; token < first_token + tokens; ++token) {
      const int64_t position = token + params.keys - params.queries - key;
      const int count = lesser(params.keys - key, kLaneKeys);
      const auto below = [&](int64_t end) { return (1u << clamped<int64_t>(end, 0, count)) - 1; };
      uint32_t visible =
          below(per_query && params.window_right >= 0 ? position + params.window_right + 1 : count);
      if (per_query && params.window_left >= 0) visible &= ~below(position - params.window_left);
      if (visible == 0) continue;
      const KeyBits bits = read_keys<Bits>(
          mask, batch * mask.batch_stride + head * mask.head_stride + token * mask.query_stride + key, count);
      changed |= bits.changed & visible;
      for (int i = 0; has_documents && i < count; ++i)
        visible &= ~(uint32_t{ids[key + i] != ids[token]} << i);
      seen |= bits.kept & visible;
    }
  }

  const auto either = [](uint32_t a, uint32_t b) { return a | b; };
  const int place = lane_id() % kGranuleLanes;
  const uint32_t half = reduce_lanes<kGranuleLanes / 2>(seen << place % 4 * kLaneKeys, either);
  const uint64_t all = half | uint64_t{shuffle_xor<kGranuleLanes / 2>(half)} << 32;
  changed = reduce_lanes<kGranuleLanes>(changed, either);
  if (place != 0 || key >= params.keys) return;
  map.granules[batch * map.batch_stride + kv_head * map.head_stride + granule * map.query_stride +
               key / kGranuleKeys] = {all, changed == 0};
}

Status map_tiles(const AttentionParams& params, const Context& context, Grid& grid, TileMap& map) {
  map = {};
  if (params.queries == 0 || params.keys == 0) return {};
  map.token_granules = ceil_div(params.queries, kGranuleTokens);
  if (params.doc_ids.data) {
    const int64_t granules = int64_t{params.batch} * map.token_granules;
    map.ids = context.scratch.allocate<int64_t>(int64_t{params.batch} * params.queries);
    map.bounds = context.scratch.allocate<IdBounds>(granules);
    map.is_scattered = context.scratch.allocate<int>(params.batch);
    Range* documents = context.scratch.allocate<Range>(int64_t{params.batch} * params.queries);
    grid.documents = documents;
    const int blocks = lesser(ceil_div(params.queries, kDocumentThreads), kMaxDocumentBlocks);
    LANEWISE_TRY(launch<map_documents>(context, int64_t{params.batch} * blocks, kDocumentThreads,
                                       kDocumentThreads * sizeof(int64_t) + kLanes * sizeof(int), params, map,
                                       documents, blocks));
  }
  const AttentionMask& mask = params.mask;
  if (!mask.data) return {};
  const bool per_query = mask.query_stride != 0 && params.queries > 1;
  const int64_t batches = mask.batch_stride != 0 || (per_query && map.ids) ? params.batch : 1;
  const MapSizes sizes{mask.head_stride != 0 ? params.kv_heads : 1, per_query ? map.token_granules : 1,
                       ceil_div(params.keys, kMapWarps * kWarpKeys)};
  const int64_t row = ceil_div(params.keys, kGranuleKeys), head = sizes.token_granules * row;
  map.query_stride = per_query ? row : 0;
  map.head_stride = sizes.heads > 1 ? head : 0;
  map.batch_stride = batches > 1 ? sizes.heads * head : 0;
  map.granules = context.scratch.allocate<MaskGranule>(batches * sizes.heads * head);
  const auto run = mask.is_bool ? launch<map_mask<uint8_t>, AttentionParams, TileMap, MapSizes>
                   : mask.dtype == DType::kF32
                       ? launch<map_mask<uint32_t>, AttentionParams, TileMap, MapSizes>
                       : launch<map_mask<uint16_t>, AttentionParams, TileMap, MapSizes>;
  return run(context, batches * sizes.heads * sizes.token_granules * sizes.key_blocks, kMapWarps * kLanes, 0,
             params, map, sizes);
}

}  // namespace lanewise::attention
