// The functions of Python's stable ABI that the runner calls. opspack/runtime/plans/runner.py hands them, and those of
// imports.h, to `opspack_import`.
#pragma once

#include "runtime/imports.h"

struct PyObject;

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

namespace {
PYTHON_IMPORTS(DECLARE_IMPORT)

const Import kImports[] = {TORCH_IMPORTS(NAME_IMPORT) CUDA_IMPORTS(NAME_IMPORT) PYTHON_IMPORTS(NAME_IMPORT)};
}  // namespace
