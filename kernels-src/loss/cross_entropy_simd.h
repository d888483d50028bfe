// The loss's passes over a row. Compiled once for each instruction set.
#include "arch/cpu/exp_simd.h"

// A row of logits in which the label and the lanes past the end read as -inf.
struct OtherLogits {
  DType dtype;
  void* data;
  int count, label;

  LANEWISE_INLINE F32 at(int first) const {
    const I32 columns = I32(lane_numbers()) + first;
    const F32 logits = columns == label ? splat(-INFINITY) : load_floats(dtype, data, first, count);
    return columns < count ? logits : splat(-INFINITY);
  }
};

inline loss::ExpSum exp_sum_of(const OtherLogits row) {
  F32 maxes = splat(loss::ExpSum{}.max);
  for (int i = 0; i < row.count; i += kLanes) maxes = larger(row.at(i), maxes);
  const float max = largest_lane(maxes);
  // Sums short stretches in f32 and their totals in f64, so that a long row loses no small terms.
  constexpr int kStretch = 64 * kLanes;
  double sum = 0;
  for (int first = 0; first < row.count; first += kStretch) {
    F32 sums{};
    for (int i = first; i < lesser(first + kStretch, row.count); i += kLanes) {
      sums += exp_of_negative(row.at(i) - max);
    }
    sum += sum_of_lanes(sums);
  }
  return {max, static_cast<float>(sum)};
}

inline float exact_logit(const CrossEntropyParams& params, int64_t row, int column) {
  const void* hidden = element_at(params.hidden, params.dtype, row * params.hidden_stride);
  const void* weight = element_at(params.weight, params.dtype, column * params.weight_stride);
  F32 sums{};
  for (int i = 0; i < params.features; i += kLanes) {
    sums = mul_add(load_floats(params.dtype, hidden, i, params.features),
                   load_floats(params.dtype, weight, i, params.features), sums);
  }
  return sum_of_lanes(sums) * params.logit_scale;
}

inline float row_loss(const CrossEntropyParams& params, int64_t index, int label) {
  const OtherLogits row{params.dtype, element_at(params.logits, params.dtype, index * params.logits_stride),
                        params.vocabulary, label};
  const loss::ExpSum rounded = exp_sum_of(row);

  int rivals[loss::kMaxRefined], count = 0;
  float exact[loss::kMaxRefined], removed = 0, max = rounded.max;
  const float margin = rounded.rival_margin();
  for (int first = 0; first < row.count; first += kLanes) {
    const F32 excess = row.at(first) - rounded.max;
    if (!(largest_lane(excess) > margin)) continue;
    for (int lane = 0; lane < kLanes && count < loss::kMaxRefined; ++lane) {
      if (!(excess[lane] > margin)) continue;
      rivals[count] = first + lane;
      exact[count] = exact_logit(params, index, first + lane);
      removed += exp_of_negative(excess)[lane];
      max = greater(max, exact[count++]);
    }
  }
  loss::ExpSum others{max, rounded.without(removed).relative_to(max)};
  for (int i = 0; i < count; ++i) others.sum += std::exp(exact[i] - max);
  const loss::RowLoss result(others, exact_logit(params, index, label), params);
  if (!params.gradient_gain) return result.loss;

  for (int i = 0; i < row.count; i += kLanes) {
    store_floats(row.dtype, row.data, i, row.count, result.factor * exp_of_negative(row.at(i) - result.max));
  }
  for (int i = 0; i < count; ++i) {
    const float gradient = result.factor * std::exp(exact[i] - result.max);
    store_floats(row.dtype, row.data, rivals[i], rivals[i] + 1, splat(gradient));
  }
  store_floats(row.dtype, row.data, label, label + 1, splat(result.label_gradient));
  return result.loss;
}

inline void cross_entropy_row(const CrossEntropyParams& params, int64_t index) {
  const int64_t label = params.labels[index];
  if (label != params.ignore_index) {
    params.losses[index] = row_loss(params, index, static_cast<int>(label));
    return;
  }
  params.losses[index] = 0;
  void* row = element_at(params.logits, params.dtype, index * params.logits_stride);
  for (int i = 0; params.gradient_gain && i < params.vocabulary; i += kLanes) {
    store_floats(params.dtype, row, i, params.vocabulary, F32{});
  }
}

// `begin` and `end` count whole periods.
inline void rescale_range(const RescaleParams params, int64_t begin, int64_t end) {
  const auto rescale_run = [&](int64_t first, int64_t count, auto factors_at) {
    void* run = element_at(params.values, params.dtype, first);
    for (int64_t i = 0; i < count; i += kLanes)
      store_floats(params.dtype, run, i, count, load_floats(params.dtype, run, i, count) * factors_at(i));
  };
  if (params.period == 1)
    return rescale_run(begin, end - begin, [factor = *params.factors](int64_t) { return factor; });
  for (int64_t row = begin; row < end; ++row) {
    rescale_run(row * params.period, params.period,
                [&](int64_t i) { return load_floats(DType::kF32, params.factors, i, params.period); });
  }
}
