// Dropout as a kernel of its own, for where it does not end a branch.
#include "common.h"
#include "dropout.h"

typedef struct {
    Size count;
    Dropout dropout;
    const float *x, *residual;  // the second if there is one
    float *y;
} Job;

// y = residual + Dropout(x)
void dropout(Thread *thread, const Job *job) {
    EACH_PART {
        Size first = SHARE_START(job->count), count = SHARE_END(job->count) - first;
        float *y = job->y + first;
        drop(job->dropout, job->x + first, y, first, count);
        if (job->residual) VECTORISED EACH(i, count) y[i] += job->residual[first + i];
    }
}
