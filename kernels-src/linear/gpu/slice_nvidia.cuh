// A weight slice times up to 8 inputs, on mma.sync. The weights become the A fragment just as they were
// loaded, and the inputs are permuted along K to match.
//
// In a format's SliceDecoder, arrange(x) puts eight inputs in the order of eight decoded weights.
// decode(slice, rescale, use) calls use(weights) once or more, where weights(row, i) is the i-th eight of the
// lane's first or second row. It calls rescale(factor) whenever the sums so far must be multiplied.
#pragma once

#include "linear/gpu/slice.cuh"

namespace lanewise::gpu {

// Writes sums[input * kSliceRows + row], from a lane's totals for its two rows and two inputs.
LANEWISE_DEVICE void write_totals(const float (&totals)[4], float* sums, int count) {
  LANEWISE_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int input = Accumulator::column(i);
    if (input < count)
      *reinterpret_cast<float2*>(sums + input * kSliceRows + lane_id() / 4 * 2) = {totals[i], totals[i + 2]};
  }
}

// A slice's inputs as B fragments, for weights that decode eight at a time in Order.
template <class T, class Slice, class Order>
class InputFragments {
 public:
  // address(i) is where the slice's K starts in input i, and `size_k` elements exist from there. The inputs
  // pass through the warp's 4 KiB of shared memory at `staging`, because loading them straight into fragments
  // would waste most of each 32-byte sector. meanwhile() runs while they are in flight.
  template <class Address, class Meanwhile, class Prologue>
  LANEWISE_DEVICE void load_inputs(Address address, int count, int size_k, uint32_t staging,
                                   Meanwhile meanwhile, const Prologue& prologue) {
    const auto offset = [&](uint32_t input, uint32_t vector) {
      return staging + (input * kLanes + (vector ^ (vector / 8 % 2) ^ (input % 2 * 6))) * kVectorBytes;
    };
    LANEWISE_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      const int k = lane_id() * kVectorElements;
      copy_async(offset(i, lane_id()), address(i) + (k < size_k ? k : 0), k < size_k);
    }
    commit_copies();
    // Without `opaque`, the eight offsets below stay in registers from one pass to the next, and spill.
    const int input = opaque(lesser(lane_id() / 4, count - 1));
    meanwhile();
    wait_for_copies<0>();
#pragma unroll 2
    for (int i = 0; prologue.is_on() && i < count; ++i)
      prologue(*shared_at<Vector16>(offset(i, lane_id())), i);
    sync_warp();
    LANEWISE_UNROLL
    for (int i = 0; i < kInputVectors; ++i)
      inputs_[i] = Order::arrange(*shared_at<Vector16>(offset(input, Slice::input_vector(i))));
    sync_warp();
  }

 protected:
  template <class WeightsOf>
  LANEWISE_DEVICE void accumulate(float (&totals)[4], int first, int end, WeightsOf weights) const {
    LANEWISE_UNROLL
    for (int i = first; i < end; ++i) {
      const Vector16 top = weights(0, i), bottom = weights(1, i);
      LANEWISE_UNROLL
      for (int j = 0; j < 4; j += 2) {
        const FragmentA lhs{{top.word[j], bottom.word[j], top.word[j + 1], bottom.word[j + 1]}};
        mma_16x8<T>(totals, lhs, inputs_[i].word[j], inputs_[i].word[j + 1]);
      }
    }
  }

  static constexpr int kInputVectors = 8;

  Vector16 inputs_[kInputVectors];  // Of input lane / 4.
};

template <class T, class Format>
struct SliceProduct : InputFragments<T, WeightSlice<Format, 4>, typename Format::template SliceDecoder<T>> {
  using Slice = WeightSlice<Format, 4>;
  using Decoder = typename Format::template SliceDecoder<T>;

  LANEWISE_DEVICE void multiply(const Slice& slice, float* sums, int count) const {
    float totals[4] = {};
    const auto rescale = [&](float factor) {
      LANEWISE_UNROLL
      for (float& total : totals) total *= factor;
    };
    Decoder::decode(slice, rescale, [&](auto weights) { this->accumulate(totals, 0, 8, weights); });
    write_totals(totals, sums, count);
  }
};

}  // namespace lanewise::gpu
