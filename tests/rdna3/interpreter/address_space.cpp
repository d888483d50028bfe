#include "address_space.h"

#include <algorithm>

#include "fault.h"

namespace rdna3 {
namespace {

std::string list(std::span<const i64> values) {
  std::string text;
  for (const i64 value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

}  // namespace

Region::Region(const void* data, i64 bytes, bool writable, std::string label)
    : base(u64(data)), extent(bytes), writable(writable), label(std::move(label)), run_bytes_(bytes) {}

Region::Region(const void* data, std::span<const i64> sizes, std::span<const i64> strides, i64 element_bytes,
               bool writable)
    : Region(data, element_bytes, writable,
             format("tensor %s of %ld-byte elements with strides %s", list(sizes).c_str(), element_bytes,
                    list(strides).c_str())) {
  std::vector<Axis> axes;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] == 0) extent = run_bytes_ = 0;
    if (sizes[i] > 1 && strides[i] > 0) axes.push_back({u64(sizes[i]), u64(strides[i] * element_bytes)});
  }
  if (extent == 0) return;
  std::ranges::sort(axes, {}, &Axis::stride);
  for (const Axis& axis : axes) {
    // An axis that overlaps or interleaves the ones below it makes them one run, gaps included.
    const bool merges = axis.stride < extent || (axis.stride == extent && axes_.empty());
    extent += (axis.size - 1) * axis.stride;
    if (merges) {
      axes_.clear();
      run_bytes_ = extent;
    } else {
      axes_.insert(axes_.begin(), axis);
    }
  }
}

bool Region::holds(u64 address, u64 bytes) const {
  u64 offset = address - base;
  if (offset >= extent) return false;
  for (const Axis& axis : axes_) {
    if (offset / axis.stride >= axis.size) return false;
    offset %= axis.stride;
  }
  return bytes <= run_bytes_ && offset <= run_bytes_ - bytes;
}

const Region* AddressSpace::find(u64 address, u64 bytes, bool writes) const {
  for (const Region& region : regions_) {
    if ((region.writable || !writes) && region.holds(address, bytes)) return &region;
  }
  return nullptr;
}

const Region& AddressSpace::require(u64 address, u64 bytes, bool writes, int lane) const {
  if (const Region* region = find(address, bytes, writes)) return *region;
  const std::string access = format("%s of %lu bytes at %#lx", writes ? "write" : "read", bytes, address);
  if (const Region* region = find(address, bytes, false)) {
    throw Fault(access + " is in the read-only " + region->label, lane);
  }
  const Region& nearest = *std::ranges::min_element(regions_, {}, [&](const Region& region) {
    return address < region.base ? region.base - address
                                 : address - std::min(address, region.base + region.extent);
  });
  throw Fault(
      format("%s is outside the call's tensors: byte %ld of the nearest, the %s, which spans %lu bytes",
             access.c_str(), i64(address - nearest.base), nearest.label.c_str(), nearest.extent),
      lane);
}

}  // namespace rdna3
