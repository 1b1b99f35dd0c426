// Batched products of 16-bit matrices whose lines start on 16 bytes but end anywhere. cuBLAS takes
// five times as long over those as over whole words. It also serves products with an epilogue that
// cuBLASLt lacks.
//   LEFT_BY_TERM, RIGHT_BY_TERM  whether each contiguous line of that factor holds one term
//   STORES_BOXES                 whether the TMA unit writes the result, whose rows are whole words
//   ACTIVATION                   if it is defined, the sums are also scaled, and get a bias

#define ONLY_TMA
#include "tiles.cuh"

struct Arguments {
  Tiles tiles;
  unsigned terms;
  unsigned short left_step, right_step;  // 0 if one matrix serves the whole batch, and else 1
  TensorMap left, right;                 // in boxes of 64 lines
#if STORES_BOXES
  TensorMap out;  // in boxes of 16 rows
#endif
#ifdef ACTIVATION
  i64 bias;  // with an element for each column, or 0
  int bias_type;
  float alpha;
#endif
};

static_assert(sizeof(Tiles) == 120, "ragged.py packs no padding before the tensor maps");
static_assert(OWN == TN, "a warpgroup has all the columns of its tile");
constexpr int BOX = 64;  // elements in a line of a box

// Starts the copy of a chunk of EDGE rows or columns, from `first` on. Sharing a factor between the
// two blocks of a cluster is no faster on an H200.
template <int EDGE, bool BY_TERM>
INLINE void load(unsigned target, const TensorMap& map, unsigned matrix, unsigned first,
                 unsigned term, unsigned barrier) {
#pragma unroll
  for (int i = 0; i < EDGE; i += BOX) {
    load_box(target + 128 * i, map, BY_TERM ? first + i : term, BY_TERM ? term : first + i, matrix,
             barrier);
  }
}

#if STORES_BOXES
// Activates, rounds and stores a warp's 16 rows. It fills one of two boxes in the staging area while
// the other is written.
INLINE void store_boxes(const Arguments& a, unsigned matrix, const Corner& corner,
                        float (&sum)[OWN / 2], unsigned base) {
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  unsigned nonfinite = 0;
#pragma unroll
  for (int box = 0; box < OWN / BOX; ++box) {
    float* values = sum + box * BOX / 2;
#ifdef ACTIVATION
#pragma unroll
    for (int i = 0; i < BOX / 2; ++i) values[i] = activated<ACTIVATION, FACTOR>(values[i]);
#endif
    const unsigned staging = base + STAGING + (2 * warp + box % 2) * 128 * 16;
    if (lane == 0) await_boxes_but<1>();
    __syncwarp();
#pragma unroll
    for (int j = 0; j < BOX / 16; ++j) {
      unsigned pairs[4];
      round_fragments(pairs, values + 8 * j, nonfinite);
      store_fragments<false>(staging + swizzled(lane % 16, 2 * j + lane / 16), pairs);
    }
    publish();
    __syncwarp();
    if (lane == 0) store_box(a.out, corner.column + BOX * box, own_row(corner), matrix, staging);
  }
  if (nonfinite) flag_overflows(a.tiles, corner, sum, EvenColumns{});
}
#endif

// Stores each tile. With an ACTIVATION, each sum first becomes alpha * sum + the bias of its column.
// Each thread fetches the bias of two columns, and its warpgroup shares them.
struct Finish {
  const Arguments& a;
  unsigned bits[2];

#ifdef ACTIVATION
  INLINE void fetch(const Tiles& t, unsigned number) {
    if (!a.bias) return;
    const unsigned first = Tile(t, number).column + 2 * (threadIdx.x % 128);
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const unsigned column = min(first + e, t.columns - 1);
      bits[e] = a.bias_type == F32 ? at<unsigned>(a.bias + 4 * column)
                                   : at<unsigned short>(a.bias + 2 * column);
    }
  }

  INLINE float fetched(int e) const {
    if (!a.bias) return -0.0f;  // which changes no sum, not even a zero's sign
    if (a.bias_type == F16) return from_float16(bits[e]);
    return __uint_as_float(a.bias_type == F32 ? bits[e] : bits[e] << 16);
  }

  INLINE void scale_and_bias(float (&sum)[OWN / 2], unsigned group) const {
    float2* pairs = reinterpret_cast<float2*>(memory + SPARE) + group * TN / 2;
    sync_warpgroup(group);  // the bias of the tile before has been read
    pairs[threadIdx.x % 128] = float2{fetched(0), fetched(1)};
    sync_warpgroup(group);
#pragma unroll
    for (int j = 0; j < OWN / 8; ++j) {
      const float2 bias = pairs[4 * j + threadIdx.x % 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sum[4 * j + i] = multiply_add(sum[4 * j + i], a.alpha, i % 2 ? bias.y : bias.x);
      }
    }
  }
#else
  INLINE void fetch(const Tiles&, unsigned) {}
  INLINE void scale_and_bias(float (&)[OWN / 2], unsigned) const {}
#endif

  INLINE void finish(const Tiles& t, const Tile& tile, const Corner& corner, float (&sum)[OWN / 2],
                     unsigned base, unsigned group) const {
    scale_and_bias(sum, group);
#if STORES_BOXES
    store_boxes(a, tile.matrix, corner, sum, base);
#else
    store_sums(t, tile.matrix, corner, sum, base, group);
#endif
  }
};

extern "C" __global__ void __launch_bounds__(384, 1) product(const __grid_constant__ Arguments a) {
  const auto gather = [&](const Tile& tile, Ring& ring, unsigned thread) {
    if (thread) return;
    for (unsigned term = 0; term < a.terms; term += 64, ring.advance()) {
      ring.await_empty();
      arrive_expecting(ring.full(), STAGE_BYTES);
      load<TM, LEFT_BY_TERM>(ring.buffer(), a.left, a.left_step * tile.matrix, tile.row, term,
                             ring.full());
      load<TN, RIGHT_BY_TERM>(ring.buffer() + LEFT_BYTES, a.right, a.right_step * tile.matrix,
                              tile.column, term, ring.full());
    }
  };
  form_tiles<LEFT_BY_TERM, RIGHT_BY_TERM>(a.tiles, 1, gather, Finish{a, {}});
  if (STORES_BOXES) await_boxes_but<0>();  // before the shared memory goes
}
