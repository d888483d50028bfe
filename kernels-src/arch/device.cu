// Asks the runtime what the device can do.
#include "arch/gpu.cuh"

#if defined(__HIP__)

#include <algorithm>
#include <string>
#include <vector>

namespace lanewise::gpu {
namespace {

bool is_rdna3(const std::string& arch) { return arch.find("gfx110") == 0 || arch.find("gfx115") == 0; }

// The GPUs that HIP shows this process.
class VisibleGpus {
 public:
  hipError_t read() {
    int count = 0;
    if (const hipError_t error = hipGetDeviceCount(&count); error != hipSuccess) return error;
    for (int index = 0; index < count; ++index) {
      hipDeviceProp_t properties;
      if (const hipError_t error = hipGetDeviceProperties(&properties, index); error != hipSuccess)
        return error;
      const std::string name = properties.gcnArchName;
      archs_.push_back(name.substr(0, name.find(':')));
    }
    return hipGetDevice(&current_);
  }

  bool current_is_rdna3() const { return is_rdna3(archs_[current_]); }

  // Why there is no code for the current GPU. The text is valid until this thread's next call.
  const char* why_no_code() const {
    thread_local std::string text;
    const int other = std::find_if_not(archs_.begin(), archs_.end(), is_rdna3) - archs_.begin();
    const int rdna3 = std::find_if(archs_.begin(), archs_.end(), is_rdna3) - archs_.begin();
    if (!current_is_rdna3()) {
      text = name(current_) + " is not RDNA3 or RDNA3.5, which the kernels need.";
      if (rdna3 < static_cast<int>(archs_.size())) text += how_to_show_only(rdna3);
    } else if (other < current_) {  // Usually the integrated GPU of a desktop Ryzen.
      text = name(other) + " hides " + name(current_) + ", since HIP stops loading at the first GPU that " +
             "a library has no code for." + how_to_show_only(current_);
    } else {
      text = "HIP cannot load this build for " + name(current_) + ". Build again with that GPU visible." +
             (current_ > 0 ? " A GPU before it may hide it." + how_to_show_only(current_) : "");
    }
    return text.c_str();
  }

 private:
  std::string name(int index) const { return "GPU " + std::to_string(index) + " (" + archs_[index] + ")"; }

  std::string how_to_show_only(int index) const {
    return " To use " + name(index) + ", start with HIP_VISIBLE_DEVICES=" + std::to_string(index) +
           ", or keep only its entry if that variable is already set.";
  }

  std::vector<std::string> archs_;
  int current_ = 0;
};

// HIP's error for a missing code object depends on its version.
bool means_no_code(hipError_t error) {
  return error == hipErrorInvalidImage || error == hipErrorNoBinaryForGpu ||
         error == hipErrorInvalidKernelFile || error == hipErrorInvalidDeviceFunction;
}

}  // namespace

Status take_error(hipError_t error) {
  VisibleGpus gpus;
  const bool is_explained = means_no_code(error) && gpus.read() == hipSuccess;
  (void)hipGetLastError();
  return {is_explained ? gpus.why_no_code() : hipGetErrorString(error)};
}

Status query_device(int index, Device& device) {
  VisibleGpus gpus;
  LANEWISE_TRY(status_of(gpus.read()));
  if (!gpus.current_is_rdna3()) return {gpus.why_no_code()};
  device = {};
  LANEWISE_TRY(
      status_of(hipDeviceGetAttribute(&device.sm_count, hipDeviceAttributeMultiprocessorCount, index)));
  return status_of(
      hipDeviceGetAttribute(&device.shared_bytes, hipDeviceAttributeMaxSharedMemoryPerBlock, index));
}

}  // namespace lanewise::gpu

#else

#include "arch/hopper/wgmma.cuh"

namespace lanewise::gpu {

// Never launched. A feature needs both the card and code built for it, and a Hopper card may be running PTX
// that was built for sm_80. This kernel's launch bound and PTX version tell which code the driver loaded.
__global__ void __launch_bounds__(LANEWISE_HAS_WGMMA ? 2 * kLanes : kLanes) feature_probe() {}

Status query_device(int index, Device& device) {
  cudaFuncAttributes probe{};
  LANEWISE_TRY(status_of(cudaFuncGetAttributes(&probe, feature_probe)));
  device.has_wgmma = probe.maxThreadsPerBlock == 2 * kLanes;
  device.has_pdl = probe.ptxVersion >= 90;
  LANEWISE_TRY(status_of(cudaDeviceGetAttribute(&device.sm_count, cudaDevAttrMultiProcessorCount, index)));
  return status_of(
      cudaDeviceGetAttribute(&device.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index));
}

}  // namespace lanewise::gpu

#endif
