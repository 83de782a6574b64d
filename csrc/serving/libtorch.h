// What the library needs of libtorch and the CUDA driver beyond runtime/imports.h, and how it finds all of that.
#pragma once

#include <dlfcn.h>

#include <memory>

#include "runtime/frame.h"
#include "serving/json.h"

using Boxed = u64;  // torch's StableIValue.

#define SERVING_IMPORTS(X)                                                                                 \
  X(u64, aoti_torch_abi_version, void)                                                                     \
  X(int, aoti_torch_get_current_device_index, i32*)                                                        \
  X(int, aoti_torch_create_tensor_from_blob, const void*, i64, const i64*, const i64*, i64, i32, i32, i32, \
    TensorHandle**)                                                                                        \
  X(int, aoti_torch_library_init_def, const char*, const char*, u32, void**)                               \
  X(int, aoti_torch_library_init_impl, const char*, const char*, const char*, u32, void**)                 \
  X(int, aoti_torch_library_def, void*, const char*)                                                       \
  X(int, torch_library_impl, void*, const char*, void (*)(Boxed*, u64, u64), u64)                          \
  X(int, torch_new_list_reserve_size, size_t, void**)                                                      \
  X(int, torch_list_size, void*, size_t*)                                                                  \
  X(int, torch_list_get_item, void*, size_t, Boxed*)                                                       \
  X(int, torch_list_push_back, void*, Boxed)                                                               \
  X(int, torch_delete_list, void*)

#define DRIVER_IMPORTS(X)                                 \
  X(int, cuInit, u32)                                     \
  X(int, cuGetErrorName, int, const char**)               \
  X(int, cuDeviceGet, int*, int)                          \
  X(int, cuDeviceGetAttribute, int*, int, int)            \
  X(int, cuDevicePrimaryCtxRetain, void**, int)           \
  X(int, cuCtxSynchronize, void)                          \
  X(int, cuStreamSynchronize, void*)                      \
  X(int, cuMemHostAlloc, void**, size_t, u32)             \
  X(int, cuModuleLoadData, void**, const void*)           \
  X(int, cuModuleUnload, void*)                           \
  X(int, cuModuleGetFunction, void**, void*, const char*) \
  X(int, cuFuncSetAttribute, void*, int, int)             \
  X(int, cuLaunchKernel, void*, u32, u32, u32, u32, u32, u32, u32, void*, void**, void**)

namespace {

SERVING_IMPORTS(DECLARE_IMPORT)
DRIVER_IMPORTS(DECLARE_IMPORT)

constexpr u64 kStableAbi = 2ull << 56 | 11ull << 48;  // The release of torch whose boxed values these are.

// In the process, or in a library that Python has loaded privately. torch's are never loaded here.
void* find_function(const char* name) {
  if (void* found = dlsym(RTLD_DEFAULT, name)) return found;
  for (const char* file : {"libtorch_cpu.so", "libtorch_cuda.so", "libcuda.so.1"}) {
    void* const library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
    if (void* found = library ? dlsym(library, name) : nullptr) return found;
  }
  return nullptr;
}

void import_all(std::initializer_list<Import> imports, const char* cure) {
  for (const Import& import : imports) {
    void* const function = find_function(import.name);
    if (!function) fail("this process lacks ", import.name, "; ", cure);
    memcpy(import.address, &function, sizeof function);
  }
}

void check_torch(int status, const char* task) {
  if (status != 0) fail("torch could not ", task, "; its own message is on stderr");
}

void check_driver(int status, const char* task) {
  const char* name = nullptr;
  if (status != 0)
    cuGetErrorName(status, &name), fail("the CUDA driver could not ", task, ": ", name ? name : "unknown");
}

struct TensorDeleter {
  void operator()(TensorHandle* tensor) const { aoti_torch_delete_tensor_object(tensor); }
};
using Tensor = std::unique_ptr<TensorHandle, TensorDeleter>;
using Sizes = std::vector<i64>;

constexpr i32 kOnCpu = -1;  // In place of a GPU's index.

// torch's number for a dtype such as "float32".
i32 dtype_named(const std::string& name) {
  void* const function = find_function(("aoti_torch_dtype_" + name).c_str());
  if (!function) fail("libtorch has no dtype ", name, "; serve with the release of torch that made the package");
  return reinterpret_cast<i32 (*)()>(function)();
}

Sizes packed_strides(const Sizes& sizes) {
  Sizes strides(sizes.size(), 1);
  for (size_t dim = sizes.size(); dim > 1; --dim) strides[dim - 2] = strides[dim - 1] * greater<i64>(sizes[dim - 1], 1);
  return strides;
}

Tensor new_tensor(const Sizes& sizes, const Sizes& strides, i32 dtype, i32 device) {
  const i32 type = device == kOnCpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  TensorHandle* tensor;
  check_torch(aoti_torch_empty_strided(i64(sizes.size()), sizes.data(), strides.data(), dtype, type, device, &tensor),
              "allocate a tensor");
  return Tensor(tensor);
}

// It waits for the GPU if either is on the CPU.
void copy(TensorHandle* target, TensorHandle* source) {
  check_torch(aoti_torch_copy_(target, source, 0), "copy a tensor");
}

void* address_of(TensorHandle* tensor) {
  void* address;
  check_torch(aoti_torch_get_data_ptr(tensor, &address), "find a tensor's memory");
  return address;
}

template <class Numbers>
std::string spelled(const Numbers& numbers) {
  std::string text;
  for (const auto& number : numbers) text += joined(text.empty() ? "" : ", ", number);
  return "[" + text + "]";
}

}  // namespace
