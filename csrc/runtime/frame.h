// One run of a plan: its registers and tensors, and the interpreter. Nothing here needs Python.
#pragma once

#include <string.h>

#include "common/fault.h"
#include "runtime/imports.h"
#include "runtime/plan.h"

namespace {

// Integer arithmetic as Python does it. It is false where the result has no 64 bits, or Python would raise.
inline bool compute(i64 opcode, i64 a, i64 b, i64& result) {
  constexpr i64 kLowest = -0x7fffffffffffffffll - 1;
  switch (opcode) {
    case kAdd: return !__builtin_add_overflow(a, b, &result);
    case kSubtract: return !__builtin_sub_overflow(a, b, &result);
    case kMultiply: return !__builtin_mul_overflow(a, b, &result);
    case kDivide:
    case kModulo: {
      if (b == 0 || a == kLowest) return false;
      const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
      result = opcode == kDivide ? a / b - rounded_up : a % b + (rounded_up ? b : 0);
      return true;
    }
    case kMinimum: result = lesser(a, b); return true;
    case kMaximum: result = greater(a, b); return true;
    case kLess: result = a < b; return true;
    case kEqual: result = a == b; return true;
    case kShiftLeft: return b >= 0 && b < 63 && !__builtin_mul_overflow(a, 1ll << b, &result);
    case kShiftRight: result = b < 0 ? 0 : a >> lesser<i64>(b, 63); return b >= 0;
    case kOr: result = a | b; return true;
    case kAnd: result = a & b; return true;
    case kGcd:
      if (a == kLowest || b == kLowest) return false;
      while (b != 0) {
        const i64 rest = a % b;
        a = b, b = rest;
      }
      result = a < 0 ? -a : a;
      return true;
    case kBitLength: result = a == 0 ? 0 : 64 - __builtin_clzll(a < 0 ? -u64(a) : u64(a)); return true;
    default: {  // kScale: `b` has the bits of a double.
      double factor;
      memcpy(&factor, &b, sizeof factor);
      const double product = double(a) * factor;
      if (!(product > -9e18 && product < 9e18)) return false;
      result = i64(product);
      return true;
    }
  }
}

// Deletes a tensor's handle, and so its reference to the tensor.
struct OwnedTensor {
  TensorHandle* handle = nullptr;
  OwnedTensor() = default;
  OwnedTensor(const OwnedTensor&) = delete;
  ~OwnedTensor() {
    if (handle) aoti_torch_delete_tensor_object(handle);
  }
};

// Makes a GPU's context current for a launch, on a thread that has another or none.
class ContextScope {
 public:
  explicit ContextScope(void* context) {
    void* current = nullptr;
    if (context == nullptr || (cuCtxGetCurrent(&current) == 0 && current == context)) return;
    pushed_ = cuCtxPushCurrent_v2(context) == 0;
  }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    void* popped;
    if (pushed_) cuCtxPopCurrent_v2(&popped);
  }

 private:
  bool pushed_ = false;
};

enum Failure { kNoFailure, kKernelLacksMemory, kLaunchFailed, kTorchFailed };

class Frame {
 public:
  Fault faults[2] = {};  // What CPU kernels report: an error, and a warning.
  Fault* record = faults;  // Where kernels report. Those of a package for a GPU get pinned memory.
  Failure failure = kNoFailure;
  int status = 0;  // The driver's, if a launch has failed.

  Frame() {}  // The arrays stay unset: a plan reads only the registers that it has written.
  Frame(const Frame&) = delete;
  ~Frame() { release(); }

  // These add an argument, and are false if it does not fit. The caller keeps the tensors alive.

  bool add(i64 number) {
    if (input_registers_ == kMaxRegisters) return false;
    registers_[input_registers_++] = number;
    return true;
  }

  // `signature` gets what a plan for this tensor is specific to.
  bool add(TensorHandle* tensor, u64& signature) {
    i32 layout, dtype, device_type, device_index;
    i64 dims, *sizes, *strides;
    bool contiguous;
    void* address;
    if (input_tensors_ == kMaxTensors || aoti_torch_get_layout(tensor, &layout) ||
        layout != aoti_torch_layout_strided() || aoti_torch_get_dim(tensor, &dims) || dims > kMaxDims ||
        aoti_torch_get_sizes(tensor, &sizes) || aoti_torch_get_strides(tensor, &strides) ||
        aoti_torch_get_dtype(tensor, &dtype) || aoti_torch_is_contiguous(tensor, &contiguous) ||
        aoti_torch_get_device_type(tensor, &device_type) || aoti_torch_get_device_index(tensor, &device_index) ||
        (device_type != aoti_torch_device_type_cpu() && device_type != aoti_torch_device_type_cuda()) ||
        aoti_torch_get_data_ptr(tensor, &address)) {
      return false;
    }
    bool empty = false;
    for (i64 dim = 0; dim < dims; ++dim) empty = empty || sizes[dim] == 0;
    if (address == nullptr && !empty) return false;  // Such as autograd's tensors of zeros.
    signature = u64(u8(dtype)) | u64(dims) << 8 | u64(contiguous) << 16 | u64(u8(device_type)) << 24 |
                u64(u16(device_index)) << 32;
    tensors_[input_tensors_++] = tensor;
    bool fits = add(reinterpret_cast<i64>(address));
    for (i64 dim = 0; dim < dims; ++dim) fits = fits && add(sizes[dim]) && add(strides[dim]);
    return fits;
  }

  bool has_inputs_of(const Plan& plan) const {
    return plan.input_registers == input_registers_ && plan.input_tensors == input_tensors_;
  }

  // Whether all of the plan's guards hold. If so, its tensors have been allocated, unless `failure` says otherwise.
  bool prepare(const Plan& plan) {
    release();
    if (!evaluate(plan.before)) return false;
    for (const Allocation& allocation : plan.allocations) {
      if (!allocate(allocation)) return failure = kTorchFailed, true;
    }
    return evaluate(plan.after);
  }

  // Stops at a failure, or where the launcher would raise for bad data.
  void execute(const Plan& plan) {
    for (const Step& step : plan.steps) {
      if (step.kind == kPoll) {
        if (faults[0].head != 0) return;
      } else if (step.kind == kRunOnCpu || step.is_launch()) {
        run_kernel(step);
      } else if (!write(step)) {
        failure = kTorchFailed;
      }
      if (failure != kNoFailure) return;
    }
  }

  const i64* registers() const { return registers_; }

  // Hands an allocation over to the caller.
  TensorHandle* take(i64 allocation) {
    TensorHandle*& own = tensors_[input_tensors_ + allocation];
    TensorHandle* const taken = own;
    own = nullptr;
    return taken;
  }

 private:
  static int thread_count() {
    u32 threads = 1;
    torch_get_num_threads(&threads);
    return int(threads);
  }

  bool evaluate(const std::vector<Instruction>& code) {
    for (const Instruction& in : code) {
      i64& target = registers_[in.target];
      switch (in.opcode) {
        case kConstant: target = in.a; break;
        case kThreads: target = thread_count(); break;
        case kFaultRecord: target = reinterpret_cast<i64>(record); break;
        case kGuard:
          if (registers_[in.a] != in.b) return false;
          break;
        default:
          if (!compute(in.opcode, registers_[in.a], registers_[in.b], target)) return false;
      }
    }
    return true;
  }

  void gather(const std::vector<i64>& from, i64* values) const {
    for (size_t i = 0; i < from.size(); ++i) values[i] = registers_[from[i]];
  }

  bool allocate(const Allocation& allocation) {
    i64 sizes[kMaxDims], strides[kMaxDims], stride = 1;
    const i64 dims = i64(allocation.sizes.size());
    gather(allocation.sizes, sizes);
    for (i64 dim = dims - 1; dim >= 0; --dim) {
      strides[dim] = stride;
      if (sizes[dim] < 0 || __builtin_mul_overflow(stride, greater<i64>(sizes[dim], 1), &stride)) return false;
    }
    TensorHandle*& tensor = tensors_[input_tensors_ + allocated_];
    if (aoti_torch_empty_strided(dims, sizes, strides, i32(allocation.dtype), i32(allocation.device_type),
                                 i32(allocation.device_index), &tensor)) {
      return false;
    }
    ++allocated_;
    void* address;
    if (aoti_torch_get_data_ptr(tensor, &address)) return false;
    registers_[allocation.address] = reinterpret_cast<i64>(address);
    return true;
  }

  void release() {
    while (allocated_ > 0) {
      if (TensorHandle* tensor = take(--allocated_)) aoti_torch_delete_tensor_object(tensor);
    }
  }

  void run_kernel(const Step& step) {
    alignas(16) i64 fields[kMaxFields];
    gather(step.fields, fields);
    if (step.kind == kRunOnCpu) {
      if (reinterpret_cast<int (*)(const i64*, int)>(step.function)(fields, thread_count())) failure = kKernelLacksMemory;
      return;
    }
    const i64 blocks = registers_[step.blocks];
    if (blocks == 0) return;
    void *stream = nullptr, *parameters[kMaxFields];
    parameters[0] = fields;
    for (size_t i = 1; step.kind == kLaunchTriton && i < step.fields.size(); ++i) parameters[i] = &fields[i];
    if (step.context != 0 && aoti_torch_get_current_cuda_stream(i32(step.device_index), &stream)) {
      failure = kTorchFailed;
      return;
    }
    const ContextScope scope(reinterpret_cast<void*>(step.context));
    using Launch = int (*)(void*, u32, u32, u32, u32, u32, u32, u32, void*, void**, void**);
    const u32 grid = u32(lesser<u64>(blocks, 0xffffffffu));  // The driver refuses so many.
    status = reinterpret_cast<Launch>(step.launch)(reinterpret_cast<void*>(step.function), grid, 1, 1,
                                                   u32(registers_[step.threads]), 1, 1, u32(step.shared_bytes), stream,
                                                   parameters, nullptr);
    if (status != 0) failure = kLaunchFailed;
  }

  bool write(const Step& step) {
    OwnedTensor views[2];
    for (size_t i = 0; i < step.views.size(); ++i) {
      const View& view = step.views[i];
      i64 sizes[kMaxDims], strides[kMaxDims];
      gather(view.sizes, sizes), gather(view.strides, strides);
      if (aoti_torch__reinterpret_tensor(tensors_[view.tensor], i64(view.sizes.size()), sizes, strides,
                                         registers_[view.offset], &views[i].handle)) {
        return false;
      }
    }
    if (step.kind == kCopy) return aoti_torch_copy_(views[0].handle, views[1].handle, 0) == 0;
    if (step.kind == kZero) return aoti_torch_zero_(views[0].handle) == 0;
    return aoti_torch_aten_fill__Scalar(views[0].handle, double(registers_[step.value])) == 0;
  }

  i64 registers_[kMaxRegisters];
  TensorHandle* tensors_[kMaxTensors];
  i64 input_registers_ = 0, input_tensors_ = 0, allocated_ = 0;
};

}  // namespace
