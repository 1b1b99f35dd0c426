// The keys by which a search rules vectors out. backends/ranking.py explains the method and its
// words, and cuda/ranking.py packs the structs. Include it after elements.cuh.
//   METRIC  DOT, COSINE or L2

enum Metric { DOT, COSINE, L2 };
constexpr int BLOCK = 64;
constexpr int EIGHTHS = 8;  // of a block. Eighth e has its vectors e, e + 8, e + 16 and so on.

INLINE double infinity() { return __longlong_as_double(0x7ff0000000000000); }

// The three rows of a summary, which `prepare` fills.
struct Summary {
  i64 address, pitch;

  INLINE double& squares(unsigned vector) const { return at<double>(address + 8 * vector); }
  // Of the norm. It is 0 for a zero vector.
  INLINE double& inverse(unsigned vector) const { return at<double>(address + pitch + 8 * vector); }
  // The largest in a block, without NaN.
  INLINE double& norm(unsigned block) const { return at<double>(address + 2 * pitch + 8 * block); }

  // The number that turns a product with this vector into its key.
  INLINE double term(unsigned vector) const {
    return METRIC == DOT ? 0 : METRIC == COSINE ? inverse(vector) : squares(vector) / 2;
  }
};

template <typename Key>
INLINE Key key_of(Key product, Key term) {
  return METRIC == DOT ? product : METRIC == COSINE ? product * term : product - term;
}

// What is kept of a query's keys in one block, NaN aside: the highest, the eighth that has it, and a
// bound on the keys of the other eighths. The number of the eighth takes that bound's last 3 bits.
template <typename Key>
struct __align__(2 * sizeof(Key)) Maxima {
  typedef typename Sized<sizeof(Key)>::Type Bits;
  static constexpr Bits EIGHTH_BITS = EIGHTHS - 1, SIGN = Bits(1) << (8 * sizeof(Key) - 1);
  union Number {
    Key key;
    Bits bits;
  };

  Key highest;
  Bits rest;

  static INLINE Maxima of(Key highest, unsigned eighth, Key others) {
    return {highest, (Number{others}.bits & ~EIGHTH_BITS) | eighth};
  }
  INLINE unsigned eighth() const { return rest & EIGHTH_BITS; }
  // Rounded upwards. Only an irregular vector's key, which rules nothing out, can be +Inf.
  INLINE Key others() const {
    Number number;
    number.bits = rest & SIGN ? rest & ~EIGHTH_BITS : rest | EIGHTH_BITS;
    return number.key;
  }
};
