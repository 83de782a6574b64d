// A package as a C++ object: opspack.h and AOTInductor's loader together, with exceptions.
#pragma once

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <mutex>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "opspack.h"

namespace opspack {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Any thread may call any method. A request sees all of a delta or none of it.
class Model {
 public:
  // Up to `threads` requests run at a time.
  explicit Model(const std::string& folder, size_t threads = 1)
      : package_(folder), serial_(threads == 1), loader_(folder + "/model.pt2", "model", serial_, threads) {}

  // Takes the tensors among the exported program's arguments, flattened in order, and returns its results likewise.
  std::vector<at::Tensor> run(std::vector<at::Tensor> inputs) {
    std::vector<AtenTensorOpaque*> handles;
    handles.reserve(inputs.size());
    for (at::Tensor& input : inputs) {
      if (input.defined() && !input.is_contiguous()) input = input.contiguous();
      handles.push_back(reinterpret_cast<AtenTensorOpaque*>(&input));
    }
    std::unique_lock<std::mutex> turn(turn_, std::defer_lock);
    if (serial_) turn.lock();
    check(opspack_begin(package_.folder.c_str(), handles.data(), handles.size()));
    std::vector<at::Tensor> outputs;
    try {
      outputs = loader_.boxed_run(std::move(inputs));
    } catch (...) {
      check(opspack_end());  // AOTInductor's own exception may not say what went wrong.
      throw;
    }
    check(opspack_end());
    return outputs;
  }

  void apply(const std::string& delta) {
    check(opspack_apply(package_.folder.c_str(), delta.c_str(), set_weights, this));
  }

  int64_t sequence() const { return opspack_sequence(package_.folder.c_str()); }

  // Where the inputs must be, unless the program takes them on several devices.
  at::Device device() { return at::Device(loader_.get_metadata().at("AOTI_DEVICE_KEY")); }

 private:
  struct Package {
    const std::string folder;
    explicit Package(std::string path) : folder(std::move(path)) { check(opspack_load(folder.c_str())); }
    ~Package() { opspack_unload(folder.c_str()); }
  };

  static void check(const char* error) {
    if (error) throw Error(error);
  }

  // The weights are copied, since the loader never frees those that it only borrows.
  static const char* set_weights(void* context, const char* const* names, AtenTensorOpaque* const* weights,
                                 size_t count) {
    Model& self = *static_cast<Model*>(context);
    try {
      std::unordered_map<std::string, at::Tensor> given, wanted;
      for (size_t i = 0; i < count; ++i) given[names[i]] = *reinterpret_cast<at::Tensor*>(weights[i]);
      for (const std::string& name : self.loader_.get_constant_fqns()) wanted.insert(given.extract(name));
      self.loader_.load_constants(wanted, /*use_inactive=*/false, /*check_full_update=*/false);
      return nullptr;
    } catch (const std::exception& error) {
      return (self.failure_ = error.what()).c_str();
    }
  }

  Package package_;
  const bool serial_;  // Then the loader needs no locks and no events.
  torch::inductor::AOTIModelPackageLoader loader_;
  std::mutex turn_;
  std::string failure_;
};

}  // namespace opspack
