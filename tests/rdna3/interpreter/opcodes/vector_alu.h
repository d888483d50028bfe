// Turns a function of one lane's values into a vector opcode:
//
//   {"v_add_f32", [](f32 a, f32 b) { return a + b; }},
//
// A bool parameter is the lane's bit of a mask, and a bool result is written to one. Parameters beyond the
// listed operands are VCC if bool, and otherwise the destination, as in v_fmac. Only the loop over the lanes
// is compiled for each opcode: modifiers, halves, DPP and EXEC are applied around it.
#pragma once

#include "opcodes.h"
#include "signature.h"

namespace rdna3 {

// Each source's register. A 64-bit one goes on into the next.
using LaneSources = std::array<const Lanes*, Signature::kMaxSources>;
// Fills one or two registers, and returns the lanes' flags.
using LaneLoop = u32 (*)(const LaneSources& sources, Lanes* result);

Decoder vector_decoder(const Signature& signature, LaneLoop loop);

struct VectorOpcode {
  template <class F>
  VectorOpcode(std::string name, F) : name(std::move(name)), decoder(decoder_for<F>(+F{})) {}

  std::string name;
  Decoder decoder;

 private:
  template <class T>
  static T read(const Lanes* source, int lane) {
    return from_bits<T>(sizeof(T) == 8 ? source[0][lane] | u64{source[1][lane]} << 32 : source[0][lane]);
  }

  template <class F, class R, class... Sources, size_t... kIndex>
  [[gnu::flatten]] static u32 loop(const LaneSources sources, Lanes* __restrict result,
                                   std::index_sequence<kIndex...>) {
    using Out = Outputs<R>;
    u32 flags = 0;
#pragma clang loop unroll(disable)  // Unrolled first, it would not vectorize.
    for (int lane = 0; lane < kLanes; ++lane) {
      const R outputs = F{}(read<Sources>(sources[kIndex], lane)...);
      if constexpr (Out::kHasFlag) flags |= u32{Out::flag(outputs)} << lane;
      if constexpr (Out::kHasValue) {
        const u64 bits = to_bits(Out::value(outputs));
        result[0][lane] = u32(bits);
        if constexpr (sizeof(typename Out::Value) == 8) result[1][lane] = u32(bits >> 32);
      }
    }
    return flags;
  }

  template <class F, class R, class... Sources>
  static Decoder decoder_for(R (*)(Sources...)) {
    static constexpr Signature kSignature = Signature::of<R, Sources...>();
    return vector_decoder(kSignature, [](const LaneSources& sources, Lanes* result) {
      return loop<F, R, Sources...>(sources, result, std::index_sequence_for<Sources...>{});
    });
  }
};

void add_vector(Opcodes& opcodes, std::initializer_list<VectorOpcode> rows);

// The function that applies the 16-bit function F to both halves.
template <class F, class R, class... Sources>
auto on_both_halves(R (*)(Sources...)) {
  return [](Pair<Sources>... sources) { return Pair<R>{F{}(sources.low...), F{}(sources.high...)}; };
}

template <class F>
auto packed(F function) {
  return on_both_halves<F>(+function);
}

// The minimum and maximum family, which is the same for every type.
template <class T>
void add_extremes(Opcodes& opcodes, const std::string& type) {
  constexpr auto min = [](T a, T b) { return least(a, b); };
  constexpr auto max = [](T a, T b) { return most(a, b); };
  add_vector(opcodes, {
                          {"v_min_" + type, min},
                          {"v_max_" + type, max},
                          {"v_min3_" + type, [](T a, T b, T c) { return least(least(a, b), c); }},
                          {"v_max3_" + type, [](T a, T b, T c) { return most(most(a, b), c); }},
                          {"v_minmax_" + type, [](T a, T b, T c) { return most(least(a, b), c); }},
                          {"v_maxmin_" + type, [](T a, T b, T c) { return least(most(a, b), c); }},
                          {"v_med3_" + type,
                           [](T a, T b, T c) {
                             return a != a || b != b || c != c ? least(least(a, b), c)
                                                               : most(least(a, b), least(most(a, b), c));
                           }},
                      });
  if constexpr (sizeof(T) == 2) {
    add_vector(opcodes, {{"v_pk_min_" + type, packed(min)}, {"v_pk_max_" + type, packed(max)}});
  }
}

}  // namespace rdna3
