// An implicit GEMM for channels-last images that loads each pixel once for all taps. A tile's
// windows lie in one *stretch* of consecutive pixels, which comes into shared memory in *slices* of
// 64 channels. Two warpgroups read each tap's pixels from there into registers, as the left factor.
// A third loads the slices. In the fourth, one warp loads the weights and three write the results.
//   FACTOR         F16 or BF16
//   BLOCK          filters in a block of the packed weights: 64 or 128
//   HEIGHT, WIDTH  a warpgroup multiplies HEIGHT times 64 positions by WIDTH blocks
//   RAGGED         whether pixels may start anywhere in a 16-byte word
//   ROUNDS         whether the result has the type FACTOR, and not float32
//   PAIRED         the positions whose results start on 4 bytes: all (2), the even ones (1), or 0
//   ACTIVATION     if it is defined: applies to the sums in their registers, after any bias

#include "sliding.cuh"
#include "slices.cuh"
#include "staging.cuh"

// The loop of the thread that loads the weights.
INLINE void load_weights(const Arguments& a, unsigned base, Ring ring) {
  for (unsigned number = a.first_tile(); a.has(number); number += a.step) {
    const Tile tile(a, number);
    for (unsigned slice = 0; slice < a.slices; ++slice) {
      for (unsigned tap = 0; tap < a.taps; ++tap, ring.advance()) {
        ring.await_empty();
#pragma unroll
        for (int n = 0; n < WIDTH; ++n) {
          const unsigned block = tile.group * a.blocks + tile.filter / BLOCK + n;
          const unsigned chunk = (block * a.taps + tap) * a.slices + slice;
          const unsigned target = base + WEIGHTS + (ring.index * WIDTH + n) * BLOCK_BYTES;
          if (a.keeps_weights && number != a.first_tile()) {
            arrive(ring.full());
          } else {
            copy_bulk(target, a.weights + chunk * BLOCK_BYTES, BLOCK_BYTES, ring.full());
          }
        }
      }
    }
  }
}

// The loop of a multiplying warpgroup. It loads half of a tap's fragments while the tensor cores
// read the half before.
INLINE void form(const Arguments& a, unsigned base, Ring slices, Ring weights) {
  const unsigned lane = threadIdx.x % 32, chunks = a.slices * a.taps;
  Sums sum = {};
  unsigned parity = 0;
  for (unsigned number = a.first_tile(); a.has(number); number += a.step, parity ^= 1) {
    const Tile tile(a, number);
    Place place[HEIGHT];  // of this lane's first taps in the stretch
#pragma unroll
    for (int m = 0; m < HEIGHT; ++m) {
      place[m] = tile.first_tap(a, position_of(m, lane / 8 % 2, lane % 8));
      place[m].offset -= tile.first_pixel(a);
    }
    unsigned row[HEIGHT];  // where its pixels of the next tap start. Padding keeps its banks.
    const auto find_tap = [&](unsigned tap) {
      const Place move = a.moves[tap];
#pragma unroll
      for (int m = 0; m < HEIGHT; ++m) {
        const unsigned word = word_of(place[m].offset + move.offset, lane / 16);
        const unsigned pixel = a.first_buffer + slices.index * a.buffer_bytes + word;
        row[m] = base + (a.windows.is_inside(place[m], move) ? pixel : ZEROS + word % 128);
      }
    };
    find_tap(0);
    unsigned used = 0;  // the barrier of the weights before
    for (unsigned chunk = 0, tap = 0; chunk < chunks; ++chunk, weights.advance()) {
      unsigned left[2][HEIGHT][2][4];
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
          const bool adds = chunk || half || k;
          multiply<FACTOR == BF16>(sum[m][n], left[half][m][k], right, 2 * half + k, adds);
        }
        end_products();
        if (half) {
          if (++tap == a.taps) tap = 0, slices.advance();
          find_tap(tap);
        }
        await_products<1>();
        if (!half && used && !lane) arrive(used);
      }
      used = weights.empty();
      if (!tap) arrive(slice);  // each thread, since each has loaded from it
    }
    await_products<0>();
#pragma unroll
    for (int i = 0; i < HEIGHT * WIDTH; ++i) settle(sum[i / WIDTH][i % WIDTH]);
    if (!lane) arrive(used);
    await_phase(base + READY, parity);
    finish(a, tile, sum, base);
    publish();
    arrive(base + STAGED);
  }
}

extern "C" __global__ void __launch_bounds__(512, 1) convolve(const __grid_constant__ Arguments a) {
  const unsigned base = __cvta_generic_to_shared(memory), thread = threadIdx.x;
  const Ring slices = {base + SLICE_BARRIERS, a.buffers};
  const Ring weights = {base + WEIGHT_BARRIERS, a.stages};
  const auto make_barriers = [&](Ring ring, unsigned fillers, unsigned readers) {
    ring.index = thread;
    if (thread >= ring.length) return;
    make_barrier(ring.full(), fillers);
    make_barrier(ring.empty(), readers);
  };
  make_barriers(slices, 128, 256);   // the multiplying threads
  make_barriers(weights, WIDTH, 8);  // and their warps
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
