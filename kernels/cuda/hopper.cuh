// Hopper's asynchronous instructions: barriers in shared memory, the copy engine (TMA), and the
// tensor cores' warpgroup products. Addresses are in the shared window. It needs sm_90a.

#ifndef FP8D_KERNELS_CUDA_HOPPER_CUH_
#define FP8D_KERNELS_CUDA_HOPPER_CUH_

#include <cuda.h>

#include "kernels/cuda/vec.cuh"

namespace fp8d::cuda::hopper {

FP8D_DEVICE uint32_t AddressOf(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// A phase ends when `count` threads have arrived and the bytes that they expect have landed.
class Barrier {
 public:
  FP8D_DEVICE void Init(uint32_t count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }

  FP8D_DEVICE void ArriveAndExpect(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // At this barrier of the cluster's block `rank`, if `wanted`.
  FP8D_DEVICE void ArriveAt(uint32_t rank, bool wanted) {
    asm volatile(
        "{ .reg .b32 there; .reg .pred wanted; setp.ne.b32 wanted, %2, 0;\n"
        "@wanted mapa.shared::cluster.u32 there, %0, %1;\n"
        "@wanted mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address()),
        "r"(rank), "r"(static_cast<int>(wanted))
        : "memory");
  }

  // Until the phase of this parity has ended. At first, that is so for parity 1.
  FP8D_DEVICE void Wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  FP8D_DEVICE uint32_t address() const { return AddressOf(&state_); }

 private:
  uint64_t state_;
};

FP8D_DEVICE void PublishBarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

FP8D_DEVICE void SyncCluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Loads the box of `map` that starts at `at`, with zeros for what lies outside the tensor.
FP8D_DEVICE void LoadBox(uint32_t to, const CUtensorMap& map, int3 at, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier.address())
      : "memory");
}

// The same into both blocks of a pair, and onto the barrier of each.
FP8D_DEVICE void LoadBoxForPair(uint32_t to, const CUtensorMap& map, int3 at, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier.address()), "h"(uint16_t{3})
      : "memory");
}

FP8D_DEVICE void LoadBytes(uint32_t to, const void* from, uint32_t bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// Lets the copy engine see what this thread has written to shared memory.
FP8D_DEVICE void PublishToCopies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Stores the part of a box that lies inside the tensor.
FP8D_DEVICE void StoreBox(uint32_t from, const CUtensorMap& map, int3 at) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(from)
      : "memory");
}

// Until all of this thread's stores but the last kPending have read their shared memory.
template <int kPending>
FP8D_DEVICE void AwaitStores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Four matrices of 8 x 8 16-bit elements. Each lane gives the address of one row.
FP8D_DEVICE void StoreMatrices(uint32_t row, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

template <int kCount>
FP8D_DEVICE void GiveUpRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
FP8D_DEVICE void TakeRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// clang-format off
#define FP8D_TENS(D) "%" #D "0,%" #D "1,%" #D "2,%" #D "3,%" #D "4,%" #D "5,%" #D "6,%" #D "7,%" #D "8,%" #D "9,"
#define FP8D_SIXTY FP8D_TENS() FP8D_TENS(1) FP8D_TENS(2) FP8D_TENS(3) FP8D_TENS(4) FP8D_TENS(5)
#define FP8D_WGMMA_128(A) "{ .reg .pred adds; setp.ne.b32 adds, %66, 0;\n"                         \
  "wgmma.mma_async.sync.aligned.m64n128k32.f32." A ".e4m3 {" FP8D_SIXTY "%60,%61,%62,%63},"        \
  "%64, %65, adds, 1, 1; }"
#define FP8D_WGMMA_256(A) "{ .reg .pred adds; setp.ne.b32 adds, %130, 0;\n"                        \
  "wgmma.mma_async.sync.aligned.m64n256k32.f32." A ".e4m3 {" FP8D_SIXTY FP8D_TENS(6) FP8D_TENS(7)  \
  FP8D_TENS(8) FP8D_TENS(9) FP8D_TENS(10) FP8D_TENS(11)                                            \
  "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, adds, 1, 1; }"
#define FP8D_SUMS_4(I) "+f"(sums[I]), "+f"(sums[(I) + 1]), "+f"(sums[(I) + 2]), "+f"(sums[(I) + 3])
#define FP8D_SUMS_16(I) FP8D_SUMS_4(I), FP8D_SUMS_4((I) + 4), FP8D_SUMS_4((I) + 8), FP8D_SUMS_4((I) + 12)
#define FP8D_SUMS_64(I) FP8D_SUMS_16(I), FP8D_SUMS_16((I) + 16), FP8D_SUMS_16((I) + 32), FP8D_SUMS_16((I) + 48)
// clang-format on

// A warpgroup starts sums[64, 2 * kSums] = a[64, 32] * b[2 * kSums, 32]^T, plus `sums` if it
// `adds`. Of each 8 columns a thread holds four values: two of row lane / 4, and two of the row 8
// below.
template <Format kFormatOfA, int kSums>
FP8D_DEVICE void StartProduct(float (&sums)[kSums], uint64_t a, uint64_t b, int adds) {
  static_assert(kFormatOfA == Format::kE4M3 || kFormatOfA == Format::kE5M2);
  if constexpr (kSums == 64 && kFormatOfA == Format::kE4M3) {
    asm volatile(FP8D_WGMMA_128("e4m3") : FP8D_SUMS_64(0) : "l"(a), "l"(b), "r"(adds));
  } else if constexpr (kSums == 64) {
    asm volatile(FP8D_WGMMA_128("e5m2") : FP8D_SUMS_64(0) : "l"(a), "l"(b), "r"(adds));
  } else if constexpr (kFormatOfA == Format::kE4M3) {
    asm volatile(FP8D_WGMMA_256("e4m3")
                 : FP8D_SUMS_64(0), FP8D_SUMS_64(64)
                 : "l"(a), "l"(b), "r"(adds));
  } else {
    asm volatile(FP8D_WGMMA_256("e5m2")
                 : FP8D_SUMS_64(0), FP8D_SUMS_64(64)
                 : "l"(a), "l"(b), "r"(adds));
  }
}

// Keeps the compiler from moving a use of the sums across this point.
template <int kSums>
FP8D_DEVICE void Pin(float (&sums)[kSums]) {
#pragma unroll
  for (int i = 0; i < kSums; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// Describes rows of 128 bytes under the 128-byte swizzle, in groups of eight. `rows` is their
// address over 16.
FP8D_DEVICE uint64_t DescriptorOf(uint32_t rows) {
  constexpr uint32_t kHigh = 1U << 30 | 1024 >> 4;
  uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(rows), "n"(kHigh));
  return descriptor;
}

// Zeros that the compiler knew of would give the first step code of its own, and spill registers.
template <int kSums>
FP8D_DEVICE void Clear(float (&sums)[kSums]) {
#pragma unroll
  for (int i = 0; i < kSums; ++i) asm volatile("mov.b32 %0, 0;" : "=f"(sums[i]));
}

// Before the first of some steps that run together.
template <int kSums>
FP8D_DEVICE void BeginSteps(float (&sums)[kSums]) {
  Pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Starts a product over a depth of 128. `a` and `b` are as for DescriptorOf().
template <Format kFormatOfA, int kSums>
FP8D_DEVICE void StartStep(float (&sums)[kSums], uint32_t a, uint32_t b, bool adds) {
#pragma unroll
  for (int depth = 0; depth < 128; depth += 32) {
    StartProduct<kFormatOfA>(sums, DescriptorOf(a + depth / 16), DescriptorOf(b + depth / 16),
                             adds || depth > 0);
  }
}

// After the last of them.
FP8D_DEVICE void EndSteps() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kSums>
FP8D_DEVICE void AwaitSteps(float (&sums)[kSums]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  Pin(sums);
}

}  // namespace fp8d::cuda::hopper

#endif  // FP8D_KERNELS_CUDA_HOPPER_CUH_
