// What training needs of the weights in models/pointer.py, for one row at a time.
#include "common.h"
#include "product.h"

typedef struct {
    Size rows, length, width;
    double offset, limit;  // a weight is e^(⟨query, key⟩ − offset), its power cut to ±limit
    const float *queries, *keys;
    const Size *ids, *targets;
    float *copied, *totals;  // for each query, or in the backward pass their gradients
    float *dqueries, *dkeys;
} Job;

void point(Thread *thread, const Job *job) {
    Size length = job->length, width = job->width;
    Matrix queries = new_matrix(thread, length, width), keys = new_matrix(thread, length, width);
    Matrix errors = new_matrix(thread, length, length);
    Packed transpose_space = new_packed(thread, width, length);
    Packed space = new_packed(thread, length, width);
    Packed error_space = new_packed(thread, length, length);
    Floats scores = new_floats(thread, length, length);
    Floats gradient = new_floats(thread, length, width);
    float offset = job->offset, limit = job->limit;
    EACH_PART OWN(row, job->rows) {
        Size first = row * length;
        const Size *ids = job->ids + first;
        EACH(i, length) narrow(ROW(queries, i), job->queries + (first + i) * width, width);
        EACH(i, length) narrow(ROW(keys, i), job->keys + (first + i) * width, width);
        product(scores, SET, as_is(queries), packed_transpose(transpose_space, keys, length, width),
                length, width, length);
        EACH(i, length) {
            float *score = ROW(scores, i), copied = 0, total = 0;
            if (job->dqueries) copied = job->copied[first + i], total = job->totals[first + i];
            Size target = job->targets[first + i], whole = rounded_up(i + 1, LANES);
            VECTORISED for (int j = 0; j < whole; j++) {
                float power = score[j] - offset;
                float cut = power < -limit ? -limit : power > limit ? limit : power;
                int is_zero = (j > (int)i) | (job->dqueries && power != cut);
                score[j] = is_zero ? 0 : exponential(cut);
            }
            if (job->dqueries) {
                VECTORISED EACH(j, i + 1) score[j] *= ids[j] == target ? total + copied : total;
                narrow(ROW(errors, i), score, smaller(whole, length));
            } else {
                EACH(j, whole) total += score[j];
                EACH(j, i + 1) copied += (ids[j] == target) * score[j];
                job->copied[first + i] = copied, job->totals[first + i] = total;
            }
        }
        if (!job->dqueries) continue;
        Packed packed_keys = packed(space, keys, length, width);
        product(gradient, SET, as_is(errors), packed_keys, length, length, width);
        copy_out(job->dqueries + first * width, gradient, length, width);
        product(gradient, SET, transposed(packed(error_space, errors, length, length)),
                packed(space, queries, length, width), length, length, width);
        copy_out(job->dkeys + first * width, gradient, length, width);
    }
}
