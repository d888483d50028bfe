// Addresses of query rows and of keys, paged or not, and their copies into shared memory.
#pragma once

#include "arch/row_copies.cuh"
#include "attention/common/gpu/kv_formats.cuh"
#include "attention/common/gpu/scores.cuh"

namespace lanewise::attention {

using gpu::RowOf, gpu::RowPointer;

// The indices are unsigned, because a signed 64-bit product costs another multiply.
template <class Element = uint16_t>
LANEWISE_DEVICE Element* address_of(const HeadRows& tensor, uint32_t batch, uint32_t token, uint32_t head) {
  return static_cast<Element*>(tensor.data) + batch * tensor.batch_stride + token * tensor.token_stride +
         head * tensor.head_stride;
}

template <class Work>
LANEWISE_DEVICE RowPointer query_pointer(const HeadRows& tensor, const Work& work, int index,
                                         bool is_present) {
  const Row row = work.row_at(index);
  return {address_of(tensor, work.batch, row.token, row.head), is_present};
}

template <gpu::Reading kReading = gpu::Reading::kAfterWait, class Element = uint16_t>
LANEWISE_DEVICE RowOf<Element> paged_key_pointer(const HeadRows& tensor, const AttentionParams& params,
                                                 int batch, uint32_t key, int head, bool is_present) {
  const KvCache& cache = params.cache;
  const int slot = take_digit(key, cache.page_size);
  const int64_t entry = int64_t{batch} * (params.keys / cache.page_size) + key;
  const int64_t page = is_present ? gpu::read_index<kReading>(cache.page_table, entry) : -1;
  return {address_of<Element>(tensor, static_cast<int>(page), slot, head), page >= 0 && page < cache.pages};
}

// A key's row in `tensor`, which is k or v, paged or not.
template <class Element, gpu::Reading kReading = gpu::Reading::kAfterWait>
LANEWISE_DEVICE RowOf<Element> key_pointer(const HeadRows& tensor, const AttentionParams& params, int batch,
                                           int key, int head) {
  return params.cache.page_table.data
             ? paged_key_pointer<kReading, Element>(tensor, params, batch, key, head, true)
             : RowOf<Element>{address_of<Element>(tensor, batch, key, head), true};
}

// Copies the query rows or keys that the block owns. A wait_for_copies and a barrier must follow.
template <int kThreads, class Tile, class Work>
LANEWISE_DEVICE void copy_owned_rows(Tile tile, const HeadRows& tensor, int head_size, const Work& work) {
  gpu::TileCopy<Tile, kThreads> copy;
  gpu::start_row_copies(copy, tile, head_size, [&](int index) {
    if constexpr (Work::kOwnsRows) return query_pointer(tensor, work, work.first + index, index < work.owned);
    return RowPointer{address_of(tensor, work.batch, work.first + index, work.kv_head), index < work.owned};
  });
  gpu::commit_copies();
  copy.finish(tile);
}

// Prefetches a block's first keys and values into L2, before the PDL wait: the bytes of `keys` in 16 bits.
template <class Kv, int kThreads>
LANEWISE_DEVICE void prefetch_keys(const AttentionParams& params, const SpeculativeRowWork& work, int keys) {
  using Element = typename KvTraits<Kv>::Element;
  constexpr int kBytes = sizeof(Element);
  if (work.owned == 0 || (kIsE4M3<Kv> && !has_vector_rows(params))) return;
  LANEWISE_NO_UNROLL
  for (int i = gpu::thread_id(); i < 2 * lesser(keys * 2 / kBytes, work.others.size()); i += kThreads) {
    const HeadRows tensor = i % 2 == 0 ? params.k : params.v;
    const int key = work.others.begin + i / 2;
    const auto source =
        key_pointer<Element, gpu::Reading::kSpeculative>(tensor, params, work.batch, key, work.kv_head);
    if (source.is_present) gpu::prefetch(source.start, kBytes * params.head_size);
  }
}

// Copies one step's keys or values, except those that no row of the block sees. With kIsPlain there is no
// mask, and there are no pages.
template <int kKeys, bool kIsPlain = false>
class StepKeys {
 public:
  LANEWISE_DEVICE StepKeys(const Problem& problem, const RowWork& work, Step step)
      : params_(problem.params), work_(work), first_(step.first), count_(work.others.end - first_) {
    LANEWISE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      seen_[i] = ~uint64_t{0};
      if (kIsPlain || !step.is_mixed || !problem.map.granules || 64 * i >= count_) continue;
      const Range tokens = work.tokens_of({work.first, work.first + work.owned});
      seen_[i] = problem.map.seen_keys(work.batch, work.kv_head, tokens, {first_ + 64 * i, work.others.end});
    }
  }

  // Whether every key is present and they are evenly spaced, as TMA needs.
  LANEWISE_DEVICE bool is_regular() const {
    return count_ >= kKeys && (seen_[0] & seen_[kWords - 1]) == ~uint64_t{0} &&
           !params_.cache.page_table.data;
  }

  // A bit for each of the first 64 keys that the mask lets some row see.
  LANEWISE_DEVICE uint64_t seen() const { return seen_[0]; }

  // `tensor` is the keys or the values. The default format serves for any of 16 bits.
  template <class Kv = gpu::F16, class Copy, class Tile>
  LANEWISE_DEVICE void start(Copy& copy, Tile tile, const HeadRows& tensor) const {
    using Element = typename KvTraits<Kv>::Element;
    constexpr int kElements = KvTraits<Kv>::kCopyElements;
    if (!kIsPlain && params_.cache.page_table.data) {
      gpu::start_row_copies<kElements>(copy, tile, params_.head_size, [&](int index) {
        return paged_key_pointer<gpu::Reading::kAfterWait, Element>(
            tensor, params_, work_.batch, first_ + index, work_.kv_head, index < count_);
      });
    } else {
      Element* next = first_row<Element, Copy>(tensor);
      start_from<Kv>(next, copy, tile, tensor);
    }
  }

  // The first row that this thread copies, if there are no pages.
  template <class Element, class Copy>
  LANEWISE_DEVICE Element* first_row(const HeadRows& tensor) const {
    return address_of<Element>(tensor, work_.batch, first_ + gpu::opaque(Copy::row(0)), work_.kv_head);
  }

  // As start, from first_row. If the copy's rows are evenly spaced, it leaves `next` at that of the next
  // keys.
  template <class Kv, class Element, class Copy, class Tile>
  LANEWISE_DEVICE void start_from(Element*& next, Copy& copy, Tile tile, const HeadRows& tensor) const {
    gpu::start_row_copies<KvTraits<Kv>::kCopyElements>(copy, tile, params_.head_size, [&](uint32_t index) {
      const bool is_seen = kIsPlain || ((index < 64 ? seen_[0] : seen_[kWords - 1]) >> index % 64 & 1);
      const RowOf<Element> found{gpu::opaque(next), static_cast<int>(index) < count_ && is_seen};
      next = found.start + Copy::kRowStep * tensor.token_stride;
      return found;
    });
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
