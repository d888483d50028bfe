// Dropout on a tile's rows, for one block of keys at a time.

class TileDropout {
 public:
  TileDropout(const RowTile& tile, int lanes)
      : mask_(*tile.params, tile.sequence.batch, tile.kv_head), first_key_(tile.sequence.first_key) {
    const int first_row = tile.sequence.first_query * tile.gqa_group() + tile.first_row;
    for (int lane = 0; lane < lanes; ++lane) row_words_[lane] = mask_.row_word(first_row + lane);
  }

  void move_to(int first) {
    for (int key = 0; key < kKeyBlock; ++key) key_words_[key] = mask_.key_word(first_key_ + first + key);
  }

  // For one key of the block, and the vector of rows from `row`.
  LANEWISE_INLINE I32 keeps_rows(int key, int row) const {
    return mask_.keeps(load<U32>(row_words_ + row), key_words_[key]);
  }

  // For one row, and the vector of keys from `key`.
  LANEWISE_INLINE I32 keeps_keys(int key, int row) const {
    return mask_.keeps(load<U32>(key_words_ + key), row_words_[row]);
  }

 private:
  DropoutMask mask_;
  int first_key_;
  uint32_t row_words_[kMaxAttentionRows], key_words_[kKeyBlock];
};
