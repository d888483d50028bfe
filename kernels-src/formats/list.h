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
struct List {};

// Files store a format's name, never its place here. The kernels test the earlier ones first.
using Formats = List<Q4_K, Q6_K, Q8_0, Nvfp4, Q5_K, Iq4Xs, Q3_K, Q4_0, Q4_1, Q5_0, Q5_1, Iq4Nl,
                     Int4Groups<DType::kBF16>, Int4Groups<DType::kF16>, Int4Groups<DType::kF32>>;
using CodeKinds = List<Int4, Int6, Int8, E2m1, Int5, Iq4, Int3>;

// Calls body(format, place) for each.
template <class Body, class... Types>
LANEWISE_INLINE constexpr void for_each(List<Types...>, Body body) {
  int place = 0;
  (body(Types{}, place++), ...);
}

// A bit for each format that has these codes, or for every format if they are void.
template <class Codes, class... Types>
LANEWISE_INLINE constexpr uint32_t places_with(List<Types...>) {
  uint32_t places = 0, place = 0;
  ((places |= uint32_t{std::is_void_v<Codes> || std::is_same_v<typename Types::Codes, Codes>} << place++),
   ...);
  return places;
}

// In both searches the last candidate is taken untested. Given a way out with no call, a compiler would keep
// what the body writes in registers from one call to the next.
template <uint32_t kPlaces, int kPlace, class Body, class First, class... Rest>
LANEWISE_INLINE void find_format(List<First, Rest...>, int format, Body& body) {
  if constexpr (kPlaces >> kPlace & 1) {
    if (kPlaces >> kPlace == 1 || format == kPlace) return body(First{});
  }
  if constexpr (kPlaces >> kPlace > 1) find_format<kPlaces, kPlace + 1>(List<Rest...>{}, format, body);
}

template <class Body, class First, class... Rest>
LANEWISE_INLINE void find_codes(List<First, Rest...>, int format, Body& body) {
  constexpr uint32_t kPlaces = places_with<First>(Formats{});
  if (sizeof...(Rest) == 0 || kPlaces >> format & 1) return body(First{});
  if constexpr (sizeof...(Rest) > 0) find_codes(List<Rest...>{}, format, body);
}

// Calls body with a value of the format's type. If its codes are known, only the formats that have them are
// compiled.
template <class Codes = void, class Body>
LANEWISE_INLINE void with_format(int format, Body body) {
  find_format<places_with<Codes>(Formats{}), 0>(Formats{}, format, body);
}

// Calls body with a value of the format's kind of codes.
template <class Body>
LANEWISE_INLINE void with_codes(int format, Body body) {
  find_codes(CodeKinds{}, format, body);
}

}  // namespace lanewise::planar
