/* Calls a cuBLAS function in a loop, so that no time of Python's lies between the calls.
 *
 * Every argument of these functions is an integer or a pointer. On x86-64 and AArch64 Linux each
 * such argument takes one 64-bit register or stack slot, and a callee ignores those beyond its own.
 */
#include <stdint.h>

#define EIGHT(a, n) a[n], a[n + 1], a[n + 2], a[n + 3], a[n + 4], a[n + 5], a[n + 6], a[n + 7]
#define WORDS int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t

typedef int (*function)(WORDS, WORDS, WORDS);

/* Returns the first status that is not 0. */
int repeat(function call, const int64_t arguments[24], int64_t count) {
    int status = 0;
    while (count-- > 0 && status == 0)
        status = call(EIGHT(arguments, 0), EIGHT(arguments, 8), EIGHT(arguments, 16));
    return status;
}
