// Stands in for the CUDA driver of an sm_90 GPU, whose kernels are the emulator's. It refuses work outside its context.
// A module's image is text: the bytes of the kernel's struct, and the path of its library.
#include <dlfcn.h>
#include <stdlib.h>

#include <vector>

namespace {
struct Module {
  long bytes;
  void *library, *function;
};

constexpr int kInvalidContext = 201, kMajor = 75;
int primary;
thread_local std::vector<void*> contexts;
int status() { return !contexts.empty() && contexts.back() == &primary ? 0 : kInvalidContext; }
}  // namespace

extern "C" {
int aoti_torch_get_current_device_index(int* index) { return *index = 0; }
int aoti_torch_get_current_cuda_stream(int, void** stream) { return *stream = nullptr, 0; }
int cuInit(unsigned) { return 0; }
int cuGetErrorName(int, const char** name) { return *name = "an emulated error", 0; }
int cuDeviceGet(int* device, int index) { return *device = index; }
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == kMajor ? 9 : 0, 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &primary, 0; }
int cuCtxGetCurrent(void** context) { return *context = contexts.empty() ? nullptr : contexts.back(), 0; }
int cuCtxPushCurrent_v2(void* context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(void**) { return contexts.pop_back(), 0; }
int cuCtxSynchronize() { return status(); }
int cuStreamSynchronize(void*) { return status(); }
int cuMemHostAlloc(void** memory, size_t size, unsigned) { return *memory = malloc(size), status(); }
int cuFuncSetAttribute(void*, int, int) { return status(); }
int cuModuleUnload(Module* module) { return delete module, status(); }

int cuModuleLoadData(Module** module, const char* image) {
  char* path;
  const long bytes = strtol(image, &path, 10);
  return *module = new Module{bytes, dlopen(path, RTLD_NOW), nullptr}, status();
}

int cuModuleGetFunction(Module** function, Module* module, const char* name) {
  return module->function = dlsym(module->library, name), *function = module, status();
}

int cuLaunchKernel(Module* kernel, int blocks, int, int, int threads, int, int, int, void*, void** parameters, void**) {
  const auto run = reinterpret_cast<int (*)(void*, int, int, int)>(kernel->function);
  return status() ? status() : run(parameters[0], int(kernel->bytes), blocks, threads);
}
}
