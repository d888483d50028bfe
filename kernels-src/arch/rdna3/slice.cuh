// A weight slice times up to 8 inputs, on dot2. A WMMA costs four lane-operations a weight however few inputs
// there are; dot2 costs half of one for each input. A lane holds whole blocks, and scales their sums in f32.
#pragma once

#include "arch/rdna3/mxfp4.cuh"
#include "arch/slice.cuh"
#include "quant/mxfp4.h"

namespace lanewise::gpu {

template <class T, bool kIsMxfp4>
class SliceProduct {
 public:
  using Slice = WeightSlice<kIsMxfp4, 8>;

  template <class Address, class Meanwhile>
  LANEWISE_DEVICE void load_inputs(Address address, int count, int depth, uint32_t, Meanwhile meanwhile) {
    meanwhile();
    LANEWISE_UNROLL
    for (int input = 0; input < kSliceInputs; ++input) {
      if (input >= count) continue;
      const uint16_t* from = address(input);
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int k = kPieceElements * (kIsMxfp4 ? Slice::piece(0) * 4 + i : Slice::piece(i));
        const Piece x = k < depth ? load_streaming(from + k) : Piece{};
        inputs_[input][i] = kIsMxfp4 ? evens_then_odds(x) : x;
      }
    }
  }

  LANEWISE_DEVICE void multiply(const Slice& slice, float* sums, int count) const {
    const MagnitudeTable<T> table(1.0f);
    LANEWISE_UNROLL
    for (int r = 0; r < Slice::kRows; ++r) {
      Piece weights[4];
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i) {
        if constexpr (kIsMxfp4) {
          table.decode(slice.pieces[r][0].word[i], weights[i].word);
          table.decode(slice.pieces[r][0].word[i] >> 4, weights[i].word + 2);
        } else {
          weights[i] = slice.pieces[r][i];
        }
      }
      const float factor = kIsMxfp4 ? mxfp4::scale_value(slice.scales[r]) : 1.0f;
      LANEWISE_UNROLL
      for (int input = 0; input < kSliceInputs; ++input) {
        if (input > 0 && input >= count) break;
        float sum = 0.0f;
        LANEWISE_UNROLL
        for (int i = 0; i < 16; ++i)
          sum = dot2(weights[i / 4].word[i % 4], inputs_[input][i / 4].word[i % 4], sum);
        sum *= factor;
        sum += shuffle_xor<1>(sum);
        sum += shuffle_xor<2>(sum);
        sum += shuffle_xor<4>(sum);
        if (Slice::piece(0) == 0) sums[input * kSliceRows + Slice::row(r)] = sum;
      }
    }
  }

 private:
  LANEWISE_DEVICE static Piece evens_then_odds(Piece x) {
    return {{pick_bytes(x.word[0], x.word[1], kLowHalves), pick_bytes(x.word[2], x.word[3], kLowHalves),
             pick_bytes(x.word[0], x.word[1], kHighHalves), pick_bytes(x.word[2], x.word[3], kHighHalves)}};
  }

  LANEWISE_DEVICE static float dot2(uint32_t a, uint32_t b, float sum) {
    if constexpr (kIsBF16<T>) {
      using Bits = Vector<short, 2>;
      return __builtin_amdgcn_fdot2_f32_bf16(bit_cast<Bits>(a), bit_cast<Bits>(b), sum, false);
    } else {
      using Halves = Vector<_Float16, 2>;
      return __builtin_amdgcn_fdot2(bit_cast<Halves>(a), bit_cast<Halves>(b), sum, false);
    }
  }

  Piece inputs_[kSliceInputs][4];
};

}  // namespace lanewise::gpu
