// The CPU decoder of f32, bf16 and f16 weights. formats/steps_simd.h has the contract.

template <DType kDType>
struct DenseWeights : DenseRows<kDType> {
  static constexpr bool kStepsAreBf16 = kDType == DType::kBF16, kBlocksAreBf16 = kStepsAreBf16;
  static constexpr int kStepBytes = kStep * size_of(kDType);
  using Cursor = ByteCursor<kStepBytes>;

  LANEWISE_INLINE static void arrange(F32 (&x)[kStepVectors]) { deinterleave<kStepsAreBf16 ? 2 : 1>(x); }

  LANEWISE_INLINE Cursor cursor(int row, int at) const {
    return {this->data + row * this->stride + at * size_of(kDType)};
  }

  LANEWISE_INLINE auto take_step(Cursor& cursor, int rows_ahead) const {
    cursor.prefetch_step(rows_ahead * this->stride);
    const uint8_t* from = cursor.take();
    std::conditional_t<kStepsAreBf16, PairStep<>, FloatStep> step;
    if constexpr (kStepsAreBf16) {
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i) step.pairs[i] = load<U32>(from + i * sizeof(U32));
    } else {
      LANEWISE_UNROLL
      for (int i = 0; i < kStepVectors; ++i) step.values[i] = load_floats(kDType, from, i * kLanes);
    }
    step.scales[0] = splat(1.0f);
    return step;
  }
};
