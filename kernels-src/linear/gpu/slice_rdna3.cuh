// A weight slice times up to 8 inputs, on dot2. A WMMA costs as much as four vector operations for each
// weight, however few inputs there are. dot2 costs half of one for each weight and input. A lane holds whole
// blocks, so it applies their scales to its f32 sums.
//
// In a format's SliceDecoder, arrange(x) puts eight inputs in the order of eight decoded weights.
// decode(vectors, scale, weights) writes the lane's 32 weights of a row, and returns their sum's factor.
#pragma once

#include "linear/gpu/slice.cuh"

namespace lanewise::gpu {

// What the products of all formats share.
template <class T, class Slice, class Order>
class SliceDots {
 public:
  // Four lanes need each vector. One loads and prepares it, and shares it through the warp's `staging`.
  template <class Address, class Meanwhile, class Prologue>
  LANEWISE_DEVICE void load_inputs(Address address, int count, int size_k, uint32_t staging,
                                   Meanwhile meanwhile, const Prologue& prologue) {
    meanwhile();
    const int k = lane_id() * kVectorElements;
    Vector16* staged = shared_at<Vector16>(staging);
    LANEWISE_UNROLL
    for (int input = 0; input < kSliceInputs; ++input) {
      if (input >= count) continue;
      const uint16_t* from = address(input);
      Vector16 own = k < size_k ? load_streaming(from + k) : Vector16{};
      if (prologue.is_on()) prologue(own, input);
      staged[lane_id()] = Order::arrange(own);
      sync_warp();
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i) inputs_[input][i] = staged[Slice::input_vector(i)];
      sync_warp();
    }
  }

 protected:
  // The dot product of an input with the lane's weights from 8 * kFirst to 8 * kEnd.
  template <int kFirst = 0, int kEnd = 4>
  LANEWISE_DEVICE float dot(const Vector16 (&weights)[4], int input) const {
    float sum = 0.0f;
    LANEWISE_UNROLL
    for (int i = 4 * kFirst; i < 4 * kEnd; ++i)
      sum = dot2<T>(weights[i / 4].word[i % 4], inputs_[input][i / 4].word[i % 4], sum);
    return sum;
  }

  // Writes sums[input * kSliceRows + row] for the lane's row r, from each lane's own(input).
  template <class Own>
  LANEWISE_DEVICE static void write_row(int r, float* sums, int count, Own own) {
    LANEWISE_UNROLL
    for (int input = 0; input < kSliceInputs; ++input) {
      if (input > 0 && input >= count) break;
      float sum = own(input);
      sum += shuffle_xor<1>(sum);
      sum += shuffle_xor<2>(sum);
      sum += shuffle_xor<4>(sum);
      if (Slice::vector(0) == 0) sums[input * kSliceRows + Slice::row(r)] = sum;
    }
  }

 private:
  Vector16 inputs_[kSliceInputs][4];
};

template <class T, class Format>
struct SliceProduct : SliceDots<T, WeightSlice<Format, 8>, typename Format::template SliceDecoder<T>> {
  using Slice = WeightSlice<Format, 8>;

  LANEWISE_DEVICE void multiply(const Slice& slice, float* sums, int count) const {
    LANEWISE_UNROLL
    for (int r = 0; r < Slice::kRows; ++r) {
      Vector16 weights[4];
      const float factor =
          Format::template SliceDecoder<T>::decode(slice.vectors[r], slice.scales[r], weights);
      this->write_row(r, sums, count, [&](int input) { return this->dot(weights, input) * factor; });
    }
  }
};

}  // namespace lanewise::gpu
