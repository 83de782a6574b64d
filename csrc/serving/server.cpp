// An example server: `server FOLDER [THREADS]`. It reads commands from stdin, a line each, and runs several at a time.
//
//   run TENSOR...   A tensor is its dtype, its number of dimensions, its sizes and its values: `Long 1 3 7 8 9`.
//   apply PATH      Applies a delta.
//
// An answer is a line too: the command's number, and then `ok` and the results or the sequence number, or `error`.
#include <ATen/ops/empty.h>

#include <iostream>
#include <sstream>
#include <thread>

#include "opspack_model.h"

static at::ScalarType dtype_named(const std::string& name) {
  for (auto dtype : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong, at::kInt, at::kByte, at::kBool}) {
    if (name == c10::toString(dtype)) return dtype;
  }
  throw std::invalid_argument("unknown dtype " + name + "; use Float, Double, Half, BFloat16, Long, Int, Byte or Bool");
}

template <class T>
static std::vector<T> read_numbers(std::istream& in, int64_t count) {
  std::vector<T> numbers;
  for (T number; int64_t(numbers.size()) < count && in >> number;) numbers.push_back(number);
  if (int64_t(numbers.size()) != count) throw std::invalid_argument("a tensor lacks sizes or values");
  return numbers;
}

template <class T>
static at::Tensor read_tensor(std::istream& in) {
  const auto sizes = read_numbers<int64_t>(in, read_numbers<int64_t>(in, 1)[0]);
  const auto values = read_numbers<T>(in, at::empty(sizes, at::kMeta).numel());
  at::Tensor tensor = at::empty(sizes, c10::CppTypeToScalarType<T>::value);
  std::copy(values.begin(), values.end(), tensor.data_ptr<T>());
  return tensor;
}

template <class T>
static void write_tensor(std::ostream& out, const at::Tensor& tensor) {
  out << ' ' << tensor.scalar_type() << ' ' << tensor.dim();
  for (int64_t size : tensor.sizes()) out << ' ' << size;
  const at::Tensor values = tensor.cpu().to(c10::CppTypeToScalarType<T>::value).contiguous();
  for (int64_t i = 0; i < values.numel(); ++i) out << ' ' << values.data_ptr<T>()[i];
}

static std::string answer(opspack::Model& model, at::Device device, const std::string& line) try {
  std::istringstream in(line);
  std::ostringstream out;
  std::string word;
  in >> word;
  if (word == "apply" && std::getline(in >> std::ws, word)) {
    model.apply(word);
    return "ok " + std::to_string(model.sequence());
  }
  if (word != "run") return "error unknown command; use `run TENSOR...` or `apply PATH`";
  std::vector<at::Tensor> inputs;
  while (in >> word) {
    const at::ScalarType dtype = dtype_named(word);
    inputs.push_back(
        (at::isFloatingType(dtype) ? read_tensor<double>(in) : read_tensor<int64_t>(in)).to(device, dtype));
  }
  out.precision(17);
  for (const at::Tensor& result : model.run(std::move(inputs))) {
    result.is_floating_point() ? write_tensor<double>(out, result) : write_tensor<int64_t>(out, result);
  }
  return "ok" + out.str();
} catch (const std::exception& error) {
  const std::string message = error.what();
  return "error " + message.substr(0, message.find('\n'));
}

int main(int count, char** arguments) try {
  const int threads = count == 3 ? std::atoi(arguments[2]) : 1;
  if (count < 2 || count > 3 || threads < 1) throw std::invalid_argument("usage: server FOLDER [THREADS]");
  opspack::Model model(arguments[1], threads);
  const at::Device device = model.device();

  std::cin.tie(nullptr);
  std::mutex reading, writing;
  int64_t commands = 0;
  const auto serve = [&] {
    for (std::string line;;) {
      std::unique_lock<std::mutex> turn(reading);
      if (!std::getline(std::cin, line)) return;
      const int64_t number = ++commands;
      turn.unlock();
      const std::string result = answer(model, device, line);
      const std::lock_guard<std::mutex> held(writing);
      std::cout << number << ' ' << result << std::endl;
    }
  };
  std::vector<std::thread> workers;
  for (int i = 0; i < threads; ++i) workers.emplace_back(serve);
  for (std::thread& worker : workers) worker.join();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
