// The head with its softmax. Only a chunk of the logits ever exists.
#include "common.h"
#include "elementwise.h"
#include "product.h"

typedef struct {
    Size tokens, width, ids;
    const float *hidden, *head, *bias;
    const Size *targets;
} Logits;  // hidden·headᵀ + bias

typedef struct {
    Logits of;
    const float *copied;  // if any: what is added to each target's probability
    float *losses, *dhidden;
    float *dheads, *dbiases;  // for each part; the last if it is wanted
} LossJob;

// Each target's loss, and the gradients of their sum.
void cross_entropy(Thread *thread, const LossJob *job) {
    enum { CHUNK = 128 };
    Size width = job->of.width, ids = job->of.ids;
    Matrix rows = matrix_of(thread, job->of.head, ids, width);
    Packed head = packed(new_packed(thread, ids, width), rows, ids, width);
    Packed head_transpose = packed_transpose(new_packed(thread, width, ids), rows, ids, width);
    Matrix hidden = new_matrix(thread, CHUNK, width), errors = new_matrix(thread, CHUNK, ids);
    Packed hidden_space = new_packed(thread, CHUNK, width);
    Packed error_space = new_packed(thread, CHUNK, ids);
    Floats logits = new_floats(thread, CHUNK, ids), dhidden = new_floats(thread, CHUNK, width);
    Floats dhead = new_floats(thread, ids, width);
    float *dbias = take(thread, ids * sizeof(float));
    EACH_PART {
        OWN_CHUNKS(first, count, job->of.tokens, CHUNK) {
            EACH(i, count) narrow(ROW(hidden, i), job->of.hidden + (first + i) * width, width);
            product(logits, SET, as_is(hidden), head_transpose, count, width, ids);
            EACH(i, count) {
                float *row = ROW(logits, i);
                float loss = softmax_token(row, job->of.bias, job->of.targets[first + i], ids);
                if (job->copied) {
                    float own = expf(-loss) + 1e-30f, either = own + job->copied[first + i];
                    VECTORISED EACH(id, ids) row[id] *= own / either;
                    loss = -logf(either);
                }
                job->losses[first + i] = loss;
                if (job->dbiases) VECTORISED EACH(id, ids) dbias[id] += row[id];
                narrow(ROW(errors, i), row, ids);
            }
            product(dhidden, SET, as_is(errors), head, count, ids, width);
            copy_out(job->dhidden + first * width, dhidden, count, width);
            product(dhead, ADD, transposed(packed(error_space, errors, count, ids)),
                    packed(hidden_space, hidden, count, width), ids, count, width);
        }
        hand_over_matrix(thread, job->dheads, dhead, ids, width);
        hand_over(thread, job->dbiases, dbias, ids);
    }
}

typedef struct {
    Logits of;
    float *wanted, *mosts, *totals;
} ScoreJob;

// Each token's logit for its target, its largest logit, and its sum of e^(logit − largest).
// Tokens stand side by side, so that there are no sums within a vector.
void softmax_sums(Thread *thread, const ScoreJob *job) {
    enum { CHUNK = 384, STRIP = 64 };  // tokens, and ids
    Size width = job->of.width, ids = job->of.ids;
    Matrix rows = new_matrix(thread, CHUNK, width), head = new_matrix(thread, STRIP, width);
    Packed space = new_packed(thread, width, CHUNK);
    Floats logits = new_floats(thread, STRIP, CHUNK);
    EACH_PART OWN_CHUNKS(first, count, job->of.tokens, CHUNK) {
        EACH(i, count) narrow(ROW(rows, i), job->of.hidden + (first + i) * width, width);
        Packed hidden = packed_transpose(space, rows, count, width);
        float *most = job->mosts + first, *total = job->totals + first, before[CHUNK];
        EACH(i, count) most[i] = -INFINITY, total[i] = 0;
        for (Size start = 0; start < ids; start += STRIP) {
            Size size = smaller(STRIP, ids - start);
            EACH(id, size) narrow(ROW(head, id), job->of.head + (start + id) * width, width);
            EXPECT({job->of.head + (start + size) * width, STRIP * width * sizeof(float)});
            product(logits, SET, as_is(head), hidden, size, width, count);
            memcpy(before, most, count * sizeof(float));
            EACH(id, size) VECTORISED EACH(i, count) {
                float logit = ROW(logits, id)[i] += job->of.bias[start + id];
                most[i] = logit > most[i] ? logit : most[i];
            }
            VECTORISED EACH(i, count) total[i] *= exponential(before[i] - most[i]);
            EACH(id, size) VECTORISED EACH(i, count)
                total[i] += exponential(ROW(logits, id)[i] - most[i]);
            EACH(i, count) {
                Size place = job->of.targets[first + i] - start;
                if (0 <= place && place < size) job->wanted[first + i] = ROW(logits, place)[i];
            }
        }
    }
}
