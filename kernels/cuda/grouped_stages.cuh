// The ring of stages in which a grouped product's operands arrive, and how the tensor cores sum
// them.

#ifndef FP8D_KERNELS_CUDA_GROUPED_STAGES_CUH_
#define FP8D_KERNELS_CUDA_GROUPED_STAGES_CUH_

#include "kernels/cuda/grouped_tiles.cuh"
#include "kernels/cuda/hopper.cuh"

namespace fp8d::cuda::hopper {

inline constexpr int kGroupThreads = 4 * kWarp;
inline constexpr int kMathWarps = 8;
inline constexpr int kThreads = kMathWarps * kWarp + kGroupThreads;
inline constexpr int kBoxBytes = kBand * kBand;
// A warp stores its 16 rows in boxes that are 128 bytes wide.
inline constexpr int kWarpRows = 16;
inline constexpr int kSums = kProductCols / 2;

// How a step's product reaches the sums.
enum class Summing {
  // In the tensor cores, whose sums keep about 14 bits.
  kFast,
  // These add each step in fp32: as it is, times a strip's scale and a tile's, or times two
  // strips'.
  kPromoted,
  kStripsByTiles,
  kStripsByStrips,
};

// What the loading warp tells the others, in a tile's first stage.
struct TileNote {
  int steps;
  int rows;
  int3 output;
  float factor;
  // For kStripsByTiles: the entry of each half of `b`, and how far it moves in a step.
  int b_scales[2];
  int b_scale_step;
  float first_b_scales[2];
};

template <Summing kSumming>
struct Shared {
  static constexpr int kStrips = kSumming == Summing::kStripsByStrips  ? 3
                                 : kSumming == Summing::kStripsByTiles ? 1
                                                                       : 0;
  // What 227 KiB have room for.
  static constexpr int kStages = kStrips == 3 ? 3 : 4;
  static constexpr int kOutputBoxes = kStages == 3 ? 4 : 2;
  static constexpr int kStageBytes = 3 * kBoxBytes + kStrips * kBand * sizeof(float);

  // Of each stage: `a`, and the two halves of `b`.
  uint8_t boxes[kStages][3][kBoxBytes];
  uint8_t output[kMathWarps][kOutputBoxes][kWarpRows * kBand];
  float strips[kStages][kStrips > 0 ? kStrips : 1][kBand];
  Barrier full[kStages];
  Barrier empty[kStages];
  TileNote notes[kStages];
};

// A position in the ring of stages.
template <int kStages>
struct Ring {
  FP8D_DEVICE Ring Next() const {
    return stage == kStages - 1 ? Ring{0, parity ^ 1} : Ring{stage + 1, parity};
  }

  uint32_t stage = 0;
  uint32_t parity = 0;
};

// Tells the compiler that a warp's lanes agree. The products' operands then stay in uniform
// registers, and need no instructions between one product and the next.
template <typename T>
FP8D_DEVICE T Uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// A warp's walk through the stages.
template <Format kFormat, typename Memory>
class StageReader {
 public:
  FP8D_DEVICE StageReader(Memory& shared, int warp)
      : shared_(shared), warp_(warp), boxes_(Uniform(AddressOf(shared.boxes) % (1 << 18) / 16)) {}

  FP8D_DEVICE TileNote AwaitNote() const {
    Await(ring_);
    TileNote note = shared_.notes[ring_.stage];
    note.steps = Uniform(note.steps);
    note.rows = Uniform(note.rows);
    return note;
  }

  FP8D_DEVICE void Skip(int steps) {
    for (int step = 0; step < steps; ++step) {
      Await(ring_);
      Release();
    }
  }

  FP8D_DEVICE void SumFast(float (&sums)[kSums], int steps) {
    for (int step = 0; step < steps; ++step) {
      Await(ring_);
      Multiply(sums, 0, true);
      Release();
    }
  }

  // The registers hold the sums and one half's part. A part runs over two steps, and the halves
  // take turns, so that a stage is not held for longer.
  FP8D_DEVICE void SumPromoted(float (&sums)[kSums], int steps) {
    float part[kSums / 2];
    AddOneStep<0>(part, sums);
#pragma unroll 1
    for (; steps > 2; steps -= 2) {
      AddTwoSteps<1>(part, sums);
      AddTwoSteps<0>(part, sums);
    }
    if (steps == 2) {
      AddTwoSteps<1>(part, sums);
      AddOneStep<0>(part, sums);
    }
    if (Uniform(steps) == 1) AddOneStep<1>(part, sums);
    Release();
  }

  // `tile_scales` is the table of `b`, unless that is scaled by strip.
  FP8D_DEVICE void SumScaled(float (&sums)[kSums], const TileNote& note, const float* tile_scales) {
    constexpr bool kByStrip = Memory::kStrips == 3;
    const uint32_t lane = threadIdx.x % kWarp;
    float of_tiles[2] = {note.first_b_scales[0], note.first_b_scales[1]};
    for (int step = 0; step < note.steps; ++step) {
      const uint32_t stage = Uniform(ring_.stage);
      const auto& strips = shared_.strips[stage];
      const float* own = strips[0] + warp_ * kWarpRows + lane / 4;
      const float of_rows[2] = {own[0], own[8]};
      const bool goes_on = step + 1 < note.steps;
      if (goes_on) tile_scales += note.b_scale_step;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float part[kSums / 2];
        BeginSteps(part);
        Start(part, stage, half, false);
        EndSteps();
        if (half == 1 && goes_on) Await(ring_.Next());  // While the tensor cores are busy.
        AwaitSteps(part);
        if (half == 1 && !kByStrip) Release();
#pragma unroll
        for (int i = 0; i < kSums / 2; ++i) {
          float of_col = of_tiles[half];
          if constexpr (kByStrip) {
            const float2 pair =
                reinterpret_cast<const float2*>(strips[1 + half])[i / 4 * 4 + lane % 4];
            of_col = i % 2 == 0 ? pair.x : pair.y;
          }
          sums[half * kSums / 2 + i] += part[i] * (of_rows[i % 4 / 2] * of_col);
        }
        if (!kByStrip) of_tiles[half] = __ldg(tile_scales + note.b_scales[half]);
      }
      if (kByStrip) Release();
    }
  }

 private:
  FP8D_DEVICE void Await(Ring<Memory::kStages> at) const { shared_.full[at.stage].Wait(at.parity); }

  // The partner may load into this block's stage, so both hear that it is free.
  FP8D_DEVICE void Release() {
    __syncwarp();
    shared_.empty[ring_.stage].ArriveAt(threadIdx.x % kWarp, threadIdx.x % kWarp < 2);
    ring_ = ring_.Next();
  }

  // `stage` is Uniform().
  template <int kCount>
  FP8D_DEVICE void Start(float (&sums)[kCount], uint32_t stage, int half, bool adds) const {
    constexpr int kBox = kBoxBytes / 16;
    const uint32_t first = boxes_ + stage * 3 * kBox;
    StartStep<kFormat>(sums, first + warp_ / 4 * (kBox / 2), first + (1 + half) * kBox, adds);
  }

  template <int kCount>
  FP8D_DEVICE void Multiply(float (&sums)[kCount], int half, bool adds) const {
    BeginSteps(sums);
    Start(sums, Uniform(ring_.stage), half, adds);
    EndSteps();
    AwaitSteps(sums);
  }

  template <int kHalf>
  static FP8D_DEVICE void Add(const float (&part)[kSums / 2], float (&sums)[kSums]) {
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) sums[kHalf * kSums / 2 + i] += part[i];
  }

  template <int kHalf>
  FP8D_DEVICE void AddOneStep(float (&part)[kSums / 2], float (&sums)[kSums]) const {
    Multiply(part, kHalf, false);
    Add<kHalf>(part, sums);
  }

  // Releases the first of the two stages.
  template <int kHalf>
  FP8D_DEVICE void AddTwoSteps(float (&part)[kSums / 2], float (&sums)[kSums]) {
    const auto next = ring_.Next();
    Await(next);
    BeginSteps(part);
    Start(part, Uniform(ring_.stage), kHalf, false);
    Start(part, Uniform(next.stage), kHalf, true);
    EndSteps();
    AwaitSteps(part);
    Release();
    Add<kHalf>(part, sums);
  }

  Memory& shared_;
  const int warp_;
  const uint32_t boxes_;
  Ring<Memory::kStages> ring_;
};

}  // namespace fp8d::cuda::hopper

#endif  // FP8D_KERNELS_CUDA_GROUPED_STAGES_CUH_
