// Access to the block's local data share.
#include "opcodes.h"
#include "transfer.h"

namespace rdna3 {
namespace {

Pointers locate(const Wave& wave, int address_register, u32 offset, int bytes) {
  const std::span<u8> lds = wave.shared->lds;
  Lanes addresses;
  Pointers pointers;
  u32 outside = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    addresses[lane] = wave.v[address_register][lane] + offset;
    pointers[lane] = lds.data() + addresses[lane];
    outside |= u32{u64{addresses[lane]} + bytes > lds.size()} << lane;
  }
  for_each_lane(outside & wave.exec(), [&](int lane) {
    throw Fault(
        format("%d bytes at %u are outside the block's %zu bytes of LDS", bytes, addresses[lane], lds.size()),
        lane);
  });
  if (wave.shared->counters)
    wave.shared->counters->count_lds_access(wave.current, addresses, wave.exec(), bytes);
  return pointers;
}

// An instruction has one offset in bytes, or two in units of `stride` bytes.
std::vector<u32> take_offsets(Statement& statement, int stride) {
  const auto take = [&](const char* name) { return u32(statement.take_integer(name, 0)); };
  if (stride == 0) return {take("offset")};
  return {take("offset0") * stride, take("offset1") * stride};
}

Decoder lds_load(Format format, int stride = 0) {
  return [=](Statement& statement) -> Action {
    statement.expect_operands(2);
    statement.loads_first_operand = true;
    const std::vector<u32> offsets = take_offsets(statement, stride);
    return [=, to = statement.vector_operand(0, offsets.size() * format.registers()),
            address = statement.vector_operand(1)](Wave& wave) {
      Pointers pointers[2];  // Both come first, since the first load may overwrite the address.
      for (size_t i = 0; i < offsets.size(); ++i)
        pointers[i] = locate(wave, address, offsets[i], format.bytes);
      wave.scoreboard.issue(Scoreboard::kLds, *wave.current);
      for (size_t i = 0; i < offsets.size(); ++i)
        load(wave, pointers[i], format, to + i * format.registers());
    };
  };
}

Decoder lds_store(Format format, int stride = 0) {
  return [=](Statement& statement) -> Action {
    const std::vector<u32> offsets = take_offsets(statement, stride);
    statement.expect_operands(1 + offsets.size());
    const std::array from = {statement.vector_operand(1, format.registers()),
                             statement.vector_operand(offsets.size(), format.registers())};
    return [=, address = statement.vector_operand(0)](Wave& wave) {
      wave.scoreboard.issue(Scoreboard::kLds, *wave.current);
      for (size_t i = 0; i < offsets.size(); ++i)
        store(wave, locate(wave, address, offsets[i], format.bytes), format, from[i]);
    };
  };
}

Decoder lds_atomic(Update update, bool returns, int values = 1) {
  return [=](Statement& statement) -> Action {
    statement.expect_operands(returns + 1 + values);
    statement.loads_first_operand = returns;
    const Atomic atomic{update, statement.vector_operand(returns + 1),
                        statement.vector_operand(returns + values),
                        returns ? statement.vector_operand(0) : -1};
    return
        [=, address = statement.vector_operand(returns), offset = take_offsets(statement, 0)[0]](Wave& wave) {
          wave.scoreboard.issue(Scoreboard::kLds, *wave.current);
          atomic.run(wave, locate(wave, address, offset, sizeof(u32)));
        };
  };
}

}  // namespace

void add_lds(Opcodes& opcodes) {
  for (const auto& row : kLoads) opcodes[std::string("ds_load_") + row.lds_name] = lds_load(row.format);
  for (const auto& row : kStores) opcodes[std::string("ds_store_") + row.lds_name] = lds_store(row.format);
  for (const int bytes : {4, 8}) {
    const std::string type = "_b" + std::to_string(8 * bytes);
    opcodes["ds_load_2addr" + type] = lds_load({bytes}, bytes);
    opcodes["ds_load_2addr_stride64" + type] = lds_load({bytes}, 64 * bytes);
    opcodes["ds_store_2addr" + type] = lds_store({bytes}, bytes);
    opcodes["ds_store_2addr_stride64" + type] = lds_store({bytes}, 64 * bytes);
  }
  for (const auto& [name, update] : atomic_updates()) {
    opcodes["ds_" + name] = lds_atomic(update, false);
    opcodes["ds_" + std::string(name).insert(name.find('_'), "_rtn")] = lds_atomic(update, true);
  }
  opcodes["ds_storexchg_rtn_b32"] = lds_atomic([](u32, u32 value, u32) { return value; }, true);
  opcodes["ds_cmpstore_b32"] = lds_atomic(compare_and_swap, false, 2);
  opcodes["ds_cmpstore_rtn_b32"] = lds_atomic(compare_and_swap, true, 2);
}

}  // namespace rdna3
