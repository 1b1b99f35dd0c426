// A convolution on Hopper's tensor cores that never writes its expanded matrix to memory.
//
// A block stays on its multiprocessor, and forms one tile of TM filters by 256 pixels after
// another. A pixel is a position of an image. Terms come in words of 8 channels of one tap, and in
// chunks of 8 words. One warpgroup gathers chunks into STAGES buffers, and two multiply them.
//   FACTOR  F16 or BF16
//   TM      128, which the two share out, or 64, and they share out the pixels
//   RANK    spatial axes
//   CACHED  whether the slab passes through the L1 cache, where other taps find it

#include "elements.cuh"
#include "hopper.cuh"

struct Axis {
  int start;
  unsigned stride, dilation;
  unsigned length, pitch;  // of x
  Divisor outputs, taps;
};

struct Arguments {
  i64 out, x, weights, bias;  // the weights are as packing.cu leaves them
  int bias_type;
  unsigned add, first_chunk, end_chunk;
  unsigned word_bytes;  // in which `out` can be written; 0 if it is float32
  unsigned filters_innermost;
  unsigned tiles, pixels, filters, words, chunks;
  Divisor filter_tiles, pixel_tiles, tap_words, positions;
  unsigned x_group, x_image, out_group, out_image, out_filter, out_position;  // strides
  Axis axis[RANK];                                                            // innermost first
};

constexpr int TN = 256, OWN = TM == 128 ? TN : TN / 2;  // pixels of a tile, and of a warpgroup
constexpr int WEIGHT_BYTES = 128 * TM, STAGE_BYTES = WEIGHT_BYTES + 128 * TN;
constexpr int PASS = 128, PASS_BYTES = 128 * PASS;  // pixels that a warpgroup writes at once
constexpr int OUTLETS = STAGES * STAGE_BYTES, BARRIERS = OUTLETS + 2 * PASS_BYTES;

extern __shared__ __align__(1024) unsigned char memory[];

// The way of each warpgroup through the buffers.
struct Ring {
  unsigned base, stage, parity;

  INLINE unsigned buffer() const { return base + stage * STAGE_BYTES; }
  INLINE unsigned full() const { return base + BARRIERS + 16 * stage; }
  INLINE unsigned empty() const { return full() + 8; }
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// Leaves the quotient in `rest`.
INLINE unsigned remainder_of(unsigned& rest, const Divisor& by) {
  const unsigned whole = rest;
  rest = by.quotient(whole);
  return whole - rest * by.value;
}

// Filters vary fastest, so blocks that run side by side read the same pixels.
struct Tile {
  unsigned group, filter_tile, pixel;

  INLINE Tile(const Arguments& a, unsigned number) : group(number) {
    filter_tile = remainder_of(group, a.filter_tiles);
    pixel = TN * remainder_of(group, a.pixel_tiles);
  }
};

// A place in x, or a move. Negative places wrap around, and so lie beyond any length.
struct Place {
  unsigned offset, along[RANK];
};

INLINE Place first_tap(const Arguments& a, unsigned group, unsigned pixel) {
  Place found = {group * a.x_group};
#pragma unroll
  for (int n = 0; n < RANK; ++n) {
    const Axis& axis = a.axis[n];
    found.along[n] = axis.start + remainder_of(pixel, axis.outputs) * axis.stride;
    found.offset += found.along[n] * axis.pitch;
  }
  found.offset += pixel * a.x_image;
  return found;
}

INLINE Place move_to(const Arguments& a, unsigned word) {
  Place found = {16 * remainder_of(word, a.tap_words)};
#pragma unroll
  for (int n = 0; n < RANK; ++n) {
    found.along[n] = remainder_of(word, a.axis[n].taps) * a.axis[n].dilation;
    found.offset += found.along[n] * a.axis[n].pitch;
  }
  return found;
}

// Eight lanes take the words of every sixteenth pixel.
INLINE void gather(const Arguments& a, Ring ring, unsigned thread) {
  constexpr int ROWS = TN / 16;
  const unsigned top = thread / 8, word = thread % 8;
  const unsigned target = WEIGHT_BYTES + 128 * top + 16 * (word ^ top % 8);
  for (unsigned number = blockIdx.x; number < a.tiles; number += gridDim.x) {
    const Tile tile(a, number);
    Place row[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; i += 8) {  // past the last pixel, that one repeats
      const unsigned pixel = min(tile.pixel + top + 16 * (i + word), a.pixels - 1);
      const Place own = first_tap(a, tile.group, pixel);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        row[i + j].offset = __shfl_sync(~0u, own.offset, j, 8);
#pragma unroll
        for (int n = 0; n < RANK; ++n) row[i + j].along[n] = __shfl_sync(~0u, own.along[n], j, 8);
      }
    }
    const unsigned before = (tile.group * a.filter_tiles.value + tile.filter_tile) * a.chunks;
    for (unsigned chunk = a.first_chunk; chunk < a.end_chunk; ++chunk, ring.advance()) {
      const Place move = move_to(a, 8 * chunk + word);
      const bool is_term = 8 * chunk + word < a.words;
      await_phase(ring.empty(), ring.parity ^ 1);
      if (!thread) {
        copy_bulk(ring.buffer(), a.weights + (before + chunk) * WEIGHT_BYTES, WEIGHT_BYTES,
                  ring.full());
      }
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        bool inside = is_term;
#pragma unroll
        for (int n = 0; n < RANK; ++n) inside &= row[i].along[n] + move.along[n] < a.axis[n].length;
        copy_word<CACHED>(ring.buffer() + target + 16 * 128 * i,
                          a.x + (row[i].offset + move.offset), inside);
      }
      arrive_after_words(ring.full());
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Where a warpgroup's sums go.
struct Corner {
  i64 out;
  unsigned filter, pixel;
};

INLINE unsigned pixel_offset(const Arguments& a, unsigned pixel) {
  const unsigned position = remainder_of(pixel, a.positions);
  return pixel * a.out_image + position * a.out_position;
}

INLINE void store_floats(const Arguments& a, const Corner& corner, float (&sum)[OWN / 2]) {
  const unsigned lane = threadIdx.x % 32, top = corner.filter + threadIdx.x % 128 / 32 * 16 + lane / 4;
#pragma unroll
  for (int i = 0; i < OWN / 4; ++i) {
    const unsigned pixel = corner.pixel + i / 2 * 8 + lane % 4 * 2 + i % 2;
    const unsigned offset = pixel_offset(a, pixel);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned filter = top + 8 * half;
      if (pixel >= a.pixels || filter >= a.filters) continue;
      float& target = at<float>(corner.out + (offset + filter * a.out_filter));
      const float value = sum[i / 2 * 4 + 2 * half + i % 2];
      target = a.add ? added(value, target) : value;
    }
  }
}

// From a warpgroup's outlet, whose rows are pixels if the filters are INNERMOST, and else filters.
template <bool INNERMOST, int WORD>
INLINE void drain(const Arguments& a, const Corner& corner, const unsigned char* outlet) {
  typedef typename Sized<WORD>::Type Word;
  constexpr int ROW_BYTES = INNERMOST ? 128 : 2 * PASS, ROWS = PASS_BYTES / ROW_BYTES;
  constexpr int WORDS = ROW_BYTES / WORD, AT_ONCE = 128 / WORDS;
  const unsigned top = threadIdx.x % 128 / WORDS, byte = threadIdx.x % WORDS * WORD;
  const unsigned filter = corner.filter + (INNERMOST ? byte / 2 : top);
  const unsigned pixel = corner.pixel + (INNERMOST ? top : byte / 2);
  if (filter >= a.filters || pixel >= a.pixels) return;
  const unsigned rows = INNERMOST ? a.pixels - pixel : a.filters - filter;
  const unsigned pitch = INNERMOST ? a.out_position : a.out_filter;
  const unsigned first = pixel_offset(a, pixel) + filter * a.out_filter;
  constexpr int BATCH = WORD == 16 ? 4 : 8;  // loads that are under way together
#pragma unroll 1
  for (unsigned start = 0; start < ROWS; start += BATCH * AT_ONCE) {
    Word word[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const unsigned row = top + start + i * AT_ONCE;
      word[i] = *reinterpret_cast<const Word*>(outlet + row * ROW_BYTES + (byte ^ row % 8 * 16));
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const unsigned down = start + i * AT_ONCE;
      if (down < rows) at<Word>(corner.out + (first + down * pitch)) = word[i];
    }
  }
}

// Sums pass through shared memory, so that neighbouring lanes write neighbouring elements.
template <bool INNERMOST>
INLINE void store_halves(const Arguments& a, Corner corner, float (&sum)[OWN / 2], unsigned base,
                         unsigned group) {
  const unsigned outlet = OUTLETS + group * PASS_BYTES, lane = threadIdx.x % 32;
  const unsigned filters = threadIdx.x % 128 / 32 * 2 + lane / 8 % 2;  // counted in eights
#pragma unroll
  for (int pass = 0; pass < OWN / PASS; ++pass, corner.pixel += PASS) {
    meet(group);
#pragma unroll
    for (int j = 0; j < PASS / 16; ++j) {
      unsigned pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = rounded<FACTOR>(sum + pass * PASS / 2 + 8 * j + 2 * i);
      const unsigned pixels = 2 * j + lane / 16;
      const unsigned place = INNERMOST ? (8 * pixels + lane % 8) * 128 + 16 * (filters ^ lane % 8)
                                       : (8 * filters + lane % 8) * 2 * PASS + 16 * (pixels ^ lane % 8);
      store_fragments<INNERMOST>(base + outlet + place, pairs);
    }
    meet(group);
    switch (a.word_bytes) {
      case 16: drain<INNERMOST, 16>(a, corner, memory + outlet); break;
      case 8: drain<INNERMOST, 8>(a, corner, memory + outlet); break;
      case 4: drain<INNERMOST, 4>(a, corner, memory + outlet); break;
      default: drain<INNERMOST, 2>(a, corner, memory + outlet);
    }
  }
}

INLINE void add_bias(const Arguments& a, unsigned group, unsigned first, float (&sum)[OWN / 2]) {
  const unsigned top = first + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  const unsigned size = a.bias_type == F32 ? 4 : 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const unsigned filter = group * a.filters + min(top + 8 * half, a.filters - 1);
    const float bias = load_single(a.bias + filter * size, a.bias_type == F32 ? F32 : FACTOR);
#pragma unroll
    for (int i = 0; i < OWN / 4; ++i) {
      float& value = sum[i / 2 * 4 + 2 * half + i % 2];
      value = added(value, bias);
    }
  }
}

INLINE void form(const Arguments& a, Ring ring, unsigned group) {
  const unsigned down = TM == 128 ? 64 * group : 0, across = TM == 128 ? 0 : OWN * group;
  const bool speaks = threadIdx.x % 32 == 0;  // for its warp
  float sum[OWN / 2] = {};
  for (unsigned number = blockIdx.x; number < a.tiles; number += gridDim.x) {
    unsigned used = 0;
    for (unsigned chunk = a.first_chunk; chunk < a.end_chunk; ++chunk, ring.advance()) {
      const u64 left = describe(ring.buffer() + 128 * down);
      const u64 right = describe(ring.buffer() + WEIGHT_BYTES + 128 * across);
      await_phase(ring.full(), ring.parity);
      if (FENCE) publish();
      begin_products();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        multiply<FACTOR == BF16>(sum, left + 2 * k, right + 2 * k, k || chunk > a.first_chunk);
      }
      end_products();
      await_products<1>();
      if (used && speaks) arrive(used);
      used = ring.empty();
    }
    await_products<0>();
    settle(sum);
    if (speaks) arrive(used);

    const Tile tile(a, number);
    const Corner corner = {a.out + tile.group * a.out_group, TM * tile.filter_tile + down,
                           tile.pixel + across};
    if (a.bias) add_bias(a, tile.group, corner.filter, sum);
    if (!a.word_bytes) {
      store_floats(a, corner, sum);
    } else if (a.filters_innermost) {
      store_halves<true>(a, corner, sum, ring.base, group);
    } else {
      store_halves<false>(a, corner, sum, ring.base, group);
    }
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) convolve(const __grid_constant__ Arguments a) {
  const Ring ring = {unsigned(__cvta_generic_to_shared(memory)), 0, 0};
  if (threadIdx.x < STAGES) {
    const Ring own = {ring.base, threadIdx.x};
    make_barrier(own.full(), 128 + 1);  // the gathering threads, and the copy of the weights
    make_barrier(own.empty(), 8);       // the multiplying warps
    publish();
  }
  __syncthreads();
  const unsigned group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (group == 2) {
    gather(a, ring, threadIdx.x % 128);
  } else {
    form(a, ring, group);
  }
}
