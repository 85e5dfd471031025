// The norm, the gate and the softmax: for one token, and as kernels between torch's products.
#include "common.h"
#include "elementwise.h"

// Each activation is x·F(x), for a distribution function F.
typedef struct { float value, slope; } Curve;

INLINE Curve logistic(float x) {
    float e = exponential(-fabsf(x)), larger = 1 / (1 + e), lesser = e * larger;
    return (Curve){x < 0 ? lesser : larger, lesser * larger};
}

INLINE Curve distribution(Activation kind, float x) {
    if (kind == SILU) return logistic(x);
    if (kind == GELU_TANH) {
        const float a = 1.5957691f, b = a * 0.044715f;
        Curve inner = logistic(x * (a + b * x * x));
        return (Curve){inner.value, inner.slope * (a + 3 * b * x * x)};
    }
    // The normal one, to 1e-7: Abramowitz and Stegun, 26.2.17.
    float density = 0.39894228f * exponential(-0.5f * x * x), t = 1 / (1 + 0.2316419f * fabsf(x));
    float high = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
    float tail = density * t * (0.31938153f + t * (-0.356563782f + t * high));
    return (Curve){x < 0 ? tail : 1 - tail, density};
}

INLINE void gated(Activation kind, const Element *x, float *y, Size width) {
    VECTORISED EACH(i, width) {
        float gate = widened(x[i]);
        y[i] = gate * distribution(kind, gate).value * widened(x[width + i]);
    }
}

INLINE void gated_back(Activation kind, const Element *x, const float *dy, float *y, float *dx,
                       Size width) {
    VECTORISED EACH(i, width) {
        float gate = widened(x[i]), passed = widened(x[width + i]);
        Curve curve = distribution(kind, gate);
        y[i] = gate * curve.value * passed;
        dx[i] = dy[i] * passed * (curve.value + gate * curve.slope);
        dx[width + i] = dy[i] * gate * curve.value;
    }
}

// A loop is vectorised only if its kind is a constant.
#define BY_KIND(function, ...)                                                                     \
    (kind == SILU   ? function(SILU, __VA_ARGS__)                                                  \
     : kind == GELU ? function(GELU, __VA_ARGS__)                                                  \
                    : function(GELU_TANH, __VA_ARGS__))

void gate_token(Activation kind, const Element *x, float *y, Size width) {
    BY_KIND(gated, x, y, width);
}

void gate_token_back(Activation kind, const Element *x, const float *dy, float *y, float *dx,
                     Size width) {
    BY_KIND(gated_back, x, dy, y, dx, width);
}

float softmax_token(float *logits, const float *bias, Size target, Size width) {
    float most = -INFINITY, total = 0;
    PRAGMA(omp simd reduction(max : most)) EACH(i, width) {
        float logit = logits[i] += bias[i];
        most = logit > most ? logit : most;
    }
    float gap = most - logits[target];
    EACH(i, width) total += logits[i] = exponential(logits[i] - most);
    float scale = 1 / total;
    VECTORISED EACH(i, width) logits[i] *= scale;
    logits[target] -= 1;
    return logf(total) + gap;
}

typedef struct {
    Size tokens, width;
    Norm norm;
    const float *x;
    float *y;  // or in the backward pass its gradient
    float *dx, *dweights;  // the last has a row for each part
} NormJob;

void norm(Thread *thread, const NormJob *job) {
    Size width = job->width;
    EACH_PART OWN(token, job->tokens)
        normalise(job->norm, job->x + token * width, job->y + token * width, width);
}

void norm_back(Thread *thread, const NormJob *job) {
    Size width = job->width, bytes = width * sizeof(float);
    float *y = take(thread, bytes), *dweight = take(thread, bytes);
    EACH_PART {
        OWN(token, job->tokens) {
            Size at = token * width;
            Moments moments = normalise(job->norm, job->x + at, y, width);
            normalise_back(job->norm, moments, job->x + at, job->y + at, job->dx + at, dweight, width);
        }
        hand_over(thread, job->dweights, dweight, width);
    }
}

typedef struct {
    Size tokens, width, activation;
    const Element *x;
    Element *y;  // or in the backward pass its gradient
    Element *dx;
} GateJob;

void gate(Thread *thread, const GateJob *job) {
    Size width = job->width;
    float *y = take(thread, width * sizeof(float));
    EACH_PART OWN(token, job->tokens) {
        gate_token(job->activation, job->x + 2 * token * width, y, width);
        narrow(job->y + token * width, y, width);
    }
}

void gate_back(Thread *thread, const GateJob *job) {
    Size width = job->width, bytes = width * sizeof(float);
    float *y = take(thread, bytes), *dy = take(thread, bytes), *dx = take(thread, 2 * bytes);
    EACH_PART OWN(token, job->tokens) {
        widen(dy, job->y + token * width, width);
        gate_token_back(job->activation, job->x + 2 * token * width, dy, y, dx, width);
        narrow(job->dx + 2 * token * width, dx, 2 * width);
    }
}

typedef struct {
    Size tokens, ids;
    Element *logits;  // which become the errors
    const float *bias;
    const Size *targets;
    float *losses;
} SoftmaxJob;

void softmax_errors(Thread *thread, const SoftmaxJob *job) {
    Size ids = job->ids;
    float *logits = take(thread, ids * sizeof(float));
    EACH_PART OWN(token, job->tokens) {
        widen(logits, job->logits + token * ids, ids);
        job->losses[token] = softmax_token(logits, job->bias, job->targets[token], ids);
        narrow(job->logits + token * ids, logits, ids);
    }
}
