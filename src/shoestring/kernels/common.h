// What every kernel uses. The loops are plain ones, written so that the compiler vectorises them.
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef int64_t Size;

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) for (Size i = 0; i < (count); i++)
#define PRAGMA(words) _Pragma(#words)
#define VECTORISED PRAGMA(omp simd)

INLINE Size smaller(Size a, Size b) { return a < b ? a : b; }
INLINE Size rounded_up(Size n, Size step) { return (n + step - 1) / step * step; }

// The work is cut into fixed parts, and a free thread takes the next, so a slow one costs only its
// own share. Each part has its own sums, which repeat bit for bit whoever works them out.
typedef struct { Size part, parts; } Thread;
int take_next_part(Thread *thread);
#define EACH_PART for (int has_part = 1; has_part; has_part = take_next_part(thread))

// Loops over the present part's share of some items: one at a time, or in chunks.
#define SHARE_START(total) ((total) * thread->part / thread->parts)
#define SHARE_END(total) ((total) * (thread->part + 1) / thread->parts)
#define OWN(i, total) for (Size i = SHARE_START(total), end = SHARE_END(total); i < end; i++)
#define OWN_CHUNKS(first, count, total, most)                                                      \
    for (Size first = SHARE_START(total), count;                                                   \
         (count = smaller(most, SHARE_END(total) - first)) > 0; first += count)

void *take(Thread *thread, Size bytes);  // zeros, until the kernel ends

// Moves a finished part's sums to its row of `all`, and leaves zeros for the next part.
INLINE void hand_over(Thread *thread, float *all, float *sums, Size count) {
    if (all) memcpy(all + thread->part * count, sums, count * sizeof(float));
    memset(sums, 0, count * sizeof(float));
}

INLINE float float_of(uint32_t bits) { return (union { uint32_t b; float f; }){.b = bits}.f; }
INLINE uint32_t bits_of(float x) { return (union { float f; uint32_t b; }){.f = x}.b; }

// An Element is what matrix products read. Arithmetic is always in float.
#ifdef BFLOAT16
typedef uint16_t Element;
INLINE float widened(Element x) { return float_of((uint32_t)x << 16); }
INLINE Element narrowed(float x) {
    return x != x ? 0x7fc0 : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
}
#else
typedef float Element;
INLINE float widened(Element x) { return x; }
INLINE Element narrowed(float x) { return x; }
#endif

#if defined __AVX512F__
enum { LANES = 16 };
#elif defined __AVX2__
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE void widen(float *to, const Element *from, Size count) {
    VECTORISED EACH(i, count) to[i] = widened(from[i]);
}

INLINE void narrow(Element *to, const float *from, Size count) {
#ifdef NATIVE_BFLOAT16
    typedef Element Half __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    for (; count >= LANES; count -= LANES, to += LANES, from += LANES)
        __asm__("vcvtneps2bf16 %1, %0" : "=v"(*(Half *)to) : "v"(*(const Vector *)from));
#endif
    VECTORISED EACH(i, count) to[i] = narrowed(from[i]);
}

// For x < 88: eˣ = 2ⁿ·eʳ with |r| ≤ ½ ln 2. It is 0 below −60, since subnormal floats are slow.
INLINE float exponential(float x) {
    float n = rintf(x * (float)M_LOG2E), r = x - n * (float)M_LN2;
    float tail = 1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f)));
    float power = float_of(bits_of(n + (0x1.8p23f + 127)) << 23);  // the sum ends in n + 127
    return x < -60 ? 0 : (1 + r * (1 + r * (0.5f + r * tail))) * power;
}
