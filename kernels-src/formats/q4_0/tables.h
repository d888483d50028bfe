// The look-up table of Q4_0's CPU decoder.
#pragma once

#include "arch/cpu/nibbles.h"
#include "formats/q4_0/format.h"

namespace lanewise::cpu {

// -8 to 7.
inline constexpr NibbleTable kQ4Values =
    nibble_table({0xC100, 0xC0E0, 0xC0C0, 0xC0A0, 0xC080, 0xC040, 0xC000, 0xBF80,  //
                  0x0000, 0x3F80, 0x4000, 0x4040, 0x4080, 0x40A0, 0x40C0, 0x40E0});

}  // namespace lanewise::cpu
