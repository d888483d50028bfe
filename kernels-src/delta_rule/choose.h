// Which form of the delta rule a GPU runs.
#pragma once

#include "delta_rule/params.h"

namespace lanewise::delta_rule {

// The chunked form keeps 16 columns of the state in a warp's registers. Smaller keys are padded to this size.
inline constexpr int kChunkedKeySize = 128;
// Up to here the recurrent form costs less than the chunked form's second launch, and it rounds nothing.
inline constexpr int kMaxRecurrentTokens = 8;

// The host does not know the lengths of packed sequences, so their mean decides.
constexpr bool is_chunked(const DeltaRuleParams& params) {
  const int64_t sequences = params.offsets.data ? params.sequences : 1;
  return params.key_size <= kChunkedKeySize && params.tokens > kMaxRecurrentTokens * sequences;
}

}  // namespace lanewise::delta_rule
