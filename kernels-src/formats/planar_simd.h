// The CPU decoder of the planar formats. formats/steps_simd.h has the contract.

struct PlanarWeights {
  static constexpr bool kStepsAreBf16 = false, kBlocksAreBf16 = false;

  struct Cursor {
    int row, at;
  };

  const uint8_t* codes;
  int64_t stride;
  const uint8_t* scales;
  int64_t scale_stride;
  planar::Layout layout;

  __attribute__((noinline)) Block block(int row, int at) const {
    float values[planar::kUnitWeights];
    planar::with_format(layout.format, [&](auto format) {
      planar::read_weights<decltype(format)>(layout, codes + row * stride, scales + row * scale_stride,
                                             at / planar::kUnitWeights, values);
    });
    return load<Block>(values);
  }

  LANEWISE_INLINE void enqueue(int, int, int, PrefetchQueue&) const {}
  LANEWISE_INLINE static void arrange(F32 (&)[kStepVectors]) {}
  LANEWISE_INLINE Cursor cursor(int row, int at) const { return {row, at}; }

  LANEWISE_INLINE FloatStep take_step(Cursor& cursor, int count, int) const {
    FloatStep step{{}, splat(1.0f)};
    for (int done = 0; done < count; done += planar::kUnitWeights, cursor.at += planar::kUnitWeights) {
      const Block values = block(cursor.row, cursor.at);
      std::memcpy(step.values + done / kLanes, &values, sizeof values);
    }
    return step;
  }
};
