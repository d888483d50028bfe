// The exponential on vectors, and the functions that follow from it.

// e^x for x <= 0, to about 3 ulp. Results below 2^-125 are 0, and NaN stays NaN.
LANEWISE_INLINE F32 exp_of_negative(F32 x) {
  // x = n ln 2 + r. Adding kRounder leaves the whole number n + 127 in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const F32 biased = mul_add(x, splat(1.44269504f), splat(kRounder)), n = biased - kRounder;
  const F32 r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x));
  // A minimax fit on |r| <= ln(2) / 2.
  F32 power = splat(0.00829028152f);
  LANEWISE_UNROLL
  for (const float coefficient : {0.0418981202f, 0.166676372f, 0.499991477f, 0.999999702f, 1.0f})
    power = mul_add(power, r, splat(coefficient));
  return x < -86.5f ? F32{} : power * F32(U32(biased) << 23);
}

LANEWISE_INLINE F32 hyperbolic_tangent(F32 x) {
  const F32 e = exp_of_negative(-2.0f * magnitude_of(x));
  // Near 0, 1 - e cancels, and the Taylor series is exact to f32.
  const F32 square = x * x;
  F32 series = splat(62.0f / 2835);
  LANEWISE_UNROLL
  for (const float coefficient : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f})
    series = mul_add(series, square, splat(coefficient));
  return square < 0.0625f ? x * series : with_sign_of(x, (1.0f - e) / (1.0f + e));
}

LANEWISE_INLINE F32 sigmoid(F32 x) {
  const F32 e = exp_of_negative(-magnitude_of(x));
  return (x < 0.0f ? e : splat(1.0f)) / (1.0f + e);
}
