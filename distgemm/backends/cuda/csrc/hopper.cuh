// The instructions of sm_90a that a pipelined matrix product needs. Addresses of 32 bits are in
// shared memory. Include it after elements.cuh.

// A barrier has 8 bytes. Its phase ends once `count` arrivals, and all expected bytes, have come.
INLINE void make_barrier(unsigned barrier, unsigned count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

INLINE void arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Waits until the phase of this parity has ended. A new barrier counts as having ended an odd one.
INLINE void await_phase(unsigned barrier, unsigned parity) {
  unsigned ended;
  do {
    asm volatile(
        "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
        : "=r"(ended)
        : "r"(barrier), "r"(parity)
        : "memory");
  } while (!ended);
}

// Starts a copy by the TMA unit, and arrives at the barrier that will count its bytes.
INLINE void copy_bulk(unsigned target, long long source, unsigned bytes, unsigned barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      ::"r"(target), "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

// Arrives at a barrier, which then also waits for so many bytes from `load_box`.
INLINE void arrive_expecting(unsigned barrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// The driver's description of a batch of matrices, by which the TMA unit moves swizzled boxes of
// them. What lies beyond a matrix is read as zeros, and is not written.
struct __align__(64) TensorMap {
  unsigned long long opaque[16];
};

// Starts the copy of a box to shared memory. The barrier counts its bytes.
INLINE void load_box(unsigned target, const TensorMap& map, unsigned element, unsigned line,
                     unsigned matrix, unsigned barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(target),
      "l"(&map), "r"(element), "r"(line), "r"(matrix), "r"(barrier)
      : "memory");
}

// Starts the copy of a box to global memory.
INLINE void store_box(const TensorMap& map, unsigned element, unsigned line, unsigned matrix,
                      unsigned source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(element), "r"(line), "r"(matrix), "r"(source)
      : "memory");
}

// Waits until this thread's copies by `store_box`, but for the LAST ones, have read their sources.
template <int LAST>
INLINE void await_boxes_but() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(LAST) : "memory");
}

// Starts a copy of 16 bytes, which may be KEPT in the L1 cache. Unless `wanted`, it writes zeros.
template <bool KEPT>
INLINE void copy_word(unsigned target, long long source, bool wanted) {
#define COPY(level)                                                                              \
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async." level ".shared.global [%0], [%1]," \
               "16, p;}" ::"r"(target), "l"(source), "r"(unsigned(wanted))                       \
               : "memory")
  if (KEPT) {
    COPY("ca");
  } else {
    COPY("cg");
  }
#undef COPY
}

// Starts a copy of the first `bytes` of a 16-byte word, and fills the rest with zeros.
INLINE void copy_part(unsigned target, long long source, unsigned bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}

// Arrives at the barrier once this thread's copies of words have finished.
INLINE void arrive_after_words(unsigned barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits until this thread's copies of words have finished.
INLINE void await_words() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Ends a group of this thread's copies of words.
INLINE void end_words() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int LAST_GROUPS>
INLINE void await_words_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LAST_GROUPS) : "memory");
}

// Starts a copy to global memory by the TMA unit.
INLINE void store_bulk(long long target, unsigned source, unsigned bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
               "r"(source), "r"(bytes)
               : "memory");
}

// Waits until this thread's copies by `store_bulk` are WRITTEN, or else have read their sources.
template <bool WRITTEN>
INLINE void await_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  if (WRITTEN) {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  } else {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
}

// Makes what threads have written to shared memory visible to the tensor cores and the TMA unit.
INLINE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Synchronises the 128 threads of a warpgroup.
INLINE void sync_warpgroup(unsigned group) {
  asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");
}

// Raises the registers of each thread of a warpgroup to COUNT, out of those that others have left.
template <int COUNT>
INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
INLINE void leave_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// The offset of a 16-byte word in the 128-byte swizzle that the tensor cores read. The first line
// starts on a multiple of 1024 bytes.
INLINE unsigned swizzled(unsigned line, unsigned word) { return 128 * line + 16 * (word ^ line % 8); }

// The matrix descriptor of 64 terms of a factor in shared memory. A line holds the terms of one row
// or column, or, BY_TERM, one term of 64 rows or columns, and the next 64 follow the last term.
template <bool BY_TERM>
struct Factor {
  unsigned long long descriptor;

  INLINE Factor(unsigned address)
      : descriptor((address & 0x3ffff) >> 4 | (BY_TERM ? 8192ull >> 4 : 1) << 16 |
                   1024ull >> 4 << 32 | 1ull << 62) {}

  INLINE unsigned long long sixteen(int k) const { return descriptor + k * (BY_TERM ? 128 : 2); }
};

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int UNFINISHED>
INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(UNFINISHED) : "memory");
}

// Keeps the compiler from reading sums before the wait that stands above this.
template <int COUNT>
INLINE void settle(float (&sum)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sum[i])::"memory");
}

#define FOUR(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3"
#define EIGHT(t) FOUR(t) ", %" #t "4, %" #t "5, %" #t "6, %" #t "7"
#define TEN(t) EIGHT(t) ", %" #t "8, %" #t "9, "
#define SIXTY TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
#define SUMS4(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define SUMS16(i) SUMS4(i), SUMS4(i + 4), SUMS4(i + 8), SUMS4(i + 12)
#define SUMS64(i) SUMS16(i), SUMS16(i + 16), SUMS16(i + 32), SUMS16(i + 48)
#define PRODUCT(columns, type, sums, factors, adding, ways, ...)                                \
  asm volatile("{.reg .pred p; setp.ne.u32 p, " adding ", 0; wgmma.mma_async.sync.aligned.m64n" \
               columns "k16.f32." type "." type " {" sums "}, " factors ", p, 1, 1, " ways ";}" \
               : __VA_ARGS__                                                                    \
               : "l"(left.sixteen(k)), "l"(right.sixteen(k)), "r"(unsigned(add)),               \
                 "n"(int(LEFT)), "n"(int(RIGHT)))
#define NARROW(type) PRODUCT("128", type, SIXTY FOUR(6), "%64, %65", "%66", "%67, %68", SUMS64(0))
#define WIDE(type)                                                                  \
  PRODUCT("256", type, SIXTY TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) EIGHT(12), \
          "%128, %129", "%130", "%131, %132", SUMS64(0), SUMS64(64))

// Starts a warpgroup's product of 64 rows and 2 * COUNT columns, over the 16 terms from 16 * k on.
// Lane `l` of warp `w` has in sum[4 * j + 2 * h + e] the row 16 * w + 8 * h + l / 4, and the column
// 8 * j + 2 * (l % 4) + e.
template <bool BFLOAT, int COUNT, bool LEFT, bool RIGHT>
INLINE void multiply(float (&sum)[COUNT], Factor<LEFT> left, Factor<RIGHT> right, int k, bool add) {
  if constexpr (COUNT == 64 && BFLOAT) {
    NARROW("bf16");
  } else if constexpr (COUNT == 64) {
    NARROW("f16");
  } else if constexpr (BFLOAT) {
    WIDE("bf16");
  } else {
    WIDE("f16");
  }
}

#define FROM_REGISTERS(columns, type, sums, factors, adding, ...)                               \
  asm volatile("{.reg .pred p; setp.ne.u32 p, " adding ", 0; wgmma.mma_async.sync.aligned.m64n" \
               columns "k16.f32." type "." type " {" sums "}, " factors ", p, 1, 1, 0;}"        \
               : __VA_ARGS__                                                                    \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right.sixteen(k)), \
                 "r"(unsigned(add)))
#define FROM_REGISTERS_64(type)                                                                  \
  FROM_REGISTERS("64", type, TEN() TEN(1) TEN(2) "%30, %31", "{%32, %33, %34, %35}, %36", "%37", \
                 SUMS16(0), SUMS16(16))
#define FROM_REGISTERS_128(type) \
  FROM_REGISTERS("128", type, SIXTY FOUR(6), "{%64, %65, %66, %67}, %68", "%69", SUMS64(0))

// The same with the left factor in registers, which must not change until the product has finished.
template <bool BFLOAT, int COUNT>
INLINE void multiply(float (&sum)[COUNT], const unsigned (&left)[4], Factor<false> right, int k,
                     bool add) {
  if constexpr (COUNT == 32 && BFLOAT) {
    FROM_REGISTERS_64("bf16");
  } else if constexpr (COUNT == 32) {
    FROM_REGISTERS_64("f16");
  } else if constexpr (BFLOAT) {
    FROM_REGISTERS_128("bf16");
  } else {
    FROM_REGISTERS_128("f16");
  }
}

// Loads a warp's 16 rows and 16 terms of a left factor. Lane `l` names the row `l % 16`, from the
// term `l / 16 * 8` on.
INLINE void load_fragments(unsigned (&x)[4], unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(row)
               : "memory");
}

// Stores the lowest 2 or 4 bytes of `bits`.
template <int BYTES>
INLINE void store_shared(unsigned target, unsigned bits) {
  asm volatile("st.shared.b%2 [%0], %1;" ::"r"(target), "r"(bits), "n"(8 * BYTES) : "memory");
}

// Stores four 8 x 8 fragments, as they are or transposed. Each lane names one row.
template <bool TRANSPOSED>
INLINE void store_fragments(unsigned row, const unsigned (&x)[4]) {
#define STORE(way)                                                                      \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" way ".shared.b16 [%0], {%1, %2, %3, %4};" \
               ::"r"(row), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])                   \
               : "memory")
  if (TRANSPOSED) {
    STORE(".trans");
  } else {
    STORE("");
  }
#undef STORE
}
