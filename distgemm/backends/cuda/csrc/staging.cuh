// The way of sliding.cu's sums to the result. The multiplying warps round them into a staging area
// in shared memory, from which other warps write them. Include it after sliding.cuh.

#ifdef ACTIVATION
#include "activations.cuh"
#endif

// The position, within its tile, of a row of this warp's product number `m`. The 8 rows of a
// fragment lie 8 positions apart, which puts their results in different banks.
INLINE unsigned position_of(int m, unsigned half, unsigned row) {
  return 64 * (threadIdx.x / 128 * HEIGHT + m) + 8 * row + threadIdx.x / 32 % 4 * 2 + half;
}

typedef float Sums[HEIGHT][WIDTH][BLOCK / 2];

// Calls visit(m, half, filter, pair) for each two neighbouring sums of COUNT filters from `first`
// on. `filter` is counted from the first one of this lane.
template <int COUNT = FILTERS, typename Visit>
INLINE void each_pair(Sums& sum, int first, Visit visit) {
#pragma unroll
  for (int n = 0; n < COUNT; n += 8) {
#pragma unroll
    for (int i = 0; i < 2 * HEIGHT; ++i) {
      const int filter = first + n;
      visit(i / 2, i % 2, filter, sum[i / 2][filter / BLOCK] + filter % BLOCK / 2 + i % 2 * 2);
    }
  }
}

INLINE void store_floats(const Arguments& a, const Tile& tile, Sums& sum) {
  const int own = threadIdx.x % 4 * 2, filters = a.filters - tile.filter - own;
  each_pair(sum, 0, [&](int m, int half, int filter, float* pair) {
    const unsigned position = position_of(m, half, threadIdx.x % 32 / 4);
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      if (filter + e >= filters || tile.position + position >= a.positions) continue;
      float& target = at<float>(tile.out(a, position) + 4 * own + 4 * (filter + e));
      target = a.add ? added(pair[e], target) : pair[e];
    }
  });
}

// Rounds the sums into the staging area. Those past the last filter are zero, and those past the
// last position repeat it, so neither overflows on its own.
INLINE void stage_halves(const Arguments& a, const Tile& tile, Sums& sum, unsigned base) {
  constexpr int SECTION = 32;  // filters that share a test for the last one
  const int own = threadIdx.x % 4 * 2, filters = a.filters - tile.filter;
  unsigned nonfinite = 0, line[HEIGHT][2];
#pragma unroll
  for (int i = 0; i < 2 * HEIGHT; ++i) {
    const unsigned position = position_of(i / 2, i % 2, threadIdx.x % 32 / 4);
    line[i / 2][i % 2] = base + tile.staged(a, position) + 2 * own;
  }
  const auto round = [&](const float* pair) {
    const unsigned bits = rounded<FACTOR>(pair);
    if (FACTOR == F16) gather_nonfinite(nonfinite, bits);
    return bits;
  };
#pragma unroll
  for (int first = 0; first < FILTERS; first += SECTION) {
    if (first + SECTION <= filters) {
      each_pair<SECTION>(sum, first, [&](int m, int half, int filter, float* pair) {
        const unsigned bits = round(pair), target = line[m][half] + 2 * filter;
        if (half < PAIRED) return store_shared<4>(target, bits);
        store_shared<2>(target, bits), store_shared<2>(target + 2, bits >> 16);
      });
    } else if (first < filters) {
      each_pair<SECTION>(sum, first, [&](int m, int half, int filter, float* pair) {
        const unsigned bits = round(pair), target = line[m][half] + 2 * filter;
        if (filter < filters - own) store_shared<2>(target, bits);
        if (filter + 1 < filters - own) store_shared<2>(target + 2, bits >> 16);
      });
    }
  }
  if (!nonfinite) return;
  each_pair(sum, 0, [&](int, int, int, float* pair) {
    flag_overflow(a.overflow_flag, pair[0]), flag_overflow(a.overflow_flag, pair[1]);
  });
}

// Adds the bias to a warpgroup's sums, activates them, and passes them on.
INLINE void finish(const Arguments& a, const Tile& tile, Sums& sum, unsigned base) {
  if (a.bias) {
    each_pair(sum, 0, [&](int, int, int filter, float* pair) {
      const float2 bias = in_shared<float2>(BIAS + 8 * (threadIdx.x % 4) + 4 * filter);
      pair[0] = added(pair[0], bias.x), pair[1] = added(pair[1], bias.y);
    });
  }
#ifdef ACTIVATION
  each_pair(sum, 0, [&](int, int, int, float* pair) {
#pragma unroll
    for (int e = 0; e < 2; ++e) pair[e] = activated<ACTIVATION, FACTOR>(pair[e]);
  });
#endif
  if constexpr (ROUNDS) {
    stage_halves(a, tile, sum, base);
  } else {
    store_floats(a, tile, sum);
  }
}

// Copies the `bytes` % 16 at one end of a line, whose other edge is on a word, in aligned pieces.
template <int PIECE = 8>
INLINE void write_end(i64 edge, unsigned staged, unsigned bytes, bool precedes) {
  typedef typename Sized<PIECE>::Type Piece;
  const int between = bytes & (16 - 2 * PIECE), byte = precedes ? -between - PIECE : between;
  Piece piece;
  if (bytes & PIECE) piece = in_shared<Piece>(staged + byte);
  if constexpr (PIECE > 2) write_end<PIECE / 2>(edge, staged, bytes, precedes);
  if (bytes & PIECE) at<Piece>(edge + byte) = piece;
}

// Starts the copy of a line from the staging area to `out`.
INLINE void write_line(i64 out, unsigned base, unsigned staged, unsigned bytes) {
  const unsigned head = -unsigned(out) % 16;
  if (bytes < head) {
    for (unsigned n = 0; n < bytes; n += 2) at<short>(out + n) = in_shared<short>(staged + n);
    return;
  }
  const unsigned words = (bytes - head) / 16 * 16, tail = head + words;
  if (words) store_bulk(out + head, base + staged + head, words);
  write_end(out + head, staged + head, head, true);
  write_end(out + tail, staged + tail, bytes - tail, false);
}

// The loop of the warps that put each tile's bias in place, and write it out during the next one.
INLINE void write_results(const Arguments& a, unsigned base, unsigned thread) {
  const int type = a.bias_type == F32 ? F32 : FACTOR;
  unsigned parity = 0;
  for (unsigned number = a.first_tile(); a.has(number); number += a.step, parity ^= 1) {
    const Tile tile(a, number);
    const unsigned filters = min(unsigned(FILTERS), a.filters - tile.filter);
    for (unsigned n = thread; a.bias && n < FILTERS; n += WRITERS) {
      const i64 bias = a.bias + (tile.group * a.filters + tile.filter + n) * (type == F32 ? 4 : 2);
      in_shared<float>(BIAS + 4 * n) = n < filters ? load_single(bias, type) : 0;
    }
    arrive(base + READY);
    await_phase(base + STAGED, parity);
    const unsigned positions = ROUNDS ? min(unsigned(POSITIONS), a.positions - tile.position) : 0;
    const unsigned each = a.line_positions;
    const unsigned line = thread % 32 * (WRITERS / 32) + thread / 32;  // all warps get some
#pragma unroll 1
    for (unsigned p = line * each; p < positions; p += WRITERS * each) {
      write_line(tile.out(a, p), base, tile.staged(a, p), 2 * filters * min(each, positions - p));
    }
    await_stores<false>();
  }
}
