// The tensors that a program or one of its calls takes, as opspack/serving/signatures.py describes them.
#pragma once

#include "serving/libtorch.h"

namespace {

struct Found {
  i32 dtype, device;
  i64 dims, *sizes;
  bool is_contiguous;

  // False unless it is an ordinary tensor on the CPU or a GPU.
  bool read(TensorHandle* tensor) {
    i32 layout, type;
    if (aoti_torch_get_layout(tensor, &layout) || layout != aoti_torch_layout_strided() ||
        aoti_torch_get_dtype(tensor, &dtype) || aoti_torch_get_device_type(tensor, &type) ||
        aoti_torch_get_device_index(tensor, &device) || aoti_torch_get_dim(tensor, &dims) ||
        aoti_torch_get_sizes(tensor, &sizes) || aoti_torch_is_contiguous(tensor, &is_contiguous)) {
      return false;
    }
    if (type == aoti_torch_device_type_cpu()) device = kOnCpu;
    return type == aoti_torch_device_type_cpu() || type == aoti_torch_device_type_cuda();
  }

  Sizes shape() const { return Sizes(sizes, sizes + dims); }
};

class Signature {
 public:
  Signature(const Json& description, i32 gpu) {
    for (const Json& own : description["symbols"].items) symbols_.push_back({own["least"].number, own["most"].number});
    for (const Json& own : description["tensors"].items) {
      Wanted wanted{
          own["name"].text, own["text"].text, dtype_named(own["dtype"].text), own["on_gpu"].number ? gpu : kOnCpu, {}};
      for (const Json& size : own["sizes"].items) {
        wanted.sizes.push_back({size["symbol"].number, size["factor"].number, size["offset"].number});
      }
      tensors_.push_back(std::move(wanted));
    }
  }

  // Raises unless they fit. It then calls `visit(number, found)` for each.
  template <class Visit>
  void check(TensorHandle* const* tensors, size_t count, Visit visit) const {
    if (count != tensors_.size()) {
      std::vector<std::string> names;
      for (const Wanted& wanted : tensors_) names.push_back(wanted.name);
      fail("there are ", count, " tensors, but the program takes ", names.size(), "; pass ", spelled(names));
    }
    Sizes values(symbols_.size(), -1);
    for (size_t i = 0; i < count; ++i) {
      const Wanted& wanted = tensors_[i];
      Found found;
      if (!found.read(tensors[i]) || found.dtype != wanted.dtype || found.device != wanted.device) {
        fail(wanted.name, " has another dtype or device than it was exported with; pass ", wanted.text);
      }
      bool fits = found.dims == i64(wanted.sizes.size());
      for (i64 dim = 0; fits && dim < found.dims; ++dim) fits = bind(wanted.sizes[dim], found.sizes[dim], values);
      if (!fits)
        fail(wanted.name, " has shape ", spelled(found.shape()), ", which the program was not exported for; pass ",
             wanted.text);
      visit(i, found);
    }
  }

  const std::string& name(size_t number) const { return tensors_[number].name; }

 private:
  struct Size {
    i64 symbol, factor, offset;  // It is factor * symbol + offset. A factor of 0 has no symbol.
  };
  struct Range {
    i64 least, most;
  };
  struct Wanted {
    std::string name, text;
    i32 dtype, device;
    std::vector<Size> sizes;
  };

  bool bind(const Size& wanted, i64 size, Sizes& values) const {
    if (wanted.factor == 0) return size == wanted.offset;
    const i64 value = (size - wanted.offset) / wanted.factor;
    const Range& range = symbols_.at(size_t(wanted.symbol));
    i64& known = values[wanted.symbol];
    if (known < 0) known = value;
    return value == known && value * wanted.factor + wanted.offset == size && range.least <= value &&
           value <= range.most;
  }

  std::vector<Range> symbols_;
  std::vector<Wanted> tensors_;
};

}  // namespace
