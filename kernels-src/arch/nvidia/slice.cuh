// A weight slice times up to 8 inputs, on mma.sync. The weights are the 16-row operand just as they were
// loaded; the inputs take on their order of K.
#pragma once

#include "arch/nvidia/mxfp4.cuh"
#include "arch/scale_bands.cuh"
#include "arch/slice.cuh"

namespace lanewise::gpu {

template <class T, bool kIsMxfp4>
class SliceProduct {
 public:
  using Slice = WeightSlice<kIsMxfp4, 4>;

  // address(i) is the slice's start in input i, of which `depth` elements exist. The inputs pass through
  // the warp's 4 KiB at `staging`, because loading them straight into place wastes most of each sector.
  template <class Address, class Meanwhile>
  LANEWISE_DEVICE void load_inputs(Address address, int count, int depth, uint32_t staging,
                                   Meanwhile meanwhile) {
    const auto offset = [&](uint32_t input, uint32_t piece) {
      return staging + (input * kLanes + (piece ^ (piece / 8 % 2) ^ (input % 2 * 6))) * kPieceBytes;
    };
    LANEWISE_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      const int k = lane_id() * kPieceElements;
      copy_piece_async(offset(i, lane_id()), address(i) + (k < depth ? k : 0), k < depth);
    }
    commit_copies();
    meanwhile();
    wait_for_copies<0>();
    sync_warp();
    const int input = lesser(lane_id() / 4, count - 1);
    LANEWISE_UNROLL
    for (int i = 0; i < kInputPieces; ++i) {
      const Piece x =
          *shared_at<Piece>(offset(input, kIsMxfp4 ? Slice::piece(i / 4) * 4 + i % 4 : Slice::piece(i)));
      inputs_[i] = kIsMxfp4 ? pair_four_apart(x) : x;
    }
    sync_warp();
  }

  // Writes sums[input * kSliceRows + row].
  LANEWISE_DEVICE void multiply(const Slice& slice, float* sums, int count) const {
    float totals[4] = {};
    if constexpr (!kIsMxfp4) {
      accumulate(totals, [&](int row, int i) { return slice.pieces[row][i]; });
    } else if (kIsBF16<T> && !any_lane(largest_scale(slice) > kMaxFoldedScale)) {
      accumulate(totals, [&](int row, int i) {
        const uint32_t scale = slice.scales[2 * row + i / 4];
        return scale_pairs<T>(spread_codes<T>(slice.pieces[row][i / 4].word[i % 4]),
                              fold_scales(scale, scale));
      });
    } else {
      const auto rescale = [&](float factor) {
        LANEWISE_UNROLL
        for (float& total : totals) total *= factor;
      };
      ScaleBands<T>::for_each(slice.scales, rescale, [&](const float (&factors)[4]) {
        accumulate(totals, [&](int row, int i) {
          const float factor = factors[2 * row + i / 4];
          // Lifted out of the loop over bands, the spread codes would spill.
          return decode_codes<T>(unhoisted(slice.pieces[row][i / 4].word[i % 4]), pack<T>(factor, factor));
        });
      });
      rescale(ScaleBands<T>::kUnit);
    }
    LANEWISE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int input = Accumulator::column(i);
      if (input < count)
        *reinterpret_cast<float2*>(sums + input * kSliceRows + Slice::row(0)) = {totals[i], totals[i + 2]};
    }
  }

 private:
  static constexpr int kInputPieces = 8;

  LANEWISE_DEVICE static uint32_t largest_scale(const Slice& slice) {
    return greater(greater(slice.scales[0], slice.scales[1]), greater(slice.scales[2], slice.scales[3]));
  }

  // weights(row, i) gives the eight weights that meet input piece i.
  template <class WeightsOf>
  LANEWISE_DEVICE void accumulate(float (&totals)[4], WeightsOf weights) const {
    LANEWISE_UNROLL
    for (int i = 0; i < kInputPieces; ++i) {
      const Piece top = weights(0, i), bottom = weights(1, i);
      LANEWISE_UNROLL
      for (int j = 0; j < 4; j += 2) {
        const Lhs lhs{{top.word[j], bottom.word[j], top.word[j + 1], bottom.word[j + 1]}};
        mma_16x8<T>(totals, lhs, inputs_[i].word[j], inputs_[i].word[j + 1]);
      }
    }
  }

  Piece inputs_[kInputPieces];  // Of input g.
};

}  // namespace lanewise::gpu
