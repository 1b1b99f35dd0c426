// Finding, loading and storing the elements of strided arrays of any type. No other headers: hosts
// may have NVRTC without a toolkit. launch.py packs the structs and numbers the types.

#define INLINE __device__ __forceinline__

typedef long long i64;
typedef unsigned long long u64;

enum Type { F16, BF16, F32, F64, C64, C128, I8, I16, I32, I64, U8, U16, U32, U64, BOOL, E4M3, E5M2 };

struct Complex {
  double re, im;
};

template <int BYTES> struct Sized;
template <> struct Sized<1> { typedef unsigned char Type; };
template <> struct Sized<2> { typedef unsigned short Type; };
template <> struct Sized<4> { typedef unsigned Type; };
template <> struct Sized<8> { typedef u64 Type; };
template <> struct Sized<16> { typedef uint4 Type; };

// Divides by a multiplication and a shift.
struct Divisor {
  unsigned value, multiplier, shift;

  INLINE unsigned quotient(unsigned n) const {
    return (u64(__umulhi(n, multiplier)) + n) >> shift;
  }
};

// Returns `rest` modulo `by`, and leaves the quotient in `rest`.
INLINE unsigned remainder_of(unsigned& rest, const Divisor& by) {
  const unsigned whole = rest;
  rest = by.quotient(whole);
  return whole - rest * by.value;
}

// Maps each thread to its elements in several operands. A thread takes a *run* of elements that lie
// evenly apart along one axis. Offsets have 32 bits, because every buffer is under 2 GiB.
template <int OPERANDS, int AXES>
struct Walk {
  unsigned threads, axes;
  unsigned run_axis, run_length;
  unsigned jump[OPERANDS];  // from one element of a run to the next
  struct {
    Divisor length;
    unsigned stride[OPERANDS];
  } axis[AXES];  // innermost first

  // Sets the offsets of this thread's first element, and returns the length of its run, up to MOST.
  template <int MOST>
  INLINE int locate(unsigned (&offset)[OPERANDS]) const {
    return locate<MOST>(offset, blockIdx.x * blockDim.x + threadIdx.x);
  }

  // Locates the run of thread number `rest`, for grid-stride loops and threads that share a run.
  template <int MOST>
  INLINE int locate(unsigned (&offset)[OPERANDS], unsigned rest) const {
    unsigned along = 0;
    if (rest >= threads) return 0;
#pragma unroll
    for (int o = 0; o < OPERANDS; ++o) offset[o] = 0;
#pragma unroll 1
    for (int a = 0; a < axes; ++a) {
      const unsigned outer = axis[a].length.quotient(rest);
      const unsigned position = rest - outer * axis[a].length.value;
      rest = outer;
      if (a == run_axis) along = position;
#pragma unroll
      for (int o = 0; o < OPERANDS; ++o) offset[o] += position * axis[a].stride[o];
    }
    int count = 1;
#pragma unroll
    for (int u = 1; u < MOST; ++u) count += along + u * axis[run_axis].length.value < run_length;
    return count;
  }
};

template <typename T>
INLINE T& at(i64 address) {
  return *reinterpret_cast<T*>(address);
}

INLINE i64 load_integer(i64 address, int type) {
  switch (type) {
    case I8: return at<signed char>(address);
    case U8: return at<unsigned char>(address);
    case BOOL: return at<unsigned char>(address) != 0;  // NumPy's true may be any other byte
    case I16: return at<short>(address);
    case U16: return at<unsigned short>(address);
    case I32: return at<int>(address);
    case U32: return at<unsigned>(address);
    case F64: return static_cast<i64>(at<double>(address));  // an exact product of limbs
    default: return at<i64>(address);
  }
}

INLINE void store_integer(i64 address, int type, u64 value) {
  switch (type) {
    case I8: case U8: case BOOL: at<unsigned char>(address) = value; break;
    case I16: case U16: at<unsigned short>(address) = value; break;
    case I32: case U32: at<unsigned>(address) = value; break;
    case F64: at<double>(address) = static_cast<i64>(value); break;
    default: at<u64>(address) = value;
  }
}

// Conversions and sums are in PTX because CuPy compiles with -ftz=true, which would flush subnormals.
INLINE double widened(float value) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
  return wide;
}

INLINE float narrowed(double value) {
  float narrow;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(narrow) : "d"(value));
  return narrow;
}

INLINE float added(float x, float y) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

INLINE void accumulate(float& sum, float x, float y) {
  asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(sum) : "f"(x), "f"(y));
}

constexpr float F16_OVERFLOW = 65520;  // the least magnitude that float16 rounds to infinity

// Sets the word at the address `flag` if a finite value becomes infinite as a float16.
template <typename T>
INLINE void flag_overflow(i64 flag, T value) {
  if (fabs(value) >= F16_OVERFLOW && isfinite(value)) at<unsigned>(flag) = 1;
}

// Rounds two neighbouring floats to a packed pair of F16 or BF16. Needs Ampere or later.
template <int HALF>
INLINE unsigned rounded(const float* pair) {
  unsigned bits;
  if (HALF == F16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(pair[1]), "f"(pair[0]));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(pair[1]), "f"(pair[0]));
  }
  return bits;
}

// Makes `seen`, which starts as 0, nonzero if a float16 of `pair` is not finite: 0 * x is then NaN.
INLINE void gather_nonfinite(unsigned& seen, unsigned pair) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(seen) : "r"(pair), "r"(0));
}

INLINE float from_float16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Loads an element of a type that float32 holds exactly.
INLINE float load_single(i64 address, int type) {
  switch (type) {
    case F16: return from_float16(at<unsigned short>(address));
    case BF16: return __uint_as_float(unsigned(at<unsigned short>(address)) << 16);
    case F32: return at<float>(address);
    default: return static_cast<int>(load_integer(address, type));
  }
}

// An e5m2 is the upper byte of a float16. The bits of an e4m3 make a float16 that is 256 times less.
INLINE float from_float8(unsigned bits, int type) {
  if (type == E5M2) return from_float16(bits << 8);
  const unsigned magnitude = bits & 0x7f;
  return from_float16(magnitude == 0x7f ? 0x7e00 : (bits & 0x80) << 8 | magnitude << 7) * 256;
}

INLINE Complex load_float(i64 address, int type) {
  switch (type) {
    case F16: case BF16: case F32: return {widened(load_single(address, type)), 0};
    case E4M3: case E5M2: return {widened(from_float8(at<unsigned char>(address), type)), 0};
    case F64: return {at<double>(address), 0};
    case C64: return {widened(at<float>(address)), widened(at<float>(address + 4))};
    case C128: return {at<double>(address), at<double>(address + 8)};
    case U64: return {static_cast<double>(at<u64>(address)), 0};
    default: return {static_cast<double>(load_integer(address, type)), 0};
  }
}

// What the GPU's own conversion makes of any NaN. Rounding without it must give the same bits.
constexpr unsigned short BF16_NAN = 0x7fff;

// Rounds to bfloat16. Rounding to odd on the way through float32 makes the two roundings equal one.
INLINE unsigned short to_bfloat16(double value) {
  if (value != value) return BF16_NAN;
  float truncated;
  asm("cvt.rz.f32.f64 %0, %1;" : "=f"(truncated) : "d"(value));
  const unsigned bits = __float_as_uint(truncated) | (widened(truncated) != value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

INLINE void store_float(i64 address, int type, Complex value) {
  switch (type) {
    case F16: {
      unsigned short bits;
      asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value.re));
      at<unsigned short>(address) = bits;
      break;
    }
    case BF16: at<unsigned short>(address) = to_bfloat16(value.re); break;
    case F32: at<float>(address) = narrowed(value.re); break;
    case F64: at<double>(address) = value.re; break;
    case C64:
      at<float>(address) = narrowed(value.re);
      at<float>(address + 4) = narrowed(value.im);
      break;
    default: at<double>(address) = value.re; at<double>(address + 8) = value.im;
  }
}
