// See product.h.
#include "common.h"
#include "product.h"

#define UNROLLED PRAGMA(GCC unroll 8)

#if defined __AVX512F__ || defined __aarch64__  // which have 32 registers
enum { TILE_ROWS = 8 };
#else
enum { TILE_ROWS = 4 };
#endif
enum { BLOCK_ROWS = 128, BLOCK_WORDS = 128 };
enum { SQUARE = 16 };  // of Words: a cache line each way

typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// An odd number of cache lines, so that the rows do not compete for the same places in the cache.
static Size stride_for(Size words) { return rounded_up(words, SQUARE) | SQUARE; }
static Size words_for(Size elements) { return rounded_up(elements, PER_WORD) / PER_WORD; }

static Packed new_words(Thread *thread, Size rows, Size columns) {
    Size stride = stride_for(columns);
    return (Packed){take(thread, rounded_up(rows, SQUARE) * stride * sizeof(Word)), stride};
}

Floats new_floats(Thread *thread, Size rows, Size columns) {
    Packed words = new_words(thread, rows, columns);
    return (Floats){(float *)words.at, words.stride};
}

Matrix new_matrix(Thread *thread, Size rows, Size columns) {
    Packed words = new_words(thread, rows, words_for(columns));
    return (Matrix){(Element *)words.at, words.stride * PER_WORD};
}

Packed new_packed(Thread *thread, Size depth, Size columns) {
    return new_words(thread, words_for(depth), columns);
}

Matrix matrix_of(Thread *thread, const float *values, Size rows, Size columns) {
    Matrix matrix = new_matrix(thread, rows, columns);
    EACH(i, rows) narrow(ROW(matrix, i), values + i * columns, columns);
    return matrix;
}

void copy_out(float *to, Floats from, Size rows, Size columns) {
    EACH(i, rows) memcpy(to + i * columns, ROW(from, i), columns * sizeof(float));
}

void hand_over_matrix(Thread *thread, float *all, Floats sums, Size rows, Size columns) {
    copy_out(all + thread->part * rows * columns, sums, rows, columns);
    memset(sums.at, 0, rows * sums.stride * sizeof(float));
}

Packed packed(Packed space, Matrix b, Size depth, Size columns) {
#ifdef BFLOAT16
    for (Size k = 0; k < depth; k += 2) {
        const Element *low = ROW(b, k), *high = ROW(b, k + 1);
        Word *to = ROW(space, k / 2), mask = k + 1 < depth ? ~0u : 0xffff;
        VECTORISED EACH(j, columns) to[j] = (low[j] | (Word)high[j] << 16) & mask;
    }
    return space;
#else
    return (Packed){(Word *)b.at, b.stride};
#endif
}

INLINE void riffle(Word *restrict to, const Word *restrict from) {
    enum { HALF = SQUARE * SQUARE / 2 };
    EACH(i, HALF) to[2 * i] = from[i], to[2 * i + 1] = from[HALF + i];
}

Packed packed_transpose(Packed space, Matrix b, Size columns, Size depth) {
    Word square[SQUARE * SQUARE], other[SQUARE * SQUARE];
    for (Size j = 0; j < columns; j += SQUARE)
        for (Size k = 0; k < words_for(depth); k += SQUARE) {
            EACH(i, SQUARE) memcpy(square + i * SQUARE, (Word *)ROW(b, j + i) + k, 4 * SQUARE);
            // A riffle rotates the bits of each index by one, so four swap its row and column.
            EACH(twice, 2) riffle(other, square), riffle(square, other);
            EACH(i, SQUARE) memcpy(ROW(space, k + i) + j, square + i * SQUARE, 4 * SQUARE);
        }
    return space;
}

INLINE Vector multiply_add(Vector sum, Words a, Words b) {
#if defined NATIVE_BFLOAT16
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif defined BFLOAT16
    sum += (Vector)(a << 16) * (Vector)(b << 16);
    return sum + (Vector)(a & 0xffff0000) * (Vector)(b & 0xffff0000);
#else
    return sum + (Vector)a * (Vector)b;
#endif
}

static _Thread_local Spans expected;
enum { FETCHED = 32 };  // bytes, for each step of a tile

void expect(Spans next) { expected = next; }

INLINE const char *next_to_fetch(Spans *left, Size bytes, const void *otherwise) {
    for (Span *span = left->spans; span < left->spans + MOST_SPANS; span++)
        if (span->start && span->bytes > 0) {
            span->start = (const char *)span->start + bytes, span->bytes -= bytes;
            return (const char *)span->start - bytes;
        }
    return otherwise;
}

// Its sums stay in registers.
INLINE void tile(int vectors, Floats c, Effect effect, Left a, Packed b, Size words,
                 const char *fetch) {
    Vector sums[TILE_ROWS][3];
    UNROLLED EACH(i, TILE_ROWS) UNROLLED EACH(j, vectors) sums[i][j] = (Vector){0};
    do {
        UNROLLED EACH(i, TILE_ROWS) UNROLLED EACH(j, vectors)
            sums[i][j] = multiply_add(sums[i][j], (Words){0} + a.at[i * a.row], ((Words *)b.at)[j]);
        __builtin_prefetch(fetch, 0, 2);
        a.at += a.step, b.at += b.stride, fetch += FETCHED;
    } while (--words);
    UNROLLED EACH(i, TILE_ROWS) UNROLLED EACH(j, vectors) {
        Vector *out = (Vector *)ROW(c, i) + j;
        if (effect == ADD) *out += sums[i][j];
        else *out = sums[i][j];
    }
}

static void block_product(Floats c, Effect effect, Left a, Packed b, Size rows, Size words,
                          Size columns) {
    Spans spans = expected;
    for (Size j = 0, vectors; j < columns; j += vectors * LANES) {
        Size left = rounded_up(columns - j, LANES) / LANES;
        vectors = left == 4 ? 2 : smaller(left, 3);
        for (Size i = 0; i < rows; i += TILE_ROWS) {
            Floats corner = {ROW(c, i) + j, c.stride};
            Left some = {a.at + i * a.row, a.row, a.step};
            Packed strip = {b.at + j, b.stride};
            const char *fetch = next_to_fetch(&spans, words * FETCHED, a.at);
            if (vectors == 3) tile(3, corner, effect, some, strip, words, fetch);
            else if (vectors == 2) tile(2, corner, effect, some, strip, words, fetch);
            else tile(1, corner, effect, some, strip, words, fetch);
        }
    }
    expected = spans;
}

// A block of A stays in the second cache, and a strip of B in the first.
void product(Floats c, Effect effect, Left a, Packed b, Size rows, Size depth, Size columns) {
    Size words = words_for(depth);
    for (Size i = 0; i < rows; i += BLOCK_ROWS)
        for (Size k = 0; k < words; k += BLOCK_WORDS) {
            Left block = {a.at + i * a.row + k * a.step, a.row, a.step};
            block_product((Floats){ROW(c, i), c.stride}, k ? ADD : effect, block,
                          (Packed){ROW(b, k), b.stride}, smaller(BLOCK_ROWS, rows - i),
                          smaller(BLOCK_WORDS, words - k), columns);
        }
}
