// The extension module: its op namespace, and the contexts that ops run in.
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>

#include "binding/call.h"
#include "binding/text.h"
#include "registration.h"

#if defined(CUDA_KERNEL) || defined(ROCM_KERNEL)
#define LANEWISE_HAS_GPU
#endif

#ifdef LANEWISE_HAS_GPU
// torch declares it only under USE_CUDA. ROCm builds export the same name.
extern "C" AOTITorchError aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);
#endif

namespace lanewise::binding {
namespace {

// Read on every call, which costs tens of nanoseconds and lets a running process switch paths.
std::string_view setting(const char* variable) {
  const char* value = std::getenv(variable);
  return value ? value : "";
}

// Read once, unlike the others, so that it costs nothing when it is off.
bool logs() {
  static const bool is_on = setting("LANEWISE_LOG") == "1";
  return is_on;
}

[[noreturn]] void refuse_setting(const char* variable, const std::string& available) {
  throw std::runtime_error(std::string(variable) + " is \"" + std::string(setting(variable)) +
                           "\", but this build on this device has only: " + available);
}

struct NamedIsa {
  cpu::Isa isa;
  std::string_view name;
};

// Fastest first.
const std::vector<NamedIsa>& supported_isas() {
  static const std::vector<NamedIsa> supported = [] {
    std::vector<NamedIsa> isas;
    for (const NamedIsa named : {NamedIsa{cpu::Isa::kAvx512, "avx512"}, NamedIsa{cpu::Isa::kAvx2, "avx2"},
                                 NamedIsa{cpu::Isa::kNeon, "neon"}, NamedIsa{cpu::Isa::kScalar, "scalar"}}) {
      if (cpu::supports(named.isa)) isas.push_back(named);
    }
    return isas;
  }();
  return supported;
}

std::string cpu_isas() {
  std::string names;
  for (const NamedIsa& named : supported_isas()) names.append(names.empty() ? "" : " ").append(named.name);
  return names;
}

NamedIsa chosen_isa() {
  const std::string_view forced = setting("LANEWISE_CPU_ISA");
  for (const NamedIsa& named : supported_isas()) {
    if (forced.empty() || forced == named.name) return named;
  }
  refuse_setting("LANEWISE_CPU_ISA", cpu_isas());
}

std::string cpu_isa() { return std::string(chosen_isa().name); }

void run_in_parallel(int64_t count, int64_t grain, cpu::Context::Task task, void* closure) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, task, closure));
}

#ifdef LANEWISE_HAS_GPU

// The device must be current.
gpu::Device device_facts(int index) {
  static std::mutex mutex;
  static std::map<int, gpu::Device> known;
  const std::lock_guard<std::mutex> lock(mutex);
  if (const auto found = known.find(index); found != known.end()) return found->second;
  gpu::Device device;
  const Status status = gpu::query_device(index, device);
  if (!status.ok())
    throw std::runtime_error("lanewise cannot use GPU " + text_of(index) + ": " + status.error);
  return known[index] = device;
}

std::string paths_of(const gpu::Device& device) { return device.has_wgmma ? "hopper portable" : "portable"; }

gpu::Device chosen_device(int index) {
  gpu::Device device = device_facts(index);
  const std::string_view forced = setting("LANEWISE_GPU_PATH");
  if (forced == "portable") {
    device.has_wgmma = false;
  } else if (!forced.empty() && !(forced == "hopper" && device.has_wgmma)) {
    refuse_setting("LANEWISE_GPU_PATH", paths_of(device));
  }
  return device;
}

#endif

// The path in use on the device of `probe`, and all that it has. Both are empty for the CPU.
std::tuple<std::string, std::string> gpu_paths([[maybe_unused]] Tensor probe) {
#ifdef LANEWISE_HAS_GPU
  if (const Location location(probe); runs_on_gpu(location)) {
    const int index = location.index;
    const torch::stable::accelerator::DeviceGuard guard(index);
    return {chosen_device(index).has_wgmma ? "hopper" : "portable", paths_of(device_facts(index))};
  }
#endif
  return {};
}

// An op, so that a compiled backward pass raises when it runs and not when it is traced.
Tensor refuse_gradient(Tensor, StringHandle message) { throw std::runtime_error(take_text(message)); }

const Registration kOps = {
    {"cpu_isa() -> str", TORCH_BOX(&cpu_isa)},
    {"cpu_isas() -> str", TORCH_BOX(&cpu_isas)},
    {"gpu_paths(Tensor probe) -> (str, str)", TORCH_BOX(&gpu_paths)},
    {"refuse_gradient(Tensor grad, str message) -> Tensor", TORCH_BOX(&refuse_gradient)},
};

}  // namespace

Registration::Registration(std::initializer_list<Op> ops) {
  // The handles are never deleted: ops last as long as the process.
  const char* const name_space = STRINGIFY(TORCH_EXTENSION_NAME);
  TorchLibraryHandle schemas, kernels;
  TORCH_ERROR_CODE_CHECK(aoti_torch_library_init_fragment(name_space, __FILE__, __LINE__, &schemas));
  TORCH_ERROR_CODE_CHECK(
      aoti_torch_library_init_impl(name_space, "CompositeExplicitAutograd", __FILE__, __LINE__, &kernels));
  for (const Op& op : ops) {
    const std::string name = op.schema.substr(0, op.schema.find('('));
    TORCH_ERROR_CODE_CHECK(aoti_torch_library_def(schemas, op.schema.c_str()));
    TORCH_ERROR_CODE_CHECK(torch_library_impl(kernels, name.c_str(), op.kernel, TORCH_ABI_VERSION));
  }
}

bool runs_on_gpu([[maybe_unused]] Location location) {
#if defined(LANEWISE_EMULATED)
  return location.is_cpu();  // The RDNA3 interpreter's device memory is host memory.
#elif defined(LANEWISE_HAS_GPU)
  return location.is_cuda();
#else
  return false;
#endif
}

cpu::Context cpu_context(const char* op, Scratch& scratch) {
  uint32_t threads;
  TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&threads));
  const NamedIsa chosen = chosen_isa();
  if (logs()) log_choice(op, "cpu isa=%s threads=%u", std::string(chosen.name).c_str(), threads);
  return {chosen.isa, static_cast<int>(threads), run_in_parallel, scratch, logs() ? op : nullptr};
}

#ifdef LANEWISE_HAS_GPU
const char* const kDevices = "the CPU and on CUDA or ROCm GPUs";

gpu::Context gpu_context(const char* op, int device_index, Scratch& scratch) {
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_index, &stream));
  return {chosen_device(device_index), stream, scratch, logs() ? op : nullptr};
}
#else
const char* const kDevices = "the CPU only; load the cuda or rocm variant for a GPU";

// The linker puts this in place of each GPU function. `runs_on_gpu` keeps every call away from them.
extern "C" void lanewise_no_gpu() { std::abort(); }
#endif

}  // namespace lanewise::binding

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
