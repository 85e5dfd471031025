// Operations on one token at a time: the norm, the gate and the softmax of the loss.
#include "common.h"

void norm(int threads, Size rows, Size width, float eps, const float *x, const float *weight,
          float *y, float *scales) {
    SHARED_OUT EACH(row, rows)
        scales[row] = normalise(x + row * width, weight, eps, y + row * width, width);
}

// dweights has a row for each thread.
void norm_back(int threads, Size rows, Size width, const float *x, const float *weight,
               const float *scales, const float *dy, float *dx, float *dweights) {
#pragma omp parallel num_threads(threads)
    {
        float own[width];  // apart from the other threads' cache lines
        memset(own, 0, sizeof own);
#pragma omp for schedule(static)
        EACH(row, rows) {
            Size at = row * width;
            normalise_back(x + at, weight, scales[row], dy + at, dx + at, own, width);
        }
        memcpy(dweights + omp_get_thread_num() * width, own, sizeof own);
    }
}

// Each activation is x·F(x), for a distribution function F.
enum { SILU, GELU, GELU_TANH };
typedef struct { float value, slope; } Curve;

INLINE Curve logistic(float x) {
    float e = exponential(-fabsf(x)), larger = 1 / (1 + e), smaller = e * larger;
    return (Curve){x < 0 ? smaller : larger, smaller * larger};
}

INLINE Curve distribution(Size kind, float x) {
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

// A row of x holds the gate, and then what it lets through.
INLINE void gate_row(Size kind, Size width, const Element *x, Element *y) {
    VECTORISED EACH(i, width) {
        float gate = widened(x[i]);
        y[i] = narrowed(gate * distribution(kind, gate).value * widened(x[width + i]));
    }
}

INLINE void gate_row_back(Size kind, Size width, const Element *x, const Element *dy, Element *dx) {
    VECTORISED EACH(i, width) {
        float gate = widened(x[i]), outer = widened(dy[i]);
        Curve curve = distribution(kind, gate);
        dx[i] = narrowed(outer * widened(x[width + i]) * (curve.value + gate * curve.slope));
        dx[width + i] = narrowed(outer * gate * curve.value);
    }
}

// A loop is vectorised only if its kind is a constant.
#define BY_KIND(function, ...)                                                                     \
    (kind == SILU   ? function(SILU, __VA_ARGS__)                                                  \
     : kind == GELU ? function(GELU, __VA_ARGS__)                                                  \
                    : function(GELU_TANH, __VA_ARGS__))

void gate(int threads, Size rows, Size width, Size kind, const Element *x, Element *y) {
    SHARED_OUT EACH(row, rows) BY_KIND(gate_row, width, x + 2 * row * width, y + row * width);
}

void gate_back(int threads, Size rows, Size width, Size kind, const Element *x, const Element *dy,
               Element *dx) {
    SHARED_OUT EACH(row, rows)
        BY_KIND(gate_row_back, width, x + 2 * row * width, dy + row * width, dx + 2 * row * width);
}

INLINE float largest(const Element *x, const float *bias, Size width) {
    float most = -INFINITY;
#pragma omp simd reduction(max : most)
    EACH(i, width) {
        float logit = widened(x[i]) + bias[i];
        most = logit > most ? logit : most;
    }
    return most;
}

// Each row's largest logit, and its sum of e^(logit − largest).
void softmax_sums(int threads, Size rows, Size width, const Element *logits, const float *bias,
                  float *mosts, float *totals) {
    SHARED_OUT EACH(row, rows) {
        const Element *x = logits + row * width;
        float most = largest(x, bias, width), total = 0;
        SUMMING(total) EACH(i, width) total += exponential(widened(x[i]) + bias[i] - most);
        mosts[row] = most, totals[row] = total;
    }
}

// Turns logits into softmax(logits + bias) − one-hot(target), and notes each target's loss.
void softmax_errors(int threads, Size rows, Size width, Element *logits, const float *bias,
                    const Size *targets, float *losses) {
    SHARED_OUT EACH(row, rows) {
        Element *x = logits + row * width;
        Size target = targets[row];
        float most = largest(x, bias, width), total = 0, wanted = widened(x[target]) + bias[target];
        SUMMING(total) EACH(i, width) {
            float weight = exponential(widened(x[i]) + bias[i] - most);
            x[i] = narrowed(weight);
            total += weight;
        }
        float scale = 1 / total;
        VECTORISED EACH(i, width) x[i] = narrowed(widened(x[i]) * scale);
        x[target] = narrowed(exponential(wanted - most) * scale - 1);
        losses[row] = logf(total) + (most - wanted);
    }
}
