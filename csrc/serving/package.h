// A loaded package: its kernels, its tables, and the plans of each call. opspack/serving/folder.py writes the files.
#pragma once

#include <pthread.h>

#include <atomic>
#include <deque>

#include "serving/machine.h"
#include "serving/signature.h"
#include "serving/tensor_file.h"

constexpr int kPackageVersion = 1;
constexpr int kCallBits = 20;  // A call's id is its package's, and then so many bits of its number.

namespace {

// A message with gaps: strings, and between them the places of numbers in an array.
std::string filled(const Json& message, const i64* numbers, i64 count) {
  std::string text;
  for (const Json& part : message.items) {
    text += part.is_text                              ? part.text
            : 0 <= part.number && part.number < count ? std::to_string(numbers[part.number])
                                                      : "?";
  }
  return text;
}

// One way through a launcher. If it has an `error`, the launcher raises that.
struct Path {
  Plan plan;
  Json error;
};

// One use of an op. Its plans take the `tables`, the other tensors, of which the first are `written`, and the sizes.
struct Call {
  std::string name;
  std::vector<TensorHandle*> tables;
  Signature signature;
  size_t written;
  bool on_gpu = false;
  std::vector<Path> paths;               // At most one holds for any arguments.
  mutable std::atomic<size_t> last = 0;  // The one that held last.

  Call(const Json& description, i32 gpu)
      : name(description["name"].text),
        signature(description["signature"], gpu),
        written(description["written"].number) {}
};

// Requests share it, and a delta that waits for it goes before any new request.
class Gate {
 public:
  void lock() { pthread_rwlock_wrlock(&lock_); }
  void unlock() { pthread_rwlock_unlock(&lock_); }
  void lock_shared() { pthread_rwlock_rdlock(&lock_); }
  void unlock_shared() { unlock(); }

 private:
  pthread_rwlock_t lock_ = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
};

class Package {
 public:
  const std::string folder;
  Json manifest = Json::parse("null");
  i64 id = 0;
  Gpu gpu;
  std::unique_ptr<Signature> inputs;
  std::deque<Call> calls;
  Gate gate;
  std::mutex applying;
  std::vector<i64> sequences;  // Of each of the manifest's modules, under `applying`.
  std::atomic<i64> sequence = -1;

  explicit Package(const std::string& path) : folder(path) {
    TensorFile file(folder + "/plans.safetensors", "package", kPackageVersion, false);
    manifest = std::move(file.contents), id = manifest["id"].number;
    const Json& target = manifest["target"];
    check_cpu(target), check_torch_release(target);
    if (target["gpu"].number) gpu = Gpu::current(target["gpu"].number);
    for (const Json& own : manifest["files"].items) {
      if (checksum_of(FileBytes(folder + "/" + own.key, true).view()) != own.number) {
        fail("'", folder, "/", own.key, "' is cut short, damaged or from another package; copy the folder again");
      }
    }
    load_tables();
    for (const Json& own : manifest["descriptors"].items) descriptors_.push_back(file[own.key].on(device_of(own)));
    for (const Json& own : manifest["kernels"].items) load_kernel(own);
    for (const Json& own : manifest["calls"].items) load_call(own);
    inputs = std::make_unique<Signature>(manifest["inputs"], gpu.index);
    for (const Json& own : manifest["modules"].items) {
      sequences.push_back(own["sequence"].number);
      sequence = greater<i64>(sequence, sequences.back());
    }
    for (Json& own : manifest.items) {
      if (own.key == "calls") own.items = {};
    }
  }

  ~Package() { gpu.wait(); }

  i32 device_of(const Json& tensor) const { return tensor["on_gpu"].number ? gpu.index : kOnCpu; }

  // The words for what a kernel has reported.
  std::string describe(const Fault& fault) const {
    constexpr int kPositionBits = 40;
    const i64 numbers[] = {i64(fault.head % (1ull << kPositionBits)), fault.value};
    const std::string code = std::to_string(fault.head >> kPositionBits);
    const Json* const message = manifest["faults"].find(code);
    return message ? filled(*message, numbers, 2)
                   : joined("a kernel met the bad value ", numbers[1], " at ", numbers[0]);
  }

 private:
  struct Kernel {
    std::shared_ptr<void> library;
    void* function = nullptr;
    i64 shared_bytes = 0;
  };

  void load_tables() {
    const TensorFile file(folder + "/tables.safetensors", "set of tables", kPackageVersion, true);
    if (file.contents["id"].number != id)
      fail("'", folder, "/tables.safetensors' is from another package; copy the folder again");
    for (const Json& own : manifest["tables"].items) tables_[own.key] = file[own.key].on(device_of(own));
  }

  void load_kernel(const Json& description) {
    constexpr int kMostSharedBytes = 8;  // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    const std::string path = folder + "/" + description["file"].text, name = description["name"].text;
    Kernel& kernel = kernels_.emplace_back();
    if (!description["on_gpu"].number) {
      void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
      if (!library)
        fail("a kernel cannot be loaded (", dlerror(), "); keep the folder on a file system that allows exec");
      kernel.library = {library, dlclose}, kernel.function = dlsym(library, name.c_str());
      void** const starter = static_cast<void**>(dlsym(library, "start_threads"));
      if (!kernel.function || !starter) fail("'", path, "' lacks the kernel ", name);
      if (!*starter) *starter = find_function("GOMP_parallel");
      return;
    }
    const ContextScope scope(gpu.context);
    void* module;
    check_driver(cuModuleLoadData(&module, FileBytes(path, false).view().data()), "load a kernel");
    kernel.library = {module, [context = gpu.context](void* own) {
                        const ContextScope inner(context);
                        cuModuleUnload(own);
                      }};
    check_driver(cuModuleGetFunction(&kernel.function, module, name.c_str()), "find a kernel");
    if ((kernel.shared_bytes = description["shared_bytes"].number) > 48 << 10) {
      check_driver(cuFuncSetAttribute(kernel.function, kMostSharedBytes, int(kernel.shared_bytes)),
                   "give a kernel memory");
    }
  }

  void load_call(const Json& description) {
    Call& call = calls.emplace_back(description, gpu.index);
    for (const Json& own : description["tables"].items) call.tables.push_back(tables_.at(own.text).get());
    for (const Json& own : description["paths"].items) {
      const std::vector<i64> words = own["plan"].numbers();
      call.paths.push_back({Plan(Words(words.data(), words.size())), own["error"]});
      link(call.paths.back().plan);
      for (const Step& step : call.paths.back().plan.steps) call.on_gpu = call.on_gpu || step.is_launch();
    }
  }

  // Puts this process's addresses in place of numbers.
  void link(Plan& plan) const {
    for (Instruction& in : plan.before) {
      if (in.opcode != kConstant || in.b == 0) continue;
      in.a = reinterpret_cast<i64>(address_of(descriptors_.at(size_t(in.a)).get())) + in.b - 1;
    }
    for (Allocation& allocation : plan.allocations) {
      if (allocation.device_type != aoti_torch_device_type_cpu()) allocation.device_index = gpu.index;
    }
    for (Step& step : plan.steps) {
      if (step.kind != kRunOnCpu && !step.is_launch()) continue;
      const Kernel& kernel = kernels_.at(size_t(step.function));
      step.function = reinterpret_cast<i64>(kernel.function), step.shared_bytes = kernel.shared_bytes;
      step.launch = reinterpret_cast<i64>(cuLaunchKernel);
      step.context = reinterpret_cast<i64>(gpu.context), step.device_index = gpu.index;
    }
  }

  std::map<std::string, Tensor> tables_;
  std::vector<Tensor> descriptors_;
  std::vector<Kernel> kernels_;
};

}  // namespace
