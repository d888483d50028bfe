// D = A B + C on 16 x 16 tiles.
//
// Lane l holds row l % 16 of A and column l % 16 of B, with k packed from the low bits of the first register
// on. Register r of C and D holds row 2 r + l / 16, column l % 16.
#include "opcodes.h"
#include "signature.h"

namespace rdna3 {
namespace {

constexpr int kTile = 16, kSumRegisters = 8;

template <class Sum>
using Row = Sum __attribute__((vector_size(kTile * sizeof(Sum))));

// The two halves of the wave each feed their own multipliers, and nothing says which copy is used.
void check_halves_agree(const Lanes* registers, int count, int first, char matrix) {
  for (int r = 0; r < count; ++r) {
    const u32* low = registers[r].data();
    if (std::memcmp(low, low + kTile, kTile * sizeof(u32)) == 0) continue;
    const int lane = int(std::mismatch(low, low + kTile, low + kTile).first - low);
    throw Fault(
        format("WMMA operand %c differs between half-waves: v%d holds %#x in lane %d and %#x in lane %d",
               matrix, first + r, low[lane], lane, low[lane + kTile], lane + kTile),
        lane + kTile);
  }
}

// Fills by_k[k][i] with element k of lane i. T is the element's float type, or void for integers.
template <class T, int kBits, class Sum>
void unpack(const Lanes* registers, bool is_signed, Row<Sum>* by_k) {
  for (int k = 0; k < kTile; ++k) {
    const auto words = read_unaligned<Row<u32>>(&registers[k * kBits / 32]);
    const Row<u32> top = words << (32 - kBits - k * kBits % 32), field = top >> (32 - kBits);
    if constexpr (std::is_same_v<T, bf16>) {
      by_k[k] = Row<f32>(field << 16);
    } else if constexpr (std::is_same_v<T, f16>) {
      by_k[k] = __builtin_convertvector(Row<f16>(__builtin_convertvector(field, Row<u16>)), Row<f32>);
    } else {
      by_k[k] = is_signed ? Row<u32>(Row<i32>(top) >> (32 - kBits)) : field;
    }
  }
}

template <class T, int kBits>
Action multiply(Statement& statement) {
  constexpr bool kInteger = std::is_void_v<T>;
  constexpr int kRegisters = kTile * kBits / 32;
  using Sum = std::conditional_t<kInteger, u32, f32>;

  statement.expect_operands(4);
  const int d = statement.vector_operand(0, kSumRegisters);
  const int a = statement.vector_operand(1, kRegisters), b = statement.vector_operand(2, kRegisters);
  const bool has_c = statement.operands[3].kind == Operand::kVector;
  const int c = has_c ? statement.vector_operand(3, kSumRegisters) : 0;
  const Uniform constant = has_c ? Uniform() : Uniform(statement.operands[3], type_of<Sum>());
  const u32 signs = kInteger ? statement.take_bits("neg_lo", 0) : 0;

  return [=](Wave& wave) {
    if (wave.exec() != kAllLanes) throw Fault("WMMA runs with a lane inactive", std::countr_one(wave.exec()));
    check_halves_agree(&wave.v[a], kRegisters, a, 'A');
    check_halves_agree(&wave.v[b], kRegisters, b, 'B');
    Row<Sum> a_by_k[kTile], b_by_k[kTile], sums[kTile];
    unpack<T, kBits, Sum>(&wave.v[a], signs & 1, a_by_k);
    unpack<T, kBits, Sum>(&wave.v[b], signs & 2, b_by_k);
    if (has_c) {
      std::memcpy(sums, &wave.v[c], sizeof(sums));  // The registers, end to end, are the rows in order.
    } else {
      std::ranges::fill(sums, std::bit_cast<Row<Sum>>(Row<u32>{} + u32(constant.read(wave))));
    }
    for (int k = 0; k < kTile; ++k) {
#pragma clang fp contract(fast)
#pragma unroll
      for (int row = 0; row < kTile; ++row) {
        sums[row] += read_unaligned<Sum>(reinterpret_cast<const Sum*>(&a_by_k[k]) + row) * b_by_k[k];
      }
    }
    std::memcpy(&wave.v[d], sums, sizeof(sums));
  };
}

}  // namespace

void add_wmma(Opcodes& opcodes) {
  opcodes.insert({
      {"v_wmma_f32_16x16x16_f16", multiply<f16, 16>},
      {"v_wmma_f32_16x16x16_bf16", multiply<bf16, 16>},
      {"v_wmma_i32_16x16x16_iu8", multiply<void, 8>},
      {"v_wmma_i32_16x16x16_iu4", multiply<void, 4>},
  });
}

}  // namespace rdna3
