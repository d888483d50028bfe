// Sampling's passes over a row. Compiled once for each instruction set.
#include "arch/cpu/exp_simd.h"

// Lanes past the end are -inf.
LANEWISE_INLINE F32 load_logits(Floats logits, int at, int columns) {
  const F32 values = load_floats(logits.dtype, logits.data, at, columns);
  return I32(lane_numbers()) + at < columns ? values : splat(-INFINITY);
}

// As torch.argmax: the first NaN, or else the first of the highest.
inline int argmax(Floats logits, int columns) {
  float max = -INFINITY;
  int column = 0;
  for (int at = 0; at < columns; at += kLanes) {
    const F32 values = load_logits(logits, at, columns);
    for (uint32_t lanes = lane_bits(~(values <= max)); lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      if (std::isnan(values[lane])) return at + lane;
      if (values[lane] > max) max = values[lane], column = at + lane;
    }
  }
  return column;
}

// The k-th highest logit, or the lowest finite float. `list` has room for 2k values, and kLanes more.
inline float kth_logit(Floats logits, int columns, int k, float* list) {
  int64_t count = 0;
  float kth = -INFINITY;
  const auto cut_list = [&] {
    std::nth_element(list, list + k - 1, list + count, std::greater<float>());
    count = k;
    kth = list[k - 1];
  };
  for (int at = 0; at < columns; at += kLanes) {
    const F32 values = load_logits(logits, at, columns);
    for (uint32_t lanes = lane_bits(values > kth); lanes; lanes &= lanes - 1)
      list[count++] = values[__builtin_ctz(lanes)];
    if (count >= int64_t{2} * k) cut_list();
  }
  if (count >= k) cut_list();
  return greater(kth, -FLT_MAX);
}

// With no noise, it finds only the mass.
inline sampling::Draw draw(const SampleParams& params, Floats logits, const float* noise, float max,
                           sampling::Prefix prefix) {
  // In stretches, so that no f32 sum grows far past its terms.
  constexpr int kStretch = 64 * kLanes;
  double mass = 0;
  float best = 0;
  int token = kNoToken;
  for (int first = 0; first < params.columns; first += kStretch) {
    F32 sums{};
    for (int at = first; at < lesser(first + kStretch, params.columns); at += kLanes) {
      const F32 values = load_logits(logits, at, params.columns);
      const I32 is_within =
          (values > prefix.logit) | ((values == prefix.logit) & (I32(lane_numbers()) + at > prefix.column));
      if (!lane_bits(is_within)) continue;
      const F32 weights = is_within ? exp_of_negative((values - max) * params.inverse_temperature) : F32{};
      sums += weights;
      if (!noise) continue;
      const F32 ratios = weights / load_floats(DType::kF32, noise, at, params.columns);
      for (uint32_t lanes = lane_bits(ratios > best); lanes; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        if (ratios[lane] > best) best = ratios[lane], token = at + lane;
      }
    }
    mass += sum_of_lanes(sums);
  }
  return {token, static_cast<float>(mass)};
}
