// The planar formats, and the dispatch from a run-time choice of one to its type.
#pragma once

#include <type_traits>

#include "formats/int4/format.h"
#include "formats/iq4_nl/format.h"
#include "formats/iq4_xs/format.h"
#include "formats/nvfp4/format.h"
#include "formats/q3_k/format.h"
#include "formats/q4_0/format.h"
#include "formats/q4_1/format.h"
#include "formats/q4_k/format.h"
#include "formats/q5_0/format.h"
#include "formats/q5_1/format.h"
#include "formats/q5_k/format.h"
#include "formats/q6_k/format.h"
#include "formats/q8_0/format.h"

namespace lanewise::planar {

template <class... Types>
struct List {
  static constexpr int kCount = sizeof...(Types);

  // Calls body(type, place) for the types in turn, until it returns true.
  template <class Body>
  LANEWISE_INLINE static bool find(Body body) {
    int place = 0;
    return (body(Types{}, place++) || ...);
  }
};

// Files store a format's name, never its place here. The kernels test the earlier ones first.
using Formats = List<Q4_K, Q6_K, Q8_0, Nvfp4, Q5_K, Iq4Xs, Q3_K, Q4_0, Q4_1, Q5_0, Q5_1, Iq4Nl,
                     Int4Groups<DType::kBF16>, Int4Groups<DType::kF16>, Int4Groups<DType::kF32>>;
using CodeKinds = List<Int3, Int4, Int5, Int6, Int8, Iq4, E2m1>;

// Calls body with a value of the format's type.
template <class Body>
LANEWISE_INLINE void with_format(int format, Body body) {
  if (!Formats::find([&](auto type, int place) { return place == format && (body(type), true); }))
    __builtin_unreachable();
}

// Calls body with a value of the format's kind of codes, from one place for each kind.
template <class Body>
LANEWISE_INLINE void with_codes(int format, Body body) {
  const bool is_found = CodeKinds::find([&](auto codes, int) {
    uint32_t users = 0;
    Formats::find([&](auto type, int place) {
      users |= uint32_t{std::is_same_v<typename decltype(type)::Codes, decltype(codes)>} << place;
      return false;
    });
    return (users >> format & 1) && (body(codes), true);
  });
  if (!is_found) __builtin_unreachable();
}

// As with_format, for a format that is known to have these codes.
template <class Codes, class Body>
LANEWISE_INLINE void with_format_of(int format, Body body) {
  with_format(format, [&](auto type) {
    if constexpr (std::is_same_v<typename decltype(type)::Codes, Codes>) {
      body(type);
    } else {
      __builtin_unreachable();
    }
  });
}

}  // namespace lanewise::planar
