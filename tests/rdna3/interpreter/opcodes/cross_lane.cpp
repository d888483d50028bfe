// Operations that move whole values between lanes or registers.
#include "opcodes.h"
#include "shuffle.h"
#include "signature.h"

namespace rdna3 {
namespace {

void shuffle_into(Wave& wave, int destination, int source, const Shuffle& shuffle) {
  Lanes result;
  const u32 mask = shuffle.apply(wave.v[source], wave.exec(), result);
  write_lanes(wave.v[destination], result, mask);
}

Action read_first_lane(Statement& statement) {
  return [source = statement.vector_operand(1), to = statement.operands[0].index](Wave& wave) {
    wave.write_scalar(to, wave.v[source][std::countr_zero(wave.exec()) % kLanes]);
  };
}

Action read_lane(Statement& statement) {
  statement.expect_operands(3);
  return [to = statement.operands[0].index, source = statement.vector_operand(1),
          lane = Uniform(statement.operands[2])](Wave& wave) {
    wave.write_scalar(to, wave.v[source][lane.read(wave) % kLanes]);
  };
}

Action write_lane(Statement& statement) {
  statement.expect_operands(3);
  return [to = statement.vector_operand(0), value = Uniform(statement.operands[1]),
          lane = Uniform(statement.operands[2])](Wave& wave) {
    wave.v[to][lane.read(wave) % kLanes] = u32(value.read(wave));
  };
}

// Each lane picks from its own row of 16, or from the other one.
Decoder permute_row(int row_flip) {
  return [=](Statement& statement) -> Action {
    statement.expect_operands(4);
    const u32 controls = statement.take_bits("op_sel", 0);
    return [=, to = statement.vector_operand(0), source = statement.vector_operand(1),
            low = Uniform(statement.operands[2]), high = Uniform(statement.operands[3])](Wave& wave) {
      const u64 picks = u32(low.read(wave)) | high.read(wave) << 32;
      Shuffle shuffle =
          Shuffle::from([&](int lane) { return ((lane & 16) ^ row_flip) | (picks >> lane % 16 * 4 & 15); });
      shuffle.reads_inactive = controls & 1;
      shuffle.missing_reads_zero = controls & 2;
      shuffle_into(wave, to, source, shuffle);
    };
  };
}

// The next three go through the LDS crossbar without touching its memory, and count as LDS operations.
Action swizzle(Statement& statement) {
  statement.take("offset");  // Printed as a pattern's name, so the bits are simpler.
  statement.loads_first_operand = true;
  const u32 pattern = u16(statement.first_word);
  if (pattern >= 0xc000) throw Fault("unknown modifier: the rotate and FFT swizzles");
  const Shuffle shuffle = Shuffle::from([&](u32 lane) {
    if (pattern & 0x8000) return (lane & ~3) | bit_field(pattern, lane % 4 * 2, 2);
    return ((lane & bit_field(pattern, 0, 5)) | bit_field(pattern, 5, 5)) ^ bit_field(pattern, 10, 5);
  });
  return [=, to = statement.vector_operand(0), source = statement.vector_operand(1)](Wave& wave) {
    wave.scoreboard.issue(Scoreboard::kLds, *wave.current);
    shuffle_into(wave, to, source, shuffle);
  };
}

Decoder permute_by_address(bool pulls) {
  return [=](Statement& statement) -> Action {
    statement.loads_first_operand = true;
    return [=, to = statement.vector_operand(0), address = statement.vector_operand(1),
            source = statement.vector_operand(2),
            offset = u32(statement.take_integer("offset", 0))](Wave& wave) {
      const auto named_by = [&](int lane) { return (wave.v[address][lane] + offset) / 4 % kLanes; };
      Shuffle shuffle =
          Shuffle::from([&](int lane) { return pulls ? i8(named_by(lane)) : Shuffle::kNoLane; });
      if (!pulls) for_each_lane(wave.exec(), [&](int lane) { shuffle.source[named_by(lane)] = i8(lane); });
      wave.scoreboard.issue(Scoreboard::kLds, *wave.current);
      shuffle_into(wave, to, source, shuffle);
    };
  };
}

Decoder swap_fields(u32 field) {
  return [=](Statement& statement) -> Action {
    const int a = statement.vector_operand(0), b = statement.vector_operand(1);
    const auto shift = [&](int i) { return statement.operands[i].half == Operand::kHigh ? 16 : 0; };
    return [=, a_shift = shift(0), b_shift = shift(1)](Wave& wave) {
      for_each_lane(wave.exec(), [&](int lane) {
        const u32 difference = (wave.v[a][lane] >> a_shift ^ wave.v[b][lane] >> b_shift) & field;
        wave.v[a][lane] ^= difference << a_shift;
        wave.v[b][lane] ^= difference << b_shift;
      });
    };
  };
}

// A move whose source or destination register is offset by M0.
Decoder move_relative(bool offsets_source) {
  return [=](Statement& statement) -> Action {
    statement.expect_operands(2);
    const Operand source = statement.operands[1];
    const bool is_vector = source.kind == Operand::kVector;
    return
        [=, to = statement.vector_operand(0), uniform = is_vector ? Uniform() : Uniform(source)](Wave& wave) {
          const u64 index = u64{wave.s[kM0]} + (offsets_source ? source.index : to);
          if (index >= u64(wave.vector_registers))
            throw Fault(format("v%lu is past the kernel's registers", index));
          RegisterSet indexed;
          indexed.add(true, int(index));
          wave.scoreboard.check_ready(indexed);
          Lanes values;
          values.fill(u32(uniform.read(wave)));
          if (is_vector) values = wave.v[offsets_source ? index : source.index];
          write_lanes(wave.v[offsets_source ? to : index], values, wave.exec());
        };
  };
}

}  // namespace

void add_cross_lane(Opcodes& opcodes) {
  opcodes.insert({
      {"v_readfirstlane_b32", read_first_lane},
      {"v_readlane_b32", read_lane},
      {"v_writelane_b32", write_lane},
      {"v_permlane16_b32", permute_row(0)},
      {"v_permlanex16_b32", permute_row(16)},
      {"ds_swizzle_b32", swizzle},
      {"ds_bpermute_b32", permute_by_address(true)},
      {"ds_permute_b32", permute_by_address(false)},
      {"v_swap_b32", swap_fields(0xffffffff)},
      {"v_swap_b16", swap_fields(0xffff)},
      {"v_movrels_b32", move_relative(true)},
      {"v_movreld_b32", move_relative(false)},
  });
}

}  // namespace rdna3
