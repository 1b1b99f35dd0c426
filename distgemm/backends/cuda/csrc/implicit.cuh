// Gathering the chunks of an implicit GEMM, whose im2col matrix exists only in shared memory. Each
// group is one product of tiles.cuh, with a row for each filter. Terms come in words of 8 channels
// of one tap.
//   CACHED  whether x passes through the L1 cache, where other taps find it

#include "tiles.cuh"
#include "places.cuh"

struct Factors {
  i64 x, weights;  // as packing.cu leaves them
  unsigned chunks, x_group, taps;
  Divisor tap_words;
};

// Fills the ring with a tile's weights and windows, which have `taps` taps, up to `end_chunk`.
// Eight lanes copy every sixteenth column.
INLINE void gather(const Tiles& t, const Factors& f, const Windows& windows, unsigned taps,
                   unsigned end_chunk, const Tile& tile, Ring& ring, unsigned thread) {
  constexpr int COLUMNS = TN / 16;
  const unsigned first = thread / 8, word = thread % 8;
  Place place[COLUMNS];
#pragma unroll
  for (int i = 0; i < COLUMNS; i += 8) {  // past the last column, that one repeats
    Place start = windows.first_tap(min(tile.column + first + 16 * (i + word), t.columns - 1));
    start.offset += tile.matrix * f.x_group;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      place[i + j].offset = __shfl_sync(~0u, start.offset, j, 8);
#pragma unroll
      for (int n = 0; n < RANK; ++n) place[i + j].along[n] = __shfl_sync(~0u, start.along[n], j, 8);
    }
  }
  const unsigned before = (tile.matrix * t.row_tiles + tile.row / TM) * f.chunks;
  for (unsigned chunk = t.first_chunk; chunk < end_chunk; ++chunk, ring.advance()) {
    unsigned tap = 8 * chunk + word;
    const unsigned channels = 16 * remainder_of(tap, f.tap_words);
    Place move = windows.move_to(tap);
    move.offset += channels;
    const unsigned target = ring.buffer() + LEFT_BYTES + swizzled(first, word);
    ring.await_empty();
    if (!thread) {
      copy_bulk(ring.buffer(), f.weights + (before + chunk) * LEFT_BYTES, LEFT_BYTES, ring.full());
    }
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) {
      const bool inside = (tap < taps) & windows.is_inside(place[i], move);
      copy_word<CACHED>(target + 16 * 128 * i, f.x + (place[i].offset + move.offset), inside);
    }
    arrive_after_words(ring.full());
  }
}
