// Block-sparse times dense on Hopper, for blocks whose edge is a multiple of TM. The `rows` of its
// tiles count BLOCK for each segment.
//   BLOCK  the edge of a block

#include "matrices.cuh"
#include "segment.cuh"

struct Arguments {
  Tiles tiles;
  Matrices blocks, b;
  i64 columns, segments;
  unsigned rows, b_rows;

  INLINE Segment segment(const Tile& tile) const {
    return reinterpret_cast<const Segment*>(segments)[tile.row / BLOCK];
  }
};

// An empty segment has one chunk, of zeros.
INLINE unsigned chunks_of(const Segment& segment) { return max(1, segment.length * (BLOCK / 64)); }

// Stores the sums in the block row of their segment.
struct StoreInRow {
  const Arguments& a;
  unsigned block_row;

  INLINE void fetch(const Tiles& t, unsigned number) { block_row = a.segment(Tile(t, number)).row; }

  INLINE void finish(const Tiles& t, const Tile&, const Corner& corner, float (&sum)[OWN / 2],
                     unsigned base, unsigned group) const {
    Tiles own = t;
    own.rows = a.rows;
    const Corner moved = {corner.out, block_row * BLOCK + corner.row % BLOCK, corner.column};
    store_sums(own, 0, moved, sum, base, group);
  }
};

extern "C" __global__ void __launch_bounds__(384, 1) product(const __grid_constant__ Arguments a) {
  const Tiles& t = a.tiles;
  const auto gather = [&](const Tile& tile, Ring& ring, unsigned thread) {
    const Segment segment = a.segment(tile);
    const unsigned edge = segment.length ? BLOCK : 0, b_rows = segment.length ? a.b_rows : 0;
    for (unsigned chunk = 0; chunk < chunks_of(segment); ++chunk, ring.advance()) {
      const unsigned block = segment.start + chunk / (BLOCK / 64), term = chunk % (BLOCK / 64) * 64;
      const unsigned column = segment.length ? at<unsigned>(a.columns + 4 * block) : 0;
      ring.await_empty();
      fetch<TM, false>(ring.buffer(), a.blocks, block, tile.row % BLOCK, edge, term, edge, thread);
      fetch<TN, true>(ring.buffer() + LEFT_BYTES, a.b, 0, tile.column, t.columns,
                      column * BLOCK + term, b_rows, thread);
      arrive_after_words(ring.full());
    }
  };
  const auto end_chunk = [&](const Tiles&, unsigned number) {
    return chunks_of(a.segment(Tile(t, number)));
  };
  form_tiles<false, true>(t, 0, gather, StoreInRow{a, 0}, end_chunk);
}
