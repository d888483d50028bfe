#include "vector_alu.h"

#include <numeric>

#include "shuffle.h"

namespace rdna3 {
namespace {

// The modifiers that hold a bit for each source.
struct Selectors {
  u32 op_sel = 0, op_sel_hi = 0, neg_lo = 0, neg_hi = 0;
};

// How one source becomes 32 values.
class Source {
 public:
  Source() = default;

  Source(const Operand& operand, Type type, const Selectors& selectors, int position) {
    const auto chosen = [&](u32 bits) { return bool(bits >> position & 1); };
    if (type.kind == Type::kMixed) {
      widens_ = chosen(selectors.op_sel_hi);
      type = widens_ ? type_of<f16>() : type_of<f32>();
    }
    origin_ = type.kind == Type::kLaneId         ? kLaneId
              : type.kind == Type::kFlag         ? kMask
              : operand.kind == Operand::kVector ? kVector
                                                 : kUniform;
    registers_ = type.registers();
    index_ = operand.index;
    if (origin_ != kVector) uniform_ = Uniform(operand, type);
    if (origin_ == kVector && operand.count != registers_)
      throw Fault("a vector operand has the wrong width");

    const bool high =
        operand.half == Operand::kUnnamed ? chosen(selectors.op_sel) : operand.half == Operand::kHigh;
    if (type.bits == 16) low_shift_ = 16 * high;
    if (type.packed) high_shift_ = 16 * chosen(selectors.op_sel_hi);
    if (type.bits != 16 && high && origin_ != kMask) throw Fault("unknown modifier op_sel");

    const u32 sign = type.bits == 16 && !widens_ ? 0x8000 : 0x80000000;
    if (operand.absolute) keep_ = ~sign;
    if (operand.negated || chosen(selectors.neg_lo)) flip_ = sign;
    if (chosen(selectors.neg_hi)) flip_ |= 0x80000000;
    const bool changes_sign = keep_ != ~0u || flip_ != 0;
    if ((changes_sign && (type.bits == 64 || (type.packed && !type.is_float()))) ||
        (chosen(selectors.neg_hi) && !type.packed)) {
      throw Fault("unknown modifier neg or abs");
    }
    plain_ = !changes_sign && !widens_ && low_shift_ == 0 && high_shift_ == 16;
  }

  // The register itself where that will do, and otherwise `spare`, filled.
  const Lanes* read(const Wave& wave, Lanes* spare) const {
    const Lanes* values = origin_ == kVector ? &wave.v[index_] : spread(wave, spare);
    if (plain_) return values;
    const Lanes raw = *values;
    for (int lane = 0; lane < kLanes; ++lane) {
      u32 bits = (raw[lane] >> low_shift_ & 0xffff) | raw[lane] >> high_shift_ << 16;
      if (widens_) bits = to_bits(f32(from_bits<f16>(bits)));
      (*spare)[lane] = (bits & keep_) ^ flip_;
    }
    return spare;
  }

 private:
  enum Origin { kVector, kUniform, kMask, kLaneId };

  const Lanes* spread(const Wave& wave, Lanes* spare) const {
    const u64 value = uniform_.read(wave);
    if (origin_ == kUniform) {
      spare[0].fill(u32(value));
      if (registers_ == 2) spare[1].fill(u32(value >> 32));
    } else if (origin_ == kMask) {
      for (int lane = 0; lane < kLanes; ++lane) (*spare)[lane] = has_lane(u32(value), lane);
    } else {
      std::iota(spare->begin(), spare->end(), 0);
    }
    return spare;
  }

  Origin origin_ = kUniform;
  bool plain_ = true, widens_ = false;
  int index_ = 0, registers_ = 1;
  Uniform uniform_;
  u32 low_shift_ = 0, high_shift_ = 16;  // Where each half of the value comes from.
  u32 keep_ = ~0u, flip_ = 0;
};

template <class T>
T clamp_to_unit(T value) {
  return value > 0 ? least(value, T(1)) : T(0);
}

class VectorInstruction {
 public:
  VectorInstruction(Statement& statement, const Signature& signature, LaneLoop loop)
      : loop_(loop), arity_(signature.arity), has_value_(signature.has_value), result_(signature.result) {
    std::vector<Operand>& operands = statement.operands;
    const size_t first_source = signature.has_value + signature.has_flag;
    if (operands.size() < first_source) throw Fault("the destination is missing");
    if (has_value_) destination_ = statement.vector_operand(0, result_.registers());
    if (signature.has_flag) flag_destination_ = operands[first_source - 1].index;

    const Type first = signature.sources[0];
    Selectors selectors;
    selectors.op_sel = statement.take_bits("op_sel", 0);
    if (first.packed || first.kind == Type::kMixed)
      selectors.op_sel_hi = statement.take_bits("op_sel_hi", first.packed ? 7 : 0);
    if (first.packed) {
      selectors.neg_lo = statement.take_bits("neg_lo", 0);
      selectors.neg_hi = statement.take_bits("neg_hi", 0);
    }
    // The item of op_sel after the listed sources is the destination's.
    const u32 source_bits = (1u << (operands.size() - first_source)) - 1;
    writes_high_ = operands[0].half == Operand::kHigh || selectors.op_sel > source_bits;
    if (writes_high_ && !writes_half()) throw Fault("unknown modifier op_sel");
    selectors.op_sel &= source_bits;

    for (size_t i = 0; i < arity_; ++i) {
      const Type type = signature.sources[i];
      if (first_source + i == operands.size()) operands.push_back(implied(type, operands[0]));
      sources_[i] = Source(operands[first_source + i], type, selectors, i);
    }
    statement.expect_operands(first_source + arity_);
    clamps_ = result_.kind == Type::kFloat && result_.bits <= 32 && statement.take("clamp");
    dpp_ = take_dpp(statement);
  }

  void operator()(Wave& wave) const {
    Lanes spare[Signature::kMaxSources][2], shuffled, result[2];
    LaneSources sources;
    for (size_t i = 0; i < arity_; ++i) sources[i] = sources_[i].read(wave, spare[i]);
    u32 mask = wave.exec();
    if (dpp_) {
      mask = dpp_->apply(*sources[0], mask, shuffled);
      sources[0] = &shuffled;
    }
    const u32 flags = loop_(sources, result);
    if (has_value_) write(wave, result, mask);
    wave.write_scalar(flag_destination_, flags & mask);
  }

 private:
  static Operand implied(Type type, const Operand& destination) {
    if (type.kind == Type::kLaneId) return {};
    return type.kind == Type::kFlag ? Operand::scalar(kVcc) : destination;
  }

  bool writes_half() const { return result_.bits == 16 && !result_.packed; }

  void clamp(Lanes& values) const {
    for (u32& bits : values) {
      const auto [low, high] = from_bits<Pair<f16>>(bits);
      bits = result_.bits == 32 ? to_bits(clamp_to_unit(from_bits<f32>(bits)))
                                : to_bits(Pair<f16>{clamp_to_unit(low), clamp_to_unit(high)});
    }
  }

  void write(Wave& wave, Lanes* result, u32 mask) const {
    Lanes* target = &wave.v[destination_];
    if (clamps_) clamp(*result);
    if (writes_half()) {  // The other half keeps its value.
      const u32 shift = 16 * writes_high_, half = 0xffffu << shift;
      for (int lane = 0; lane < kLanes; ++lane) {
        (*result)[lane] = ((*result)[lane] << shift & half) | ((*target)[lane] & ~half);
      }
    }
    write_lanes(target[0], result[0], mask);
    if (result_.bits == 64) write_lanes(target[1], result[1], mask);
  }

  LaneLoop loop_;
  size_t arity_;
  bool has_value_, writes_high_ = false, clamps_ = false;
  Type result_;
  int destination_ = 0, flag_destination_ = kNull;
  std::array<Source, Signature::kMaxSources> sources_;
  std::optional<Shuffle> dpp_;
};

}  // namespace

Decoder vector_decoder(const Signature& signature, LaneLoop loop) {
  return [=](Statement& statement) { return VectorInstruction(statement, signature, loop); };
}

void add_vector(Opcodes& opcodes, std::initializer_list<VectorOpcode> rows) {
  for (const VectorOpcode& row : rows) opcodes.emplace(row.name, row.decoder);
}

}  // namespace rdna3
