// One fused AdamW pass over part of a run. Compiled once for each instruction set.

// A bijection in which every input bit reaches every output bit: MurmurHash3's finalizer.
LANEWISE_INLINE U32 scramble(U32 x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

// Random bits for the elements from `first` on. A resumed run must draw the same, so they may never change.
LANEWISE_INLINE U32 noise_at(uint64_t key, uint64_t first) {
  const U32 base = splat(static_cast<uint32_t>(first)), low = base + lane_numbers();
  const U32 high = splat(static_cast<uint32_t>(first >> 32)) - U32(low < base);
  return scramble(scramble(low ^ static_cast<uint32_t>(key)) + static_cast<uint32_t>(key >> 32) +
                  high * 0x9E3779B9);
}

// Rounds up or down to `dtype` at random, with probabilities that make the expected value x.
LANEWISE_INLINE F32 round_stochastically(DType dtype, F32 x, U32 noise) {
  const U32 dropped = splat(dtype == DType::kBF16 ? 0xFFFFu : 0x1FFFu);
  F32 rounded = F32((U32(x) + (noise & dropped)) & ~dropped);
  if (dtype == DType::kF16) {
    // Below 2^-14, f16 counts in steps of 2^-24.
    const I32 is_subnormal = magnitude_of(x) < 0x1p-14f;
    const F32 steps = (is_subnormal ? magnitude_of(x) : F32{}) * 0x1p24f;
    const F32 whole = to_float(truncated(steps)), chance = to_float(I32(noise >> 8)) * 0x1p-24f;
    rounded =
        is_subnormal ? with_sign_of(x, (chance < steps - whole ? whole + 1.0f : whole) * 0x1p-24f) : rounded;
  }
  return x == x ? rounded : x;
}

// The master, unless it no longer rounds to the weight: then something else has written the weight, which
// wins. Bits are compared, so that the sign of zero counts.
LANEWISE_INLINE F32 starting_weights(const AdamRun& run, int64_t at, int64_t end) {
  if (!run.master) return load_floats(run.param_dtype, run.param, at, end);
  const F32 master = load_floats(DType::kF32, run.master, at, end);
  if (!run.param) return master;
  const F32 weight = load_floats(run.param_dtype, run.param, at, end);
  const U32 rounded = run.param_dtype == DType::kBF16
                          ? (U32(master) + 0x7FFF + (U32(master) >> 16 & 1)) & 0xFFFF0000
                          : U32(from_f16(to_f16(master)));
  return ((rounded == U32(weight)) & (master == master)) ? master : weight;
}

// Updates the elements from `at` to at + kLanes or `end`. The order of operations is torch's.
LANEWISE_INLINE void update_vector(const AdamRun& run, const AdamScalars& s, int64_t at, int64_t end) {
  const F32 g = load_floats(run.grad_dtype, run.grad, at, end) * s.grad_scale;
  F32 m = load_floats(DType::kF32, run.exp_avg, at, end);
  F32 v = load_floats(DType::kF32, run.exp_avg_sq, at, end);
  F32 p = starting_weights(run, at, end);

  m = fused_mul_add(splat(s.one_minus_beta1), g, m * s.beta1);
  v = fused_mul_add(s.one_minus_beta2 * g, g, v * s.beta2);
  p = p * s.decay + s.step_size * m / (square_root(v) / s.root_of_correction2 + s.eps);

  store_floats(DType::kF32, run.exp_avg, at, end, m);
  store_floats(DType::kF32, run.exp_avg_sq, at, end, v);
  if (run.master) store_floats(DType::kF32, run.master, at, end, p);
  if (s.stochastic && run.param_dtype != DType::kF32) {
    p = round_stochastically(run.param_dtype, p,
                             noise_at(s.noise_key, static_cast<uint64_t>(run.first_element) + at));
  }
  if (run.param) store_floats(run.param_dtype, run.param, at, end, p);
  if (run.upload) store_floats(run.param_dtype, run.upload, at, end, p);
}

// The hardware's own prefetchers stop at each page's end.
LANEWISE_INLINE void prefetch_elements(const AdamRun& run, int64_t at) {
  prefetch(address_of(run.grad, at * size_of(run.grad_dtype)));
  prefetch(address_of(run.param ? run.param : run.upload, at * size_of(run.param_dtype)));
  prefetch(address_of(run.exp_avg, at * 4));
  prefetch(address_of(run.exp_avg_sq, at * 4));
  if (run.master) prefetch(address_of(run.master, at * 4));
}

// By value, so that the stores cannot alias the arguments.
inline void update_elements(const AdamRun run, const AdamScalars scalars, int64_t begin, int64_t end) {
  constexpr int kElementsAhead = 512;
  int64_t at = begin;
  for (; at + kLanes <= end; at += kLanes) {
    prefetch_elements(run, at + kElementsAhead);
    update_vector(run, scalars, at, at + kLanes);
  }
  if (at < end) update_vector(run, scalars, at, end);
}
