// Elementwise arithmetic on strided arrays whose types are chosen at run time, so that one
// compilation serves every combination. No headers: hosts may have NVRTC without a toolkit.
// calculator.py packs the structs and numbers the types.

typedef long long i64;
typedef unsigned long long u64;

constexpr int MAX_AXES = 32;
enum Type { F16, BF16, F32, F64, C64, C128, I8, I16, I32, I64, U8, U16, U32, U64 };
enum Operand { OUT, X, TIMES, PLUS, OPERANDS };

struct Walk {
  i64 count;  // below 2^31
  i64 axes;
  i64 address[OPERANDS];  // 0 where an operand is absent
  i64 type[OPERANDS];
  struct {
    i64 length;
    i64 stride[OPERANDS];
  } axis[MAX_AXES];  // innermost first
};

struct Complex {
  double re, im;
};

template <typename T>
__device__ __forceinline__ T& at(i64 address) {
  return *reinterpret_cast<T*>(address);
}

// Finds this thread's element in each operand. False if it has none.
__device__ __forceinline__ bool locate(const Walk& walk, i64 (&address)[OPERANDS]) {
  unsigned rest = blockIdx.x * blockDim.x + threadIdx.x;
  if (rest >= walk.count) return false;
#pragma unroll
  for (int o = 0; o < OPERANDS; ++o) address[o] = walk.address[o];
  for (int a = 0; a < walk.axes; ++a) {
    const unsigned length = walk.axis[a].length;
    const unsigned position = rest % length;
    rest /= length;
#pragma unroll
    for (int o = 0; o < OPERANDS; ++o) address[o] += position * walk.axis[a].stride[o];
  }
  return true;
}

__device__ i64 load_integer(i64 address, int type) {
  switch (type) {
    case I8: return at<signed char>(address);
    case U8: return at<unsigned char>(address);
    case I16: return at<short>(address);
    case U16: return at<unsigned short>(address);
    case I32: return at<int>(address);
    case U32: return at<unsigned>(address);
    case F64: return static_cast<i64>(at<double>(address));  // an exact product of limbs
    default: return at<i64>(address);
  }
}

__device__ void store_integer(i64 address, int type, u64 value) {
  switch (type) {
    case I8: case U8: at<unsigned char>(address) = value; break;
    case I16: case U16: at<unsigned short>(address) = value; break;
    case I32: case U32: at<unsigned>(address) = value; break;
    case F64: at<double>(address) = static_cast<i64>(value); break;
    default: at<u64>(address) = value;
  }
}

// Conversions are written in PTX because CuPy compiles with -ftz=true, which would flush subnormals.
__device__ __forceinline__ double widened(float value) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
  return wide;
}

__device__ __forceinline__ float narrowed(double value) {
  float narrow;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(narrow) : "d"(value));
  return narrow;
}

__device__ Complex load_float(i64 address, int type) {
  switch (type) {
    case F16: {
      float value;
      asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(at<unsigned short>(address)));
      return {widened(value), 0};
    }
    case BF16: return {widened(__uint_as_float(unsigned(at<unsigned short>(address)) << 16)), 0};
    case F32: return {widened(at<float>(address)), 0};
    case F64: return {at<double>(address), 0};
    case C64: return {widened(at<float>(address)), widened(at<float>(address + 4))};
    case C128: return {at<double>(address), at<double>(address + 8)};
    case U64: return {static_cast<double>(at<u64>(address)), 0};
    default: return {static_cast<double>(load_integer(address, type)), 0};
  }
}

// Rounding to odd on the way through float32 makes the two roundings equal to one.
__device__ unsigned short to_bfloat16(double value) {
  if (value != value) return 0x7fc0;
  float truncated;
  asm("cvt.rz.f32.f64 %0, %1;" : "=f"(truncated) : "d"(value));
  const unsigned bits = __float_as_uint(truncated) | (widened(truncated) != value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

__device__ void store_float(i64 address, int type, Complex value) {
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

// A real scale leaves the parts apart, so that an infinity in one does not spoil the other.
__device__ Complex scaled(Complex x, Complex by) {
  if (by.im == 0) return {x.re * by.re, x.im * by.re};
  return {x.re * by.re - x.im * by.im, x.re * by.im + x.im * by.re};
}

// out = alpha * x * times + beta * plus. An absent x or times counts as 1.
extern "C" __global__ void combine_float(const __grid_constant__ Walk walk, double alpha_re,
                                         double alpha_im, double beta_re, double beta_im,
                                         i64 conjugate) {
  i64 address[OPERANDS];
  if (!locate(walk, address)) return;
  Complex value = walk.address[X] ? load_float(address[X], walk.type[X]) : Complex{1, 0};
  if (conjugate) value.im = -value.im;
  value = scaled(value, {alpha_re, alpha_im});
  if (walk.address[TIMES]) value = scaled(value, load_float(address[TIMES], walk.type[TIMES]));
  if (walk.address[PLUS]) {
    const Complex term = scaled(load_float(address[PLUS], walk.type[PLUS]), {beta_re, beta_im});
    value = {value.re + term.re, value.im + term.im};
  }
  store_float(address[OUT], walk.type[OUT], value);
}

// The same modulo 2^64, with x replaced by ((x >> shift) & mask) - offset.
extern "C" __global__ void combine_integer(const __grid_constant__ Walk walk, u64 alpha, u64 beta,
                                           i64 shift, i64 mask, i64 offset) {
  i64 address[OPERANDS];
  if (!locate(walk, address)) return;
  u64 value = alpha;
  if (walk.address[X]) value *= ((load_integer(address[X], walk.type[X]) >> shift) & mask) - offset;
  if (walk.address[TIMES]) value *= load_integer(address[TIMES], walk.type[TIMES]);
  if (walk.address[PLUS]) value += beta * load_integer(address[PLUS], walk.type[PLUS]);
  store_integer(address[OUT], walk.type[OUT], value);
}
