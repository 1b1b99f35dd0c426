// A direct convolution, without a matrix product, or the fold (col2im) of a transposed one. Each
// thread sums all terms of its own outputs, without atomics, so the sums repeat bit for bit.
//   X_TYPE, SUM_TYPE  of x, and of the sums
//   W_TYPE            of the weights, if it is not that of the sums
//   TRANSPOSED        whether the positions of the windows are x's rather than out's
//   WEIGHTS           0: none, and x has the taps; 1: the same along a run; 2: any
//   RUN               groups, images or filters that share a thread's geometry
//   ACTIVATION        if it is defined: applies to float32 sums, for a 16-bit result

#include "windows.cuh"
#ifdef ACTIVATION
#include "activations.cuh"
#endif

#ifndef W_TYPE
#define W_TYPE SUM_TYPE
#endif

template <int TYPE> struct Wide { typedef u64 Type; };
template <> struct Wide<F32> { typedef float Type; };
template <> struct Wide<F64> { typedef double Type; };
template <> struct Wide<C64> { typedef Complex Type; };
template <> struct Wide<C128> { typedef Complex Type; };

typedef Wide<SUM_TYPE>::Type Sum;

INLINE void load(float& to, i64 address, int type) { to = load_single(address, type); }
INLINE void load(double& to, i64 address, int type) { to = load_float(address, type).re; }
INLINE void load(Complex& to, i64 address, int type) { to = load_float(address, type); }
INLINE void load(u64& to, i64 address, int type) { to = load_integer(address, type); }

INLINE void store(i64 address, int type, float x) { store_float(address, type, {widened(x), 0}); }
INLINE void store(i64 address, int type, double x) { store_float(address, type, {x, 0}); }
INLINE void store(i64 address, int type, Complex x) { store_float(address, type, x); }
INLINE void store(i64 address, int type, u64 x) { store_integer(address, type, x); }

INLINE void flag_overflow(i64, Complex) {}
INLINE void flag_overflow(i64, u64) {}

template <typename T> INLINE void add(T& sum, T x) { sum += x; }
template <typename T> INLINE void add(T& sum, T x, T w) { sum += x * w; }
template <> INLINE void add(float& sum, float x) { sum = added(sum, x); }
template <> INLINE void add(float& sum, float x, float w) { accumulate(sum, x, w); }
template <> INLINE void add(Complex& sum, Complex x) { sum = {sum.re + x.re, sum.im + x.im}; }
template <> INLINE void add(Complex& sum, Complex x, Complex w) {
  add(sum, {x.re * w.re - x.im * w.im, x.re * w.im + x.im * w.re});
}

// Subtracts the zero point, which only integers have.
template <typename T> INLINE void centre(T&, T) {}
template <> INLINE void centre(u64& x, u64 zero_point) { x -= zero_point; }

// A tap, and its place in x, along one axis.
struct Cursor {
  unsigned tap, place;

  INLINE void advance(const Axis& axis) { tap += axis.tap_step, place += axis.place_step; }
};

// The first tap that reaches an output position, and the place in x from which it does.
INLINE Cursor first_tap(const Axis& axis, unsigned position) {
  if (!TRANSPOSED) return {0, first_place(axis, position)};
  if (i64(position) < axis.start) return {axis.taps, 0};
  const unsigned distance = position - axis.start, stride = axis.stride.value;
  Cursor cursor = {0, axis.stride.quotient(distance)};
  int rest = distance - cursor.place * stride;
  const unsigned whole = axis.stride.quotient(axis.dilation);
  const int part = axis.dilation - whole * stride;
  for (; rest && cursor.tap < min(axis.taps, axis.tap_step); ++cursor.tap) {
    rest -= part;
    cursor.place -= whole + (rest < 0);
    if (rest < 0) rest += stride;
  }
  return {rest ? axis.taps : cursor.tap, cursor.place};
}

extern "C" __global__ void gather(const __grid_constant__ Arguments a) {
  unsigned offset[OPERANDS];
  const int count = a.walk.locate<RUN>(offset);
  if (!count) return;
  // Past `count`, a run repeats its last element and stores nothing.
  const auto start = [&](int operand, int u) {
    return a.address[operand] + (offset[operand] + min(u, count - 1) * a.walk.jump[operand]);
  };
  Sum sum[RUN] = {}, zero_point = {};
  if (a.zero) load(zero_point, a.zero, X_TYPE);
  i64 from[RUN], weights[RUN];
#pragma unroll
  for (int u = 0; u < RUN; ++u) from[u] = start(X, u), weights[u] = start(W, WEIGHTS == 2 ? u : 0);

  const Axis &d = a.axis[0], &h = a.axis[1], &w = a.axis[2];
  const Cursor front = first_tap(d, offset[POSITION]), top = first_tap(h, offset[POSITION + 1]);
  const Cursor left = first_tap(w, offset[POSITION + 2]);
  for (unsigned c = 0; c < a.channels; ++c) {
    for (Cursor z = front; z.tap < d.taps; z.advance(d)) {
      for (Cursor y = top; y.tap < h.taps; y.advance(h)) {
        const unsigned length = z.place < d.length && y.place < h.length ? w.length : 0;
        if (TRANSPOSED && !length) continue;
        const unsigned row = c * a.x_channel_stride + z.place * d.place_stride +
                             y.place * h.place_stride;
        const unsigned taps = c * a.w_channel_stride + z.tap * d.tap_stride + y.tap * h.tap_stride;
#pragma unroll 1
        for (Cursor x = left; x.tap < w.taps; x.advance(w)) {
          // A convolution multiplies its padding, as the matrix product would.
          const bool inside = x.place < length;
          if (TRANSPOSED && !inside) continue;
          const unsigned tap = taps + x.tap * w.tap_stride;
          const unsigned place = row + x.place * w.place_stride + (WEIGHTS ? 0 : tap);
          Sum value[RUN], weight[RUN];
#pragma unroll
          for (int u = 0; u < RUN; ++u) {
            value[u] = zero_point;
            if (inside) load(value[u], from[u] + place, X_TYPE);
            if (WEIGHTS) load(weight[u], weights[u] + tap, W_TYPE);
          }
#pragma unroll
          for (int u = 0; u < RUN; ++u) {
            centre(value[u], zero_point);
            if (WEIGHTS) {
              add(sum[u], value[u], weight[u]);
            } else {
              add(sum[u], value[u]);
            }
          }
        }
      }
    }
  }

#pragma unroll
  for (int u = 0; u < RUN; ++u) {
    if (u >= count) break;
    if (a.address[PLUS]) {
      Sum plus;
      load(plus, start(PLUS, u), a.plus_type);
      add(sum[u], plus);
    }
#ifdef ACTIVATION
    store_activated<ACTIVATION>(start(OUT, u), a.out_type, sum[u], a.overflow_flag);
#else
    store(start(OUT, u), a.out_type, sum[u]);
    if (a.out_type == F16) flag_overflow(a.overflow_flag, sum[u]);
#endif
  }
}
