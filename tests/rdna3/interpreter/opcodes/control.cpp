// Branches, waits, barriers and hints.
#include "opcodes.h"
#include "signature.h"

namespace rdna3 {
namespace {

constexpr u64 kWordBytes = 4;

// `tested` is the scalar register that the condition reads, if any.
Decoder branch_if(bool (*condition)(const Wave&), int tested = kNull) {
  return [=](Statement& statement) -> Action {
    statement.expect_operands(1);
    const u64 address = statement.address + kWordBytes * (1 + i16(statement.operands[0].integer));
    statement.operands.push_back(Operand::scalar(tested));
    return [=, target = static_cast<const Instruction*>(nullptr)](Wave& wave) mutable {
      if (!condition(wave)) return;
      if (!target) target = wave.shared->program.at(address);
      wave.next = target;
    };
  };
}

Action get_pc(Statement& statement) {
  statement.expect_operands(1);
  return [index = statement.operands[0].index, next = statement.address + kWordBytes](Wave& wave) {
    wave.write_scalar(index, wave.shared->image_address + next, 2);
  };
}

Action set_pc(Statement& statement) {
  statement.expect_operands(1);
  return [address = Uniform(statement.operands[0], type_of<u64>())](Wave& wave) {
    wave.next = wave.shared->program.at(address.read(wave) - wave.shared->image_address);
  };
}

Action wait_count(Statement& statement) {
  constexpr i64 kNoWait = 63;
  statement.expect_operands(0);
  statement.take("expcnt");  // It counts graphics exports.
  return [vm = statement.take_integer("vmcnt", kNoWait),
          lgkm = statement.take_integer("lgkmcnt", kNoWait)](Wave& wave) {
    wave.scoreboard.wait_vmcnt(vm);
    wave.scoreboard.wait_lgkmcnt(lgkm);
  };
}

Decoder always(Action action) {
  return [=](Statement&) { return action; };
}

// Timing, cache and ordering hints, which change no value here.
Action hint(Statement& statement) {
  statement.modifiers.clear();
  return [](Wave&) {};
}

}  // namespace

void add_control(Opcodes& opcodes) {
  opcodes.insert({
      {"s_branch", branch_if([](const Wave&) { return true; })},
      {"s_cbranch_scc0", branch_if([](const Wave& wave) { return !wave.scc; })},
      {"s_cbranch_scc1", branch_if([](const Wave& wave) { return wave.scc; })},
      {"s_cbranch_vccz", branch_if([](const Wave& wave) { return wave.s[kVcc] == 0; }, kVcc)},
      {"s_cbranch_vccnz", branch_if([](const Wave& wave) { return wave.s[kVcc] != 0; }, kVcc)},
      {"s_cbranch_execz", branch_if([](const Wave& wave) { return wave.exec() == 0; })},
      {"s_cbranch_execnz", branch_if([](const Wave& wave) { return wave.exec() != 0; })},
      {"s_getpc_b64", get_pc},
      {"s_setpc_b64", set_pc},
      {"s_waitcnt", wait_count},
      {"s_barrier", always([](Wave& wave) {
         wave.scoreboard.check_lds_stores_done();
         wave.state = Wave::kAtBarrier;
       })},
      {"s_endpgm", always([](Wave& wave) { wave.state = Wave::kEnded; })},
      {"s_trap", always([](Wave&) { throw Fault("the kernel trapped"); })},
      {"s_code_end", always([](Wave&) { throw Fault("ran past the end of the kernel"); })},
      // A zero word, with which the linker pads a kernel.
      {"v_illegal", always([](Wave&) { throw Fault("ran an illegal instruction"); })},
  });
  for (const char* name : {"s_nop", "v_nop", "s_clause", "s_delay_alu", "s_sleep", "s_setprio",
                           "s_waitcnt_depctr", "s_waitcnt_vscnt", "s_set_inst_prefetch_distance",
                           "s_sendmsg sendmsg:MSG_DEALLOC_VGPRS", "buffer_gl0_inv", "buffer_gl1_inv"}) {
    opcodes.emplace(name, hint);
  }
}

}  // namespace rdna3
