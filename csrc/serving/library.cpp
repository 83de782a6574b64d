// libopspack.so: the functions of opspack.h, and the two ops by which a package's program runs its calls.
#define IN_PACKAGE

#include <algorithm>
#include <shared_mutex>

#include "serving/delta.h"

namespace {

// They are never destroyed, since torch may have gone first.
std::shared_mutex& packages_lock = *new std::shared_mutex;
std::vector<std::shared_ptr<Package>>& packages = *new std::vector<std::shared_ptr<Package>>;

template <class Predicate>
std::shared_ptr<Package> find_package(Predicate is_wanted) {
  const std::shared_lock<std::shared_mutex> held(packages_lock);
  for (const auto& package : packages) {
    if (is_wanted(*package)) return package;
  }
  return nullptr;
}

std::shared_ptr<Package> loaded(const char* folder) {
  if (!folder) fail("folder is null; name a package");
  auto package = find_package([&](const Package& own) { return own.folder == folder; });
  if (!package) fail("'", folder, "' is not loaded; spell it as it was for opspack_load");
  return package;
}

struct Thread {
  Caller caller;
  std::shared_ptr<Package> request;  // Its gate is held.
  std::string error;                 // The first that an op has thrown. AOTInductor keeps that to itself.
  std::string answer;

  void leave() {
    if (request) std::exchange(request, nullptr)->gate.unlock_shared();
    caller.in_request = false;
  }

  void expect_no_request() const {
    if (request) fail("this thread has begun a request; call opspack_end first");
  }

  ~Thread() { leave(); }
};

thread_local Thread this_thread;

template <class Body>
const char* answer(Body body) {
  try {
    body(this_thread);
    return nullptr;
  } catch (const std::exception& error) {
    return (this_thread.answer = error.what()).c_str();
  }
}

// An op owns its lists, and the tensors in them.
template <class Take>
void unbox(Boxed boxed, Take take) {
  void* const list = reinterpret_cast<void*>(boxed);
  size_t count = 0;
  torch_list_size(list, &count);
  for (Boxed i = 0, item; i < count && torch_list_get_item(list, i, &item) == 0; ++i) take(item);
  torch_delete_list(list);
}

// The stack has one or two lists of tensors, and a list of the sizes and then the call's id. None is ever empty, since
// torch 2.11 would pass `None` for it.
void run_op(Boxed* stack, u64 argument_count, u64 result_count) {
  Thread& thread = this_thread;
  std::vector<Tensor> owned;
  std::vector<TensorHandle*> tensors;
  Sizes sizes;
  owned.reserve(8), tensors.reserve(8);
  for (u64 i = 0; i + 1 < argument_count; ++i) {
    unbox(stack[i],
          [&](Boxed item) { tensors.push_back(owned.emplace_back(reinterpret_cast<TensorHandle*>(item)).get()); });
  }
  unbox(stack[argument_count - 1], [&](Boxed item) { sizes.push_back(i64(item)); });
  // torch 2.11 goes on after an op has thrown, until it uses a result. So only the first error counts.
  if (thread.request && !thread.error.empty()) fail(thread.error);
  try {
    const i64 id = sizes.at(sizes.size() - 1) >> kCallBits, number = sizes.back() - (id << kCallBits);
    sizes.pop_back();
    std::shared_ptr<Package> alone;  // Outside a request, only this call is kept apart from deltas.
    if (!thread.request) alone = find_package([&](const Package& own) { return own.id == id; });
    const std::shared_ptr<Package>& package = thread.request ? thread.request : alone;
    if (!package || package->id != id)
      fail("this model.pt2 is not that of a loaded package; call opspack_load on its folder");
    std::shared_lock<Gate> held(package->gate, std::defer_lock);
    if (alone) held.lock();
    std::vector<Tensor> results =
        thread.caller.run(package, package->calls.at(size_t(number)), std::move(tensors), sizes);
    if (result_count == 0) return;
    void* list;
    check_torch(torch_new_list_reserve_size(results.size(), &list), "make a list");
    for (Tensor& result : results) torch_list_push_back(list, reinterpret_cast<Boxed>(result.release()));
    stack[0] = reinterpret_cast<Boxed>(list);
  } catch (const std::exception& error) {
    if (thread.error.empty()) thread.error = error.what();
    throw;
  }
}

void define_ops() {
  import_all({TORCH_IMPORTS(NAME_IMPORT) SERVING_IMPORTS(NAME_IMPORT)}, "link libtorch 2.11 or later");
  void *definitions, *kernels;
  if (aoti_torch_library_init_def("opspack_package", __FILE__, __LINE__, &definitions)) {
    fail("this process has another libopspack.so; use that one for all packages");
  }
  check_torch(
      aoti_torch_library_def(definitions, "call(Tensor[] tensors, SymInt[] sizes) -> Tensor[]") ||
          aoti_torch_library_def(definitions, "call_(Tensor(a!)[] written, Tensor[] tensors, SymInt[] sizes) -> ()") ||
          aoti_torch_library_init_impl("opspack_package", "CompositeExplicitAutograd", __FILE__, __LINE__, &kernels) ||
          torch_library_impl(kernels, "call", run_op, kStableAbi) ||
          torch_library_impl(kernels, "call_", run_op, kStableAbi),
      "define opspack's ops");
}

void start() { [[maybe_unused]] static const bool started = (define_ops(), true); }

}  // namespace

// For packaging, which needs the ops to exist.
extern "C" __attribute__((visibility("default"))) const char* opspack_define_ops() {
  return answer([](Thread&) { start(); });
}

const char* opspack_load(const char* folder) {
  return answer([&](Thread&) {
    if (!folder) fail("folder is null; name a package");
    start();
    const auto package = std::make_shared<Package>(folder);
    const std::lock_guard<std::shared_mutex> held(packages_lock);
    for (const auto& other : packages) {
      if (other->folder == folder || other->id == package->id) {
        fail("'", folder, "' is loaded already, as '", other->folder, "'; share that, or unload it first");
      }
    }
    packages.push_back(package);
  });
}

const char* opspack_unload(const char* folder) {
  return answer([&](Thread&) {
    const auto package = loaded(folder);
    const std::lock_guard<std::shared_mutex> held(packages_lock);
    packages.erase(std::remove(packages.begin(), packages.end(), package), packages.end());
  });
}

const char* opspack_begin(const char* folder, AtenTensorOpaque* const* inputs, size_t count) {
  return answer([&](Thread& thread) {
    thread.expect_no_request();
    thread.error.clear();
    thread.caller.settle(Caller::kEarlier);
    auto package = loaded(folder);
    package->inputs->check(reinterpret_cast<TensorHandle* const*>(inputs), count, [&](size_t i, const Found& found) {
      if (!found.is_contiguous) fail(package->inputs->name(i), " is not contiguous; call contiguous() on it");
    });
    package->gate.lock_shared();
    thread.request = std::move(package), thread.caller.in_request = true;
  });
}

const char* opspack_end() {
  const char* const late = answer([](Thread& thread) { thread.caller.settle(); });
  Thread& thread = this_thread;
  thread.leave();
  // A GPU's report is of an earlier call than any that has thrown.
  if (!late && !thread.error.empty()) return (thread.answer = std::exchange(thread.error, "")).c_str();
  thread.error.clear();
  return late;
}

const char* opspack_apply(const char* folder, const char* delta, opspack_weight_setter setter, void* context) {
  return answer([&](Thread& thread) {
    if (!delta) fail("delta is null; name a file");
    thread.expect_no_request();
    thread.caller.settle(Caller::kEarlier);
    const auto package = loaded(folder);
    const std::lock_guard<std::mutex> held(package->applying);
    StagedDelta(package, delta).apply(thread.caller, setter, context);
  });
}

int64_t opspack_sequence(const char* folder) {
  i64 sequence = -1;
  answer([&](Thread&) { sequence = loaded(folder)->sequence; });
  return sequence;
}

void opspack_on_warning(void (*handler)(const char*)) { warning_handler = handler; }
