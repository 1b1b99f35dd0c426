// The common part of the persistent 16-bit matrix products on Hopper. A block computes one tile of
// TM rows by 256 columns after another. One producer warpgroup gathers chunks of 64 terms into a
// ring of buffers, as each kernel defines, and two consumers multiply them and write the sums.
//   FACTOR      F16 or BF16
//   TM          128, and the consumers divide the rows, or 64, and they divide the columns
//   ACTIVATION  if it is defined: applies to the sums in their registers, after any bias
//   ONLY_TMA    if it is defined: the TMA unit fills the buffers, and no thread copies to them

#include "elements.cuh"
#include "hopper.cuh"
#ifdef ACTIVATION
#include "activations.cuh"
#endif

// The result and its tiles; tiles.py packs it. A column of `out` is a position of an image.
struct Tiles {
  i64 out, bias;  // the bias has an element for each row of each matrix
  i64 overflow_flag;
  int bias_type;
  unsigned add, first_chunk, end_chunk;
  unsigned word_bytes;  // in which `out` can be written; 0 if it is float32
  unsigned rows_innermost;
  unsigned count, rows, columns, row_tiles;
  Divisor matrix_tiles, band_tiles, positions;
  unsigned out_matrix, out_row, out_image, out_position;  // strides
  unsigned unused;                                        // so that the size is a multiple of 8
};

constexpr int TN = 256, OWN = TM == 128 ? TN : TN / 2;  // columns of a tile, and of a warpgroup
constexpr int STAGES = 4, LEFT_BYTES = 128 * TM, STAGE_BYTES = LEFT_BYTES + 128 * TN;
constexpr int PASS = 128, PASS_BYTES = 128 * PASS;  // columns that a warpgroup writes at once
constexpr int STAGING = STAGES * STAGE_BYTES, BARRIERS = STAGING + 2 * PASS_BYTES;
constexpr int SPARE = BARRIERS + 128;  // where there is a word for each column of each consumer
constexpr unsigned BAND = 16;

#ifdef ONLY_TMA
constexpr unsigned COPYING_THREADS = 0;
#else
constexpr unsigned COPYING_THREADS = 128;
#endif

extern __shared__ __align__(1024) unsigned char memory[];

// A warpgroup's position in the ring of buffers. Each buffer has a full and an empty barrier.
struct Ring {
  unsigned base, stage, parity;

  INLINE unsigned buffer() const { return base + stage * STAGE_BYTES; }
  INLINE unsigned full() const { return base + BARRIERS + 16 * stage; }
  INLINE unsigned empty() const { return full() + 8; }
  INLINE void await_empty() const { await_phase(empty(), parity ^ 1); }
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// The position of a tile. Tiles go column by column through bands of rows, so that those in
// progress share the L2 cache.
struct Tile {
  unsigned matrix, row, column;

  INLINE Tile(const Tiles& t, unsigned number) : matrix(number) {
    unsigned band = remainder_of(matrix, t.matrix_tiles);
    const unsigned within = remainder_of(band, t.band_tiles);
    const unsigned height = min(BAND, t.row_tiles - BAND * band);
    row = TM * (BAND * band + within % height), column = TN * (within / height);
  }
};

// Where a warpgroup's sums go.
struct Corner {
  i64 out;
  unsigned row, column;
};

// Where the columns of the result lie: by default, as its `Tiles` say. If they are SCATTERED, the
// `offset` of one that it lacks is NOWHERE, and no two of them share a word.
struct EvenColumns {
  static constexpr bool SCATTERED = false;

  INLINE bool has(const Tiles& t, unsigned column) const { return column < t.columns; }
  INLINE unsigned offset(const Tiles& t, unsigned column) const {
    const unsigned position = remainder_of(column, t.positions);
    return column * t.out_image + position * t.out_position;
  }
};

constexpr unsigned NOWHERE = ~0u;

// The first of this thread's two rows, which are 8 apart.
INLINE unsigned own_row(const Corner& corner) {
  return corner.row + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
}

INLINE void add_bias(const Tiles& t, unsigned matrix, const Corner& corner, float (&sum)[OWN / 2]) {
  const int type = t.bias_type == F32 ? F32 : FACTOR;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const unsigned row = matrix * t.rows + min(own_row(corner) + 8 * half, t.rows - 1);
    const float bias = load_single(t.bias + row * (type == F32 ? 4 : 2), type);
#pragma unroll
    for (int i = 0; i < OWN / 4; ++i) {
      float& value = sum[i / 2 * 4 + 2 * half + i % 2];
      value = added(value, bias);
    }
  }
}

template <typename Columns>
INLINE void store_floats(const Tiles& t, const Corner& corner, float (&sum)[OWN / 2],
                         const Columns& columns) {
#pragma unroll
  for (int i = 0; i < OWN / 4; ++i) {
    const unsigned column = corner.column + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
    const unsigned offset = columns.offset(t, column);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned row = own_row(corner) + 8 * half;
      if (!columns.has(t, column) || row >= t.rows) continue;
      float& target = at<float>(corner.out + (offset + row * t.out_row));
      const float value = sum[i / 2 * 4 + 2 * half + i % 2];
      target = t.add ? added(value, target) : value;
    }
  }
}

// Copies a warpgroup's staging area in shared memory to `out`. Its lines are columns if the rows
// are INNERMOST, and else rows.
template <bool INNERMOST, int WORD, typename Columns>
INLINE void drain(const Tiles& t, const Corner& corner, const unsigned char* staging,
                  const Columns& columns) {
  typedef typename Sized<WORD>::Type Word;
  constexpr int LINE_BYTES = INNERMOST ? 128 : 2 * PASS, LINES = PASS_BYTES / LINE_BYTES;
  constexpr int WORDS = LINE_BYTES / WORD, AT_ONCE = 128 / WORDS;
  constexpr bool LISTED = INNERMOST && Columns::SCATTERED;  // whether each line has its own offset
  constexpr int BATCH = WORD == 16 ? 4 : 8;  // loads that are under way together
  const unsigned top = threadIdx.x % 128 / WORDS, byte = threadIdx.x % WORDS * WORD;
  const unsigned row = corner.row + (INNERMOST ? byte / 2 : top);
  const unsigned column = corner.column + (INNERMOST ? top : byte / 2);
  if (row >= t.rows || !(LISTED || columns.has(t, column))) return;
  const unsigned lines = INNERMOST ? t.columns - column : t.rows - row;
  const unsigned pitch = INNERMOST ? t.out_position : t.out_row;
  const unsigned first = (LISTED ? 0 : columns.offset(t, column)) + row * t.out_row;
  const auto source = [&](unsigned down) {
    return staging + (top + down) * LINE_BYTES + (byte ^ (top + down) % 8 * 16);
  };
  if (!INNERMOST && !Columns::SCATTERED && WORD > 2 && t.columns - column < WORD / 2) {  // the last word is cut short
#pragma unroll 1
    for (unsigned down = 0; down < min(LINES, lines); down += AT_ONCE) {
      const auto* elements = reinterpret_cast<const unsigned short*>(source(down));
#pragma unroll
      for (int e = 0; e < WORD / 2 - 1; ++e) {
        const i64 address = corner.out + (first + down * pitch + 2 * e);
        if (column + e < t.columns) at<unsigned short>(address) = elements[e];
      }
    }
    return;
  }
#pragma unroll 1
  for (unsigned start = 0; start < LINES; start += BATCH * AT_ONCE) {
    Word word[BATCH];
    unsigned offset[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const unsigned down = start + i * AT_ONCE;
      word[i] = *reinterpret_cast<const Word*>(source(down));
      offset[i] = LISTED ? columns.offset(t, column + down) : down * pitch;
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const bool exists = LISTED ? offset[i] != NOWHERE : start + i * AT_ONCE < lines;
      if (exists) at<Word>(corner.out + (first + offset[i])) = word[i];
    }
  }
}

// Flags the sums that overflow float16. Those beyond the result's edges may be anything.
template <typename Columns>
INLINE void flag_overflows(const Tiles& t, const Corner& corner, const float (&sum)[OWN / 2],
                           const Columns& columns) {
#pragma unroll
  for (int i = 0; i < OWN / 2; ++i) {
    const unsigned column = corner.column + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    if (columns.has(t, column) && own_row(corner) + i / 2 % 2 * 8 < t.rows) {
      flag_overflow(t.overflow_flag, sum[i]);
    }
  }
}

// Rounds a thread's eight sums of 16 x 16 to four pairs, and notes any float16 that is not finite.
INLINE void round_fragments(unsigned (&pairs)[4], const float* sums, unsigned& nonfinite) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] = rounded<FACTOR>(sums + 2 * i);
    if (FACTOR == F16) gather_nonfinite(nonfinite, pairs[i]);
  }
}

// Rounds and stores the sums, through shared memory so that the stores are coalesced.
template <bool INNERMOST, typename Columns>
INLINE void store_halves(const Tiles& t, const Corner& first, float (&sum)[OWN / 2], unsigned base,
                         unsigned group, const Columns& columns) {
  Corner corner = first;
  unsigned nonfinite = 0;
  const unsigned staging = STAGING + group * PASS_BYTES, lane = threadIdx.x % 32, line = lane % 8;
  const unsigned rows = threadIdx.x % 128 / 32 * 2 + lane / 8 % 2;  // counted in eights
#pragma unroll
  for (int pass = 0; pass < OWN / PASS; ++pass, corner.column += PASS) {
    sync_warpgroup(group);
#pragma unroll
    for (int j = 0; j < PASS / 16; ++j) {
      unsigned pairs[4];
      round_fragments(pairs, sum + pass * PASS / 2 + 8 * j, nonfinite);
      const unsigned across = 2 * j + lane / 16;
      const unsigned place = INNERMOST ? (8 * across + line) * 128 + 16 * (rows ^ line)
                                       : (8 * rows + line) * 2 * PASS + 16 * (across ^ line);
      store_fragments<INNERMOST>(base + staging + place, pairs);
    }
    sync_warpgroup(group);
    switch (t.word_bytes) {
      case 16: drain<INNERMOST, 16>(t, corner, memory + staging, columns); break;
      case 8: drain<INNERMOST, 8>(t, corner, memory + staging, columns); break;
      case 4: drain<INNERMOST, 4>(t, corner, memory + staging, columns); break;
      default: drain<INNERMOST, 2>(t, corner, memory + staging, columns);
    }
  }
  if (nonfinite) flag_overflows(t, first, sum, columns);
}

// Adds the rows' bias to a warpgroup's sums, activates them, and writes them to the result.
template <typename Columns = EvenColumns>
INLINE void store_sums(const Tiles& t, unsigned matrix, const Corner& corner, float (&sum)[OWN / 2],
                       unsigned base, unsigned group, const Columns& columns = {}) {
  if (t.bias) add_bias(t, matrix, corner, sum);
#ifdef ACTIVATION
#pragma unroll
  for (int i = 0; i < OWN / 2; ++i) sum[i] = activated<ACTIVATION, FACTOR>(sum[i]);
#endif
  if (!t.word_bytes) {
    store_floats(t, corner, sum, columns);
  } else if (t.rows_innermost) {
    store_halves<true>(t, corner, sum, base, group, columns);
  } else {
    store_halves<false>(t, corner, sum, base, group, columns);
  }
}

// What a kernel does with each tile's sums: by default it stores them. A consumer calls `fetch`
// before the tile's products, which hide its loads, and `finish` after them.
struct Store {
  INLINE void fetch(const Tiles&, unsigned) {}
  INLINE void finish(const Tiles& t, const Tile& tile, const Corner& corner, float (&sum)[OWN / 2],
                     unsigned base, unsigned group) const {
    store_sums(t, tile.matrix, corner, sum, base, group);
  }
};

// Where the sum of each tile ends, after at least one chunk: by default, as the `Tiles` say.
struct SameEnd {
  INLINE unsigned operator()(const Tiles& t, unsigned) const { return t.end_chunk; }
};

// The loop of a consumer warpgroup.
template <bool LEFT_WAY, bool RIGHT_WAY, typename Ending, typename End>
INLINE void form(const Tiles& t, Ring ring, unsigned group, Ending ending, End end_chunk) {
  const unsigned down = TM == 128 ? 64 * group : 0, across = TM == 128 ? 0 : OWN * group;
  const bool is_first_lane = threadIdx.x % 32 == 0;
  float sum[OWN / 2] = {};
  for (unsigned number = blockIdx.x; number < t.count; number += gridDim.x) {
    ending.fetch(t, number);
    unsigned used = 0;  // the barrier of the buffer before
    const unsigned end = end_chunk(t, number);
    for (unsigned chunk = t.first_chunk; chunk < end; ++chunk, ring.advance()) {
      const Factor<LEFT_WAY> left(ring.buffer() + 128 * down);
      const Factor<RIGHT_WAY> right(ring.buffer() + LEFT_BYTES + 128 * across);
      await_phase(ring.full(), ring.parity);
      if (COPYING_THREADS) publish();
      begin_products();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        multiply<FACTOR == BF16>(sum, left, right, k, k || chunk > t.first_chunk);
      }
      end_products();
      await_products<1>();
      if (used && is_first_lane) arrive(used);
      used = ring.empty();
    }
    await_products<0>();
    settle(sum);
    if (is_first_lane) arrive(used);

    const Tile tile(t, number);
    const Corner corner = {t.out + tile.matrix * t.out_matrix, tile.row + down, tile.column + across};
    ending.finish(t, tile, corner, sum, ring.base, group);
  }
}

// The body of a kernel of 384 threads. The 128 producers call `gather(tile, ring, thread)`, which
// fills a buffer for each chunk. A buffer is full once the COPYING_THREADS have called
// `arrive_after_words`, and the bytes of `bulk_copies` calls of `copy_bulk` or `arrive_expecting`
// have come.
template <bool LEFT_WAY, bool RIGHT_WAY, typename Gather, typename Ending = Store,
          typename End = SameEnd>
INLINE void form_tiles(const Tiles& t, unsigned bulk_copies, Gather gather, Ending ending = {},
                       End end_chunk = {}) {
  Ring ring = {unsigned(__cvta_generic_to_shared(memory)), 0, 0};
  if (threadIdx.x < STAGES) {
    const Ring slot = {ring.base, threadIdx.x};
    make_barrier(slot.full(), COPYING_THREADS + bulk_copies);
    make_barrier(slot.empty(), 8);  // the multiplying warps
    publish();
  }
  __syncthreads();
  const unsigned group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (group < 2) return form<LEFT_WAY, RIGHT_WAY>(t, ring, group, ending, end_chunk);
  for (unsigned number = blockIdx.x; number < t.count; number += gridDim.x) {
    gather(Tile(t, number), ring, threadIdx.x % 128);
  }
  await_words();
}
