#include "block.h"

#include <numeric>

namespace rdna3 {
namespace {

// Descriptor::properties of a wave32 kernel whose only user SGPRs point at its arguments.
constexpr u16 kWantsArguments = 1 << 3, kWave32 = 1 << 10;
// Round to nearest, keep subnormals, IEEE minimum and maximum, and clamp NaN to 0.
constexpr u32 kFloatMode = 0xf0 | 1 << 21 | 1 << 23;

}  // namespace

std::vector<u64> shuffled(u64 count, std::mt19937_64& random) {
  std::vector<u64> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  return order;
}

Extent coordinates(u64 index, const Extent& extent) {
  return {u32(index % extent[0]), u32(index / extent[0] % extent[1]), u32(index / extent[0] / extent[1])};
}

Block::Block(const Descriptor& descriptor, const Launch& launch, const void* arguments, const Shared& shared)
    : descriptor_(descriptor),
      launch_(launch),
      arguments_(arguments),
      shared_(shared),
      threads_(launch.block[0] * launch.block[1] * launch.block[2]),
      waves_((threads_ + kLanes - 1) / kLanes) {
  if ((descriptor.properties & ~kWantsArguments) != kWave32) {
    throw Fault(format("kernel properties %#x: only wave32 with an argument pointer is supported",
                       descriptor.properties));
  }
  if (descriptor.float_mode() != kFloatMode) throw Fault("only the default floating-point mode is supported");
  for (Wave& wave : waves_) {
    wave.shared = &shared;
    wave.vector_registers = descriptor.vector_registers();
    wave.scratch.resize(u64{descriptor.scratch_bytes} * kLanes);
  }
}

void Block::start(int wave_index, const Extent& id) {
  Wave& wave = waves_[wave_index];
  for (int i = 0; i < wave.vector_registers; ++i) wave.v[i].fill(kPoison);
  wave.s.fill(kPoison);
  poison(wave.scratch);
  wave.s[kNull] = wave.s[kExec] = wave.s[kExec + 1] = 0;
  if (descriptor_.properties & kWantsArguments) wave.write_scalar(0, u64(arguments_), 2);
  for (int axis = 0, sgpr = descriptor_.user_sgprs(); axis < 3; ++axis) {
    if (descriptor_.wants_block_id(axis)) wave.s[sgpr++] = id[axis];
  }
  for (u32 lane = 0, thread = wave_index * kLanes; lane < kLanes && thread < threads_; ++lane, ++thread) {
    const auto [x, y, z] =
        thread < launch_.block[0] ? Extent{thread, 0, 0} : coordinates(thread, launch_.block);
    wave.v[0][lane] = x | y << 10 | z << 20;
    wave.s[kExec] |= 1u << lane;
  }
  wave.scc = true;
  wave.state = Wave::kRunning;
  wave.next = shared_.program.instructions.data();
  wave.scoreboard.clear();
}

u64 Block::advance(int wave_index, u64 steps, const Extent& id) {
  Wave& wave = waves_[wave_index];
  u64 step = 0;
  try {
    for (; step < steps && wave.state == Wave::kRunning; ++step) {
      wave.current = wave.next++;
      wave.scoreboard.check_ready(wave.current->uses);
      wave.current->run(wave);
      if (shared_.counters) shared_.counters->count_step(wave.current, wave.next);
    }
  } catch (const Fault& fault) {
    const std::string lane = fault.lane == Fault::kWholeWave ? "all lanes" : format("lane %d", fault.lane);
    throw Fault(format("%s\n  at %#lx `%s`\n  in block (%u, %u, %u), wave %d, %s", fault.what(),
                       wave.current->address, wave.current->text.c_str(), id[0], id[1], id[2], wave_index,
                       lane.c_str()));
  }
  return step;
}

void Block::run(const Extent& id, std::mt19937_64& random) {
  poison(shared_.lds);
  for (size_t i = 0; i < waves_.size(); ++i) start(i, id);
  const auto any_is = [&](Wave::State state) { return std::ranges::count(waves_, state, &Wave::state) > 0; };

  for (u64 steps = 0; any_is(Wave::kRunning);) {
    // Mostly a wave runs as far ahead of the others as barriers let it, which is what exposes a missing one.
    // Short turns mix the waves finely instead.
    const bool short_turns = random() % 4 == 0;
    for (const u64 i : shuffled(waves_.size(), random)) {
      steps += advance(i, short_turns ? 1 + random() % 64 : 1 << 16, id);
    }
    if (steps > launch_.step_limit) {
      throw Fault(
          format("block (%u, %u, %u) has not ended after %lu instructions", id[0], id[1], id[2], steps));
    }
    if (any_is(Wave::kRunning)) continue;
    for (Wave& wave : waves_) {
      if (wave.state == Wave::kAtBarrier) wave.state = Wave::kRunning;
    }
  }
}

}  // namespace rdna3
