// The two ends of a residual branch, each a product with what stands beside it:
//
//     entering   y = Norm(x)·Wᵀ                        floats in, Elements out
//     leaving    y = residual + Dropout(Gate(x)·Wᵀ)    Elements in, floats out
//
// Tokens go through in chunks that stay in the cache. The backward pass works the norm or the gate
// out again, so neither result is stored.
#include "common.h"
#include "dropout.h"
#include "elementwise.h"
#include "product.h"

enum { CHUNK = 128 };

typedef struct {
    Size tokens, inputs, outputs, is_leaving;
    Norm norm;  // without a weight if there is none
    Size activation;
    Dropout dropout;
    const float *weight;  // [outputs, inputs]
    const void *x;
    void *y;  // or in the backward pass its gradient
    const float *residual;  // if any. In the backward pass, a gradient that x has already
    void *dx;
    float *dweights, *dnorms;  // for each part
} Job;

INLINE Size x_width(const Job *job) { return job->activation ? 2 * job->inputs : job->inputs; }

// A chunk of tokens, in an array that is laid out as x is, or as y is.
static Span chunk_of(const Job *job, const void *array, int is_like_x, Size first) {
    Size bytes = is_like_x == job->is_leaving ? sizeof(Element) : sizeof(float);
    bytes *= is_like_x ? x_width(job) : job->outputs;
    return (Span){array ? (const char *)array + first * bytes : NULL, CHUNK * bytes};
}

INLINE void add(float *to, const float *x, const float *if_any, Size at, Size width) {
    if (if_any) VECTORISED EACH(i, width) to[at + i] = x[i] + if_any[at + i];
    else memcpy(to + at, x, width * sizeof(float));
}

// Writes what the product reads of a token.
INLINE void read_input(const Job *job, Size token, Element *input, float *spare) {
    Size width = job->inputs, at = token * x_width(job);
    const float *x = (const float *)job->x + at;
    const Element *elements = (const Element *)job->x + at;
    if (job->activation) gate_token(job->activation, elements, spare, width), x = spare;
    else if (job->norm.weight) normalise(job->norm, x, spare, width), x = spare;
    if (job->is_leaving && !job->activation) memcpy(input, elements, width * sizeof(Element));
    else narrow(input, x, width);
}

// Writes that too, and the token's dx, from the input's gradient.
INLINE void read_input_back(const Job *job, Size token, Element *input, float *dinput, float *dnorm,
                            float *spare) {
    Size width = job->inputs, at = token * x_width(job);
    if (job->activation) {
        gate_token_back(job->activation, (const Element *)job->x + at, dinput, spare, spare + width,
                        width);
        narrow(input, spare, width), dinput = spare + width;
    } else if (job->norm.weight) {
        const float *x = (const float *)job->x + at;
        Moments moments = normalise(job->norm, x, spare, width);
        normalise_back(job->norm, moments, x, dinput, dinput, dnorm, width);
        narrow(input, spare, width);
    } else read_input(job, token, input, spare);
    if (job->is_leaving) narrow((Element *)job->dx + at, dinput, x_width(job));
    else add(job->dx, dinput, job->residual, at, width);
}

void branch_end(Thread *thread, const Job *job) {
    Size inputs = job->inputs, outputs = job->outputs;
    Matrix rows = matrix_of(thread, job->weight, outputs, inputs);
    Packed weight = packed_transpose(new_packed(thread, inputs, outputs), rows, outputs, inputs);
    Matrix x = new_matrix(thread, CHUNK, inputs);
    Floats y = new_floats(thread, CHUNK, outputs);
    float *spare = take(thread, inputs * sizeof(float));
    EACH_PART OWN_CHUNKS(first, count, job->tokens, CHUNK) {
        EACH(i, count) read_input(job, first + i, ROW(x, i), spare);
        EXPECT(chunk_of(job, job->y, 0, first), chunk_of(job, job->residual, 0, first),
               chunk_of(job, job->x, 1, first + CHUNK));
        product(y, SET, as_is(x), weight, count, inputs, outputs);
        EACH(i, count) {
            Size at = (first + i) * outputs;
            if (job->dropout.rate) drop(job->dropout, ROW(y, i), ROW(y, i), at, outputs);
            if (job->is_leaving) add(job->y, ROW(y, i), job->residual, at, outputs);
            else narrow((Element *)job->y + at, ROW(y, i), outputs);
        }
    }
}

void branch_end_back(Thread *thread, const Job *job) {
    Size inputs = job->inputs, outputs = job->outputs;
    Matrix rows = matrix_of(thread, job->weight, outputs, inputs);
    Packed weight = packed(new_packed(thread, outputs, inputs), rows, outputs, inputs);
    Matrix x = new_matrix(thread, CHUNK, inputs), dy = new_matrix(thread, CHUNK, outputs);
    Packed x_space = new_packed(thread, CHUNK, inputs);
    Packed dy_space = new_packed(thread, CHUNK, outputs);
    Floats dx = new_floats(thread, CHUNK, inputs), dweight = new_floats(thread, outputs, inputs);
    float *dnorm = take(thread, 4 * inputs * sizeof(float)), *spare = dnorm + inputs;
    float *kept = take(thread, outputs * sizeof(float));
    EACH_PART {
        OWN_CHUNKS(first, count, job->tokens, CHUNK) {
            EACH(i, count) {
                Size at = (first + i) * outputs;
                const float *outer = (float *)job->y + at;
                if (job->dropout.rate) drop(job->dropout, outer, kept, at, outputs), outer = kept;
                if (job->is_leaving) narrow(ROW(dy, i), outer, outputs);
                else memcpy(ROW(dy, i), (Element *)job->y + at, outputs * sizeof(Element));
            }
            EXPECT(chunk_of(job, job->x, 1, first), chunk_of(job, job->residual, 1, first),
                   chunk_of(job, job->dx, 1, first), chunk_of(job, job->y, 0, first + CHUNK));
            product(dx, SET, as_is(dy), weight, count, outputs, inputs);
            EACH(i, count) read_input_back(job, first + i, ROW(x, i), ROW(dx, i), dnorm, spare);
            product(dweight, ADD, transposed(packed(dy_space, dy, count, outputs)),
                    packed(x_space, x, count, inputs), outputs, count, inputs);
        }
        hand_over_matrix(thread, job->dweights, dweight, outputs, inputs);
        hand_over(thread, job->dnorms, dnorm, inputs);
    }
}
