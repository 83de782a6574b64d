// Runs the calls of packages for one thread, and turns what their kernels report into exceptions and warnings.
#pragma once

#include <stdio.h>

#include <utility>

#include "serving/package.h"

namespace {

constexpr u64 kAlignment = 16;  // A plan takes contiguous tensors that start at a multiple of this.

std::atomic<void (*)(const char*)> warning_handler = nullptr;
RecordPool& records = *new RecordPool;  // Threads may outlive the library's statics.

// Each thread has a record of its own, so that no request gets the fault of another.
class Caller {
 public:
  ~Caller() {
    if (unchecked_) unchecked_->gpu.wait();
    if (record_) records.give_back(record_);
  }

  std::vector<Tensor> run(const std::shared_ptr<Package>& package, const Call& call, std::vector<TensorHandle*> tensors,
                          const Sizes& sizes) {
    if (!room_) room_.reset(new Room);
    const std::unique_ptr<Frame, void (*)(Frame*)> held(new (room_.get()) Frame, [](Frame* own) { own->~Frame(); });
    Frame& frame = *held;
    if (call.on_gpu) frame.record = record_for(package);
    std::vector<std::pair<TensorHandle*, Tensor>> copies;
    size_t written_copies = 0;
    call.signature.check(tensors.data(), tensors.size(), [&](size_t i, const Found& found) {
      if (found.is_contiguous && reinterpret_cast<u64>(address_of(tensors[i])) % kAlignment == 0) return;
      copies.emplace_back(tensors[i],
                          new_tensor(found.shape(), packed_strides(found.shape()), found.dtype, found.device));
      copy(tensors[i] = copies.back().second.get(), copies.back().first);
      written_copies += i < call.written;
    });
    bool fits = true;
    u64 unused;
    for (TensorHandle* table : call.tables) fits = fits && frame.add(table, unused);
    for (TensorHandle* tensor : tensors) fits = fits && frame.add(tensor, unused);
    for (i64 size : sizes) fits = fits && frame.add(size);
    if (!fits || !frame.has_inputs_of(call.paths.at(0).plan))
      fail(call.name, " got arguments that it was not packaged for");

    const Plan& plan = choose(call, frame);
    frame.execute(plan);
    if (frame.failure == kKernelLacksMemory) fail("a CPU kernel could not allocate its workspace; use a smaller batch");
    if (frame.failure == kLaunchFailed) check_driver(frame.status, "launch a kernel");
    check_torch(frame.failure, "copy or fill a tensor");
    deliver(*package, frame.faults[0], frame.faults[1], "");
    for (size_t i = 0; i < written_copies; ++i) copy(copies[i].first, copies[i].second.get());
    std::vector<Tensor> results;
    for (i64 result : plan.results) results.emplace_back(frame.take(result));
    return results;
  }

  // Waits for the GPU kernels that this thread has launched, and raises what they have reported.
  void settle(const char* note = "") {
    const std::shared_ptr<Package> package = std::exchange(unchecked_, nullptr);
    if (!package) return;
    const ContextScope scope(package->gpu.context);
    const int status = cuStreamSynchronize(stream_);
    const Fault error = std::exchange(record_[0], {}), warning = std::exchange(record_[1], {});
    check_driver(status, "finish a request");
    deliver(*package, error, warning, note);
  }

  bool in_request = false;  // Then all that is unchecked belongs to it.
  static constexpr const char* kEarlier = " (Reported by an earlier request, for which opspack_end was not called.)";

 private:
  static const Plan& choose(const Call& call, Frame& frame) {
    const size_t last = call.last.load(std::memory_order_relaxed);
    for (size_t tried = 0; tried < call.paths.size(); ++tried) {
      const size_t number = tried == 0 ? last : tried - (tried <= last);
      const Path& path = call.paths[number];
      if (!frame.prepare(path.plan)) continue;
      check_torch(frame.failure, "allocate a tensor");
      if (!path.error.items.empty()) fail(filled(path.error, frame.registers(), kMaxRegisters));
      if (number != last) call.last.store(number, std::memory_order_relaxed);
      return path.plan;
    }
    fail(call.name, " got sizes that overflow 64 bits; split the batch");
  }

  static void deliver(const Package& package, const Fault& error, const Fault& warning, const char* note) {
    if (warning.head != 0) {
      const std::string message = package.describe(warning);
      const auto handler = warning_handler.load();
      handler ? handler(message.c_str()) : void(fprintf(stderr, "opspack: %s\n", message.c_str()));
    }
    if (error.head != 0) fail(package.describe(error), note);
  }

  // A record has the codes of one package, from one stream.
  Fault* record_for(const std::shared_ptr<Package>& package) {
    void* stream;
    check_torch(aoti_torch_get_current_cuda_stream(package->gpu.index, &stream), "find its stream");
    if (!record_) record_ = records.take(package->gpu);
    const auto has = [&](int slot) { return __atomic_load_n(&record_[slot].head, __ATOMIC_RELAXED) != 0; };
    if (unchecked_ != package || stream != stream_ || has(0) || has(1)) settle(in_request ? "" : kEarlier);
    if (!unchecked_) unchecked_ = package, stream_ = stream;
    return record_;
  }

  struct Room {
    alignas(Frame) char bytes[sizeof(Frame)];
  };

  std::unique_ptr<Room> room_;  // A frame is too large for the stacks of some servers.
  Fault* record_ = nullptr;
  std::shared_ptr<Package> unchecked_;
  void* stream_ = nullptr;
};

}  // namespace
