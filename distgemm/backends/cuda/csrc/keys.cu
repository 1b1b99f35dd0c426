// The summaries of vectors, and the highest keys in each block of them, for a search.

#include "elements.cuh"
#include "keys.cuh"
#include "vectors.cuh"

struct Preparation {
  Vectors values, factor, around;  // the address of `around` is 0 if there is no centre
  Summary summary;
  double most_squares;  // of a regular vector
  unsigned count, length, around_count;
};

INLINE double centre(const Preparation& a, unsigned element) {
  const auto finite = [&](unsigned query) {
    const double value = a.around.value(query, element);
    return isfinite(value) ? value : 0;
  };
  const double x = finite(0), y = finite(a.around_count / 2), z = finite(a.around_count - 1);
  return fmax(fmin(x, y), fmin(fmax(x, y), z));
}

// Makes the factor of one vector, and returns its squared norm.
INLINE double prepared(const Preparation& a, unsigned vector) {
  const unsigned lane = threadIdx.x % TEAM;
  if (a.factor.address != a.values.address) {
    for (unsigned e = lane; e < a.length; e += TEAM) {
      const double value = a.values.value(vector, e) - (a.around.address ? centre(a, e) : 0);
      store_float(a.factor.place(vector, e), FACTOR, {value, 0});
    }
    __syncwarp(team_mask());
  }
  const double squares = product_of(a.factor.place(vector), a.factor.place(vector), a.length);
  if (!(squares < 1 / a.most_squares)) return squares > a.most_squares ? infinity() : squares;
  double largest = 0;
  for (unsigned e = lane; e < a.length; e += TEAM) {
    largest = fmax(largest, fabs(a.factor.value(vector, e)));
  }
  return team_max(largest) ? infinity() : 0;
}

// Each thread block takes a block of vectors, and each team one of them.
extern "C" __global__ void __launch_bounds__(BLOCK * TEAM)
    prepare(const __grid_constant__ Preparation a) {
  __shared__ double all_squares[BLOCK];
  const unsigned team = threadIdx.x / TEAM, vector = blockIdx.x * BLOCK + team;
  const double squares = vector < a.count ? prepared(a, vector) : 0;
  if (threadIdx.x % TEAM == 0) {
    all_squares[team] = a.summary.squares(vector) = squares;
    a.summary.inverse(vector) = squares > 0 ? 1 / sqrt(squares) : 0;
  }
  __syncthreads();
  if (team) return;
  double largest = 0;
  for (unsigned i = threadIdx.x; i < BLOCK; i += TEAM) largest = fmax(largest, all_squares[i]);
  largest = team_max(largest);
  if (!threadIdx.x) a.summary.norm(blockIdx.x) = sqrt(largest);
}

// The products of some queries with the `count` vectors from `first` on, which begins a block.
struct Products {
  i64 address, maxima;
  Summary summary;
  unsigned pitch, maxima_pitch, queries, first, count;
};

// Each team finds the `Maxima` of one query in one block, of which each lane has an eighth.
extern "C" __global__ void block_maxima(const __grid_constant__ Products a) {
  const unsigned blocks = (a.count + BLOCK - 1) / BLOCK;
  const unsigned team = (blockIdx.x * blockDim.x + threadIdx.x) / TEAM;
  const unsigned query = team / blocks, block = team % blocks;
  if (query >= a.queries) return;
  static_assert(TEAM == EIGHTHS, "a lane has an eighth");
  const unsigned lane = threadIdx.x % TEAM;
  const Key lowest = -infinity();
  Key own = lowest;
#pragma unroll
  for (unsigned i = 0; i < BLOCK; i += TEAM) {
    const unsigned vector = block * BLOCK + i + lane;
    if (vector >= a.count) continue;
    const Key product = at<Key>(a.address + (query * a.pitch + sizeof(Key) * vector));
    own = fmax(own, key_of<Key>(product, a.summary.term(a.first + vector)));
  }
  const Key highest = team_max(own);
  const unsigned eighth = (__ffs(__ballot_sync(team_mask(), own == highest)) - 1) % TEAM;
  const Key others = team_max(lane == eighth ? lowest : own);
  auto* maxima = &at<Maxima<Key>>(a.maxima + query * a.maxima_pitch);
  if (!lane) maxima[a.first / BLOCK + block] = Maxima<Key>::of(highest, eighth, others);
}
