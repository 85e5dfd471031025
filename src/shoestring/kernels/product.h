// Products of matrices that are small enough to stay in the cache.
//
// They work on Words: one float, or two bfloat16s that are neighbours along the sum. Every matrix
// is scratch memory with a margin, so that a product may run over its edges to a whole tile.

typedef uint32_t Word __attribute__((may_alias));
enum { PER_WORD = sizeof(Word) / sizeof(Element) };

typedef struct { float *at; Size stride; } Floats;
typedef struct { Element *at; Size stride; } Matrix;
typedef struct { Word *at; Size stride; } Packed;  // [depth / PER_WORD, columns]
typedef struct { const Word *at; Size row, step; } Left;  // [rows, depth / PER_WORD], by strides
#define ROW(matrix, i) ((matrix).at + (i) * (matrix).stride)

Floats new_floats(Thread *thread, Size rows, Size columns);
Matrix new_matrix(Thread *thread, Size rows, Size columns);
Packed new_packed(Thread *thread, Size depth, Size columns);
Matrix matrix_of(Thread *thread, const float *values, Size rows, Size columns);
void copy_out(float *to, Floats from, Size rows, Size columns);
void hand_over_matrix(Thread *thread, float *all, Floats sums, Size rows, Size columns);

// These give the right operand of a product, written into `space` if need be.
Packed packed(Packed space, Matrix b, Size depth, Size columns);
Packed packed_transpose(Packed space, Matrix b, Size columns, Size depth);

// And these the left one.
INLINE Left as_is(Matrix a) { return (Left){(Word *)a.at, a.stride / PER_WORD, 1}; }
INLINE Left transposed(Packed a) { return (Left){a.at, 1, a.stride}; }

// C = A·B, or C += A·B.
typedef enum { SET, ADD } Effect;
void product(Floats c, Effect effect, Left a, Packed b, Size rows, Size depth, Size columns);

// Memory is slower than the products, so the next ones fetch these spans as they go, in order.
typedef struct { const void *start; Size bytes; } Span;
enum { MOST_SPANS = 4 };
typedef struct { Span spans[MOST_SPANS]; } Spans;
void expect(Spans next);
#define EXPECT(...) expect((Spans){{__VA_ARGS__}})
