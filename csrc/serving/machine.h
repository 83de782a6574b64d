// Refuses a machine that cannot run a package's code, and readies its GPU.
#pragma once

#include <sys/utsname.h>

#include <fstream>
#include <mutex>

#include "serving/libtorch.h"

namespace {

// AOTInductor compiles for the very CPU that packages. opspack/serving/machine.py lists what that had.
void check_cpu(const Json& target) {
  utsname system;
  if (uname(&system) == 0 && target["machine"].text != system.machine) {
    fail("the package is for ", target["machine"].text, ", but this machine is ", system.machine,
         "; package it on one");
  }
  std::ifstream description("/proc/cpuinfo");
  for (std::string line; std::getline(description, line);) {
    if (line.rfind("flags", 0) != 0 && line.rfind("Features", 0) != 0) continue;
    std::vector<std::string> missing;
    for (const Json& wanted : target["instructions"].items) {
      if ((line + " ").find(" " + wanted.text + " ") == line.npos) missing.push_back(wanted.text);
    }
    if (missing.empty()) return;
    fail("the package is for an instruction set with ", spelled(missing),
         ", which this CPU lacks; package it on the oldest CPU that will serve it");
  }
}

void check_torch_release(const Json& target) {
  const u64 own = aoti_torch_abi_version();
  const Sizes found = {i64(own >> 56), i64(u8(own >> 48))}, wanted = target["torch"].numbers();
  if (found < wanted) {
    fail("the package was made with torch ", wanted.at(0), ".", wanted.at(1), ", but libtorch is ", found[0], ".",
         found[1], "; serve with that release");
  }
}

struct Gpu {
  i32 index = kOnCpu;
  void* context = nullptr;  // The primary one, which torch uses too.

  // torch's current GPU, which must have the compute capability `architecture`, such as 90.
  static Gpu current(i64 architecture) {
    constexpr int kMajor = 75, kMinor = 76;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
    const std::string subject = joined("the package is for a GPU of sm_", architecture);
    if (!dlopen("libcuda.so.1", RTLD_LAZY))
      fail(subject, ", but this machine has no CUDA driver; package it for the CPU");
    [[maybe_unused]] static const bool imported =
        (import_all({DRIVER_IMPORTS(NAME_IMPORT)}, "update the CUDA driver"),
         import_all({CUDA_IMPORTS(NAME_IMPORT)}, "link a CUDA build of libtorch, with -Wl,--no-as-needed -ltorch"),
         true);
    if (cuInit(0) != 0) fail(subject, ", but this process sees none; check CUDA_VISIBLE_DEVICES and the driver");
    Gpu gpu;
    int device, major, minor;
    check_torch(aoti_torch_get_current_device_index(&gpu.index), "find its GPU");
    check_driver(cuDeviceGet(&device, gpu.index), "find the GPU");
    check_driver(cuDeviceGetAttribute(&major, kMajor, device), "describe the GPU");
    check_driver(cuDeviceGetAttribute(&minor, kMinor, device), "describe the GPU");
    if (10 * major + minor != architecture)
      fail(subject, ", but this one is sm_", 10 * major + minor, "; package it on one");
    check_driver(cuDevicePrimaryCtxRetain(&gpu.context, device), "open the GPU");
    return gpu;
  }

  // For all of its streams.
  int wait() const {
    const ContextScope scope(context);
    return context ? cuCtxSynchronize() : 0;
  }
};

// Pinned records for GPU kernels to report to, each an error and a warning. They are reused, and never freed.
class RecordPool {
 public:
  Fault* take(const Gpu& gpu) {
    constexpr u32 kPortableAndMapped = 3;
    constexpr int kFaults = 256;
    const std::lock_guard<std::mutex> held(lock_);
    if (free_.empty()) {
      const ContextScope scope(gpu.context);
      void* page;
      check_driver(cuMemHostAlloc(&page, kFaults * sizeof(Fault), kPortableAndMapped), "pin memory");
      for (int i = 0; i < kFaults; i += 2) free_.push_back(static_cast<Fault*>(page) + i);
    }
    Fault* const record = free_.back();
    free_.pop_back();
    record[0] = record[1] = {};
    return record;
  }

  void give_back(Fault* record) {
    const std::lock_guard<std::mutex> held(lock_);
    free_.push_back(record);
  }

 private:
  std::mutex lock_;
  std::vector<Fault*> free_;
};

}  // namespace
