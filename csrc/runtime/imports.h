// The functions of torch and the CUDA driver that a plan calls. All are part of a stable C ABI.
//
// The runner includes none of their headers and links to none of their libraries, so one binary serves every version.
// Each function is looked up by name.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/base.h"

struct TensorHandle;  // torch's AtenTensorOpaque.

// Each returns 0 unless it has failed.
#define TORCH_IMPORTS(X)                                                                                      \
  X(int, aoti_torch_get_layout, TensorHandle*, i32*)                                                          \
  X(int, aoti_torch_get_dtype, TensorHandle*, i32*)                                                           \
  X(int, aoti_torch_get_device_type, TensorHandle*, i32*)                                                     \
  X(int, aoti_torch_get_device_index, TensorHandle*, i32*)                                                    \
  X(int, aoti_torch_get_dim, TensorHandle*, i64*)                                                             \
  X(int, aoti_torch_get_sizes, TensorHandle*, i64**)                                                          \
  X(int, aoti_torch_get_strides, TensorHandle*, i64**)                                                        \
  X(int, aoti_torch_is_contiguous, TensorHandle*, bool*)                                                      \
  X(int, aoti_torch_get_data_ptr, TensorHandle*, void**)                                                      \
  X(int, aoti_torch_empty_strided, i64, const i64*, const i64*, i32, i32, i32, TensorHandle**)                \
  X(int, aoti_torch__reinterpret_tensor, TensorHandle*, i64, const i64*, const i64*, i64, TensorHandle**)     \
  X(int, aoti_torch_copy_, TensorHandle*, TensorHandle*, i32)                                                 \
  X(int, aoti_torch_zero_, TensorHandle*)                                                                     \
  X(int, aoti_torch_aten_fill__Scalar, TensorHandle*, double)                                                 \
  X(int, aoti_torch_delete_tensor_object, TensorHandle*)                                                      \
  X(int, torch_get_num_threads, u32*)                                                                         \
  X(i32, aoti_torch_device_type_cpu, void)                                                                    \
  X(i32, aoti_torch_device_type_cuda, void)                                                                   \
  X(i32, aoti_torch_layout_strided, void)                                                                     \
  X(bool, aoti_torch_grad_mode_is_enabled, void)

// These are imported with the first plan for a GPU.
#define CUDA_IMPORTS(X)                                    \
  X(int, aoti_torch_get_current_cuda_stream, i32, void**) \
  X(int, cuCtxGetCurrent, void**)                          \
  X(int, cuCtxPushCurrent_v2, void*)                       \
  X(int, cuCtxPopCurrent_v2, void**)

#define DECLARE_IMPORT(Result, name, ...) Result (*name)(__VA_ARGS__) = nullptr;
#define NAME_IMPORT(Result, name, ...) {#name, &name},

namespace {
TORCH_IMPORTS(DECLARE_IMPORT)
CUDA_IMPORTS(DECLARE_IMPORT)

struct Import {
  const char* name;
  void* address;  // Of the pointer above.
};
}  // namespace
