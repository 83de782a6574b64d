// Copies a batch's tensors into the buffers that a CUDA graph reads, and pads them with zeros. One launch takes many.
#include "common/cuda.cuh"
#include "common/fault.h"

constexpr int kCopies = 32, kThreads = 256, kBlockBytes = 16384;

struct Buffer {
  u8* data;        // Aligned to 16 bytes.
  i64 bytes;
  i64 end_block;   // Its blocks follow those of the buffer before.
  i64 offset_size; // 4 or 8 if it holds offsets, else 0.
  i64 code;
};

struct StageArgs {
  Buffer buffers[kCopies];
  const u8* sources[kCopies];
  i64 sizes[kCopies];  // The source's bytes; for offsets, how many values they may refer to.
  i64 count;
  Fault* fault;
};

struct alignas(16) Chunk {
  u64 low, high;
};

// An offset past the real values would read the padding unnoticed.
template <class T>
INLINE void copy_offsets(const Buffer to, const u8* source, i64 limit, i64 begin, i64 end, Fault* fault) {
  for (i64 i = begin / sizeof(T) + threadIdx.x; i < i64(end / sizeof(T)); i += kThreads) {
    const i64 offset = reinterpret_cast<const T*>(source)[i];
    if (offset > limit) report(fault, to.code, limit, offset);
    reinterpret_cast<T*>(to.data)[i] = T(lesser(offset, limit));
  }
}

INLINE void copy_padded(u8* to, const u8* source, i64 size, i64 begin, i64 end) {
  const bool aligned = reinterpret_cast<u64>(source) % 16 == 0;
  for (i64 at = begin + 16 * threadIdx.x; at < end; at += 16 * kThreads) {
    if (at + 16 <= end && at >= size) {
      *reinterpret_cast<Chunk*>(to + at) = Chunk{0, 0};
    } else if (at + 16 <= size && aligned) {
      *reinterpret_cast<Chunk*>(to + at) = *reinterpret_cast<const Chunk*>(source + at);
    } else {
      for (i64 i = at; i < lesser(at + 16, end); ++i) to[i] = i < size ? source[i] : u8(0);
    }
  }
}

CUDA_KERNEL(stage, StageArgs, kThreads, 4) {
  const i64 block = blockIdx.x;
  int n = 0;
  while (n + 1 < a.count && a.buffers[n].end_block <= block) ++n;
  const Buffer to = a.buffers[n];
  const i64 begin = (block - (n ? a.buffers[n - 1].end_block : 0)) * kBlockBytes;
  const i64 end = lesser(begin + kBlockBytes, to.bytes);
  if (to.offset_size == 4) {
    copy_offsets<i32>(to, a.sources[n], a.sizes[n], begin, end, a.fault);
  } else if (to.offset_size == 8) {
    copy_offsets<i64>(to, a.sources[n], a.sizes[n], begin, end, a.fault);
  } else {
    copy_padded(to.data, a.sources[n], a.sizes[n], begin, end);
  }
}
