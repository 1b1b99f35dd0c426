// Finding the windows of an implicit GEMM in x. implicit.py packs the structs. Include it after
// elements.cuh.
//   RANK  spatial axes

struct Axis {
  int start;
  unsigned stride, dilation;
  unsigned length, pitch;  // of x
  Divisor outputs, taps;
};

// A place in x, or a displacement. Negative places wrap around, and so lie beyond any length.
struct Place {
  unsigned offset, along[RANK];
};

struct Windows {
  unsigned x_image;
  Axis axis[RANK];  // innermost first

  // The place of the first tap of an output position, which counts through all images.
  INLINE Place first_tap(unsigned position) const {
    Place result = {};
#pragma unroll
    for (int n = 0; n < RANK; ++n) {
      result.along[n] = axis[n].start + remainder_of(position, axis[n].outputs) * axis[n].stride;
      result.offset += result.along[n] * axis[n].pitch;
    }
    result.offset += position * x_image;
    return result;
  }

  // The displacement from a window's first tap to another one.
  INLINE Place move_to(unsigned tap) const {
    Place result = {};
#pragma unroll
    for (int n = 0; n < RANK; ++n) {
      result.along[n] = remainder_of(tap, axis[n].taps) * axis[n].dilation;
      result.offset += result.along[n] * axis[n].pitch;
    }
    return result;
  }

  // Whether a tap lies in x, and not in its padding.
  INLINE bool is_inside(const Place& first, const Place& move) const {
    bool inside = true;
#pragma unroll
    for (int n = 0; n < RANK; ++n) inside &= first.along[n] + move.along[n] < axis[n].length;
    return inside;
  }
};
