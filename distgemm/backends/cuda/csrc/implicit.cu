// A convolution as an implicit GEMM, for any windows and either layout of the result.

#include "implicit.cuh"

struct Arguments {
  Tiles tiles;
  Factors factors;
  Windows windows;
};

extern "C" __global__ void __launch_bounds__(384, 1) convolve(const __grid_constant__ Arguments a) {
  const Tiles& t = a.tiles;
  form_tiles<false, false>(t, 1, [&](const Tile& tile, Ring& ring, unsigned thread) {
    gather(t, a.factors, a.windows, a.factors.taps, t.end_chunk, tile, ring, thread);
  });
}
