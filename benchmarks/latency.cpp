// Times the requests of a package, for test_serving.py: `latency FOLDER`. It reads commands from stdin:
//
//   time REQUESTS SECONDS DELTA...   Prints the median, 99th percentile and longest latency, in microseconds. Another
//                                    thread applies the deltas meanwhile, spread over the seconds.
//   repeat REQUESTS COUNT            Prints the bytes in use, on the host and on the GPU, after a tenth and at the end.
//
// REQUESTS is a file of int64 counts, and for each tensor whether it is float32 or int32, its sizes and its bytes.
#include <ATen/ops/empty.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <fstream>
#include <iostream>
#include <iterator>
#include <sstream>
#include <thread>

#include "opspack_model.h"

using Clock = std::chrono::steady_clock;
using Requests = std::vector<std::vector<at::Tensor>>;

static Requests read_requests(const std::string& path, at::Device device) {
  std::ifstream in(path, std::ios::binary);
  in.exceptions(std::ios::failbit);
  const auto number = [&] {
    int64_t value;
    in.read(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  };
  Requests requests(number());
  for (auto& request : requests) {
    request.resize(number());
    for (at::Tensor& tensor : request) {
      const auto dtype = number() ? at::kFloat : at::kInt;
      std::vector<int64_t> sizes(number());
      std::generate(sizes.begin(), sizes.end(), number);
      tensor = at::empty(sizes, dtype);
      in.read(static_cast<char*>(tensor.data_ptr()), tensor.nbytes());
      tensor = tensor.to(device);
    }
  }
  return requests;
}

static void print_times(opspack::Model& model, const Requests& requests, double seconds,
                        const std::vector<std::string>& deltas) {
  for (size_t i = 0; i < 2 * requests.size(); ++i) model.run(requests[i % requests.size()]);
  std::atomic<bool> done = false;
  std::thread publisher([&] {
    const std::chrono::duration<double> pause(seconds / (deltas.size() + 1));
    for (const std::string& delta : deltas) std::this_thread::sleep_for(pause), model.apply(delta);
    std::this_thread::sleep_for(pause), done = true;
  });
  std::vector<double> times;
  while (!done) {
    const auto start = Clock::now();
    model.run(requests[times.size() % requests.size()]);
    times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
  }
  publisher.join();
  std::sort(times.begin(), times.end());
  std::cout << times[times.size() / 2] << ' ' << times[times.size() * 99 / 100] << ' ' << times.back() << std::endl;
}

static void print_memory(bool on_gpu) {
  size_t pages = 0, free = 0, total = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  if (on_gpu)
    reinterpret_cast<int (*)(size_t*, size_t*)>(dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuMemGetInfo_v2"))(&free,
                                                                                                             &total);
  std::cout << pages * getpagesize() << ' ' << total - free << ' ';
}

int main(int, char** arguments) {
  opspack::Model model(arguments[1]);
  for (std::string line, command, path; std::getline(std::cin, line);) {
    std::istringstream in(line);
    double amount;
    in >> command >> path >> amount;
    const Requests requests = read_requests(path, model.device());
    if (command == "time") {
      print_times(model, requests, amount, {std::istream_iterator<std::string>(in), {}});
      continue;
    }
    for (size_t i = 1, count = amount; i <= count; ++i) {
      model.run(requests[i % requests.size()]);
      if (i == count / 10 || i == count) print_memory(model.device().is_cuda());
    }
    std::cout << std::endl;
  }
}
