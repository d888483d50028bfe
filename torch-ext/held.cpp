#include "held.h"

#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <map>
#include <mutex>

#include "call.h"

// From Python's stable ABI. registration.h says why its header is not used.
extern "C" int PyGILState_Ensure();
extern "C" void PyGILState_Release(int state);

namespace lanewise::binding {
namespace {

struct Shelf {
  std::mutex mutex;
  std::map<int64_t, std::shared_ptr<const Tensors>> lists;
  int64_t last_id = 0;
};

// Never destroyed, since a tensor cannot be dropped once Python has ended.
Shelf& shelf = *new Shelf;

int64_t hold(Tensors tensors) {
  const std::lock_guard<std::mutex> lock(shelf.mutex);
  shelf.lists[++shelf.last_id] = std::make_shared<const Tensors>(std::move(tensors));
  return shelf.last_id;
}

void release(int64_t id) {
  std::shared_ptr<const Tensors> tensors = held_tensors(id);
  {
    const std::lock_guard<std::mutex> lock(shelf.mutex);
    shelf.lists.erase(id);
  }
  // Or torch would take the GIL for each tensor, and wait each time for whichever thread had it.
  const int state = PyGILState_Ensure();
  tensors.reset();
  PyGILState_Release(state);
}

// A hash of a sequence of numbers. Two that differ in one number never agree.
class Digest {
 public:
  void add(int64_t number) {
    value_ = (value_ ^ static_cast<uint64_t>(number)) * 0x9E3779B97F4A7C15;
    value_ ^= value_ >> 29;
  }

  // Adds what one of torch's getters gives. Its refusal, of a sparse tensor's address say, counts too.
  template <class Value>
  Value read(AOTITorchError (*getter)(AtenTensorHandle, Value*), AtenTensorHandle tensor) {
    Value value{};
    add(getter(tensor, &value));
    return value;
  }

  void add_form(AtenTensorHandle tensor, bool with_strides) {
    for (const auto getter : {aoti_torch_get_dtype, aoti_torch_get_device_type, aoti_torch_get_device_index})
      add(read(getter, tensor));
    const int64_t dims = read(aoti_torch_get_dim, tensor), layout = read(aoti_torch_get_layout, tensor);
    add(layout);
    if (layout != aoti_torch_layout_strided()) return;
    add_each(read(aoti_torch_get_sizes, tensor), dims);
    if (with_strides) add_each(read(aoti_torch_get_strides, tensor), dims);
  }

  uint64_t value() const { return value_; }

 private:
  void add_each(const int64_t* numbers, int64_t count) {
    add(count);
    for (int64_t i = 0; numbers && i < count; ++i) add(numbers[i]);
  }

  uint64_t value_ = 0;
};

// Strides count only if both are asked for.
// Most of the time goes to cache misses, so threads share the tensors.
int64_t digest(int64_t id, bool of_forms, bool of_addresses) {
  constexpr int64_t kGrain = 256;
  const auto tensors = held_tensors(id);
  std::atomic<uint64_t> total{0};
  torch::stable::parallel_for(0, tensors->size(), kGrain, [&](int64_t begin, int64_t end) {
    uint64_t sum = 0;
    for (int64_t i = begin; i < end; ++i) {
      const AtenTensorHandle tensor = (*tensors)[i].get();
      Digest each;
      each.add(i);
      if (of_forms) each.add_form(tensor, of_addresses);
      if (of_addresses) each.add(reinterpret_cast<intptr_t>(each.read(torch_get_mutable_data_ptr, tensor)));
      sum += each.value();
    }
    total += sum;
  });
  return static_cast<int64_t>(total);
}

const Registration kOps = {
    {"hold(Tensor[] tensors) -> int", TORCH_BOX(&hold)},
    {"release(int held) -> ()", TORCH_BOX(&release)},
    {"held_digest(int held, bool of_forms, bool of_addresses) -> int", TORCH_BOX(&digest)},
};

}  // namespace

std::shared_ptr<const Tensors> held_tensors(int64_t id) {
  const std::lock_guard<std::mutex> lock(shelf.mutex);
  const auto found = shelf.lists.find(id);
  if (found == shelf.lists.end()) throw std::runtime_error("no list of tensors is held as " + text_of(id));
  return found->second;
}

}  // namespace lanewise::binding
