// Serves a folder that opspack.package wrote, with libtorch and no Python. opspack_model.h wraps this in a C++ class.
//
// A function returns null, or what went wrong, in a string that lasts until the thread's next call. Any thread may call
// any of them. `folder` names a package, and is spelled as it was for `opspack_load`.
#ifndef OPSPACK_H
#define OPSPACK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

struct AtenTensorOpaque;  // An AtenTensorHandle points to one, which in C++ is an at::Tensor.

// Checks the folder, and loads its plans, kernels and tables, on torch's current GPU if it is for one.
// AOTIModelPackageLoader can then open its model.pt2 as usual.
const char* opspack_load(const char* folder);

// Frees the tables, once the requests that have begun have ended.
const char* opspack_unload(const char* folder);

// Begins this thread's request. It checks the inputs against the exported program, which AOTInductor does not, and
// keeps deltas out until `opspack_end`. If it fails, no request has begun.
const char* opspack_begin(const char* folder, struct AtenTensorOpaque* const* inputs, size_t count);

// Ends this thread's request, whether or not that threw or was begun by `opspack_begin`. It waits for the GPU, and
// returns the request's bad id, offset or size, in Python's words. Results are right only if this returns null.
const char* opspack_end(void);

// Copies a delta's dense weights to the model's constants of those names, and ignores the other names.
typedef const char* (*opspack_weight_setter)(void* context, const char* const* names,
                                             struct AtenTensorOpaque* const* weights, size_t count);

// Applies the file of an opspack.Delta. One that is damaged, out of order or for another model changes nothing.
// Requests wait only while rows and weights are copied. `setter` may be null for deltas without dense weights.
const char* opspack_apply(const char* folder, const char* delta, opspack_weight_setter setter, void* context);

// The number of the last delta that the tables include, or -1 if they follow no tracker or are not loaded.
int64_t opspack_sequence(const char* folder);

// Sends warnings, as of bounds="warn", to `handler`, on the request's thread. Null sends them to stderr again.
void opspack_on_warning(void (*handler)(const char* message));

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
