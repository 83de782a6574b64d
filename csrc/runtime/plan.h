// A plan: what a launcher did with symbolic sizes and addresses. opspack/runtime/plans/tape.py writes its words.
//
// A plan works on 64-bit registers, the first of which hold the arguments' addresses, sizes and strides. It runs in
// this order: arithmetic and guards, allocations, arithmetic and guards on their addresses, steps. So it has changed
// nothing when a guard fails. Reading one checks every number that will be used as an index.
#pragma once

#include <stdexcept>
#include <vector>

#include "common/base.h"

// In Python a frame is on the stack, and a larger call runs directly. A package has no such way out.
constexpr int kPackageScale = 16;
#ifdef IN_PACKAGE
constexpr int kLimitScale = kPackageScale;
#else
constexpr int kLimitScale = 1;  // Python reads this one, which comes last.
#endif
constexpr int kMaxRegisters = 4096 * kLimitScale;
constexpr int kMaxTensors = 256 * kLimitScale;  // Arguments and allocations together.
constexpr int kMaxDims = 16;
constexpr int kMaxFields = 256;

// `a` and `b` are registers from kAdd on. A guard has the register `a` and the number `b`, and a constant is `a`.
// In a package, a constant with a positive `b` is the address of byte `b - 1` of the descriptor `a`.
enum Opcode {
  kConstant, kThreads, kFaultRecord, kGuard,
  kAdd, kSubtract, kMultiply, kDivide, kModulo, kMinimum, kMaximum, kLess, kEqual,
  kShiftLeft, kShiftRight, kOr, kAnd, kGcd, kBitLength, kScale, kOpcodes
};

// A kernel of ours takes its fields as one struct, and one of Triton's as a parameter each.
enum StepKind { kRunOnCpu, kLaunch, kLaunchTriton, kCopy, kZero, kFill, kPoll, kStepKinds };

// What the launcher returns. With kRefusal, it did something that no plan can hold, and must itself be run.
enum Returns { kRefusal, kNothing, kTensor, kTuple, kList, kReturnKinds };

class Words {
 public:
  Words(const i64* words, size_t count) : next_(words), end_(words + count) {}

  i64 any() {
    if (next_ == end_) throw std::invalid_argument("a plan ends early");
    return *next_++;
  }

  i64 below(i64 limit) {
    const i64 word = any();
    if (word < 0 || word >= limit) throw std::invalid_argument("a plan has a number out of range");
    return word;
  }

  // A count of at most `most`, and then that many items.
  template <class Read>
  auto list(i64 most, Read read) {
    std::vector<decltype(read())> items;
    for (i64 left = below(most + 1); left > 0; --left) items.push_back(read());
    return items;
  }

  std::vector<i64> registers(i64 most) {
    return list(most, [&] { return below(kMaxRegisters); });
  }

  bool done() const { return next_ == end_; }

 private:
  const i64 *next_, *end_;
};

struct Instruction {
  i64 opcode, target, a, b;

  explicit Instruction(Words& in)
      : opcode(in.below(kOpcodes)),
        target(in.below(kMaxRegisters)),
        a(opcode >= kGuard ? in.below(kMaxRegisters) : in.any()),
        b(opcode > kGuard ? in.below(kMaxRegisters) : in.any()) {}
};

// A new contiguous tensor.
struct Allocation {
  i64 dtype, device_type, device_index;
  i64 address;             // The register that gets it.
  std::vector<i64> sizes;  // Registers, as below.

  explicit Allocation(Words& in)
      : dtype(in.any()),
        device_type(in.any()),
        device_index(in.any()),
        address(in.below(kMaxRegisters)),
        sizes(in.registers(kMaxDims)) {}
};

// Part of an argument or an allocation.
struct View {
  i64 tensor, offset;
  std::vector<i64> sizes, strides;

  View(Words& in, i64 tensors)
      : tensor(in.below(tensors)),
        offset(in.below(kMaxRegisters)),
        sizes(in.registers(kMaxDims)),
        strides(in.registers(kMaxDims)) {
    if (sizes.size() != strides.size()) throw std::invalid_argument("a plan's view has sizes without strides");
  }
};

struct Step {
  i64 kind;
  i64 function = 0;         // The kernel, or in a package its number.
  i64 launch = 0;           // The address of cuLaunchKernel.
  i64 context = 0;          // Of the GPU, or 0 for an emulated one.
  i64 device_index = 0;
  i64 shared_bytes = 0;
  i64 blocks = 0, threads = 0, value = 0;  // Registers.
  std::vector<i64> fields;                 // Registers.
  std::vector<View> views;                 // What is written, and then what is read.

  Step(Words& in, i64 tensors) : kind(in.below(kStepKinds)) {
    if (is_launch()) {
      launch = in.any(), context = in.any(), device_index = in.any();
      blocks = in.below(kMaxRegisters), threads = in.below(kMaxRegisters);
    }
    if (is_launch() || kind == kRunOnCpu) function = in.any(), fields = in.registers(kMaxFields);
    if (kind == kCopy || kind == kZero || kind == kFill) views.emplace_back(in, tensors);
    if (kind == kCopy) views.emplace_back(in, tensors);
    if (kind == kFill) value = in.below(kMaxRegisters);
  }

  bool is_launch() const { return kind == kLaunch || kind == kLaunchTriton; }
};

struct Plan {
  i64 input_registers, input_tensors;
  std::vector<Instruction> before;
  std::vector<Allocation> allocations;
  std::vector<Instruction> after;
  std::vector<Step> steps;
  i64 returns;
  std::vector<i64> results;  // Allocations, each at most once.

  explicit Plan(Words in) : input_registers(in.below(kMaxRegisters + 1)), input_tensors(in.below(kMaxTensors + 1)) {
    constexpr i64 kMaxItems = 1 << 16;
    before = in.list(kMaxItems, [&] { return Instruction(in); });
    allocations = in.list(kMaxTensors - input_tensors, [&] { return Allocation(in); });
    after = in.list(kMaxItems, [&] { return Instruction(in); });
    steps = in.list(kMaxItems, [&] { return Step(in, input_tensors + i64(allocations.size())); });
    returns = in.below(kReturnKinds);
    results = in.list(kMaxTensors, [&] { return in.below(i64(allocations.size())); });
    std::vector<bool> returned(allocations.size());
    for (i64 result : results) {
      if (returned[result]) throw std::invalid_argument("a plan returns a tensor twice");
      returned[result] = true;
    }
    if (!in.done() || (returns == kTensor && results.size() != 1)) throw std::invalid_argument("a plan ends badly");
  }
};
