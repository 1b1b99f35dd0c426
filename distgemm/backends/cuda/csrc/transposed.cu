// A transposed convolution as implicit GEMMs. The outputs that the same taps reach lie one stride
// apart, and form a *phase*. Each phase is an ordinary convolution with those taps, and has row
// tiles of its own. The `rows` of the tiles are the filters, and their `columns` the outputs of the
// largest phase.

#include "implicit.cuh"

constexpr int LONGEST_STRIDE = 8;

// The phases along one axis.
struct Phases {
  Divisor count;
  unsigned outputs, pitch;  // of out
  struct {
    unsigned first_output;
    int start;
    unsigned taps;
    Divisor by_taps;  // by 1 if there are none
  } phase[LONGEST_STRIDE];
};

struct Arguments {
  Tiles tiles;
  Factors factors;
  Windows windows;  // without the starts and the taps, which are each phase's own
  Divisor phases, filter_tiles;
  Phases axis[RANK];  // innermost first
};

// A tile within its phase.
struct Phase {
  const Arguments& a;
  unsigned number, first_filter, along[RANK], taps;

  // The phases take turns from one column to the next, so that no block has only the longest sums.
  INLINE Phase(const Arguments& a, const Tile& tile) : a(a), taps(1) {
    unsigned rest = tile.row / TM;
    first_filter = TM * remainder_of(rest, a.filter_tiles);
    rest += tile.column / TN;
    rest = number = remainder_of(rest, a.phases);
#pragma unroll
    for (int n = 0; n < RANK; ++n) {
      along[n] = remainder_of(rest, a.axis[n].count);
      taps *= a.axis[n].phase[along[n]].taps;
    }
  }

  // There is always one chunk, even if it holds only zeros.
  INLINE unsigned end_chunk() const {
    const unsigned chunks = (taps * a.factors.tap_words.value + 7) / 8;
    return max(a.tiles.first_chunk + 1, min(chunks, a.tiles.end_chunk));
  }

  INLINE Windows windows() const {
    Windows result = a.windows;
#pragma unroll
    for (int n = 0; n < RANK; ++n) {
      result.axis[n].start = a.axis[n].phase[along[n]].start;
      result.axis[n].taps = a.axis[n].phase[along[n]].by_taps;
    }
    return result;
  }

  // Where a column lies in the result. Other phases may have more outputs than this one.
  INLINE unsigned offset(const Tiles& t, unsigned column) const {
    bool inside = column < t.columns;
    unsigned result = 0;
#pragma unroll
    for (int n = 0; n < RANK; ++n) {
      const Phases& axis = a.axis[n];
      const unsigned position = remainder_of(column, a.windows.axis[n].outputs);
      const unsigned output = axis.phase[along[n]].first_output + position * axis.count.value;
      inside &= output < axis.outputs;
      result += output * axis.pitch;
    }
    return inside ? result + column * t.out_image : NOWHERE;
  }
};

// The offsets of a tile's columns, listed in shared memory.
struct ListedColumns {
  static constexpr bool SCATTERED = true;
  const unsigned* list;

  INLINE bool has(const Tiles& t, unsigned column) const { return offset(t, column) != NOWHERE; }
  INLINE unsigned offset(const Tiles&, unsigned column) const { return list[column]; }
};

struct StoreInPhase {
  const Arguments& a;

  INLINE void fetch(const Tiles&, unsigned) {}
  INLINE void finish(const Tiles& t, const Tile& tile, const Corner& corner, float (&sum)[OWN / 2],
                     unsigned base, unsigned group) const {
    const Phase phase(a, tile);
    unsigned* list = reinterpret_cast<unsigned*>(memory + SPARE) + group * TN;
    sync_warpgroup(group);  // the tile before has been written
#pragma unroll
    for (int n = 0; n < OWN; n += 128) {
      list[n + threadIdx.x % 128] = phase.offset(t, corner.column + n + threadIdx.x % 128);
    }
    sync_warpgroup(group);
    const Corner moved = {corner.out, corner.row - tile.row + phase.first_filter, 0};
    store_sums(t, tile.matrix, moved, sum, base, group, ListedColumns{list});
  }
};

extern "C" __global__ void __launch_bounds__(384, 1) convolve(const __grid_constant__ Arguments a) {
  const Tiles& t = a.tiles;
  const auto gather_phase = [&](Tile tile, Ring& ring, unsigned thread) {
    const Phase phase(a, tile);
    tile.row = phase.number * a.filter_tiles.value * TM + phase.first_filter;
    gather(t, a.factors, phase.windows(), phase.taps, phase.end_chunk(), tile, ring, thread);
  };
  const auto end_chunk = [&](const Tiles&, unsigned number) {
    return Phase(a, Tile(t, number)).end_chunk();
  };
  form_tiles<false, false>(t, 1, gather_phase, StoreInPhase{a}, end_chunk);
}
