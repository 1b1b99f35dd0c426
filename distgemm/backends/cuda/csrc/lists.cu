// The lists of a search: scoring the vectors that their keys do not rule out, and keeping the best.
// A thread block has one query, whose list is in shared memory with the entries found since it was
// last sorted. Those are appended in any order, but no two are equal, so sorting repeats its bits.

#include "elements.cuh"
#include "keys.cuh"
#include "vectors.cuh"

constexpr int THREADS = 256, TEAMS = THREADS / TEAM;
constexpr int RESIDENT_BLOCKS = 4;   // on a multiprocessor, which bounds the registers of `search`
constexpr int GROUPS_PER_ENTRY = 8;  // of blocks, so that few of the best vectors share a group

struct __align__(16) Entry {
  double cost, index;
};

INLINE double not_a_number() { return __longlong_as_double(0x7ff8000000000000); }

INLINE bool precedes(const Entry& x, const Entry& y) {
  if (isnan(x.cost) != isnan(y.cost)) return isnan(y.cost);
  return x.cost < y.cost || (!(x.cost > y.cost) && x.index < y.index);
}

struct Lists {
  i64 address, pitch;

  INLINE Entry* of(unsigned query) const { return &at<Entry>(address + query * pitch); }
};

struct Arguments {
  Lists best, listed;
  Vectors queries, vectors, query_factors, vector_factors;
  Summary query_summary, summary;
  i64 maxima;
  i64 first_index, own_index;  // the latter is far below 0 if the queries leave nothing out
  double error;
  unsigned maxima_pitch, count, length, k, capacity, stride, is_first, is_single;

  // Rounds to the type of the scores. Each value has one pattern of bits, which `verify` compares.
  INLINE double rounded(double cost) const {
    cost = is_single ? widened(narrowed(cost)) : cost;
    return isnan(cost) ? not_a_number() : cost == 0 ? 0 : cost;
  }
};

extern __shared__ Entry entries[];  // `capacity` of them
__shared__ unsigned filled;

// A bitonic sort whose comparisons all point one way, so that it takes any count.
INLINE void sort_entries(unsigned count) {
  __syncthreads();
  for (unsigned size = 2; size / 2 < count; size *= 2) {
    for (unsigned apart = size / 2; apart; apart /= 2) {
      for (unsigned pair = threadIdx.x;; pair += THREADS) {
        const unsigned i = 2 * pair - (pair & (apart - 1));
        const unsigned j = apart == size / 2 ? i ^ (size - 1) : i + apart;
        if (i >= count) break;
        if (j < count && precedes(entries[j], entries[i])) {
          const Entry first = entries[j];
          entries[j] = entries[i], entries[i] = first;
        }
      }
      __syncthreads();
    }
  }
}

INLINE Entry stored_entry(const Arguments& a, unsigned rank) {
  return a.is_first ? Entry{not_a_number(), infinity()} : a.best.of(blockIdx.x)[rank];
}

INLINE void load_list(const Arguments& a) {
  for (unsigned i = threadIdx.x; i < a.k; i += THREADS) entries[i] = stored_entry(a, i);
  if (!threadIdx.x) filled = a.k;
  __syncthreads();
}

// Cuts the list back to its best k if it has more than `most` entries.
INLINE void keep_best(const Arguments& a, unsigned most) {
  __syncthreads();
  const unsigned count = filled;
  __syncthreads();
  if (count <= most) return;
  if (!threadIdx.x) filled = a.k;
  sort_entries(count);
}

INLINE void store_list(const Arguments& a) {
  keep_best(a, a.k);
  Entry* best = a.best.of(blockIdx.x);
  for (unsigned i = threadIdx.x; i < a.k; i += THREADS) best[i] = entries[i];
}

// The power of two that brings a vector's largest element near 1, so that its square is in range.
INLINE int exponent_of(const Vectors& x, unsigned vector, unsigned length) {
  if (x.type != F64) return 0;
  double largest = 0;
  for (unsigned e = threadIdx.x % TEAM; e < length; e += TEAM) {
    largest = fmax(largest, fabs(x.value(vector, e)));
  }
  largest = team_max(largest);
  return largest > 0 && isfinite(largest) ? -ilogb(largest) : 0;
}

template <int UNROLLED>
INLINE double exact_cost(const Vectors& queries, const Vectors& vectors, unsigned vector,
                         unsigned length) {
  const int query_exponent = METRIC == COSINE ? exponent_of(queries, blockIdx.x, length) : 0;
  const int exponent = METRIC == COSINE ? exponent_of(vectors, vector, length) : 0;
  double sum = 0, query_squares = 0, squares = 0;
#pragma unroll UNROLLED
  for (unsigned e = threadIdx.x % TEAM; e < length; e += TEAM) {
    double q = queries.value(blockIdx.x, e), x = vectors.value(vector, e);
    if (METRIC == L2) q = x = q - x;
    if (query_exponent) q = scalbn(q, query_exponent);
    if (exponent) x = scalbn(x, exponent);
    sum = fma(q, x, sum), query_squares = fma(q, q, query_squares), squares = fma(x, x, squares);
  }
  sum = team_sum(sum);
  if (METRIC != COSINE) return METRIC == L2 ? sum : -sum;
  const double norms = sqrt(team_sum(query_squares) * team_sum(squares));
  const double cosine = norms == 0 ? sum : sum / norms;
  return cosine > 1 ? -1 : cosine < -1 ? 1 : -cosine;
}

// Both ways give the same bits. Where the compiler knows the types, the loads overlap.
INLINE double exact_cost(const Arguments& a, unsigned vector) {
  const Vectors &q = a.queries, &x = a.vectors;
  if (q.type != FACTOR || x.type != FACTOR) return exact_cost<2>(q, x, vector, a.length);
  return exact_cost<8>({q.address, q.pitch, FACTOR}, {x.address, x.pitch, FACTOR}, vector, a.length);
}

// Has a team score a vector, and append it if it ranks before the list's last entry.
INLINE void offer(const Arguments& a, unsigned vector) {
  if (a.first_index + vector == a.own_index + blockIdx.x) return;
  const Entry entry = {a.rounded(exact_cost(a, vector)), double(a.first_index + vector)};
  if (threadIdx.x % TEAM == 0 && precedes(entry, entries[a.k - 1])) {
    entries[atomicAdd(&filled, 1u)] = entry;
  }
}

// What a key says of the costs of a query. `largest` is at least the norm of the key's vector.
struct Bounds {
  double squares, norm, inverse, error;

  INLINE Bounds(const Arguments& a)
      : squares(a.query_summary.squares(blockIdx.x)), norm(sqrt(squares)),
        inverse(a.query_summary.inverse(blockIdx.x)), error(a.error) {}

  INLINE double cost(double key) const {
    return METRIC == DOT ? -key : METRIC == COSINE ? -key * inverse : squares - 2 * key;
  }
  INLINE double slack(double largest) const {
    const double both = norm + largest;
    return error * (METRIC == DOT ? norm * largest : METRIC == COSINE ? norm > 0 : both * both);
  }
  INLINE double highest(double key, double largest) const {
    return isfinite(norm + largest) ? cost(key) + slack(largest) : infinity();
  }
  INLINE double lowest(double key, double largest) const {
    const double least = METRIC == DOT ? -infinity() : METRIC == COSINE ? -1 : 0;
    if (!isfinite(norm + largest)) return isnan(norm + largest) ? not_a_number() : least;
    const double bound = cost(key) - slack(largest);
    return bound < least ? least : bound;
  }
};

// Decides which vectors of the panel may be among a query's best.
struct Filter {
  const Arguments& a;
  const Bounds bounds;
  const Maxima<Key>* const maxima;
  const unsigned blocks;
  double ceiling = infinity();  // a cost that k vectors of the panel do not exceed

  INLINE Filter(const Arguments& a)
      : a(a), bounds(a), maxima(&at<Maxima<Key>>(a.maxima + blockIdx.x * a.maxima_pitch)),
        blocks((a.count + BLOCK - 1) / BLOCK) {}

  // Whether a vector from `first` on, with at least this cost, may take the place of `last`.
  INLINE bool admits(double cost, unsigned first, const Entry& last) const {
    const Entry bound = {a.rounded(cost), double(a.first_index + first)};
    return !(bound.cost > ceiling) && precedes(bound, last);
  }
  // The same for the list in shared memory, and a vector with at most this key and this norm.
  INLINE bool admits(Key key, double norm, unsigned first) const {
    return admits(bounds.lowest(key, norm), first, entries[a.k - 1]);
  }

  // Reads all the maxima, and sets the ceiling from the best of each *group* of blocks, which it
  // sorts in `entries`. A thread's *column* is every THREADS-th block from its own number on, and
  // holds whole groups. Returns whether that is *open*: whether it may have a vector that ranks.
  INLINE bool survey() {
    const unsigned needed = a.k + (a.own_index >= 0);
    const unsigned per_thread = min(a.capacity / THREADS, needed * GROUPS_PER_ENTRY / THREADS + 1);
    const unsigned groups = min(blocks, per_thread * THREADS);
    const Entry last = stored_entry(a, a.k - 1);
    double lowest = not_a_number();
    for (unsigned group = threadIdx.x; group < groups; group += THREADS) {
      double least = infinity();  // which one vector of the group does not exceed
#pragma unroll 8
      for (unsigned block = group; block < blocks; block += groups) {
        const double key = maxima[block].highest, norm = a.summary.norm(block);
        least = fmin(least, bounds.highest(key, norm));
        lowest = fmin(lowest, bounds.lowest(key, norm));
      }
      entries[group] = {least, double(group)};
    }
    const auto is_open = [&] {
      return threadIdx.x < blocks && admits(lowest, threadIdx.x * BLOCK, last);
    };
    // With fewer open groups than are needed, the ceiling would rule out no more than the list.
    if (min(groups, __syncthreads_count(is_open()) * per_thread) >= needed) {
      sort_entries(groups);
      ceiling = a.rounded(entries[needed - 1].cost);
    }
    return is_open();
  }
};

// Numbers that threads append in any order. One thread clears it, between two barriers.
template <int LENGTH, typename Number = unsigned>
struct Queue {
  unsigned count;
  Number numbers[LENGTH];

  INLINE void append(unsigned number) { numbers[atomicAdd(&count, 1u)] = number; }
};

// The whole blocks and the single eighths whose keys must be formed again, each by its first vector.
// They wait until there are TEAMS of them.
__shared__ Queue<TEAMS + THREADS> open_blocks, open_eighths;
// The columns that the survey leaves, and the places of a round that their own keys leave.
__shared__ Queue<THREADS, unsigned char> open_columns, open_places;

// The vector at a place of the waiting blocks, which the waiting eighths follow.
INLINE unsigned waiting_vector(unsigned place) {
  constexpr unsigned IN_EIGHTH = BLOCK / EIGHTHS;
  if (place / BLOCK < open_blocks.count) return open_blocks.numbers[place / BLOCK] + place % BLOCK;
  place -= open_blocks.count * BLOCK;
  return open_eighths.numbers[place / IN_EIGHTH] + place % IN_EIGHTH * EIGHTHS;
}

// Forms the key of each waiting vector, and then offers those that their keys do not rule out.
INLINE void offer_waiting(const Arguments& a, const Filter& filter) {
  const unsigned places = open_blocks.count * BLOCK + open_eighths.count * (BLOCK / EIGHTHS);
  for (unsigned first = 0; first < places; first += THREADS) {
    keep_best(a, a.capacity - THREADS);
    for (unsigned i = threadIdx.x / TEAM; i < min(THREADS, places - first); i += TEAMS) {
      const unsigned vector = waiting_vector(first + i);
      if (vector >= a.count) continue;
      const Key product =
          product_of(a.query_factors.place(blockIdx.x), a.vector_factors.place(vector), a.length);
      const Key key = key_of<Key>(product, a.summary.term(vector));
      if (threadIdx.x % TEAM) continue;
      if (filter.admits(key, sqrt(a.summary.squares(vector)), vector)) open_places.append(i);
    }
    __syncthreads();
    for (unsigned i = threadIdx.x / TEAM; i < open_places.count; i += TEAMS) {
      offer(a, waiting_vector(first + open_places.numbers[i]));
    }
    __syncthreads();
    if (!threadIdx.x) open_places.count = 0;
  }
  if (!threadIdx.x) open_blocks.count = open_eighths.count = 0;
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    search(const __grid_constant__ Arguments a) {
  if (!threadIdx.x) {
    open_blocks.count = open_eighths.count = open_columns.count = open_places.count = 0;
  }
  Filter filter(a);
  const bool is_open = filter.survey();
  if (is_open) open_columns.append(threadIdx.x);
  const unsigned columns = __syncthreads_count(is_open);
  if (!columns && !a.is_first) return;
  load_list(a);
  // The blocks of the open columns go row by row, so that low indices come first and rule ties out.
  const unsigned cells = columns * ((filter.blocks + THREADS - 1) / THREADS);
  for (unsigned start = 0, waiting = 0; start < cells; start += THREADS) {
    const unsigned cell = start + threadIdx.x;
    const unsigned block = cell / columns * THREADS + open_columns.numbers[cell % columns];
    bool stays = false;
    if (block < filter.blocks) {
      const Maxima<Key> maxima = filter.maxima[block];
      const double norm = a.summary.norm(block);
      stays = filter.admits(maxima.highest, norm, block * BLOCK);
      if (stays && filter.admits(maxima.others(), norm, block * BLOCK)) {
        open_blocks.append(block * BLOCK);
      } else if (stays) {
        open_eighths.append(block * BLOCK + maxima.eighth());
      }
    }
    waiting += __syncthreads_count(stays);
    if (waiting >= TEAMS || (waiting && start + THREADS >= cells)) {
      offer_waiting(a, filter);
      waiting = 0;
    }
  }
  store_list(a);
}

// Offers the vectors of the panel that are in a query's row of `listed`, and those of its sample.
extern "C" __global__ void __launch_bounds__(THREADS) sample(const __grid_constant__ Arguments a) {
  const Entry* listed = a.listed.of(blockIdx.x);
  const unsigned offset = blockIdx.x % a.stride;
  const unsigned places = a.k + (a.count + a.stride - 1 - offset) / a.stride;
  load_list(a);
  for (unsigned first = 0; first < places; first += THREADS) {
    keep_best(a, a.capacity - THREADS);
    const unsigned end = min(first + THREADS, places);
    for (unsigned place = first + threadIdx.x / TEAM; place < end; place += TEAMS) {
      if (place >= a.k) {
        offer(a, offset + (place - a.k) * a.stride);
        continue;
      }
      const double vector = listed[place].index - a.first_index;
      if (vector >= 0 && vector < a.count && unsigned(vector) % a.stride != offset) offer(a, vector);
    }
  }
  store_list(a);
}

struct Merge {
  Lists out, x, y;
  unsigned k;
};

// Each entry of two lists finds its place by counting those of the other that come before it.
extern "C" __global__ void __launch_bounds__(THREADS) merge(const __grid_constant__ Merge a) {
  for (unsigned i = threadIdx.x; i < 2 * a.k; i += THREADS) {
    const bool in_y = i >= a.k;
    const Entry entry = (in_y ? a.y : a.x).of(blockIdx.x)[i % a.k];
    const Entry* other = (in_y ? a.x : a.y).of(blockIdx.x);
    unsigned low = 0, high = a.k;
    while (low < high) {
      const unsigned middle = (low + high) / 2;
      const bool is_before = in_y ? !precedes(entry, other[middle]) : precedes(other[middle], entry);
      if (is_before) low = middle + 1; else high = middle;
    }
    if (i % a.k + low < a.k) a.out.of(blockIdx.x)[i % a.k + low] = entry;
  }
}
