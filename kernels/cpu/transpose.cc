#include "kernels/cpu/transpose.h"

#include <emmintrin.h>

#include <algorithm>
#include <cstring>

namespace fp8d::cpu {
namespace {

constexpr int kBlock = 16;

// Interleaving the two halves rotates the 8 bits of a byte's index by one. Four rounds therefore
// swap its row and its column.
void TransposeBlock(Rows<const uint8_t> from, Rows<uint8_t> to) {
  __m128i rows[kBlock];
  for (int i = 0; i < kBlock; ++i) std::memcpy(&rows[i], from.data + i * from.pitch, kBlock);
  for (int round = 0; round < 4; ++round) {
    __m128i mixed[kBlock];
    for (int64_t i = 0; i < kBlock / 2; ++i) {
      mixed[2 * i] = _mm_unpacklo_epi8(rows[i], rows[i + kBlock / 2]);
      mixed[2 * i + 1] = _mm_unpackhi_epi8(rows[i], rows[i + kBlock / 2]);
    }
    for (int i = 0; i < kBlock; ++i) rows[i] = mixed[i];
  }
  for (int i = 0; i < kBlock; ++i) std::memcpy(to.data + i * to.pitch, &rows[i], kBlock);
}

// Whole lines are written at once, since rows a power of two apart evict each other from the cache.
void TransposeStrip(Rows<const uint8_t> from, Rows<uint8_t> to) {
  uint8_t lines[kBlock][kTransposedRows];
  for (int64_t row = 0; row < kTransposedRows; row += kBlock) {
    TransposeBlock({from.data + row * from.pitch, from.pitch}, {lines[0] + row, kTransposedRows});
  }
  for (int i = 0; i < kBlock; ++i) std::memcpy(to.data + i * to.pitch, lines[i], kTransposedRows);
}

}  // namespace

void Transpose(Rows<const uint8_t> from, int64_t rows, int64_t cols, Rows<uint8_t> to) {
  for (int64_t row = 0; row < rows; row += kTransposedRows) {
    const int64_t end = std::min(rows, row + kTransposedRows);
    int64_t col = 0;
    for (; end - row == kTransposedRows && col + kBlock <= cols; col += kBlock) {
      TransposeStrip({from.data + row * from.pitch + col, from.pitch},
                     {to.data + col * to.pitch + row, to.pitch});
    }
    for (; col < cols; ++col) {
      for (int64_t r = row; r < end; ++r)
        to.data[col * to.pitch + r] = from.data[r * from.pitch + col];
    }
  }
}

}  // namespace fp8d::cpu
