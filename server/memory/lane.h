#ifndef FP8D_SERVER_MEMORY_LANE_H_
#define FP8D_SERVER_MEMORY_LANE_H_

#include "kernels/backend.h"
#include "server/memory/memory_pool.h"
#include "server/memory/shared_pool.h"

namespace fp8d {

// What all calls on a device share.
struct Resources {
  Backend& backend;
  MemoryPool& memory;
  // Null where device memory is host memory.
  MemoryPool* staging;
  // For chunks: `staging`, or host memory within the same limit.
  MemoryPool& chunks;
  SharedPool& shared;
};

// What one call, or one batch of small calls, runs on.
struct Lane : Resources {
  Stream& stream;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_MEMORY_LANE_H_
