// Applies a delta to a package, with the checks and the words of opspack/quantized/delta.py.
#pragma once

#include "serving/caller.h"
#include "serving/opspack.h"

constexpr int kDeltaVersion = 1;

namespace {

// Constructing it checks the file, and puts all of it on the package's devices. That changes nothing.
class StagedDelta {
 public:
  StagedDelta(const std::shared_ptr<Package>& package, const std::string& path)
      : package_(package),
        file_(path, "delta", kDeltaVersion, false),
        sequence_(file_.contents["sequence"].number),
        subject_(joined("delta ", sequence_)) {
    const std::vector<Json>& modules = package->manifest["modules"].items;
    if (modules.empty())
      fail("the model follows no tracker; make the RowTracker first, and then call opspack.quantize");
    for (const Json& changes : file_.contents["modules"].items) {
      for (i64 origin : package->manifest["out_of_reach"].numbers()) {
        if (origin != changes["origin"].number) continue;
        fail(subject_, " has tables of '", changes.key, "', which the program reads by no lookup; use matrix(name)");
      }
      for (size_t number = 0; number < modules.size(); ++number) {
        if (modules[number]["origin"].number != changes["origin"].number) continue;
        check_order(package->sequences[number]);
        for (const Json& table : modules[number]["tables"].items) stage_table(changes, table);
        if (modules_.empty()) stage_dense(changes.key, modules[number].key);
        modules_.push_back(number);
      }
    }
    if (modules_.empty())
      fail(subject_, " is from another model, or another run of training; serve a new copy of that");
  }

  void apply(Caller& caller, opspack_weight_setter setter, void* context) {
    if (!names_.empty() && !setter) fail(subject_, " has dense weights; pass a setter, or publish with dense=False");
    std::vector<AtenTensorOpaque*> handles;
    for (const Tensor& weight : weights_) handles.push_back(reinterpret_cast<AtenTensorOpaque*>(weight.get()));

    const std::lock_guard<Gate> alone(package_->gate);
    check_driver(package_->gpu.wait(), "finish the requests before a delta");
    if (const char* error = names_.empty() ? nullptr : setter(context, names_.data(), handles.data(), handles.size())) {
      fail(subject_, " could not set its dense weights: ", error);
    }
    try {
      for (const Write& write : writes_) {
        std::vector<TensorHandle*> tensors;
        for (const Tensor& tensor : write.tensors) tensors.push_back(tensor.get());
        caller.run(package_, *write.call, tensors, {});
      }
      caller.settle();
      check_driver(package_->gpu.wait(), "finish a delta");
    } catch (const std::runtime_error& error) {
      fail(subject_, " was applied only in part (", error.what(), "); apply it again");
    }
    for (size_t number : modules_) package_->sequences[number] = sequence_;
    package_->sequence = greater<i64>(package_->sequence, sequence_);
  }

 private:
  struct Write {
    const Call* call;
    std::vector<Tensor> tensors;
  };

  void check_order(i64 at) const {
    const i64 since = file_.contents["since"].number;
    if (at >= sequence_) fail(subject_, " is a repeat: the model is at ", at, "; skip it");
    if (at < since) {
      fail(subject_, " follows ", since, ", but the model is at ", at,
           "; apply those in between first, or serve a new copy");
    }
  }

  void stage_table(const Json& changes, const Json& table) {
    const std::string &name = table.key, &format = changes["formats"][name].text;
    if (format != table["format"].text) {
      fail(subject_, " has ", format, " rows for table '", name, "', which is ", table["format"].text,
           "; publish the formats that are served");
    }
    const std::string key = changes.key.empty() ? name : changes.key + "." + name;
    if (!file_.tensors.count("rows:" + key)) return;
    const Stored &rows = file_["rows:" + key], &packed = file_["packed:" + key], &ids = file_["ids:" + key];
    const bool is_dynamic = table["is_dynamic"].number;
    const i64 count = i64(rows.bytes.size() / sizeof(i64)), limit = table["rows"].number;
    bool fits = rows.is("int64", {count}) && packed.is("uint8", {count, table["bytes"].number}) &&
                ids.is("int64", {is_dynamic ? count : 0});
    for (i64 i = 0, row; fits && i < count; ++i) {
      memcpy(&row, rows.bytes.data() + i * sizeof row, sizeof row);
      fits = 0 <= row && row < limit;
    }
    if (!fits) fail(subject_, " has rows that do not fit table '", name, "'; apply it as it was published");
    Write& write = writes_.emplace_back(Write{&package_->calls.at(size_t(table["call"].number)), {}});
    for (const Stored* own : {&rows, &packed}) write.tensors.push_back(own->on(package_->device_of(table)));
    if (is_dynamic) write.tensors.push_back(ids.on(package_->device_of(table)));
  }

  // The program may hold the copy of the tracked model. The paths of an embedding module show where.
  void stage_dense(const std::string& tracked_path, const std::string& served_path) {
    const std::string whole = "." + served_path, tail = "." + tracked_path;
    const bool is_inside = whole.size() >= tail.size() && whole.substr(whole.size() - tail.size()) == tail;
    const std::string prefix = served_path.substr(0, served_path.size() - tracked_path.size());
    constexpr std::string_view kDense = "dense:";
    for (const auto& [key, value] : file_.tensors) {
      if (key.compare(0, kDense.size(), kDense) != 0) continue;
      const std::string name = key.substr(kDense.size());
      const Json* const target = is_inside ? package_->manifest["dense"].find(prefix + name) : nullptr;
      if (!target || value.sizes != (*target)["sizes"].numbers() ||
          !((value.dtype->is_float && (*target)["is_float"].number) || (*target)["dtype"].text == value.dtype->name)) {
        fail(subject_, " has the dense weight '", name, "', which the model lacks, or has in another shape or dtype; ",
             "serve the whole model, or publish with dense=False");
      }
      const Json& own = *target;
      weights_.push_back(
          new_tensor(value.sizes, own["strides"].numbers(), dtype_named(own["dtype"].text), package_->device_of(own)));
      value.copy_to(weights_.back().get());
      names_.push_back(own["constant"].text.c_str());
    }
  }

  const std::shared_ptr<Package> package_;
  const TensorFile file_;
  const i64 sequence_;
  const std::string subject_;
  std::vector<size_t> modules_;
  std::vector<Write> writes_;
  std::vector<const char*> names_;
  std::vector<Tensor> weights_;
};

}  // namespace
