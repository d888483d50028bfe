// What the kernels of attention's backward pass share: their arguments, their reads and writes, and their
// order.
#pragma once

#include "attention/common/gpu/kv_access.cuh"
#include "attention/common/gpu/staging.cuh"

namespace lanewise::attention {

struct alignas(8) RowTerms {
  float lse;    // In base 2, less the row's shift. Infinite for a row with no key, whose P is then 0.
  float delta;  // dO . O

  // A row with a huge maximum keeps that apart, as its shift. The last bit of lse says whether it has one.
  // Few do, so most steps can tell from what they already hold that there is none to load.
  LANEWISE_DEVICE static bool has_shift(float lse) { return bit_cast<uint32_t>(lse) & 1; }
  LANEWISE_DEVICE static float marked(float lse, bool has_shift) {
    return bit_cast<float>((bit_cast<uint32_t>(lse) & ~1u) | has_shift);
  }
};

// Divides numbers below 2^31 exactly, with a multiply and a shift.
class Divisor {
 public:
  explicit Divisor(uint32_t divisor = 1) {
    while (uint64_t{1} << shift_ < divisor) ++shift_;
    multiplier_ = static_cast<uint32_t>(ceil_div(uint64_t{1} << (31 + shift_), divisor));
  }

  LANEWISE_DEVICE uint32_t quotient(uint32_t number) const {
    return __umulhi(2 * number, multiplier_) >> shift_;
  }

 private:
  uint32_t multiplier_, shift_ = 0;
};

// Q or dO, addressed by a row's index and token, which takes fewer multiplies than by its head. In bytes.
struct IndexedRows {
  uint8_t* data;
  int64_t per_batch, per_kv_head, per_index, per_token;

  IndexedRows(const HeadRows& tensor, int gqa_group)
      : data(static_cast<uint8_t*>(tensor.data)),
        per_batch(2 * tensor.batch_stride),
        per_kv_head(2 * tensor.head_stride * gqa_group),
        per_index(2 * tensor.head_stride),
        per_token(2 * tensor.token_stride - per_kv_head) {}
};

// grid.splits divides each key's rows among blocks, and applies to the passes that own keys.
struct BackwardProblem : Problem {
  HeadRows grad_out, grad_q, grad_k, grad_v;
  RowTerms* terms;  // [batch, kv_head, row's index]
  float* shifts;    // The same: SplitLse::max where that is large, or 0.
  Divisor by_group = Divisor(grid.gqa_group);
  IndexedRows indexed_q{params.q, grid.gqa_group}, indexed_grad_out{grad_out, grid.gqa_group};
  float* partials = nullptr;  // With splits: [batch, key, kv_head, dK or dV, split, head_size]
  bool follows_pass = false;  // The kernel before this one is another pass.

  LANEWISE_DEVICE int64_t first_row(int batch, int kv_head) const {
    return (int64_t{batch} * params.kv_heads + kv_head) * params.queries * grid.gqa_group;
  }

  template <class Work>
  LANEWISE_DEVICE const RowTerms* terms_of(const Work& work) const {
    return terms + first_row(work.batch, work.kv_head);
  }
};

using KeyWork = BlockWork<Side::kKeys>;

template <class Element = uint16_t, class Work>
LANEWISE_DEVICE Element* owned_row(const HeadRows& tensor, const Work& work, int tile_row) {
  const int index = work.own(tile_row);
  const Row row = Work::kOwnsRows ? work.row_at(index) : Row{index, work.kv_head};
  return address_of<Element>(tensor, work.batch, row.token, row.head);
}

// Copies steps of Q or dO. A row's address has a part that rises evenly with its index, and one for its
// token.
template <class Tile, int kThreads>
class RowStream {
  using Copy = gpu::TileCopy<Tile, kThreads>;

 public:
  LANEWISE_DEVICE void seek(const IndexedRows& rows, const KeyWork& work, int first) {
    const uint32_t batch = work.batch, kv_head = work.kv_head, index = first + gpu::opaque(Copy::row(0));
    next_ = rows.data + batch * rows.per_batch + kv_head * rows.per_kv_head + index * rows.per_index;
  }

  // Starts the step at `first`, which was sought or follows the last.
  LANEWISE_DEVICE void start(Tile tile, const IndexedRows& rows, const BackwardProblem& problem,
                             const KeyWork& work, int first) {
    int ahead = 0;
    gpu::start_row_copies(copy_, tile, problem.params.head_size, [&](int tile_row) {
      const uint32_t token = problem.by_group.quotient(first + tile_row);
      uint8_t* row = next_ + ahead * rows.per_index + token * rows.per_token;
      ahead += Copy::kRowStep;
      return RowPointer{reinterpret_cast<uint16_t*>(row), first + tile_row < work.others.end};
    });
    next_ = gpu::opaque(next_ + Tile::kRows * rows.per_index);
  }

  LANEWISE_DEVICE void finish(Tile tile) { copy_.finish(tile); }

 private:
  Copy copy_;
  uint8_t* next_;
};

// Thread t gets the terms of a step's row t, or zeros if it has none.
template <int kStreamed>
LANEWISE_DEVICE RowTerms load_step_terms(const RowTerms* terms, const KeyWork& work, int first) {
  return gpu::thread_id() < lesser(work.others.end - first, kStreamed) ? terms[first + gpu::thread_id()]
                                                                       : RowTerms{};
}

// Each lane loads the shift of one of a tile's 16 rows, and they shuffle, which takes the fewest registers.
// The scores keep their units, so the caller still multiplies them by the factor. lse_at(tile, i) is
// RowTerms::lse for a lane's value i.
template <class Work, int kTiles, class LseAt>
LANEWISE_DEVICE void subtract_shifts(gpu::Accumulator (&scores)[kTiles], const BackwardProblem& problem,
                                     const Work& work, int tile_row, int first_other, LseAt lse_at) {
  using namespace gpu;
  const float* shifts = problem.shifts + problem.first_row(opaque(work.batch), opaque(work.kv_head));
  const int lane = opaque(lane_id()) % 16;
  LANEWISE_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) {
    const float own = shifts[Work::kOwnsRows ? work.own(tile_row + lane)
                                             : lesser(first_other + 16 * tile + lane, work.others.end - 1)];
    LANEWISE_UNROLL
    for (int i = 0; i < Accumulator::kValues; ++i) {
      const float shift =
          shuffle(own, Work::kOwnsRows ? Accumulator::row(Accumulator::slot_of(i)) : Accumulator::column(i));
      const float score = scores[tile].values[i];
      // The bound stops an overflow, should a score round the other way than in the forward pass.
      const float shifted = lesser(rounded_product(score, problem.scale.factor) - shift, lse_at(tile, i));
      scores[tile].values[i] = shift == 0.0f ? score : shifted * problem.scale.per_factor;
    }
  }
}

// Writes the gradient of a warp's 16 rows or keys from `tile_row`: dV, or else dQ or dK. It overwrites the
// start of shared memory.
template <class T, class Work, int kTiles>
LANEWISE_DEVICE void write_gradient(const gpu::Accumulator (&sums)[kTiles], bool is_values,
                                    const BackwardProblem& problem, const Work& work, int tile_row,
                                    int first_channel = 0) {
  using namespace gpu;
  const AttentionParams& params = problem.params;
  const HeadRows& gradient = Work::kOwnsRows ? problem.grad_q : is_values ? problem.grad_v : problem.grad_k;
  float factors[Accumulator::kRowSlots];
  LANEWISE_UNROLL
  for (float& each : factors) each = is_values ? 1.0f : params.scale;
  store_through_staging<1>(
      warp_id() * kStagingBytes, sums, factors, work.owned - tile_row, params.head_size - first_channel,
      [&](int row, int channel, const F32x8& vector) {
        channel += first_channel;
        if (Work::kOwnsRows || !problem.partials)
          return store_channels<T>(owned_row<ElementOf<T>>(gradient, work, tile_row + row) + channel, vector);
        const int64_t key = int64_t{work.batch} * params.keys + work.first + tile_row + row;
        const int64_t number = (key * params.kv_heads + work.kv_head) * 2 + is_values;
        *reinterpret_cast<F32x8*>(problem.partials +
                                  (number * problem.grid.splits + work.split) * params.head_size + channel) =
            vector;
      });
}

// No pass reads what another writes, so only the first has a PDL wait at its start. Each later one then fills
// the SMs that the last blocks before it leave idle. Its last block waits at the end instead, so that when
// a pass has ended, so have those before it.
template <class Pass>
LANEWISE_DEVICE void run_pass(const BackwardProblem& problem) {
  if (!problem.follows_pass) gpu::pdl_wait();
  gpu::pdl_trigger();
  if (gpu::kVendor != gpu::Vendor::kNvidia || !problem.map.is_left_out(problem.params.batch, !Pass::kIsPlain))
    Pass(problem).run();
  if (problem.follows_pass && blockIdx.x == gridDim.x - 1) gpu::pdl_wait();
}

// Sets problem.follows_pass.
template <class Pass, auto kKernel>
Status launch_pass(BackwardProblem& problem, const gpu::Context& context) {
  const AttentionParams& params = problem.params;
  const int64_t owned = Pass::kOwnsRows ? int64_t{params.queries} * problem.grid.gqa_group : params.keys;
  if (owned == 0) return {};
  BackwardProblem own = problem;
  own.grid.tiles = count_tiles(params, owned, Pass::kOwned);
  if (Pass::kOwnsRows) own.grid.splits = 1;
  problem.follows_pass = true;
  const int64_t blocks = int64_t{params.tensor_batch()} * own.grid.tiles * own.grid.splits * params.kv_heads;
  return gpu::launch<kKernel>(context, blocks, Pass::kThreads, Pass::kSharedBytes, own);
}

Status launch_hopper_backward(BackwardProblem& problem, const gpu::Context& context);
Status launch_f32_backward(BackwardProblem& problem, const gpu::Context& context);
Status launch_plain_backward(BackwardProblem& problem, const gpu::Context& context);

}  // namespace lanewise::attention
