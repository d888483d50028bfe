// MXFP4 to and from floats. Compiled once for each instruction set.

inline void quantize_blocks(const Mxfp4Params params, int64_t begin, int64_t end) {
  for (int64_t block = begin; block < end; ++block) {
    float values[mxfp4::kBlockSize];
    I32 largest{};
    for (int i = 0; i < mxfp4::kBlockSize; i += kLanes) {
      const F32 vector = load_floats(params.dtype, params.values, block * mxfp4::kBlockSize + i);
      largest = larger(largest, I32(magnitude_of(vector)));
      store(values + i, vector);
    }
    const uint32_t scale = mxfp4::scale_for(largest_lane(largest));
    params.scales[block] = static_cast<uint8_t>(scale);

    // Plain loops, which the compiler vectorizes, keep the rounding rule in one place.
    uint32_t codes[mxfp4::kBlockSize] = {};
    if (scale != mxfp4::kNanScale) {
      for (int i = 0; i < mxfp4::kBlockSize; ++i) codes[i] = mxfp4::code_for(values[i], scale);
    }
    uint8_t* bytes = params.codes + block * mxfp4::kBlockBytes;
    for (int j = 0; j < mxfp4::kBlockBytes; ++j)
      bytes[j] = static_cast<uint8_t>(codes[2 * j] | codes[2 * j + 1] << 4);
  }
}

inline void dequantize_blocks(const Mxfp4Params params, int64_t begin, int64_t end) {
  for (int64_t block = begin; block < end; ++block) {
    const float scale = mxfp4::scale_value(params.scales[block]);
    for (int i = 0; i < mxfp4::kBlockSize; i += kLanes) {
      const int64_t at = block * mxfp4::kBlockSize + i;
      store_floats(params.dtype, params.values, at,
                   load_nibbles(kMxfp4Values, params.codes + at / 2) * scale);
    }
  }
}
