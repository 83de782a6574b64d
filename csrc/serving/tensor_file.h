// Reads the safetensors files of opspack/quantized/tensor_files.py, which end in a CRC-32.
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <map>

#include "serving/libtorch.h"

namespace {

// zlib's CRC-32, by slicing-by-8.
u32 checksum_of(std::string_view bytes) {
  static const auto tables = [] {
    std::array<std::array<u32, 256>, 8> made{};
    for (u32 byte = 0; byte < 256; ++byte) {
      u32 sum = byte;
      for (auto& table : made) {
        for (int bit = 0; bit < 8; ++bit) sum = sum >> 1 ^ (sum & 1 ? 0xedb88320u : 0);
        table[byte] = sum;
      }
    }
    return made;
  }();
  u32 sum = ~0u;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    u64 word;
    memcpy(&word, bytes.data(), 8);
    word ^= sum, sum = 0;
#pragma GCC unroll 8
    for (int byte = 0; byte < 8; ++byte) sum ^= tables[7 - byte][u8(word >> 8 * byte)];
  }
  for (char byte : bytes) sum = sum >> 8 ^ tables[0][u8(sum ^ u8(byte))];
  return ~sum;
}

// A whole file in memory. A mapped one takes no copy, but must not be written to meanwhile.
class FileBytes {
 public:
  FileBytes(const std::string& path, bool mapped) {
    const struct Descriptor {
      int number;
      ~Descriptor() { number < 0 || close(number); }
    } file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    struct stat status;
    if (file.number < 0 || fstat(file.number, &status)) fail("'", path, "' cannot be opened: ", strerror(errno));
    if (!S_ISREG(status.st_mode)) fail("'", path, "' is not a regular file; name one");
    if (status.st_size == 0) return;
    const size_t size = size_t(status.st_size);
    void* const start = mapped ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number, 0)
                               : mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) fail("'", path, "' cannot be read: ", strerror(errno));
    memory_ = {static_cast<char*>(start), [size](char* own) { munmap(own, size); }};
    for (size_ = mapped ? size : 0; size_ < size;) {
      const ssize_t count = read(file.number, memory_.get() + size_, size - size_);
      if (count == 0) break;
      if (count < 0 && errno != EINTR) fail("'", path, "' cannot be read: ", strerror(errno));
      size_ += size_t(greater<ssize_t>(count, 0));
    }
  }

  std::string_view view() const { return {memory_.get(), size_}; }

 private:
  std::shared_ptr<char> memory_;
  size_t size_ = 0;
};

struct StoredDtype {
  const char *stored, *name;
  i64 bytes;
  bool is_float;
};

constexpr StoredDtype kStoredDtypes[] = {
    {"F64", "float64", 8, true},   {"F32", "float32", 4, true},   {"F16", "float16", 2, true},
    {"BF16", "bfloat16", 2, true}, {"I64", "int64", 8, false},    {"I32", "int32", 4, false},
    {"I16", "int16", 2, false},    {"I8", "int8", 1, false},      {"U8", "uint8", 1, false},
    {"BOOL", "bool", 1, false},    {"C64", "complex64", 8, false}};

// A tensor in a file.
struct Stored {
  const StoredDtype* dtype;
  Sizes sizes;
  std::string_view bytes;

  Stored(const Json& entry, std::string_view data) : dtype(nullptr), sizes(entry["shape"].numbers()) {
    for (const StoredDtype& known : kStoredDtypes) dtype = entry["dtype"].text == known.stored ? &known : dtype;
    const Sizes span = entry["data_offsets"].numbers();
    bool fits = dtype && span.size() == 2 && 0 <= span[0] && span[0] <= span[1] && u64(span[1]) <= data.size();
    i64 count = fits ? dtype->bytes : 0;
    for (i64 size : sizes) fits = fits && size >= 0 && !__builtin_mul_overflow(count, size, &count);
    if (!fits || count != span[1] - span[0])
      fail("the tensor '", entry.key, "' does not fit its file; use one that opspack wrote");
    bytes = data.substr(size_t(span[0]), size_t(count));
  }

  bool is(std::string_view name, const Sizes& wanted) const { return dtype->name == name && sizes == wanted; }

  void copy_to(TensorHandle* target) const {
    if (bytes.empty()) return;
    TensorHandle* source;
    check_torch(
        aoti_torch_create_tensor_from_blob(bytes.data(), i64(sizes.size()), sizes.data(), packed_strides(sizes).data(),
                                           0, dtype_named(dtype->name), aoti_torch_device_type_cpu(), kOnCpu, &source),
        "read a tensor");
    copy(target, Tensor(source).get());
  }

  // A large table on the CPU gets huge pages, or each random row would also miss the TLB.
  Tensor on(i32 device) const {
    Tensor tensor = new_tensor(sizes, packed_strides(sizes), dtype_named(dtype->name), device);
    if (constexpr u64 kHugePage = 2 << 20; device == kOnCpu && bytes.size() >= 16 * kHugePage) {
      const u64 start = reinterpret_cast<u64>(address_of(tensor.get())), skipped = -start % kHugePage;
      madvise(reinterpret_cast<void*>(start + skipped), bytes.size() - skipped, MADV_HUGEPAGE);
    }
    copy_to(tensor.get());
    return tensor;
  }
};

class TensorFile {
 public:
  Json contents;
  std::map<std::string, Stored> tensors;

  TensorFile(const std::string& path, const char* kind, i64 version, bool mapped)
      : contents(Json::parse("null")), file_(path, mapped) {
    std::string_view bytes = file_.view();
    u32 checksum = 0;
    u64 length = 0;
    const bool has_both = bytes.size() >= sizeof length + sizeof checksum;
    if (has_both) {
      bytes.remove_suffix(sizeof checksum);
      memcpy(&length, bytes.data(), sizeof length), memcpy(&checksum, bytes.data() + bytes.size(), sizeof checksum);
    }
    if (!has_both || checksum != checksum_of(bytes) || length > bytes.size() - sizeof length) {
      fail("'", path, "' is cut short, damaged or no ", kind, ": its checksum is wrong; copy it again");
    }
    const Json header = Json::parse(bytes.substr(sizeof length, length));
    const Json& metadata = header["__metadata__"];
    if (metadata["kind"].text != kind) fail("'", path, "' is a ", metadata["kind"].text, "; name a ", kind);
    if (Json::parse(metadata["version"].text).number > version) {
      fail("'", path, "' has format version ", metadata["version"].text, ", but this opspack reads up to ", version,
           "; upgrade opspack");
    }
    contents = Json::parse(metadata["contents"].text);
    for (const Json& entry : header.items) {
      if (&entry != &metadata && entry.key != "checksum") {
        tensors.try_emplace(entry.key, entry, bytes.substr(sizeof length + length));
      }
    }
  }

  const Stored& operator[](const std::string& name) const {
    const auto found = tensors.find(name);
    if (found == tensors.end()) fail("a file lacks the tensor '", name, "'; use one that opspack wrote");
    return found->second;
  }

 private:
  FileBytes file_;
};

}  // namespace
