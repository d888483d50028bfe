// Starts the waves of one block as the hardware would, and takes turns among them.
#pragma once

#include <random>

#include "launch.h"
#include "wave.h"

namespace rdna3 {

std::vector<u64> shuffled(u64 count, std::mt19937_64& random);
Extent coordinates(u64 index, const Extent& extent);

class Block {
 public:
  Block(const Descriptor& descriptor, const Launch& launch, const void* arguments, const Shared& shared);

  void run(const Extent& id, std::mt19937_64& random);

 private:
  void start(int wave_index, const Extent& id);
  u64 advance(int wave_index, u64 steps, const Extent& id);

  const Descriptor& descriptor_;
  const Launch& launch_;
  const void* arguments_;
  const Shared& shared_;
  u32 threads_;
  std::vector<Wave> waves_;
};

}  // namespace rdna3
