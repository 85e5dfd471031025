// Dropout whose mask is a hash of each element's place, so that the backward pass can make it again.
#include "common.h"

typedef struct {
    Size count, key;
    double rate;
    const float *x, *residual;  // the second if there is one
    float *y;
} Job;

// Wellons's lowbias32.
INLINE uint32_t hashed(uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352d;
    x = (x ^ x >> 15) * 0x846ca68b;
    return x ^ x >> 16;
}

// y = residual + x·mask / (1 − rate)
void dropout(Thread *thread, const Job *job) {
    uint32_t lowest_kept = job->rate * 0x1p32, key = job->key;
    float scale = 1 / (1 - job->rate);
    const float *x = job->x, *residual = job->residual;
    float *y = job->y;
    Size first = SHARE_START(job->count), end = SHARE_END(job->count);
    VECTORISED for (Size i = first; i < end; i++)
        y[i] = x[i] * (hashed((uint32_t)i + key) < lowest_kept ? 0 : scale);
    if (residual) VECTORISED for (Size i = first; i < end; i++) y[i] += residual[i];
}
