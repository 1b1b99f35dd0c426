// An implicit GEMM for channels-last images that loads each pixel once for all taps. A tile's
// windows lie in one *stretch* of consecutive pixels, which comes into shared memory in *slices* of
// 64 channels. Two warpgroups read each tap's pixels from there into registers, as the left factor.
// A third loads the slices. In the fourth, one warp loads the weights and three write the results.
//   FACTOR        F16 or BF16
//   BLOCK         filters in a block of the packed weights: 64 or 128
//   HEIGHT, WIDTH  a warpgroup multiplies HEIGHT times 64 positions by WIDTH blocks
//   RAGGED        whether pixels may start anywhere in a 16-byte word
//   OUT_WORD      4 if the result can be written in pairs, or else 2. 0 if it is float32.
//   ACTIVATION    if it is defined: applies to the sums in their registers, after any bias

#include "elements.cuh"
#include "hopper.cuh"
#include "places.cuh"
#ifdef ACTIVATION
#include "activations.cuh"
#endif

// sliding.py packs it. The pitches of the windows count pixels, and all others bytes.
struct Arguments {
  i64 out, x, weights, bias, overflow_flag;
  int bias_type;
  unsigned add;
  unsigned count, positions, filters, blocks, pixels, pixel_bytes, slices, taps;
  unsigned reach;  // from a window's first pixel to its last
  unsigned x_group, x_pixel, out_group, out_position;
  Divisor filter_tiles, position_tiles;
  // Shared memory, as sliding_layout.py divides it.
  unsigned stages, buffers, buffer_bytes, first_buffer, ends, staging, staging_pitch, skew;
  unsigned line_positions;  // that are contiguous both in the staging area and in `out`
  unsigned keeps_weights;   // whether each stage has the same weights for every tile
  Windows windows;
};

constexpr int POSITIONS = 128 * HEIGHT, FILTERS = BLOCK * WIDTH, BLOCK_BYTES = 128 * BLOCK;
constexpr int WRITERS = 96, TEAM = 8;
// The start of shared memory. Padding reads the zeros.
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
  INLINE int first_pixel(const Arguments& a) const { return max(0, int(first_tap(a, 0).offset)); }
  INLINE int end_pixel(const Arguments& a) const {
    return min(int(a.pixels), int(first_tap(a, POSITIONS - 1).offset + a.reach + 1));
  }

  INLINE i64 out(const Arguments& a, unsigned within) const {
    const unsigned start = group * a.out_group + (position + within) * a.out_position;
    return a.out + (start + filter * (OUT_WORD ? 2 : 4));
  }
  // Each result lies in the staging area as it will within a 16-byte word of `out`.
  INLINE unsigned staged(const Arguments& a, unsigned within) const {
    return a.staging + unsigned(out(a, 0)) % 16 + within * a.staging_pitch + within / 8 * a.skew;
  }
};

// The offset of a pixel's word in a slice. Eight pixels are in different banks, be they neighbours
// or eight apart.
INLINE unsigned word_of(unsigned pixel, unsigned word) {
  return 128 * pixel + 16 * (word ^ (pixel ^ pixel / 8) % 8);
}

// Moves a pixel's channels to the start of its eight words. They start `bytes` into the first one,
// and end in a ninth.
INLINE void align_pixel(unsigned buffer, unsigned ninth, unsigned pixel, unsigned bytes) {
  unsigned x[36];
#pragma unroll
  for (int i = 0; i < 9; ++i) {
    const uint4 word = in_shared<uint4>(i < 8 ? buffer + word_of(pixel, i) : ninth);
    x[4 * i] = word.x, x[4 * i + 1] = word.y, x[4 * i + 2] = word.z, x[4 * i + 3] = word.w;
  }
#pragma unroll
  for (int i = 0; i < 34; ++i) x[i] = bytes & 8 ? x[i + 2] : x[i];
#pragma unroll
  for (int i = 0; i < 33; ++i) x[i] = bytes & 4 ? x[i + 1] : x[i];
#pragma unroll
  for (int i = 0; i < 32; ++i) x[i] = __funnelshift_r(x[i], x[i + 1], bytes % 4 * 8);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    in_shared<uint4>(buffer + word_of(pixel, i)) = {x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]};
  }
}

// The loop of the warpgroup that loads x. A warp takes 32 pixels at a time.
INLINE void load_slices(const Arguments& a, unsigned base, Ring ring) {
  const unsigned thread = threadIdx.x % 128, lane = thread % 32;
  for (unsigned number = blockIdx.x; number < a.count; number += gridDim.x) {
    const Tile tile(a, number);
    const int first = tile.first_pixel(a), count = tile.end_pixel(a) - first;
#if PREFETCH
    if (!thread && number + gridDim.x < a.count) {
      const Tile next(a, number + gridDim.x);
      const int start = next.first_pixel(a), length = next.end_pixel(a) - start;
      if (length > 0 && !next.filter) prefetch((a.x + start * a.x_pixel) & ~15, length * a.x_pixel & ~15);
    }
#endif
    for (unsigned slice = 0; slice < a.slices; ++slice, ring.advance()) {
      const i64 x = a.x + (tile.group * a.x_group + first * a.x_pixel + 128 * slice);
      const unsigned buffer = a.first_buffer + ring.index * a.buffer_bytes;
      const int bytes = min(128u, a.pixel_bytes - 128 * slice);
      const auto copy = [&](unsigned target, int pixel, int word) {
        const i64 source = x + pixel * a.x_pixel;
        const int before = RAGGED ? unsigned(source) % 16 : 0;
        const int length = min(max(before + bytes - 16 * word, 0), 16);
        if (pixel < count) copy_part(base + target, source + (16 * word - before), length);
      };
      ring.await_empty();
      for (int top = thread - lane; top < count; top += 128) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int pixel = top + 4 * i + lane / 8;
          copy(buffer + word_of(pixel, lane % 8), pixel, lane % 8);
        }
        if (RAGGED) copy(a.ends + 16 * (top + lane), top + lane, 8);
      }
      if (!RAGGED) {
        arrive_after_words(ring.full());
        continue;
      }
      await_words();
      __syncwarp();
#pragma unroll 1
      for (int pixel = thread; pixel < count; pixel += 128) {
        align_pixel(buffer, a.ends + 16 * pixel, pixel, unsigned(x + pixel * a.x_pixel) % 16);
      }
      arrive(ring.full());
    }
  }
  await_words();
}

// The loop of the thread that loads the weights. Past the last block, that one repeats.
INLINE void load_weights(const Arguments& a, unsigned base, Ring ring) {
  for (unsigned number = blockIdx.x; number < a.count; number += gridDim.x) {
    const Tile tile(a, number);
    for (unsigned slice = 0; slice < a.slices; ++slice) {
      for (unsigned tap = 0; tap < a.taps; ++tap, ring.advance()) {
        ring.await_empty();
#pragma unroll
        for (int n = 0; n < WIDTH; ++n) {
          const unsigned block = tile.group * a.blocks + min(tile.filter / BLOCK + n, a.blocks - 1);
          const unsigned chunk = (block * a.taps + tap) * a.slices + slice;
          const unsigned target = base + WEIGHTS + (ring.index * WIDTH + n) * BLOCK_BYTES;
          if (a.keeps_weights && number != blockIdx.x) {
            arrive(ring.full());
          } else {
            copy_bulk(target, a.weights + chunk * BLOCK_BYTES, BLOCK_BYTES, ring.full());
          }
        }
      }
    }
  }
}

// A team's copy from the staging area to `out`: in words, but for the elements at both ends.
INLINE void write_line(i64 out, unsigned staged, int bytes, int lane) {
  constexpr int BATCH = 4;  // loads that are under way together
  const int head = min(int(-unsigned(out) % 16), bytes), tail = bytes - (bytes - head) % 16;
  for (int start = 16 * lane - unsigned(out) % 128; start < tail; start += 128 * BATCH) {
    uint4 word[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int byte = start + 128 * i;
      if (byte >= head && byte < tail) word[i] = in_shared<uint4>(staged + byte);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int byte = start + 128 * i;
      if (byte >= head && byte < tail) at<uint4>(out + byte) = word[i];
    }
  }
  const int left = 2 * lane, right = tail + 2 * lane;
  if (left < head) at<unsigned short>(out + left) = in_shared<unsigned short>(staged + left);
  if (right < bytes) at<unsigned short>(out + right) = in_shared<unsigned short>(staged + right);
}

// The loop of the warps that put each tile's bias in place, and write the tile during the next one.
INLINE void write_results(const Arguments& a, unsigned base, unsigned thread) {
  const int type = a.bias_type == F32 ? F32 : FACTOR;
  for (unsigned number = blockIdx.x, parity = 0; number < a.count; number += gridDim.x, parity ^= 1) {
    const Tile tile(a, number);
    const unsigned filters = min(unsigned(FILTERS), a.filters - tile.filter);
    for (unsigned n = thread; a.bias && n < FILTERS; n += WRITERS) {
      const unsigned filter = tile.group * a.filters + tile.filter + min(n, filters - 1);
      in_shared<float>(BIAS + 4 * n) = load_single(a.bias + filter * (type == F32 ? 4 : 2), type);
    }
    arrive(base + READY);
    await_phase(base + STAGED, parity);
    const unsigned positions = OUT_WORD ? min(unsigned(POSITIONS), a.positions - tile.position) : 0;
    const unsigned each = a.line_positions;
#pragma unroll 1
    for (unsigned p = thread / TEAM * each; p < positions; p += WRITERS / TEAM * each) {
      const unsigned bytes = 2 * filters * min(each, positions - p);
      write_line(tile.out(a, p), tile.staged(a, p), bytes, thread % TEAM);
    }
  }
}

// The position, within its tile, of a row of this warp's product number `m`. The 8 rows of a
// fragment lie 8 positions apart, which puts their results in different banks.
INLINE unsigned position_of(int m, unsigned half, unsigned row) {
  return 64 * (threadIdx.x / 128 * HEIGHT + m) + 8 * row + threadIdx.x / 32 % 4 * 2 + half;
}

typedef float Sums[HEIGHT][WIDTH][BLOCK / 2];

// Calls visit(position, filter, pair) for each two neighbouring sums. `filter` is counted from the
// first one of this lane.
template <typename Visit>
INLINE void each_pair(Sums& sum, Visit visit) {
#pragma unroll
  for (int filter = 0; filter < FILTERS; filter += 8) {
#pragma unroll
    for (int i = 0; i < 2 * HEIGHT; ++i) {
      float* pair = sum[i / 2][filter / BLOCK] + filter % BLOCK / 2 + i % 2 * 2;
      visit(position_of(i / 2, i % 2, threadIdx.x % 32 / 4), filter, pair);
    }
  }
}

// Adds the bias to the sums, and stores them as float32 or rounds them into the staging area.
INLINE void finish(const Arguments& a, const Tile& tile, Sums& sum) {
  const int own = threadIdx.x % 4 * 2, filters = a.filters - tile.filter - own;
  if (a.bias) {
    each_pair(sum, [&](unsigned, int filter, float* pair) {
      const float2 bias = in_shared<float2>(BIAS + 4 * (own + filter));
      pair[0] = added(pair[0], bias.x), pair[1] = added(pair[1], bias.y);
    });
  }
  unsigned nonfinite = 0;
  each_pair(sum, [&](unsigned position, int filter, float* pair) {
    if (!OUT_WORD) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        if (filter + e >= filters || tile.position + position >= a.positions) continue;
        float& target = at<float>(tile.out(a, position) + 4 * own + 4 * (filter + e));
        target = a.add ? added(pair[e], target) : pair[e];
      }
      return;
    }
#ifdef ACTIVATION
    pair[0] = activated<ACTIVATION, FACTOR>(pair[0]), pair[1] = activated<ACTIVATION, FACTOR>(pair[1]);
#endif
    const unsigned bits = rounded<FACTOR>(pair), target = tile.staged(a, position) + 2 * own;
    if (FACTOR == F16) gather_nonfinite(nonfinite, bits);
    if (OUT_WORD == 4) {
      if (filter < filters) (&in_shared<unsigned>(target))[filter / 2] = bits;
    } else {
      if (filter < filters) (&in_shared<unsigned short>(target))[filter] = bits;
      if (filter + 1 < filters) (&in_shared<unsigned short>(target))[filter + 1] = bits >> 16;
    }
  });
  if (!nonfinite) return;
  each_pair(sum, [&](unsigned, int filter, float* pair) {
    if (filter < filters) flag_overflow(a.overflow_flag, pair[0]);
    if (filter + 1 < filters) flag_overflow(a.overflow_flag, pair[1]);
  });
}

// The loop of a multiplying warpgroup. It loads half of a tap's fragments while the tensor cores
// read the half before.
INLINE void form(const Arguments& a, unsigned base, Ring slices, Ring weights) {
  const unsigned lane = threadIdx.x % 32;
  Sums sum = {};
  for (unsigned number = blockIdx.x, parity = 0; number < a.count; number += gridDim.x, parity ^= 1) {
    const Tile tile(a, number);
    Place place[HEIGHT];
#pragma unroll
    for (int m = 0; m < HEIGHT; ++m) {
      place[m] = tile.first_tap(a, position_of(m, lane / 8 % 2, lane % 8));
      place[m].offset -= tile.first_pixel(a);
    }
    // Finds where this lane's pixels of a tap start in a slice. Padding keeps its banks.
    const auto find = [&](unsigned (&row)[HEIGHT], unsigned tap, unsigned buffer) {
      const Place move = a.windows.move_to(tap);
#pragma unroll
      for (int m = 0; m < HEIGHT; ++m) {
        const unsigned word = word_of(place[m].offset + move.offset, lane / 16);
        const unsigned pixel = a.first_buffer + buffer * a.buffer_bytes + word;
        row[m] = base + (a.windows.is_inside(place[m], move) ? pixel : ZEROS + word % 128);
      }
    };
    unsigned next[HEIGHT], used = 0;  // `used` is the barrier of the weights before
    find(next, 0, slices.index);
    for (unsigned chunk = 0, tap = 0; chunk < a.slices * a.taps; ++chunk, weights.advance()) {
      unsigned row[HEIGHT], left[2][HEIGHT][2][4];
#pragma unroll
      for (int m = 0; m < HEIGHT; ++m) row[m] = next[m];
      if (!tap) slices.await_full();
      const unsigned slice = slices.empty();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < 2 * HEIGHT; ++i) {
          load_fragments(left[half][i / 2][i % 2], row[i / 2] ^ 32 * (2 * half + i % 2));
        }
        if (!half) weights.await_full();
        begin_products();
#pragma unroll
        for (int i = 0; i < 2 * HEIGHT * WIDTH; ++i) {
          const int k = i / (HEIGHT * WIDTH), m = i / WIDTH % HEIGHT, n = i % WIDTH;
          const Factor<false> right(base + WEIGHTS + (weights.index * WIDTH + n) * BLOCK_BYTES);
          multiply<FACTOR == BF16>(sum[m][n], left[half][m][k], right, 2 * half + k, half || k || chunk);
        }
        end_products();
        if (half) {
          if (++tap == a.taps) tap = 0, slices.advance();
          find(next, tap, slices.index);
        }
        await_products<1>();
        if (!half && used && !lane) arrive(used);
      }
      used = weights.empty();
      if (!tap && !lane) arrive(slice);
    }
    await_products<0>();
#pragma unroll
    for (int i = 0; i < HEIGHT * WIDTH; ++i) settle(sum[i / WIDTH][i % WIDTH]);
    if (!lane) arrive(used);
    await_phase(base + READY, parity);
    finish(a, tile, sum);
    arrive(base + STAGED);
  }
}

extern "C" __global__ void __launch_bounds__(512, 1) convolve(const __grid_constant__ Arguments a) {
  const unsigned base = __cvta_generic_to_shared(memory), thread = threadIdx.x;
  const Ring slices = {base + SLICE_BARRIERS, a.buffers}, weights = {base + WEIGHT_BARRIERS, a.stages};
  const auto make_barriers = [&](Ring ring, unsigned fillers) {
    ring.index = thread;
    if (thread >= ring.length) return;
    make_barrier(ring.full(), fillers);
    make_barrier(ring.empty(), 8);  // the multiplying warps
  };
  make_barriers(slices, 128), make_barriers(weights, WIDTH);
  if (!thread) make_barrier(base + READY, WRITERS), make_barrier(base + STAGED, 256);
  if (thread < 32) in_shared<unsigned>(ZEROS + 4 * thread) = 0;
  publish();
  __syncthreads();
  const unsigned warp = __shfl_sync(~0u, thread / 32, 0);
  if (warp < 8) {
    take_registers<200>();
    form(a, base, slices, weights);
  } else if (warp < 12) {
    leave_registers<64>();
    load_slices(a, base, slices);
  } else {
    leave_registers<48>();
    if (warp < 15) {
      write_results(a, base, thread % 128);
    } else if (thread % 32 == 0) {
      load_weights(a, base, weights);
    }
  }
}
