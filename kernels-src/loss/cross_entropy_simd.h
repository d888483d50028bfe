// The loss's passes over a row. Compiled once for each instruction set.
#include "arch/cpu/exp_simd.h"

// A row of capped logits in which the label and the lanes past the end read as -inf.
struct OtherLogits {
  DType dtype;
  void* data;
  int count, label;
  loss::SoftCap cap;

  // `values`, but `filler` at the label and past the end.
  LANEWISE_INLINE F32 hidden(int first, F32 values, float filler) const {
    const I32 columns = I32(lane_numbers()) + first;
    values = columns == label ? splat(filler) : values;
    return columns < count ? values : splat(filler);
  }

  LANEWISE_INLINE F32 at(int first) const {
    const F32 logits = load_floats(dtype, data, first, count);
    return hidden(first, cap ? cap.cap * hyperbolic_tangent(logits * cap.inverse) : logits, -INFINITY);
  }
};

// Sums short stretches in f32 and their totals in f64, so that a long row loses no small terms.
template <class Terms>
LANEWISE_INLINE float sum_over(int count, Terms terms_at) {
  constexpr int kStretch = 64 * kLanes;
  double sum = 0;
  for (int first = 0; first < count; first += kStretch) {
    F32 sums{};
    for (int i = first; i < lesser(first + kStretch, count); i += kLanes) sums += terms_at(i);
    sum += sum_of_lanes(sums);
  }
  return static_cast<float>(sum);
}

inline loss::ExpSum exp_sum_of(const OtherLogits row) {
  F32 maxes = splat(loss::ExpSum{}.max);
  for (int i = 0; i < row.count; i += kLanes) maxes = larger(row.at(i), maxes);
  const float max = largest_lane(maxes);
  return {max, sum_over(row.count, [&](int i) { return exp_of_negative(row.at(i) - max); })};
}

inline loss::Moments moments_of(const OtherLogits row, float max) {
  const auto weighted_at = [&](int i) {
    const F32 d = larger(row.at(i) - max, splat(loss::Moments::kLowest));
    return d * exp_of_negative(d);
  };
  return {sum_over(row.count, [&](int i) { return row.hidden(i, row.at(i) - max, 0.0f); }),
          sum_over(row.count, weighted_at)};
}

inline float exact_logit(const CrossEntropyParams& params, int64_t row, int column) {
  const void* hidden = element_at(params.hidden, params.dtype, row * params.hidden_stride);
  const void* weight = element_at(params.weight, params.dtype, column * params.weight_stride);
  F32 sums{};
  for (int i = 0; i < params.features; i += kLanes) {
    sums = mul_add(load_floats(params.dtype, hidden, i, params.features),
                   load_floats(params.dtype, weight, i, params.features), sums);
  }
  const float logit = (sum_of_lanes(sums) + (params.bias ? params.bias[column] : 0.0f)) * params.logit_scale;
  return loss::SoftCap(params.softcap)(logit);
}

inline void row_loss(const CrossEntropyParams& params, int64_t index, int label) {
  const OtherLogits row{params.dtype, element_at(params.logits, params.dtype, index * params.logits_stride),
                        params.vocabulary, label, loss::SoftCap(params.softcap)};
  const loss::ExpSum rounded = exp_sum_of(row);

  int rivals[loss::kMaxRefined], count = 0;
  float exact[loss::kMaxRefined], removed = 0, top_rival = -INFINITY;
  const float margin = rounded.rival_margin();
  for (int first = 0; first < row.count; first += kLanes) {
    const F32 excess = row.at(first) - rounded.max;
    if (!(largest_lane(excess) > margin)) continue;
    for (int lane = 0; lane < kLanes && count < loss::kMaxRefined; ++lane) {
      if (!(excess[lane] > margin)) continue;
      rivals[count] = first + lane;
      exact[count] = exact_logit(params, index, first + lane);
      removed += exp_of_negative(excess)[lane];
      top_rival = greater(top_rival, exact[count++]);
    }
  }
  const float max = greater(rounded.max, top_rival);
  loss::ExpSum others{max, rounded.without(removed).relative_to(max)};
  for (int i = 0; i < count; ++i) others.sum += std::exp(exact[i] - max);
  const loss::RowLoss result(others, exact_logit(params, index, label), params, index);

  loss::Moments moments;
  if (loss::Moments::are_needed(params)) {
    moments = moments_of(row, result.max);
    moments.replace({}, loss::Moments::of(result.label_logit - result.max));
    for (int i = 0; i < count; ++i) {
      moments.replace(loss::Moments::of(row.at(rivals[i])[0] - result.max),
                      loss::Moments::of(exact[i] - result.max));
    }
  }
  loss::store_results(params, index, result, moments, count > 0 ? top_rival : rounded.max);
  if (!params.gradient_gain) return;

  for (int i = 0; i < row.count; i += kLanes) {
    const F32 logits = row.at(i), ratios = logits * row.cap.inverse;
    const F32 gradients = result.factor * exp_of_negative(logits - result.max) - result.uniform_part;
    store_floats(row.dtype, row.data, i, row.count,
                 row.cap ? gradients * (1.0f - ratios * ratios) : gradients);
  }
  const auto store = [&](int column, float logit, float gradient) {
    store_floats(row.dtype, row.data, column, column + 1, splat(gradient * row.cap.slope(logit)));
  };
  for (int i = 0; i < count; ++i)
    store(rivals[i], exact[i], result.factor * std::exp(exact[i] - result.max) - result.uniform_part);
  store(label, result.label_logit, result.label_gradient);
}

inline void cross_entropy_row(const CrossEntropyParams& params, int64_t index) {
  const int64_t label = params.labels[index];
  if (label != params.ignore_index) return row_loss(params, index, static_cast<int>(label));
  loss::store_results(params, index, 0.0f, 0.0f, 0.0f);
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
