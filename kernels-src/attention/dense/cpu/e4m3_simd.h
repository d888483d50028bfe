// Keys or values in e4m3, as a Source like ListedRows. It gives kE4m3InF16 of each value.

struct ListedE4m3Rows {
  const void* const* pointers;
  int length;

  LANEWISE_INLINE Block block(int row, int at) const {
    const int8_t* codes = static_cast<const int8_t*>(pointers[row]) + at;
    if (__builtin_expect(at + kBlockValues <= length, 1)) return decoded(codes);
    int8_t padded[kBlockValues];
    copy_padded(codes, length - at, padded, kBlockValues);
    return decoded(padded);
  }

  LANEWISE_INLINE void prefetch_block(int row, int at) const {
    prefetch(address_of(pointers[row], at), kBlockValues);
  }

  LANEWISE_INLINE void enqueue(int row, int at, int count, PrefetchQueue& queue) const {
    queue.add(address_of(pointers[row], at), count);
  }

 private:
  LANEWISE_INLINE static Block decoded(const int8_t* codes) {
    uint16_t halves[kBlockValues];
    for (int i = 0; i < kBlockValues; ++i) {
      const uint16_t bits = codes[i] * 128 & 0xBF80;
      halves[i] = bits | ((bits + 0x80) & 0x4000);  // Only a NaN carries into the exponent's top bit.
    }
    return load_block(DType::kF16, halves, 0, kBlockValues);
  }
};
