// Loading the slices of sliding.cu, and aligning ragged ones. Include it after sliding.cuh.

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
    const unsigned* word = x + 4 * i;
    in_shared<uint4>(buffer + word_of(pixel, i)) = {word[0], word[1], word[2], word[3]};
  }
}

// One after another, the slices of a thread block's tiles. A warp takes 32 pixels at a time.
struct Slices {
  const Arguments& a;
  Ring ring;
  unsigned number, slice = 0;
  unsigned start;  // the offset of the slice in x
  int pixels;
  bool is_saved;  // by the tile before

  INLINE Slices(const Arguments& a, Ring ring) : a(a), ring(ring), number(a.first_tile()) {
    find_stretch();
  }

  INLINE bool remain() const { return a.has(number); }
  INLINE unsigned buffer() const { return a.first_buffer + ring.index * a.buffer_bytes; }
  INLINE unsigned ninths() const { return a.first_ninths + ring.index * a.ninths_bytes; }
  INLINE i64 saved() const { return a.saved + (blockIdx.x * a.slices + slice) * a.buffer_bytes; }

  INLINE void find_stretch() {
    const Tile tile(a, number);
    start = unsigned(a.x) % 16 + tile.group * a.x_group + tile.first_pixel(a) * a.x_pixel;
    pixels = tile.end_pixel(a) - tile.first_pixel(a);
    is_saved = RAGGED && a.saved && tile.filter && number != a.first_tile();
  }

  INLINE void advance() {
    ring.advance(), start += 128;
    if (++slice == a.slices) slice = 0, number += a.step, find_stretch();
  }

  struct Word {
    i64 address;
    int bytes;  // up to the end of the slice's channels
  };

  INLINE Word word_in_x(unsigned pixel, int word) const {
    const unsigned offset = start + pixel * a.x_pixel + 16 * word;
    const int before = RAGGED ? offset % 16 : 0, bytes = min(128u, a.pixel_bytes - 128 * slice);
    return {(a.x & ~15) + (offset - before), min(max(before + bytes - 16 * word, 0), 16)};
  }

  // Starts to copy the aligned words that hold the slice. What follows its channels becomes zero.
  INLINE void load(unsigned base) const {
    ring.await_empty();
    const unsigned thread = threadIdx.x % 128, lane = thread % 32, first = thread - lane + lane / 8;
    if (is_saved && thread) return arrive(ring.full());
    if (is_saved) return copy_bulk(base + buffer(), saved(), a.buffer_bytes, ring.full());
    const unsigned target = base + buffer() + word_of(first, lane % 8);
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {  // pixels that lie 8 apart are aligned alike
      auto [source, bytes] = word_in_x(first + 4 * odd, lane % 8);
#pragma unroll 1
      for (int top = 0; top < pixels; top += 128, source += 128 * a.x_pixel) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int pixel = 8 * i + 4 * odd;
          if (top + pixel >= pixels - int(first)) continue;
          const unsigned to = ((target + 128 * top) ^ word_of(pixel, 0) % 128) + 128 * pixel;
          copy_part(to, source + i64(8 * i) * a.x_pixel, bytes);
        }
      }
    }
    auto [source, bytes] = word_in_x(thread, 8);
#pragma unroll 1
    for (int pixel = thread; RAGGED && pixel < pixels; pixel += 128, source += 128 * a.x_pixel) {
      copy_part(base + ninths() + 16 * pixel, source, bytes);
    }
  }

  // Aligns the pixels that this warp has loaded, and hands the slice to the multiplying warps.
  INLINE void align(unsigned base) const {
    const unsigned thread = threadIdx.x % 128;
    if (!is_saved) {
#pragma unroll 1
      for (int pixel = thread; pixel < pixels; pixel += 128) {
        align_pixel(buffer(), ninths() + 16 * pixel, pixel, (start + pixel * a.x_pixel) % 16);
      }
      if (a.saved) publish();
      arrive(ring.full());
    }
    if (!a.saved) return;
    await_stores<true>();  // the slice before is saved, so its buffer can be filled again
    sync_warpgroup(0);
    if (!thread && !is_saved) store_bulk(saved(), base + buffer(), a.buffer_bytes);
  }
};

// The loop of the warpgroup that loads x. With enough buffers, it aligns one slice while the next
// one is under way.
INLINE void load_slices(const Arguments& a, unsigned base, Ring ring) {
  Slices loading(a, ring), aligning(a, ring);
  if (!RAGGED) {
    for (; loading.remain(); loading.advance()) {
      loading.load(base);
      arrive_after_words(loading.ring.full());
    }
    return await_words();
  }
  const bool overlaps = a.buffers > 2;
  for (int step = -overlaps; aligning.remain(); ++step) {
    if (loading.remain()) loading.load(base), loading.advance();
    end_words();
    if (step < 0) continue;
    overlaps ? await_words_but<1>() : await_words_but<0>();
    __syncwarp();
    aligning.align(base), aligning.advance();
  }
  await_stores<true>();
}
