// Normalizes a warp's tile of rows and writes it out, or leaves it for the merge.
#pragma once

#include "attention/lines.cuh"
#include "attention/slab.cuh"
#include "attention/softmax.cuh"

namespace lanewise::attention {

// What each split of the keys leaves behind. Rows are numbered as in the lse: by batch, head, then token.
struct Partials {
  float* outputs;  // [row, split, head_size], each normalized by its own sum.
  ExpSum* sums;    // [row, split], without the sink.
};

template <bool kIsPlain = false>
LANEWISE_DEVICE void write_lse(const AttentionParams& params, int64_t row, ExpSum total) {
  const float log_sum = gpu::fast_log2(total.sum);
  params.lse[row] = to_natural<kIsPlain>(total.max + log_sum);
  // If the two stores share their index, the plain kernel spills on Thor.
  if (params.split_lse) params.split_lse[kIsPlain ? gpu::unhoisted(row) : row] = {total.max, log_sum};
}

// With kKeyWarps above 1, the block's warps hold parts of the same rows, and are summed here.
template <class T, int kKeyWarps, bool kIsPlain = false, int kChannelTiles, class Softmax>
LANEWISE_DEVICE void write_rows(const Problem& problem, const RowWork& work, Partials partials, uint32_t slab,
                                int first_line, const Softmax& softmax,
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
    const int line = Accumulator::row(slot);
    const bool leads_row = Accumulator::column(0) == 0;
    const ExpSum own = softmax.total(slot);
    ExpSum total = own;
    if constexpr (kKeyWarps > 1) {
      if (leads_row) shared_at<ExpSum>(slab)[line] = own;
      sync_block();
      total = {};
      LANEWISE_UNROLL
      for (int warp = 0; warp < kKeyWarps; ++warp) total.add(shared_at<ExpSum>(warp * kSlabBytes)[line]);
    }
    const Row row = work.row_at(work.own(first_line + line));
    if (splits == 1) total.add_sink<kIsPlain>(params.sinks, row.head);
    shares[slot] = total.share_of(own.max) * params.value_scale;
    if (!leads_row || (kKeyWarps > 1 && slab != 0) || first_line + line >= work.lines) continue;
    if (splits > 1) {
      partials.sums[number_of(row) * splits + work.split] = total;
    } else if (params.lse) {
      write_lse<kIsPlain>(params, number_of(row), total);
    }
  }

  pass_through_slab<kKeyWarps>(
      slab, output, shares, work.lines - first_line, params.head_size - first_channel,
      [&](int line, int channel, const Values& sums) {
        const Row row = work.row_at(work.first + first_line + line);
        channel += first_channel;
        if (splits > 1) {
          *reinterpret_cast<Values*>(
              partials.outputs + (number_of(row) * splits + work.split) * params.head_size + channel) = sums;
        } else {
          store_narrowed<T>(address_of(params.out, work.batch, row.token, row.head) + channel, sums);
        }
      });
}

// Neither does anything for one split.
Partials allocate_partials(const AttentionParams& params, int splits, const gpu::Context& context);
Status merge_partials(const AttentionParams& params, Partials partials, int splits,
                      const gpu::Context& context);

Status launch_hopper_forward(const Problem& problem, const Plan& plan, Partials partials,
                             const gpu::Context& context);

}  // namespace lanewise::attention
