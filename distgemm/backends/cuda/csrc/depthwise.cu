// A direct convolution with one channel in each group, from Ampere on. A thread forms a patch of
// outputs in its registers, and loads each input of the patch once. The terms are added in the same
// order as in gather.cu, and so give the same bits.
//   X_TYPE, OUT_TYPE  F16, BF16 or F32. The weights and the sums are float32.
//   TRANSPOSED        whether the positions of the windows are x's rather than out's
//   CHANNELS_LAST     whether neighbouring threads take neighbouring channels, or else patches
//   CHANNELS          of a patch. If there are several, they are contiguous in x, w and out.
//   X_WORD, OUT_WORD  contiguous elements that move together: CHANNELS, or else part of a row
//   ROW_*, COLUMN_*   the fields of a `Span`
//   ACTIVATION        if it is defined: applies to the sums, for a 16-bit result

#include "elements.cuh"
#ifdef ACTIVATION
#include "activations.cuh"
#endif

// A patch along one axis. Its outputs, like its inputs, lie one dilation apart. `shift` says which
// of them the first tap joins.
template <int OUTPUTS, int TAPS, int STRIDE, int SHIFT>
struct Span {
  static constexpr int outputs = OUTPUTS, taps = TAPS;
  static constexpr int first = TRANSPOSED ? (SHIFT - TAPS + STRIDE) / STRIDE : SHIFT;
  static constexpr int end =
      TRANSPOSED ? (OUTPUTS - 1 + SHIFT) / STRIDE + 1 : SHIFT + (OUTPUTS - 1) * STRIDE + TAPS;

  // The tap that joins an output and an input, or -1.
  static INLINE int tap(int output, int input) {
    const int tap = TRANSPOSED ? output + SHIFT - input * STRIDE : input - SHIFT - output * STRIDE;
    return tap >= 0 && tap < TAPS ? tap : -1;
  }
  static INLINE unsigned place(unsigned output) {
    return TRANSPOSED ? output / STRIDE : output * STRIDE;
  }
};

constexpr int THREADS = 128;

typedef Span<ROW_OUTPUTS, ROW_TAPS, ROW_STRIDE, ROW_SHIFT> Rows;
typedef Span<COLUMN_OUTPUTS, COLUMN_TAPS, COLUMN_STRIDE, COLUMN_SHIFT> Columns;

struct Axis {
  int start;  // the place of the first patch's input number 0
  Divisor patches, dilation;
  unsigned outputs, length;
  unsigned out_pitch, x_pitch, w_pitch;
};

struct Arguments {
  i64 out, x, w, bias, overflow_flag;
  int bias_type;
  unsigned threads;
  Divisor words, filters;  // of channels, and in a group
  unsigned out_image, out_channel, x_image, x_channel, w_channel, bias_channel;  // strides
  Axis rows, columns;
};

// The first output of a patch along one axis, and the place of its input number 0. Negative places
// wrap around, and so lie beyond any length.
struct Corner {
  unsigned output, place;
};

template <typename Along>
INLINE Corner corner(const Axis& axis, unsigned& rest) {
  unsigned patch = remainder_of(rest, axis.patches);
  const unsigned between = remainder_of(patch, axis.dilation);
  const unsigned output = patch * Along::outputs * axis.dilation.value + between;
  return {output, axis.start + Along::place(output)};
}

// Loads COUNT contiguous elements, or zeros unless they are `inside`.
template <int TYPE, int COUNT>
INLINE void read(float* to, i64 address, bool inside = true) {
  typedef typename Sized<(TYPE == F32 ? 4 : 2) * COUNT>::Type Word;
  union {
    Word whole;
    unsigned bits[4];
  } word = {};
  if (inside) word.whole = __ldg(&at<Word>(address));
#pragma unroll
  for (int e = 0; e < COUNT; ++e) {
    const unsigned bits = word.bits[TYPE == F32 ? e : e / 2];
    to[e] = TYPE == F32   ? __uint_as_float(bits)
            : TYPE == F16 ? from_float16(bits >> e % 2 * 16)
                          : __uint_as_float(e % 2 ? bits & 0xffff0000 : bits << 16);
  }
}

// Rounds a word of sums, and stores it if it is `inside`.
INLINE void write(i64 address, const float* from, bool inside, unsigned& nonfinite) {
  typedef Sized<(OUT_TYPE == F32 ? 4 : 2) * OUT_WORD>::Type Word;
  union {
    Word whole;
    unsigned bits[4];
  } word;
#pragma unroll
  for (int e = 0; e < OUT_WORD; e += OUT_TYPE == F32 ? 1 : 2) {
    if (OUT_TYPE == F32) {
      word.bits[e] = __float_as_uint(from[e]);
    } else {
      const float pair[2] = {from[e], OUT_WORD > 1 ? from[e + 1] : 0};
      word.bits[e / 2] = rounded<OUT_TYPE>(pair);
      if (OUT_TYPE == F16) gather_nonfinite(nonfinite, word.bits[e / 2]);
    }
  }
  if (inside) at<Word>(address) = word.whole;
}

constexpr int X_COLUMNS = X_WORD / CHANNELS, OUT_COLUMNS = OUT_WORD / CHANNELS;  // in a word
constexpr int WIDTH = (Columns::end + X_COLUMNS - 1) / X_COLUMNS * X_COLUMNS;

// Loads a patch's inputs in the row at `address`, which has `length` of them.
INLINE void read_row(float (&to)[WIDTH * CHANNELS], const Axis& axis, i64 address, unsigned left,
                     unsigned length) {
#pragma unroll
  for (int j = Columns::first / X_COLUMNS * X_COLUMNS; j < WIDTH; j += X_COLUMNS) {
    const int first = j > Columns::first ? j : Columns::first;
    const bool is_alone = X_COLUMNS > 1 && (first + 1 == j + X_COLUMNS || j + 1 == Columns::end);
    const unsigned place = left + (is_alone ? first : j) * axis.dilation.value;
    if (is_alone) {
      read<X_TYPE, 1>(to + first, address + place * axis.x_pitch, place < length);
    } else {
      read<X_TYPE, X_WORD>(to + j * CHANNELS, address + place * axis.x_pitch, place < length);
    }
  }
}

typedef float Sums[Rows::outputs][Columns::outputs * CHANNELS];

// Calls visit(offset, sums, inside) for each word of a patch, be it inside the result or not.
template <typename Visit>
INLINE void each_word(const Arguments& a, unsigned top, unsigned left, Sums& sum, Visit visit) {
#pragma unroll
  for (int i = 0; i < Rows::outputs; ++i) {
#pragma unroll
    for (int j = 0; j < Columns::outputs; j += OUT_COLUMNS) {
      const unsigned row = top + i * a.rows.dilation.value;
      const unsigned column = left + j * a.columns.dilation.value;
      visit(row * a.rows.out_pitch + column * a.columns.out_pitch, sum[i] + j * CHANNELS,
            (row < a.rows.outputs) & (column < a.columns.outputs));
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    depthwise(const __grid_constant__ Arguments a) {
  unsigned rest = blockIdx.x * THREADS + threadIdx.x, channel = 0;
  if (rest >= a.threads) return;
  if (CHANNELS_LAST) channel = remainder_of(rest, a.words) * CHANNELS;
  const Corner left = corner<Columns>(a.columns, rest), top = corner<Rows>(a.rows, rest);
  if (!CHANNELS_LAST) channel = remainder_of(rest, a.words);
  const i64 x = a.x + (rest * a.x_image + a.filters.quotient(channel) * a.x_channel);
  const unsigned down = a.rows.dilation.value, across = a.columns.dilation.value;

  float weight[Rows::taps][Columns::taps][CHANNELS];
#pragma unroll
  for (int n = 0; n < Rows::taps * Columns::taps; ++n) {
    const int r = n / Columns::taps, c = n % Columns::taps;
    const unsigned tap = r * a.rows.w_pitch + c * a.columns.w_pitch;
    read<F32, CHANNELS>(weight[r][c], a.w + (channel * a.w_channel + tap));
  }

  Sums sum = {};
#pragma unroll
  for (int n = Rows::first; n < Rows::end; ++n) {
    const int row = TRANSPOSED ? Rows::end - 1 + Rows::first - n : n;  // so that the taps ascend
    const unsigned place = top.place + row * down;
    const unsigned length = place < a.rows.length ? a.columns.length : 0;
    float value[WIDTH * CHANNELS];
    read_row(value, a.columns, x + place * a.rows.x_pitch, left.place, length);
#pragma unroll
    for (int m = Columns::first; m < Columns::end; ++m) {
      const int column = TRANSPOSED ? Columns::end - 1 + Columns::first - m : m;
      // A convolution multiplies its padding, as the matrix product would.
      if (TRANSPOSED && left.place + column * across >= length) continue;
#pragma unroll
      for (int i = 0; i < Rows::outputs; ++i) {
#pragma unroll
        for (int j = 0; j < Columns::outputs * CHANNELS; ++j) {
          const int r = Rows::tap(i, row), c = Columns::tap(j / CHANNELS, column), e = j % CHANNELS;
          if (r < 0 || c < 0) continue;
          accumulate(sum[i][j], value[column * CHANNELS + e], weight[r][c][e]);
        }
      }
    }
  }

  if (a.bias) {
#pragma unroll
    for (int e = 0; e < CHANNELS; ++e) {
      const float bias = load_single(a.bias + (channel + e) * a.bias_channel, a.bias_type);
#pragma unroll
      for (int n = 0; n < Rows::outputs * Columns::outputs; ++n) {
        float& value = sum[n / Columns::outputs][n % Columns::outputs * CHANNELS + e];
        value = added(value, bias);
      }
    }
  }

  unsigned nonfinite = 0;
  const i64 out = a.out + (rest * a.out_image + channel * a.out_channel);
  each_word(a, top.output, left.output, sum, [&](unsigned offset, float* sums, bool inside) {
#ifdef ACTIVATION
#pragma unroll
    for (int e = 0; e < OUT_WORD; ++e) sums[e] = activated<ACTIVATION, OUT_TYPE>(sums[e]);
#endif
    write(out + offset, sums, inside, nonfinite);
  });
  if (!nonfinite) return;
  each_word(a, top.output, left.output, sum, [&](unsigned, const float* sums, bool inside) {
#pragma unroll
    for (int e = 0; e < OUT_WORD; ++e) flag_overflow(a.overflow_flag, inside ? sums[e] : 0);
  });
}
