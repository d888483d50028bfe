// The vocabulary loss on the GPU. A block reads a row of logits, and writes its gradient in the same place.
#include "arch/values.cuh"
#include "loss/params.h"
#include "loss/row.h"

namespace lanewise {
namespace loss {

using namespace gpu;

// A warp for each refined logit, and a lane for each warp's partial sum.
constexpr int kWarps = kMaxRefined, kThreads = kWarps * kLanes;
static_assert(kWarps == kLanes);
constexpr int kVectorsInFlight = 4;

struct Refined {
  int column;
  float rounded, exact;
};

// Lies at the start of shared memory. The rest caches as much of the row as fits.
struct alignas(kVectorBytes) SharedState {
  float maxes[kWarps], sums[kWarps];
  Moments moments[kWarps];
  Refined found[kMaxRefined], sorted[kMaxRefined];
  int found_count;
};

LANEWISE_DEVICE float largest(const F32x8& logits) {
  float result = logits.values[0];
  LANEWISE_UNROLL
  for (const float value : logits.values) result = fmaxf(result, value);
  return result;
}

LANEWISE_DEVICE ExpSum merge_lanes(ExpSum own) {
  const float max = reduce_lanes(own.max, Max{});
  return {max, reduce_lanes(own.sum * fast_exp(own.max - max), Sum{})};
}

// A block's row. Thread t alone reads and writes vectors t, t + kThreads and so on, so they need no barrier.
template <class T>
struct Row {
  Vector16* data;
  int vocabulary, label;
  int kept;  // How many vectors stay in shared memory after the first reading.
  SoftCap cap;

  LANEWISE_DEVICE int vectors() const { return ceil_div(vocabulary, kVectorElements); }
  LANEWISE_DEVICE static bool owns(int column) { return column / kVectorElements % kThreads == thread_id(); }

  LANEWISE_DEVICE bool hides(int column) const { return column == label || column >= vocabulary; }

  // Calls visit(index, capped logits) for this thread's vectors. The label and the padding read as -inf.
  template <bool kIsFirstReading, class Visit>
  LANEWISE_DEVICE void read(Visit visit) const {
    Vector16* shared = shared_at<Vector16>(sizeof(SharedState));
    const int last = vectors() - 1;
    for (int first = thread_id(); first <= last; first += kVectorsInFlight * kThreads) {
      Vector16 batch[kVectorsInFlight];
      LANEWISE_UNROLL
      for (int i = 0; i < kVectorsInFlight; ++i) {
        const int index = first + i * kThreads;
        batch[i] = {};
        if (index <= last && (kIsFirstReading || index >= kept)) batch[i] = data[index];
      }
      LANEWISE_UNROLL
      for (int i = 0; i < kVectorsInFlight; ++i) {
        const int index = first + i * kThreads;
        if (index > last) continue;
        if (kIsFirstReading && index < kept) shared[index] = batch[i];
        if (!kIsFirstReading && index < kept) batch[i] = shared[index];
        F32x8 logits = widened<T>(batch[i]);
        if (cap) {
          LANEWISE_UNROLL
          for (float& logit : logits.values) logit = cap(logit);
        }
        if (index == last || index == label / kVectorElements) hide(index * kVectorElements, logits);
        visit(index, logits);
      }
    }
  }

  LANEWISE_DEVICE void hide(int first_column, F32x8& logits) const {
    LANEWISE_UNROLL
    for (int i = 0; i < kVectorElements; ++i) {
      if (hides(first_column + i)) logits.values[i] = -kInfinity;
    }
  }

  LANEWISE_DEVICE void fill(float value) const {
    const uint32_t word = pack<T>(value, value);
    for (int index = thread_id(); index < vectors(); index += kThreads)
      data[index] = {{word, word, word, word}};
  }
};

// One warp recomputes one logit in f32, up to its cap.
template <class T>
LANEWISE_DEVICE float exact_logit(const CrossEntropyParams& params, int column) {
  const auto row_at = [](const void* matrix, int64_t offset) {
    return reinterpret_cast<const Vector16*>(static_cast<const uint16_t*>(matrix) + offset);
  };
  const Vector16* hidden = row_at(params.hidden, blockIdx.x * params.hidden_stride);
  const Vector16* weight = row_at(params.weight, column * params.weight_stride);
  const int vectors = ceil_div(params.features, kVectorElements);
  float sum = 0.0f;
  for (int first = lane_id(); first < vectors; first += kVectorsInFlight * kLanes) {
    Vector16 left[kVectorsInFlight], right[kVectorsInFlight];
    LANEWISE_UNROLL
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const int index = lesser(first + i * kLanes, vectors - 1);
      left[i] = hidden[index];
      right[i] = weight[index];
    }
    LANEWISE_UNROLL
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const F32x8 a = widened<T>(left[i]), b = widened<T>(right[i]);
      float part = 0.0f;
      LANEWISE_UNROLL
      for (int j = 0; j < kVectorElements; ++j) part += a.values[j] * b.values[j];
      sum += first + i * kLanes < vectors ? part : 0.0f;
    }
  }
  return (reduce_lanes(sum, Sum{}) + (params.bias ? params.bias[column] : 0.0f)) * params.logit_scale;
}

// Appends the rivals (see row.h) among this thread's logits to state.found, in any order.
template <class T>
LANEWISE_DEVICE void find_rivals(const Row<T>& row, float max, float margin, SharedState& state) {
  row.template read<false>([&](int index, const F32x8& logits) {
    if (!(largest(logits) - max > margin)) return;
    int rivals = 0;
    LANEWISE_UNROLL
    for (const float logit : logits.values) rivals += logit - max > margin;
    int slot = atomicAdd(&state.found_count, rivals);
    LANEWISE_UNROLL
    for (int i = 0; i < kVectorElements; ++i) {
      if (logits.values[i] - max > margin && slot < kMaxRefined)
        state.found[slot++] = {index * kVectorElements + i, logits.values[i], 0.0f};
    }
  });
}

// Recomputes the found logits, and sorts them by column, so that their sum has the same bits on every run.
template <class T>
LANEWISE_DEVICE void refine(const CrossEntropyParams& params, SoftCap cap, int count, SharedState& state) {
  if (warp_id() >= count) return;
  Refined entry = state.found[warp_id()];
  entry.exact = cap(exact_logit<T>(params, entry.column));
  const int rank =
      reduce_lanes(int{lane_id() < count && state.found[lane_id()].column < entry.column}, Sum{});
  if (lane_id() == 0) state.sorted[rank] = entry;
}

LANEWISE_DEVICE Moments merge_lanes(Moments own) {
  return {reduce_lanes(own.plain, Sum{}), reduce_lanes(own.weighted, Sum{})};
}

// `entry` is this lane's refined logit, if it has one.
template <class T>
LANEWISE_DEVICE Moments moments_of(const Row<T>& row, float max, Refined entry, SharedState& state) {
  Moments own;
  row.template read<false>([&](int index, const F32x8& logits) {
    LANEWISE_UNROLL
    for (int i = 0; i < kVectorElements; ++i) {
      const float d = logits.values[i] - max;
      own.plain += row.hides(index * kVectorElements + i) ? 0.0f : d;
      own.weighted += fmaxf(d, Moments::kLowest) * fast_exp(d);
    }
  });
  own = merge_lanes(own);
  if (lane_id() == 0) state.moments[warp_id()] = own;
  sync_block();
  own = state.moments[lane_id()];
  if (entry.column >= 0) {
    own.replace(entry.column == row.label ? Moments{} : Moments::of(entry.rounded - max),
                Moments::of(entry.exact - max));
  }
  return merge_lanes(own);
}

// The plain loss has no cap and needs no moments.
template <class T, bool kIsPlain>
__global__ void __launch_bounds__(kThreads) cross_entropy_rows(CrossEntropyParams params, int kept) {
  pdl_wait_and_trigger();
  const int64_t label = params.labels[blockIdx.x];
  uint16_t* logits = static_cast<uint16_t*>(params.logits) + blockIdx.x * params.logits_stride;
  const Row<T> row{reinterpret_cast<Vector16*>(logits), params.vocabulary, static_cast<int>(label), kept,
                   SoftCap(kIsPlain ? 0.0f : params.softcap)};
  if (label == params.ignore_index || label < 0 || label >= params.vocabulary) {
    const float result = label == params.ignore_index ? 0.0f : __builtin_nanf("");
    if (thread_id() == 0) store_results(params, blockIdx.x, result, result, 0.0f);
    if (params.gradient_gain) row.fill(result);
    return;
  }

  ExpSum own;
  row.template read<true>([&](int, const F32x8& logits) {
    const float max = fmaxf(own.max, largest(logits));
    own = {max, own.sum * fast_exp(own.max - max)};
    LANEWISE_UNROLL
    for (const float value : logits.values) own.sum += fast_exp(value - max);
  });
  SharedState& state = *shared_at<SharedState>(0);
  const ExpSum of_warp = merge_lanes(own);
  if (lane_id() == 0) {
    state.maxes[warp_id()] = of_warp.max;
    state.sums[warp_id()] = of_warp.sum;
  }
  if (thread_id() == 0) {
    state.found[0] = {row.label, -kInfinity, 0.0f};
    state.found_count = 1;
  }
  sync_block();
  const ExpSum rounded = merge_lanes(ExpSum{state.maxes[lane_id()], state.sums[lane_id()]});

  const float margin = rounded.rival_margin();
  if (own.max - rounded.max > margin) find_rivals(row, rounded.max, margin, state);
  sync_block();
  const int count = lesser(state.found_count, kMaxRefined);
  refine<T>(params, row.cap, count, state);
  sync_block();

  Refined entry{-1, -kInfinity, -kInfinity};
  if (lane_id() < count) entry = state.sorted[lane_id()];
  const bool is_label = entry.column == row.label;
  const float rival = is_label ? -kInfinity : entry.exact;
  const float removed = reduce_lanes(fast_exp(entry.rounded - rounded.max), Sum{});
  const float top_rival = reduce_lanes(rival, Max{}), max = fmaxf(rounded.max, top_rival);
  const float added = reduce_lanes(fast_exp(rival - max), Sum{});
  const RowLoss result({max, rounded.without(removed).relative_to(max) + added},
                       reduce_lanes(is_label ? entry.exact : 0.0f, Sum{}), params, blockIdx.x);
  if (!kIsPlain && Moments::are_needed(params)) {
    const Moments moments = moments_of(row, result.max, entry, state);
    if (thread_id() == 0)
      store_results(params, blockIdx.x, result, moments, count > 1 ? top_rival : rounded.max);
  } else if (thread_id() == 0) {
    params.losses[blockIdx.x] = result.loss;
  }
  if (!params.gradient_gain) return;

  const auto gradient_of = [&](float logit) {
    const float gradient = result.factor * fast_exp(logit - result.max);
    return kIsPlain ? gradient : (gradient - result.uniform_part) * row.cap.slope(logit);
  };
  row.template read<false>(
      [&](int index, const F32x8& logits) { row.data[index] = narrowed<T>(logits, gradient_of); });
  for (int i = 0; i < count; ++i) {
    const Refined refined = state.sorted[i];
    if (!row.owns(refined.column)) continue;
    const float gradient = refined.column == row.label ? result.label_gradient * row.cap.slope(refined.exact)
                                                       : gradient_of(refined.exact);
    const uint16_t bits = static_cast<uint16_t>(pack<T>(gradient, 0.0f));
    // memcpy may alias anything, so the compiler cannot move it before the vector store above.
    __builtin_memcpy(logits + refined.column, &bits, sizeof bits);
  }
}

// Enough blocks to keep memory busy, and few enough that a factor of 1 costs only a launch.
constexpr int kRescaleThreads = 256, kRescaleBlocksPerSm = 32;

// The period divides `stride`, so all of a thread's vectors take the same factors.
template <class T>
__global__ void __launch_bounds__(kRescaleThreads) rescale_vectors(RescaleParams params, uint32_t stride) {
  pdl_wait_and_trigger();
  if (params.period == 1 && *params.factors == 1) return;
  const int64_t vectors = params.count / kVectorElements;
  const uint32_t first = blockIdx.x * kRescaleThreads + thread_id();
  F32x8 factors;
  int column = int64_t{first} * kVectorElements % params.period;
  LANEWISE_UNROLL
  for (float& factor : factors.values) {
    factor = params.factors[column];
    if (++column == params.period) column = 0;
  }
  for (int64_t index = first; first < stride && index < vectors; index += stride) {
    Vector16* vector = static_cast<Vector16*>(params.values) + index;
    F32x8 values = widened<T>(*vector);
    LANEWISE_UNROLL
    for (int i = 0; i < kVectorElements; ++i) values.values[i] *= factors.values[i];
    *vector = narrowed<T>(values);
  }
  if (const int64_t odd = vectors * kVectorElements + first; odd < params.count) {
    uint16_t& value = static_cast<uint16_t*>(params.values)[odd];
    value = static_cast<uint16_t>(pack<T>(unpack<T>(value).x * params.factors[odd % params.period], 0.0f));
  }
}

}  // namespace loss

Status cross_entropy(const CrossEntropyParams& params, const gpu::Context& context) {
  constexpr int kStateBytes = sizeof(loss::SharedState);
  const int kept = lesser(ceil_div(params.vocabulary, gpu::kVectorElements),
                          (context.device.shared_bytes - kStateBytes) / gpu::kVectorBytes);
  return gpu::with_element_type(params.dtype, [&](auto type) {
    const auto launch = [&](auto is_plain) {
      return gpu::launch<loss::cross_entropy_rows<decltype(type), decltype(is_plain)::value>>(
          context, params.rows, loss::kThreads, kStateBytes + kept * gpu::kVectorBytes, params, kept);
    };
    return params.softcap > 0.0f || loss::Moments::are_needed(params) ? launch(std::false_type{})
                                                                      : launch(std::true_type{});
  });
}

Status rescale(const RescaleParams& params, const gpu::Context& context) {
  const int threads =
      lesser<int64_t>(ceil_div(params.count, gpu::kVectorElements),
                      context.device.sm_count * loss::kRescaleBlocksPerSm * loss::kRescaleThreads);
  const uint32_t stride = round_up(threads, params.period);
  return gpu::with_element_type(params.dtype, [&](auto type) {
    return gpu::launch<loss::rescale_vectors<decltype(type)>>(
        context, ceil_div(stride, loss::kRescaleThreads), loss::kRescaleThreads, 0, params, stride);
  });
}

}  // namespace lanewise
