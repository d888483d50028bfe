// Takes the state through a sequence's chunks: see chunks.cuh.
//
// Everything is transposed, so that each product is the A operand of the next. A warp keeps 16 of the state's
// columns in accumulators from the first chunk to the last. Warps share their inputs, but exchange nothing.
#include "delta_rule/gpu/chunks.cuh"

namespace lanewise {
namespace delta_rule {

constexpr int kScanWarps = 4, kScanThreads = kScanWarps * kLanes, kScanColumns = 16 * kScanWarps;
constexpr int kStateTiles = kChunkedKeySize / 16, kTokenTiles = kChunk / 16;
// A chunk takes less time than a trip to memory, so copies run two chunks ahead. RDNA3's wait in registers.
constexpr int kStages = kCopiesHoldRegisters ? 1 : 3, kChunksAhead = greater(kStages - 1, 1);

using KeyTile = TwoWayTile<kChunk, kChunkedKeySize>;
using ValueTile = KMajorTile<kChunk, kScanColumns>;
using RecordTile = KMajorTile<2 * kScanThreads, kVectorElements>;  // One vector to a row, so not swizzled.

static_assert(sizeof(ChunkRecord) <= RecordTile::kBytes);

struct Stage {
  static constexpr uint32_t kBytes =
      KeyTile::kBytes + HeadTile::kBytes + ValueTile::kBytes + RecordTile::kBytes;

  KeyTile keys;
  HeadTile queries;
  ValueTile values;  // Each warp replaces its columns with its output.
  RecordTile record;

  LANEWISE_DEVICE explicit Stage(int stage)
      : keys{{stage * kBytes}},
        queries{{keys.base + KeyTile::kBytes}},
        values{{queries.base + HeadTile::kBytes}},
        record{{values.base + ValueTile::kBytes}} {}

  LANEWISE_DEVICE const Factors& factors() const { return shared_at<ChunkRecord>(record.base)->factors; }

  // The element of `values` that matches value i of the warp's accumulator for a tile of tokens.
  LANEWISE_DEVICE uint16_t& value(int tile, int i) const {
    const int column = 16 * warp_id() + Accumulator::row(0);
    const uint32_t own = ValueTile::place(Accumulator::column(0), column / 8) + column % 8 * 2;
    const uint32_t step = ValueTile::place(16 * tile + Accumulator::column_step(i), Accumulator::slot_of(i));
    return *shared_at<uint16_t>(values.offset(own, step));
  }
};

// Copies a sequence's chunks, one after another.
class ChunkLoader {
 public:
  LANEWISE_DEVICE ChunkLoader(const DeltaRuleParams& params, const ChunkRecord* records, TokenSpan span,
                              int head, int first_column)
      : params_(params),
        q_(head_at(params.q, span.batch, span.begin, head / params.group)),
        k_(head_at(params.k, span.batch, span.begin, head / params.group)),
        v_(head_at(params.v, span.batch, span.begin, head) + first_column),
        record_(records + head),
        tokens_left_(span.end - span.begin),
        columns_(params.value_size - first_column) {}

  LANEWISE_DEVICE void start_next(Stage stage) {
    if (tokens_left_ > 0) {
      start_chunk_copy(keys_, stage.keys, k_, params_.k.token_stride, tokens_left_, params_.key_size);
      start_chunk_copy(queries_, stage.queries, q_, params_.q.token_stride, tokens_left_, params_.key_size);
      start_chunk_copy(values_, stage.values, v_, params_.v.token_stride, tokens_left_, columns_);
      start_chunk_copy(records_, stage.record, reinterpret_cast<const uint16_t*>(record_), kVectorElements,
                       sizeof(ChunkRecord) / kVectorBytes, kVectorElements);
    }
    commit_copies();
    q_ += kChunk * params_.q.token_stride;
    k_ += kChunk * params_.k.token_stride;
    v_ += kChunk * params_.v.token_stride;
    record_ += params_.value_heads;
    tokens_left_ -= kChunk;
  }

  // Completes the oldest chunk. After this no warp still reads the one before it.
  LANEWISE_DEVICE void wait_for(Stage stage) {
    if constexpr (kStages == 1) sync_block();
    keys_.finish(stage.keys);
    queries_.finish(stage.queries);
    values_.finish(stage.values);
    records_.finish(stage.record);
    wait_for_copies<kChunksAhead - 1>();
    sync_block();
  }

 private:
  const DeltaRuleParams& params_;
  const uint16_t *q_, *k_, *v_;
  const ChunkRecord* record_;
  int tokens_left_;
  const int columns_;
  TileCopy<KeyTile, kScanThreads> keys_;
  TileCopy<HeadTile, kScanThreads> queries_;
  TileCopy<ValueTile, kScanThreads> values_;
  TileCopy<RecordTile, kScanThreads> records_;
};

using TokenTiles = Accumulator[kTokenTiles];

LANEWISE_DEVICE void scale_tokens(TokenTiles& tiles, const float (&factors)[kChunk]) {
  LANEWISE_UNROLL
  for (int n = 0; n < kTokenTiles; ++n) {
    LANEWISE_UNROLL
    for (int i = 0; i < Accumulator::kValues; ++i)
      tiles[n].values[i] *= factors[16 * n + Accumulator::column(i)];
  }
}

// sums += triangle x terms, over the tokens.
template <class T>
LANEWISE_DEVICE void add_triangle_times(TokenTiles& sums, Stage stage, Triangle triangle,
                                        const TokenTiles& terms) {
  const Triangles triangles{{stage.record.base}};
  LANEWISE_UNROLL
  for (int k = 0; k < kTokenTiles; ++k) {
    const FragmentA rounded = to_fragment_a<T>(terms[k]);
    LANEWISE_UNROLL
    for (int n = k; n < kTokenTiles; ++n)
      multiply_add<T>(sums[n], rounded, triangles.load<FragmentB>(fragment_row(triangle, n, k), 0));
  }
  limit_lookahead();
}

// Leaves the chunk's output in place of its values.
template <class T>
LANEWISE_DEVICE void advance_chunk(Accumulator (&state)[kStateTiles], Stage stage) {
  const Factors& factors = stage.factors();
  TokenTiles errors = {}, out = {}, updates = {};
  LANEWISE_UNROLL
  for (int k = 0; k < kStateTiles; ++k) {
    const FragmentA rounded = to_fragment_a<T>(state[k]);
    LANEWISE_UNROLL
    for (int n = 0; n < kTokenTiles; ++n) {
      multiply_add<T>(errors[n], rounded, HeadTile{{stage.keys.base}}.load<FragmentB>(16 * n, 16 * k));
      multiply_add<T>(out[n], rounded, stage.queries.load<FragmentB>(16 * n, 16 * k));
    }
    limit_lookahead();
  }
  scale_tokens(errors, factors.predict);
  LANEWISE_UNROLL
  for (int n = 0; n < kTokenTiles; ++n) {
    LANEWISE_UNROLL
    for (int i = 0; i < Accumulator::kValues; ++i)
      errors[n].values[i] = unpack<T>(stage.value(n, i)).x - errors[n].values[i];
  }
  add_triangle_times<T>(updates, stage, kSolve, errors);
  scale_tokens(out, factors.recall);
  add_triangle_times<T>(out, stage, kScores, updates);

  scale_tokens(updates, factors.write);
  const FragmentA written[kTokenTiles] = {to_fragment_a<T>(updates[0]), to_fragment_a<T>(updates[1])};
  const float decay = factors.decay[kChunk - 1];
  LANEWISE_UNROLL
  for (int n = 0; n < kStateTiles; ++n) {
    LANEWISE_UNROLL
    for (int i = 0; i < Accumulator::kValues; ++i) state[n].values[i] *= decay;
    LANEWISE_UNROLL
    for (int k = 0; k < kTokenTiles; ++k)
      multiply_add<T>(state[n], written[k], stage.keys.columns().load<FragmentB>(16 * n, 16 * k));
    limit_lookahead();
  }

  LANEWISE_UNROLL
  for (int n = 0; n < kTokenTiles; ++n) {
    LANEWISE_UNROLL
    for (int i = 0; i < Accumulator::kValues; i += 2) {
      const uint32_t pair = pack<T>(out[n].values[i], out[n].values[i + 1]);
      stage.value(n, i) = static_cast<uint16_t>(pair);
      stage.value(n, i + 1) = pair >> 16;
    }
  }
}

// Calls visit(tile, i, offset in the head's state) for each of the lane's values that the state has.
template <class Visit>
LANEWISE_DEVICE void for_each_state_value(const DeltaShape& shape, int warp_column, Visit visit) {
  LANEWISE_UNROLL
  for (int tile = 0; tile < kStateTiles; ++tile) {
    LANEWISE_UNROLL
    for (int i = 0; i < Accumulator::kValues; ++i) {
      const int row = 16 * tile + Accumulator::column(i);
      const int column = opaque(warp_column) + Accumulator::row(Accumulator::slot_of(i));
      if (row < shape.key_size && column < shape.value_size) visit(tile, i, row * shape.value_size + column);
    }
  }
}

template <class T>
__global__ void LANEWISE_BLOCKS_OF(kScanThreads, 3) scan(DeltaRuleParams params, ChunkRecords records) {
  uint32_t block = blockIdx.x;
  const int first_column = take_digit(block, ceil_div(params.value_size, kScanColumns)) * kScanColumns;
  const int head = take_digit(block, params.value_heads), sequence = block;
  const int warp_column = first_column + 16 * warp_id();
  pdl_wait_and_trigger();

  const TokenSpan span = params.span(sequence);
  ChunkLoader loader(params,
                     records.data + int64_t{records.first_slot(params, sequence)} * params.value_heads, span,
                     head, first_column);
  LANEWISE_NO_UNROLL
  for (int stage = 0; stage < kChunksAhead; ++stage) loader.start_next(Stage(stage));
  Accumulator state[kStateTiles] = {};
  if (params.initial_state) {
    const float* initial = params.initial_state + params.state_start(sequence, head);
    for_each_state_value(params, warp_column,
                         [&](int tile, int i, int at) { state[tile].values[i] = initial[at]; });
  }

  // Two lanes store each token's 16 columns.
  const int own_token = lane_id() / 2, own_vector = 2 * warp_id() + lane_id() % 2;
  const int own_column = first_column + own_vector * kVectorElements;
  uint16_t* out = static_cast<uint16_t*>(params.out) +
                  params.head_index(span.batch, span.begin + own_token, head) * params.value_size +
                  own_column;
  LANEWISE_NO_UNROLL
  for (int left = span.end - span.begin, current = 0; left > 0; left -= kChunk) {
    const Stage stage(current);
    loader.wait_for(stage);
    loader.start_next(Stage((current ? current : kStages) - 1));
    current = current + 1 < kStages ? current + 1 : 0;
    if (warp_column >= params.value_size) continue;
    advance_chunk<T>(state, stage);
    sync_warp();
    LANEWISE_UNROLL
    for (int n = 0; n < kTokenTiles; ++n) {
      const uint32_t at =
          stage.values.offset(ValueTile::place(own_token, own_vector), ValueTile::place(16 * n, 0));
      if (16 * n + own_token < left && own_column < params.value_size)
        store_global(out, *shared_at<Vector16>(at));
      out += 16 * params.value_heads * params.value_size;
    }
  }

  if (params.final_state) {
    float* last = params.final_state + params.state_start(sequence, head);
    for_each_state_value(params, warp_column,
                         [&](int tile, int i, int at) { last[at] = state[tile].values[i]; });
  }
  zero_stray_tokens<kScanColumns>(params, sequence, head, first_column);
}

Status launch_chunked(const DeltaRuleParams& params, const Context& context) {
  const int batch_chunks = ceil_div(params.tokens, kChunk);
  const int64_t sequences = params.sequences;
  const int64_t slots = params.offsets.data ? params.tokens / kChunk + sequences : sequences * batch_chunks;
  ChunkRecords records{context.scratch.allocate<ChunkRecord>(slots * params.value_heads), batch_chunks, {}};
  DeltaRuleParams scanned = params;
  if (params.dtype == DType::kF16 && params.normalizes) {
    const int64_t token_size = params.key_heads * params.key_size, entry_size = params.tokens * token_size;
    const uint16_t* keys =
        context.scratch.allocate<uint16_t>((params.offsets.data ? 1 : sequences) * entry_size);
    scanned.k = records.unit_keys = {keys, entry_size, token_size, params.key_size};
  }
  LANEWISE_TRY(prepare_chunks(params, records, slots, context));
  const int64_t blocks = sequences * params.value_heads * ceil_div(params.value_size, kScanColumns);
  return with_element_type(params.dtype, [&](auto type) {
    return launch<scan<decltype(type)>>(context, blocks, kScanThreads, kStages * Stage::kBytes, scanned,
                                        records);
  });
}

}  // namespace delta_rule
}  // namespace lanewise
