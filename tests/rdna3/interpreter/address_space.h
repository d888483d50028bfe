// The host memory that a kernel may touch: the elements of its call's tensors, and nothing between them.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "numbers.h"

namespace rdna3 {

class Region {
 public:
  // A strided tensor. Strides count elements.
  Region(const void* data, std::span<const i64> sizes, std::span<const i64> strides, i64 element_bytes,
         bool writable);
  Region(const void* data, i64 bytes, bool writable, std::string label);

  bool holds(u64 address, u64 bytes) const;

  u64 base, extent;  // From its first byte to just past its last.
  bool writable;
  std::string label;

 private:
  struct Axis {
    u64 size, stride;  // The stride counts bytes.
  };

  u64 run_bytes_;           // Of each gapless run.
  std::vector<Axis> axes_;  // Over the runs, widest stride first.
};

class AddressSpace {
 public:
  void add(const Region& region) { regions_.push_back(region); }

  // The region that allows the access, or null.
  const Region* find(u64 address, u64 bytes, bool writes) const;
  // The same, but a fault says how the access missed.
  const Region& require(u64 address, u64 bytes, bool writes, int lane) const;

 private:
  std::vector<Region> regions_;
};

}  // namespace rdna3
