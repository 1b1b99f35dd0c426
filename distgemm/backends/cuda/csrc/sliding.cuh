// What the warps of sliding.cu share: the arguments, the tiles and the rings of buffers.

#include "elements.cuh"
#include "hopper.cuh"
#include "places.cuh"

constexpr int MOST_TAPS = 64;

// sliding.py packs it. The pitches of the windows count pixels, and all others bytes.
struct Arguments {
  i64 out, x, weights, bias, overflow_flag;
  i64 saved;  // where each block saves its aligned slices for its next filters, or 0
  int bias_type;
  unsigned add;
  unsigned count;                // of the tiles
  unsigned spacing, step, span;  // from block to block, within a block, and over all of its tiles
  unsigned positions, filters, blocks, pixels, pixel_bytes, slices, taps;
  unsigned reach;  // from a window's first pixel to its last
  unsigned x_group, x_pixel, out_group, out_position;
  Divisor filter_tiles, position_tiles;
  // Shared memory, as sliding_layout.py divides it.
  unsigned stages, buffers, first_buffer, buffer_bytes, first_ninths, ninths_bytes;
  unsigned staging, staging_pitch, skew;
  unsigned line_positions;  // that are contiguous both in the staging area and in `out`
  unsigned keeps_weights;   // whether each stage has the same weights for every tile
  Windows windows;
  Place moves[MOST_TAPS];  // to each tap. Divisions between the products would hold those up.

  INLINE unsigned first_tile() const { return blockIdx.x * spacing; }
  INLINE bool has(unsigned tile) const { return tile < min(count, first_tile() + span); }
  INLINE int clipped(int pixel) const { return min(max(pixel, 0), int(pixels)); }
};

constexpr int POSITIONS = 128 * HEIGHT, FILTERS = BLOCK * WIDTH, BLOCK_BYTES = 128 * BLOCK;
constexpr int WRITERS = 96;
// The start of shared memory. Padding reads the ZEROS. The barrier READY says that the staging area
// is free and the BIAS in place, and STAGED that the results are there.
constexpr int ZEROS = 0, READY = 128, STAGED = 136, SLICE_BARRIERS = 256, WEIGHT_BARRIERS = 512;
constexpr int BIAS = 1024, WEIGHTS = 2048;

extern __shared__ __align__(1024) unsigned char memory[];

template <typename T>
INLINE T& in_shared(unsigned offset) {
  return *reinterpret_cast<T*>(memory + offset);
}

// A position in a ring of buffers, each of which has a full and an empty barrier.
struct Ring {
  unsigned barriers, length, index, parity;

  INLINE unsigned full() const { return barriers + 16 * index; }
  INLINE unsigned empty() const { return full() + 8; }
  INLINE void await_full() const { await_phase(full(), parity); }
  INLINE void await_empty() const { await_phase(empty(), parity ^ 1); }
  INLINE void advance() {
    if (++index == length) index = 0, parity ^= 1;
  }
};

struct Tile {
  unsigned group, filter, position;

  INLINE Tile(const Arguments& a, unsigned number) : group(number) {
    filter = FILTERS * remainder_of(group, a.filter_tiles);
    position = POSITIONS * remainder_of(group, a.position_tiles);
  }

  // Past the last position, that one repeats.
  INLINE Place first_tap(const Arguments& a, unsigned within) const {
    return a.windows.first_tap(min(position + within, a.positions - 1));
  }
  INLINE int first_pixel(const Arguments& a) const { return a.clipped(first_tap(a, 0).offset); }
  INLINE int end_pixel(const Arguments& a) const {
    return a.clipped(first_tap(a, POSITIONS - 1).offset + a.reach + 1);
  }

  INLINE i64 out(const Arguments& a, unsigned within) const {
    const unsigned start = group * a.out_group + (position + within) * a.out_position;
    return a.out + (start + filter * (ROUNDS ? 2 : 4));
  }
  // Each result lies in the staging area as it will within a 16-byte word of `out`.
  INLINE unsigned staged(const Arguments& a, unsigned within) const {
    return a.staging + unsigned(out(a, 0)) % 16 + within * a.staging_pitch + within / 8 * a.skew;
  }
};
