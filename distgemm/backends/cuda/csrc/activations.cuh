// The activation functions. No formula subtracts in a tail, and NaN stays NaN. launch.py numbers
// them. Include it after elements.cuh.

enum Activation { IDENTITY, RELU, GELU, GELU_TANH, SILU, SIGMOID, TANH };

// GELU's tanh form is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)).
constexpr double GELU_LINEAR = 1.5957691216057308, GELU_CUBIC = 0.044715 * GELU_LINEAR;
constexpr double LOG2_E = 1.4426950408889634;

INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// In double precision, for a result of any type.
template <int FUNCTION>
INLINE double activated(double x) {
  switch (FUNCTION) {
    case RELU: return x < 0 ? 0 : x;
    case GELU: return x * normcdf(x);
    case GELU_TANH: return x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x));
    case SILU: return x * sigmoid(x);
    case SIGMOID: return sigmoid(x);
    case TANH: return tanh(x);
    default: return x;
  }
}

// Single precision is in PTX, so that every kernel gets the same bits, and keeps a subnormal x.
INLINE float multiplied(float x, float y) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

INLINE float multiply_add(float x, float y, float z) {
  asm("fma.rn.f32 %0, %0, %1, %2;" : "+f"(x) : "f"(y), "f"(z));
  return x;
}

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float positive_part(float x) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
#else
  asm("{.reg .pred p; setp.lt.f32 p, %0, 0f00000000; selp.f32 %0, 0f00000000, %0, p;}" : "+f"(x));
#endif
  return x;
}

// Returns 1 / (1 + 2^exponent).
INLINE float logistic(float exponent) {
  float value = added(power_of_two(exponent), 1);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

template <int COUNT>
INLINE float polynomial(float x, const float (&highest_first)[COUNT]) {
  float value = highest_first[0];
#pragma unroll
  for (int i = 1; i < COUNT; ++i) value = __fmaf_rn(value, x, highest_first[i]);
  return value;
}

// The normal distribution's tail beyond t >= 0, erfc(t / sqrt(2)) / 2, without the cost of
// erfcf. Each polynomial is the minimax fit of its binary logarithm, up to where
// GELU underflows in the type HALF. Beyond that it falls without end.
template <int HALF>
INLINE float normal_tail(float t) {
  constexpr float FOR_F16[] = {-1.03750142e-06f, 4.92374566e-05f, -0.000855724793f, 0.00828480162f,
                               -0.0536196567f,   -0.458713531f,   -1.15117919f,     -1.0f};
  constexpr float FOR_BF16[] = {-1.93955452e-09f, 1.41364595e-07f, -4.53052235e-06f,
                                8.45161849e-05f,  -0.00102773868f, 0.00869939011f,
                                -0.0540490188f,   -0.458644271f,   -1.15109527f,
                                -1.0f};
  return power_of_two(HALF == F16 ? polynomial(t, FOR_F16) : polynomial(t, FOR_BF16));
}

// In single precision, for a result of the type HALF, F16 or BF16. The error is a small part of the
// rounding to that type.
template <int FUNCTION, int HALF>
INLINE float activated(float x) {
  constexpr float LINEAR = -LOG2_E * GELU_LINEAR, CUBIC = -LOG2_E * GELU_CUBIC, DOWN = -LOG2_E;
  switch (FUNCTION) {
    case RELU: return positive_part(x);
    case GELU: {
      const float tail = normal_tail<HALF>(fabsf(x));
      return multiplied(x, x > 0 ? 1 - tail : tail);
    }
    case GELU_TANH:
      return multiplied(x, logistic(multiplied(x, __fmaf_rn(multiplied(x, x), CUBIC, LINEAR))));
    case SILU: return multiplied(x, logistic(multiplied(x, DOWN)));
    case SIGMOID: return logistic(multiplied(x, DOWN));
    case TANH: return fabsf(x) < 1e-4f ? x : tanhf(x);
    default: return x;
  }
}

// Stores the activation of x as the type F16 or BF16, and flags an overflow of the former.
template <int FUNCTION>
INLINE void store_activated(i64 address, int type, float x, i64 overflow_flag) {
  unsigned short bits;
  if (type == F16) {
    const float value = activated<FUNCTION, F16>(x);
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    flag_overflow(overflow_flag, value);
  } else {
    const float value = activated<FUNCTION, BF16>(x);
    const unsigned wide = __float_as_uint(value);
    bits = value != value ? BF16_NAN : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  at<unsigned short>(address) = bits;
}
