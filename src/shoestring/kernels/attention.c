// Attention, with the norms and rotation of its queries and keys, for one head of a row at a time.
// A block of queries stands side by side, so that a softmax needs no sums within a vector. The
// backward pass works the weights out again, so none are stored.
#include "common.h"
#include "elementwise.h"
#include "product.h"

enum { BLOCK = 32 };

typedef struct {  // the queries, keys or values: some channels of [rows, length, stride]
    Element *data, *gradient;
    Size length, stride, first_channel;
    Norm norm;  // without a weight if there is none
    float *dnorms;  // for each part
    Size pairs;  // of channels that turn
} Part;

typedef struct {
    Size rows, heads, width, causal;
    Part queries, keys, values;
    Part mixed;  // the result, or in the backward pass its gradient
    const float *cos, *sin;  // [length, pairs]
    const float *bias;  // if any: [rows, heads, keys, queries]
    float *dbiases;  // if wanted, for each part
    Size bias_row, bias_head, bias_size;  // strides, and its elements
} Job;

typedef struct {  // a part, for the head in hand
    const Part *part;
    Size offset;
    Matrix ready;  // normalised and turned
    Packed space, transpose_space;
    Floats raw, gradient;
    Moments *moments;
    float *spare, *dnorm;
} Held;

static Held new_held(Thread *thread, const Part *part, Size width) {
    Size length = rounded_up(part->length, BLOCK), bytes = width * sizeof(float);
    return (Held){
        .part = part,
        .ready = new_matrix(thread, length, width),
        .space = new_packed(thread, length, width),
        .transpose_space = new_packed(thread, width, BLOCK),
        .raw = new_floats(thread, length, width),
        .gradient = new_floats(thread, length, width),
        .moments = take(thread, length * sizeof(Moments)),
        .spare = take(thread, bytes),
        .dnorm = take(thread, bytes),
    };
}

INLINE Size offset_of(const Job *job, const Part *part, Size task) {
    Size row = task / job->heads, head = task % job->heads;
    return row * part->length * part->stride + part->first_channel + head * job->width;
}

// A head's share of the part's row, with all its channels. Over the heads, these cover the row.
static Span share_of(const Job *job, const Part *part, const Element *array, Size task) {
    Size elements = part->length * part->stride / job->heads;
    return (Span){array + task * elements, elements * sizeof(Element)};
}

INLINE void turn(const Job *job, Size pairs, Size position, float sign, float *x) {
    VECTORISED EACH(i, pairs) {
        float cos = job->cos[position * pairs + i], sin = sign * job->sin[position * pairs + i];
        float first = x[i], second = x[pairs + i];
        x[i] = first * cos - second * sin;
        x[pairs + i] = second * cos + first * sin;
    }
}

static void hold(const Job *job, Held *held, Size task) {
    Part part = *held->part;
    Size width = job->width;
    held->offset = offset_of(job, &part, task);
    EACH(position, part.length) {
        const Element *x = part.data + held->offset + position * part.stride;
        if (part.norm.weight || part.pairs) widen(ROW(held->raw, position), x, width);
        else memcpy(ROW(held->ready, position), x, width * sizeof(Element));
    }
    if (part.norm.weight || part.pairs) EACH(position, part.length) {
        float *x = ROW(held->raw, position), *y = part.norm.weight ? held->spare : x;
        if (part.norm.weight) held->moments[position] = normalise(part.norm, x, y, width);
        turn(job, part.pairs, position, 1, y);
        narrow(ROW(held->ready, position), y, width);
    }
}

// Writes its gradient, and clears it for the next head.
static void hand_back(const Job *job, const Held *held) {
    Part part = *held->part;
    Size width = job->width;
    EACH(position, part.length) {
        float *dx = ROW(held->gradient, position), *x = ROW(held->raw, position);
        turn(job, part.pairs, position, -1, dx);
        if (part.norm.weight)
            normalise_back(part.norm, held->moments[position], x, dx, dx, held->dnorm, width);
        narrow(part.gradient + held->offset + position * part.stride, dx, width);
    }
    memset(held->gradient.at, 0, part.length * held->gradient.stride * sizeof(float));
}

typedef struct {  // of queries, with the keys in their view
    Size task, first, queries, keys;
    Floats weights;  // [keys, BLOCK], like the next
    Matrix narrow_weights;
} Block;

static Block new_block(Thread *thread, Size keys) {
    return (Block){.weights = new_floats(thread, keys, BLOCK),
                   .narrow_weights = new_matrix(thread, keys, BLOCK)};
}

INLINE Matrix rows_of(Block block, const Held *held) {
    return (Matrix){ROW(held->ready, block.first), held->ready.stride};
}

// out[key][query] = ⟨keys[key], queries[query]⟩
static void compare(Block block, Floats out, const Held *keys, const Held *queries, Size width) {
    Matrix rows = rows_of(block, queries);
    Packed right = packed_transpose(queries->transpose_space, rows, BLOCK, width);
    product(out, SET, as_is(keys->ready), right, block.keys, width, BLOCK);
}

INLINE Size bias_offset(const Job *job, Block block, Size key) {
    Size head = block.task / job->heads * job->bias_row + block.task % job->heads * job->bias_head;
    return head + key * job->queries.length + block.first;
}

// Moves the block to the queries from `first`, and fills its weights.
static Block weigh(const Job *job, Block block, Size first, const Held *queries, const Held *keys) {
    block.first = first, block.queries = smaller(BLOCK, job->queries.length - first);
    block.keys = job->causal ? first + block.queries : job->keys.length;
    compare(block, block.weights, keys, queries, job->width);
    float most[BLOCK], total[BLOCK] = {0}, scale = 1 / sqrtf(job->width);
    EACH(query, BLOCK) most[query] = -INFINITY;
    EACH(key, block.keys) {
        float *scores = ROW(block.weights, key);
        if (job->bias) {
            const float *bias = job->bias + bias_offset(job, block, key);
            VECTORISED EACH(query, block.queries) scores[query] += bias[query] * (1 / scale);
        }
        int earlier = job->causal ? key - first : 0;  // the queries that come before this key
        VECTORISED for (int query = 0; query < BLOCK; query++) {
            float score = scores[query] = query < earlier ? -INFINITY : scores[query];
            most[query] = score > most[query] ? score : most[query];
        }
    }
    EACH(key, block.keys) {
        float *weights = ROW(block.weights, key);
        VECTORISED EACH(query, BLOCK)
            weights[query] = exponential(scale * (weights[query] - most[query]));
        VECTORISED EACH(query, BLOCK) total[query] += weights[query];
    }
    EACH(query, BLOCK) total[query] = 1 / total[query];
    EACH(key, block.keys) {
        VECTORISED EACH(query, BLOCK) ROW(block.weights, key)[query] *= total[query];
        narrow(ROW(block.narrow_weights, key), ROW(block.weights, key), BLOCK);
    }
    return block;
}

void attend(Thread *thread, const Job *job) {
    Size width = job->width, length = job->keys.length;
    Held queries = new_held(thread, &job->queries, width);
    Held keys = new_held(thread, &job->keys, width), values = new_held(thread, &job->values, width);
    Block block = new_block(thread, length);
    Packed space = new_packed(thread, length, BLOCK);
    Floats mixed = new_floats(thread, BLOCK, width);
    EACH_PART OWN(task, job->rows * job->heads) {
        hold(job, &queries, task), hold(job, &keys, task), hold(job, &values, task);
        EXPECT(share_of(job, &job->keys, job->keys.data, task + job->heads));
        Packed packed_values = packed(values.space, values.ready, length, width);
        Element *out = job->mixed.data + offset_of(job, &job->mixed, block.task = task);
        for (Size first = 0; first < job->queries.length; first += BLOCK) {
            block = weigh(job, block, first, &queries, &keys);
            Left weights = transposed(packed(space, block.narrow_weights, block.keys, BLOCK));
            product(mixed, SET, weights, packed_values, block.queries, block.keys, width);
            EACH(query, block.queries)
                narrow(out + (first + query) * job->mixed.stride, ROW(mixed, query), width);
        }
    }
}

// From the gradient of the weights to that of the products of queries and keys.
static void weigh_back(const Job *job, Block block, Floats dweights, Matrix dscores, float *dbias) {
    float mean[BLOCK] = {0}, scale = 1 / sqrtf(job->width);
    EACH(key, block.keys) VECTORISED EACH(query, BLOCK)
        mean[query] += ROW(block.weights, key)[query] * ROW(dweights, key)[query];
    EACH(key, block.keys) {
        float *error = ROW(dweights, key), *weight = ROW(block.weights, key);
        VECTORISED EACH(query, BLOCK)
            error[query] = scale * weight[query] * (error[query] - mean[query]);
        narrow(ROW(dscores, key), error, BLOCK);
        if (!dbias) continue;
        float *own = dbias + bias_offset(job, block, key);
        VECTORISED EACH(query, block.queries) own[query] += error[query] * (1 / scale);
    }
}

// The gradient of `keys` += weights·(the block's rows of `queries`)
static void add_to_gradient(const Held *keys, Matrix weights, Block block, const Held *queries,
                            Size width) {
    Packed rows = packed(queries->space, rows_of(block, queries), block.queries, width);
    product(keys->gradient, ADD, as_is(weights), rows, block.keys, block.queries, width);
}

void attend_back(Thread *thread, const Job *job) {
    Size width = job->width, length = job->keys.length;
    const Part *parts[] = {&job->queries, &job->keys, &job->values, &job->mixed};
    Held held[4], *queries = held, *keys = held + 1, *values = held + 2, *dmixed = held + 3;
    EACH(i, 4) held[i] = new_held(thread, parts[i], width);
    Block block = new_block(thread, length);
    Floats dweights = new_floats(thread, length, BLOCK);
    Matrix dscores = new_matrix(thread, length, BLOCK);
    Packed space = new_packed(thread, length, BLOCK);
    EACH_PART {
        float *dbias = job->dbiases ? job->dbiases + thread->part * job->bias_size : NULL;
        OWN(task, job->rows * job->heads) {
            EACH(i, 4) hold(job, held + i, block.task = task);
            EXPECT(share_of(job, &job->keys, job->keys.data, task + job->heads),
                   share_of(job, &job->mixed, job->mixed.data, task + job->heads),
                   share_of(job, &job->keys, job->keys.gradient, task + job->heads));
            Packed packed_keys = packed(keys->space, keys->ready, length, width);
            for (Size first = 0; first < job->queries.length; first += BLOCK) {
                block = weigh(job, block, first, queries, keys);
                compare(block, dweights, values, dmixed, width);
                weigh_back(job, block, dweights, dscores, dbias);
                add_to_gradient(values, block.narrow_weights, block, dmixed, width);
                add_to_gradient(keys, dscores, block, queries, width);
                Floats dqueries = {ROW(queries->gradient, first), queries->gradient.stride};
                product(dqueries, SET, transposed(packed(space, dscores, block.keys, BLOCK)),
                        packed_keys, block.queries, block.keys, width);
            }
            EACH(i, 3) hand_back(job, held + i);
        }
        EACH(i, 2) hand_over(thread, parts[i]->dnorms, held[i].dnorm, width);
    }
}
