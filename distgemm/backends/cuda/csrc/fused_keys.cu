// The `Maxima` of each query in each block of vectors, on Hopper and for 16-bit factors. The
// products never leave the registers. The `out` of its tiles has one element for each block.

#include "matrices.cuh"
#include "keys.cuh"

struct Arguments {
  Tiles tiles;
  Matrices queries, vectors;
  Summary summary;
  unsigned length;
};

static_assert(OWN == TN && TN == 4 * BLOCK, "each of 4 lanes has one block of a tile");

// The vector that goes into a column of a tile. Of every 8 columns, `wgmma` gives 2 to each of 4
// lanes. In this order a lane has a whole block, and needs no keys of the others.
INLINE unsigned vector_in(unsigned column) {
  return column % 8 / 2 * BLOCK + column / 8 * 2 + column % 2;
}

// Starts the copy of a chunk of a tile's vectors, in that order.
INLINE void fetch_vectors(unsigned target, const Arguments& a, unsigned first, unsigned term,
                          unsigned thread) {
  const unsigned vector = first + vector_in(thread / 8), element = term + thread % 8 * 8;
  const int vectors = a.tiles.columns - vector, count = min(max(int(a.length - element), 0), 8);
  const i64 source = a.vectors.address + (vector * a.vectors.pitch + 2 * element);
  target += swizzled(thread / 8, thread % 8);
#pragma unroll
  for (int column = 0; column < TN; column += 16) {
    const int down = vector_in(column);
    const unsigned bytes = down < vectors ? 2 * count : 0;
    copy_part(target + 128 * column, source + down * a.vectors.pitch, bytes);
  }
}

// Each thread fetches the terms of two columns, and its warpgroup shares them through the staging
// area. A thread has the keys of one block in each of two rows.
struct Reduction {
  const Arguments& a;
  double own_terms[2];

  INLINE void fetch(const Tiles& t, unsigned number) {
    if (METRIC == DOT) return;
    const unsigned first = Tile(t, number).column + vector_in(2 * (threadIdx.x % 128));
#pragma unroll
    for (int e = 0; e < 2; ++e) own_terms[e] = a.summary.term(min(first + e, t.columns - 1));
  }

  INLINE void finish(const Tiles& t, const Tile&, const Corner& corner, float (&sum)[OWN / 2],
                     unsigned, unsigned group) const {
    const unsigned block = corner.column / BLOCK + threadIdx.x % 4;
    const float lowest = -infinity();
    if (METRIC != DOT) to_keys(sum, group);
    if (corner.column + TN > t.columns) {
#pragma unroll
      for (int i = 0; i < OWN / 2; ++i) {
        if (block * BLOCK + i / 4 * 2 + i % 2 >= t.columns) sum[i] = lowest;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto key = [&](int vector) { return sum[vector / 2 * 4 + 2 * half + vector % 2]; };
      float highest = lowest, others = lowest;
      unsigned eighth = 0;
#pragma unroll
      for (int e = 0; e < EIGHTHS; ++e) {
        float own = key(e);
#pragma unroll
        for (int vector = e + EIGHTHS; vector < BLOCK; vector += EIGHTHS) {
          own = fmaxf(own, key(vector));
        }
        if (own > highest) eighth = e;
        if (e) others = fmaxf(others, fminf(highest, own));
        highest = fmaxf(highest, own);
      }
      const unsigned row = own_row(corner) + 8 * half;
      if (row < t.rows && block * BLOCK < t.columns) {
        auto* maxima = &at<Maxima<float>>(corner.out + row * t.out_row);
        maxima[block] = Maxima<float>::of(highest, eighth, others);
      }
    }
  }

  INLINE void to_keys(float (&sum)[OWN / 2], unsigned group) const {
    float2* pairs = reinterpret_cast<float2*>(memory + STAGING + group * PASS_BYTES);
    sync_warpgroup(group);  // the tile before has left the staging area
    pairs[threadIdx.x % 128] = float2{float(own_terms[0]), float(own_terms[1])};
    sync_warpgroup(group);
#pragma unroll
    for (int j = 0; j < OWN / 8; ++j) {
      const float2 terms = pairs[4 * j + threadIdx.x % 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[4 * j + i] = key_of(sum[4 * j + i], i % 2 ? terms.y : terms.x);
    }
  }
};

extern "C" __global__ void __launch_bounds__(384, 1) maxima(const __grid_constant__ Arguments a) {
  const Tiles& t = a.tiles;
  const auto gather = [&](const Tile& tile, Ring& ring, unsigned thread) {
    for (unsigned term = 0; term < a.length; term += 64, ring.advance()) {
      ring.await_empty();
      fetch<TM, false>(ring.buffer(), a.queries, 0, tile.row, t.rows, term, a.length, thread);
      fetch_vectors(ring.buffer() + LEFT_BYTES, a, tile.column, term, thread);
      arrive_after_words(ring.full());
    }
  };
  form_tiles<false, false>(t, 0, gather, Reduction{a, {}});
}
