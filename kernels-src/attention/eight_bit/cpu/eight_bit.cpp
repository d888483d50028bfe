// Eight-bit attention on the CPU: ordinary attention, on decoded or rounded copies.
#include <algorithm>
#include <array>

#include "arch/cpu/tasks.h"
#include "attention/common/cpu/tiles.h"
#include "attention/eight_bit/params.h"

namespace lanewise {
namespace {

enum class Rounding { kNone, kInt8Rows, kInt8Blocks, kE4m3Channels };

// A key less the mean key can be twice the largest f16, so a copy holds half of it.
float copied_share(Rounding rounding) { return rounding == Rounding::kInt8Blocks ? 0.5f : 1.0f; }

// Decodes or rounds one head of one sequence into its copy.
class HeadCopy {
 public:
  HeadCopy(const EightBitParams& params, cpu::Isa isa, const HeadRows& from, int64_t batch, int64_t head)
      : params_(params),
        isa_(isa),
        from_(from),
        batch_(batch),
        head_(head),
        size_(params.attention.head_size) {}

  void write(const HeadRows& to, int tokens, Rounding rounding) {
    if (rounding == Rounding::kInt8Blocks) find_means(tokens);
    if (rounding == Rounding::kE4m3Channels) find_scales(tokens);
    const int block = rounding == Rounding::kInt8Blocks ? kInt8BlockKeys : 1;
    const DType dtype = params_.attention.dtype;
    for (int first = 0; first < tokens; first += block) {
      const int count = lesser(block, tokens - first);
      for (int i = 0; i < count; ++i) read(first + i, rows_ + i * size_);
      if (rounding == Rounding::kE4m3Channels) {
        for (int c = 0; c < size_; ++c) rows_[c] = round_to_e4m3(rows_[c] * (1.0f / scales_[c])) * scales_[c];
      } else if (rounding != Rounding::kNone) {
        round_to_int8(count, copied_share(rounding));
      }
      for (int i = 0; i < count; ++i)
        cpu::narrow_row(isa_, rows_ + i * size_, size_, dtype,
                        cpu::address_in(to, dtype, batch_, first + i, head_));
    }
  }

 private:
  void read(int64_t token, float* row) const {
    const int64_t offset =
        batch_ * from_.batch_stride + token * from_.token_stride + head_ * from_.head_stride;
    if (params_.is_e4m3) {
      const uint8_t* bytes = static_cast<const uint8_t*>(from_.data) + offset;
      std::transform(bytes, bytes + size_, row, [](uint8_t byte) { return from_e4m3(byte); });
    } else {
      const DType dtype = params_.attention.dtype;
      cpu::widen_row(isa_, {cpu::element_at(from_.data, dtype, offset), dtype}, size_, row);
    }
  }

  void find_means(int tokens) {
    std::array<double, kMaxHeadSize> sums{};
    for (int token = 0; token < tokens; ++token) {
      read(token, rows_);
      for (int c = 0; c < size_; ++c) sums[c] += rows_[c];
    }
    for (int c = 0; c < size_; ++c) means_[c] = static_cast<float>(sums[c] / tokens);
  }

  void find_scales(int tokens) {
    std::array<uint32_t, kMaxHeadSize> largest{};
    for (int token = 0; token < tokens; ++token) {
      read(token, rows_);
      for (int c = 0; c < size_; ++c) largest[c] = greater(largest[c], magnitude_bits(rows_[c]));
    }
    for (int c = 0; c < size_; ++c) scales_[c] = e4m3_scale(largest[c]);
  }

  void round_to_int8(int count, float share) {
    uint32_t largest = 0;
    for (float* row = rows_; row < rows_ + count * size_; row += size_) {
      for (int c = 0; c < size_; ++c) largest = greater(largest, magnitude_bits(row[c] -= means_[c]));
    }
    const float scale = int8_scale(largest), inverse = 1.0f / scale;
    for (int i = 0; i < count * size_; ++i) rows_[i] = std::rint(rows_[i] * inverse) * (scale * share);
  }

  const EightBitParams& params_;
  cpu::Isa isa_;
  const HeadRows& from_;
  int64_t batch_, head_;
  int size_;
  float means_[kMaxHeadSize] = {}, scales_[kMaxHeadSize], rows_[kInt8BlockKeys * kMaxHeadSize];
};

}  // namespace

Status eight_bit_attention(const EightBitParams& params, const cpu::Context& context) {
  AttentionParams copies = params.attention;
  const auto replace = [&](HeadRows& rows, int tokens, int64_t heads, Rounding rounding) {
    const int64_t token_stride = heads * copies.head_size, batch_stride = tokens * token_stride;
    const HeadRows from = rows;
    rows = {context.scratch.allocate<char>(copies.batch * batch_stride * size_of(copies.dtype)), batch_stride,
            token_stride, copies.head_size};
    cpu::for_each_task(context, copies.batch * heads, [&](int64_t i, int64_t) {
      HeadCopy(params, context.isa, from, i / heads, i % heads).write(rows, tokens, rounding);
    });
  };
  if (params.is_e4m3) {
    replace(copies.q, copies.queries, copies.query_heads, Rounding::kNone);
    copies.kv_format = KvFormat::kE4m3;  // Keys and values are read in place.
  } else {
    replace(copies.q, copies.queries, copies.query_heads, Rounding::kInt8Rows);
    replace(copies.k, copies.keys, copies.kv_heads, Rounding::kInt8Blocks);
    if (params.rounds_values) replace(copies.v, copies.keys, copies.kv_heads, Rounding::kE4m3Channels);
    copies.scale /= copied_share(Rounding::kInt8Blocks);
  }
  return attention_forward(copies, context);
}

}  // namespace lanewise
