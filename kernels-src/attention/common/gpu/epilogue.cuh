// The forward epilogue: normalizes a warp's 16 rows, and writes them to the output or for the split-KV merge.
#pragma once

#include "attention/common/gpu/kv_access.cuh"
#include "attention/common/gpu/softmax.cuh"
#include "attention/common/gpu/staging.cuh"

namespace lanewise::attention {

// Each split's partial result. Rows are numbered as in the lse: by batch, head, then token.
struct Partials {
  float* outputs;  // [row, split, head_size], each normalized by its own sum.
  ExpSum* sums;    // [row, split], without the sink.
};

template <bool kIsPlain = false>
LANEWISE_DEVICE void write_lse(const AttentionParams& params, int64_t row, ExpSum total) {
  const float log_sum = gpu::fast_log2(total.sum);
  params.lse[row] = to_natural<kIsPlain>(total.max + log_sum);
  // If the two stores share their index, the plain kernel spills on Thor.
  if (params.split_lse) params.split_lse[kIsPlain ? gpu::opaque(row) : row] = {total.max, log_sum};
}

template <class Kv>
LANEWISE_DEVICE void store_output(const AttentionParams& params, ElementOf<Kv>* to, const gpu::F32x8& sums) {
  using namespace gpu;
  if constexpr (kIsE4M3<Kv>) {
    params.dtype == DType::kBF16 ? store_narrowed<BF16>(to, sums) : store_narrowed<F16>(to, sums);
  } else {
    store_channels<Kv>(to, sums);
  }
}

// With kKeyWarps above 1, the block's warps hold parts of the same rows, and are summed here. Kv is the
// values' format.
template <class Kv, int kKeyWarps, bool kIsPlain = false, int kChannelTiles, class Softmax>
LANEWISE_DEVICE void write_rows(const Problem& problem, const RowWork& work, Partials partials,
                                uint32_t staging, int first_tile_row, const Softmax& softmax,
                                const gpu::Accumulator (&output)[kChannelTiles], int first_channel = 0) {
  using namespace gpu;
  const AttentionParams& params = problem.params;
  const int splits = problem.grid.splits;
  const auto number_of = [&](Row row) {
    return (int64_t{work.batch} * params.query_heads + row.head) * params.queries + row.token;
  };

  float shares[Accumulator::kRowSlots];
  LANEWISE_UNROLL
  for (int slot = 0; slot < Accumulator::kRowSlots; ++slot) {
    const int tile_row = Accumulator::row(slot);
    const bool leads_row = Accumulator::column(0) == 0;
    const ExpSum own = softmax.total(slot);
    ExpSum total = own;
    if constexpr (kKeyWarps > 1) {
      if (leads_row) shared_at<ExpSum>(staging)[tile_row] = own;
      sync_block();
      total = {};
      LANEWISE_UNROLL
      for (int warp = 0; warp < kKeyWarps; ++warp)
        total.add(shared_at<ExpSum>(warp * kStagingBytes)[tile_row]);
    }
    const Row row = work.row_at(work.own(first_tile_row + tile_row));
    if (splits == 1) total.add_sink<kIsPlain>(params.sinks, row.head);
    shares[slot] = total.share_of(own.max) * params.value_scale;
    if constexpr (kIsE4M3<Kv>)
      shares[slot] *= params.v_descale.at(work.batch, work.kv_head) / e4m3::kDecodedShare;
    if (!leads_row || (kKeyWarps > 1 && staging != 0) || first_tile_row + tile_row >= work.owned) continue;
    if (splits > 1) {
      partials.sums[number_of(row) * splits + work.split] = total;
    } else if (params.lse) {
      write_lse<kIsPlain>(params, number_of(row), total);
    }
  }

  store_through_staging<kKeyWarps, Kv>(
      staging, output, shares, work.owned - first_tile_row, params.head_size - first_channel,
      [&](int tile_row, int channel, const F32x8& sums) {
        const Row row = work.row_at(work.first + first_tile_row + tile_row);
        channel += first_channel;
        if (splits > 1) {
          *reinterpret_cast<F32x8*>(
              partials.outputs + (number_of(row) * splits + work.split) * params.head_size + channel) = sums;
        } else {
          store_output<Kv>(
              params, address_of<ElementOf<Kv>>(params.out, work.batch, row.token, row.head) + channel, sums);
        }
      });
}

// With one split, both do nothing.
Partials allocate_partials(const AttentionParams& params, int splits, const gpu::Context& context);
Status merge_partials(const AttentionParams& params, Partials partials, int splits,
                      const gpu::Context& context);

}  // namespace lanewise::attention
