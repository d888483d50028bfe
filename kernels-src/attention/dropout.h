// Which scores dropout keeps. That depends on the seed and on the score's place alone, so every pass, tiling
// and backend finds the same mask, and none stores it. functional/dropout.py gives it as a tensor.
//
// Each row and each key hashes to an odd word, and a score's draw is the product of the two, modulo 2^32.
// That is multiply-shift hashing, and costs one multiply for each score. Philox would need to serve 16 scores
// at a time to match it, and no such group lies within a lane in every layout of a tile.
#pragma once

#include "attention/params.h"

namespace lanewise {

// The mask of one batch entry and KV head. Packed sequences share one entry.
class DropoutMask {
 public:
  LANEWISE_INLINE DropoutMask(const AttentionParams& params, uint32_t batch, uint32_t kv_head)
      : threshold_(params.dropout.threshold) {
    const uint32_t stream = batch * params.kv_heads + kv_head;
    row_salt_ = mixed(params.dropout.seed[0] + stream);
    key_salt_ = mixed(params.dropout.seed[1] + stream);
  }

  // A row is token * gqa_group plus its head's place in the GQA group. Tokens count from the tensor's start.
  LANEWISE_INLINE uint32_t row_word(uint32_t row) const { return mixed(row_salt_ + row) | 1; }
  LANEWISE_INLINE uint32_t key_word(uint32_t key) const { return mixed(key_salt_ + key) | 1; }

  // Takes a row's word and a key's, in either order. The first may be a vector.
  template <class Words>
  LANEWISE_INLINE auto keeps(const Words& words, uint32_t other) const {
    return words * other > threshold_;
  }

 private:
  // MurmurHash3's finalizer.
  LANEWISE_INLINE static uint32_t mixed(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
  }

  uint32_t threshold_, row_salt_, key_salt_;
};

}  // namespace lanewise
