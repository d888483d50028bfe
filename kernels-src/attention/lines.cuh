// Where rows and keys live, and how they are copied into tiles.
#pragma once

#include "attention/scores.cuh"

namespace lanewise::attention {

// An absent line is never read, and arrives as zeros: a weight of zero would not cancel a NaN.
struct Line {
  uint16_t* start;
  bool is_present;
};

// Unsigned, because widening a sign costs another multiply.
LANEWISE_DEVICE uint16_t* address_of(const HeadRows& tensor, uint32_t batch, uint32_t token, uint32_t head) {
  return static_cast<uint16_t*>(tensor.data) + batch * tensor.batch_stride + token * tensor.token_stride +
         head * tensor.head_stride;
}

template <class Work>
LANEWISE_DEVICE Line row_line(const HeadRows& tensor, const Work& work, int line, bool is_present) {
  const Row row = work.row_at(line);
  return {address_of(tensor, work.batch, row.token, row.head), is_present};
}

template <gpu::Reading kReading = gpu::Reading::kSettled>
LANEWISE_DEVICE Line paged_line(const HeadRows& tensor, const AttentionParams& params, int batch,
                                uint32_t key, int head, bool is_present) {
  const KvCache& cache = params.cache;
  const int slot = take_digit(key, cache.page_size);
  const int64_t entry = int64_t{batch} * (params.keys / cache.page_size) + key;
  const int64_t page = is_present ? gpu::read_index<kReading>(cache.page_table, entry) : -1;
  return {address_of(tensor, static_cast<int>(page), slot, head), page >= 0 && page < cache.pages};
}

// line_at(i) gives the tile's line i. Channels past the head size arrive as zeros.
template <class Copy, class Tile, class LineAt>
LANEWISE_DEVICE void start_lines(Copy& copy, Tile tile, int head_size, LineAt line_at) {
  const int first_line = gpu::unhoisted(Copy::line(0));
  LANEWISE_UNROLL
  for (int first = 0; first < Copy::kPieces; first += Copy::kPanels) {
    const Line line = line_at(first_line + first / Copy::kPanels * Copy::kLineStep);
    const uint16_t* own = line.start + Copy::piece(0) * gpu::kPieceElements;
    LANEWISE_UNROLL
    for (int panel = 0; panel < Copy::kPanels; ++panel) {
      const int ahead = panel * Copy::kAcross * gpu::kPieceElements;
      copy.start(tile, first + panel, own + ahead,
                 line.is_present && Copy::piece(0) * gpu::kPieceElements < head_size - ahead);
    }
  }
}

// Copies the block's own lines of `tensor`. A wait_for_copies and a barrier must follow.
template <int kThreads, class Tile, class Work>
LANEWISE_DEVICE void copy_own_lines(Tile tile, const HeadRows& tensor, int head_size, const Work& work) {
  gpu::TileCopy<Tile, kThreads> copy;
  start_lines(copy, tile, head_size, [&](int line) {
    if constexpr (Work::kOwnsRows) return row_line(tensor, work, work.first + line, line < work.lines);
    return Line{address_of(tensor, work.batch, work.first + line, work.kv_head), line < work.lines};
  });
  gpu::commit_copies();
  copy.finish(tile);
}

// Asks L2 for a block's first keys and values.
template <int kThreads>
LANEWISE_DEVICE void prefetch_keys(const AttentionParams& params, const GuessedRowWork& work, int keys) {
  if (work.lines == 0) return;
  LANEWISE_NO_UNROLL
  for (int i = gpu::thread_id(); i < 2 * lesser(keys, work.others.size()); i += kThreads) {
    const HeadRows tensor = i % 2 == 0 ? params.k : params.v;
    const int key = work.others.begin + i / 2;
    const Line line =
        params.cache.page_table.data
            ? paged_line<gpu::Reading::kGuess>(tensor, params, work.batch, key, work.kv_head, true)
            : Line{address_of(tensor, work.batch, key, work.kv_head), true};
    if (line.is_present) gpu::prefetch(line.start, 2 * params.head_size);
  }
}

// The keys of one step that some row may see. With kIsPlain there is no mask, and there are no pages.
template <int kKeys, bool kIsPlain = false>
class StepKeys {
 public:
  LANEWISE_DEVICE StepKeys(const Problem& problem, const RowWork& work, Step step)
      : params_(problem.params), work_(work), first_(step.first), count_(work.others.end - first_) {
    LANEWISE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      seen_[i] = ~uint64_t{0};
      if (kIsPlain || !step.is_mixed || !problem.map.granules || 64 * i >= count_) continue;
      const Range tokens = work.tokens_of({work.first, work.first + work.lines});
      seen_[i] = problem.map.seen_keys(work.batch, work.kv_head, tokens, {first_ + 64 * i, work.others.end});
    }
  }

  // Every key is present, and they are evenly spaced.
  LANEWISE_DEVICE bool is_regular() const {
    return count_ >= kKeys && (seen_[0] & seen_[kWords - 1]) == ~uint64_t{0} &&
           !params_.cache.page_table.data;
  }

  // `tensor` is the keys or the values.
  template <class Copy, class Tile>
  LANEWISE_DEVICE void start(Copy& copy, Tile tile, const HeadRows& tensor) const {
    if (!kIsPlain && params_.cache.page_table.data) {
      start_lines(copy, tile, params_.head_size, [&](int line) {
        return paged_line(tensor, params_, work_.batch, first_ + line, work_.kv_head, line < count_);
      });
    } else {
      uint16_t* next = address_of(tensor, work_.batch, first_ + gpu::unhoisted(Copy::line(0)), work_.kv_head);
      start_lines(copy, tile, params_.head_size, [&](uint32_t line) {
        const bool is_seen = kIsPlain || ((line < 64 ? seen_[0] : seen_[kWords - 1]) >> line % 64 & 1);
        const Line found{gpu::unhoisted(next), static_cast<int>(line) < count_ && is_seen};
        next = found.start + Copy::kLineStep * tensor.token_stride;
        return found;
      });
    }
  }

 private:
  static constexpr int kWords = ceil_div(kKeys, 64);
  static_assert(kWords <= 2);

  const AttentionParams& params_;
  const RowWork& work_;
  int first_, count_;
  uint64_t seen_[kWords];
};

}  // namespace lanewise::attention
