// The functions of torch, Python and the CUDA driver that the runner calls. All are part of a stable C ABI.
//
// The runner includes none of their headers and links to none of their libraries, so one binary serves every version.
// Its loader looks each function up by name, and hands the address to `opspack_import`.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/base.h"

struct TensorHandle;  // torch's AtenTensorOpaque.
struct PyObject;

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

#define PYTHON_IMPORTS(X)                                             \
  X(void, Py_IncRef, PyObject*)                                       \
  X(void, Py_DecRef, PyObject*)                                       \
  X(PyObject*, PyObject_Type, PyObject*)                              \
  X(int, PyObject_IsTrue, PyObject*)                                  \
  X(PyObject*, PyObject_GetAttr, PyObject*, PyObject*)                \
  X(PyObject*, PyObject_CallObject, PyObject*, PyObject*)             \
  X(PyObject*, PyObject_CallFunctionObjArgs, PyObject*, ...)          \
  X(PyObject*, PyObject_CallNoArgs, PyObject*)                        \
  X(ptrdiff_t, PySequence_Size, PyObject*)                            \
  X(PyObject*, PySequence_GetItem, PyObject*, ptrdiff_t)              \
  X(PyObject*, PyTuple_New, ptrdiff_t)                                \
  X(int, PyTuple_SetItem, PyObject*, ptrdiff_t, PyObject*)            \
  X(PyObject*, PySequence_Tuple, PyObject*)                           \
  X(PyObject*, PyDict_GetItem, PyObject*, PyObject*)                  \
  X(int, PyDict_SetItem, PyObject*, PyObject*, PyObject*)             \
  X(PyObject*, PyLong_FromLongLong, i64)                              \
  X(i64, PyLong_AsLongLongAndOverflow, PyObject*, int*)               \
  X(double, PyFloat_AsDouble, PyObject*)                              \
  X(int, PyBytes_AsStringAndSize, PyObject*, char**, ptrdiff_t*)      \
  X(PyObject*, PyCapsule_New, void*, const char*, void (*)(PyObject*)) \
  X(PyObject*, PyCFunction_NewEx, void*, PyObject*, PyObject*)        \
  X(void, PyErr_Clear, void)                                          \
  X(PyObject*, PyErr_NoMemory, void)                                  \
  X(void*, PyEval_SaveThread, void)                                   \
  X(void, PyEval_RestoreThread, void*)

#define ALL_IMPORTS(X) TORCH_IMPORTS(X) CUDA_IMPORTS(X) PYTHON_IMPORTS(X)

namespace {
#define DECLARE(Result, name, ...) Result (*name)(__VA_ARGS__) = nullptr;
ALL_IMPORTS(DECLARE)
#undef DECLARE

struct Import {
  const char* name;
  void* address;  // Of the pointer above.
};

#define DESCRIBE(Result, name, ...) {#name, &name},
const Import kImports[] = {ALL_IMPORTS(DESCRIBE)};
#undef DESCRIBE
}  // namespace
