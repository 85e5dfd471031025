// Operations on the vector of one token. See elementwise.c.

// weight·x/RMS(x). A centred norm first takes the mean off x.
typedef struct { const float *weight; double eps; Size is_centred; } Norm;

INLINE float mean_of(const float *x, Size width) {
    float sum = 0;
    EACH(i, width) sum += x[i];
    return sum / width;
}

typedef struct { float mean, scale; } Moments;

INLINE Moments normalise(Norm norm, const float *x, float *y, Size width) {
    float mean = norm.is_centred ? mean_of(x, width) : 0, squares = 0;
    EACH(i, width) squares += (x[i] - mean) * (x[i] - mean);
    float scale = 1 / sqrtf(squares / width + (float)norm.eps);
    VECTORISED EACH(i, width) y[i] = (x[i] - mean) * scale * norm.weight[i];
    return (Moments){mean, scale};
}

// Writes dx, which may be dy itself, and adds to dweight.
INLINE void normalise_back(Norm norm, Moments of_x, const float *x, const float *dy, float *dx,
                           float *dweight, Size width) {
    float mean = of_x.mean, scale = of_x.scale, along = 0;
    EACH(i, width) along += dy[i] * norm.weight[i] * (x[i] - mean);
    along *= scale * scale / width;
    VECTORISED EACH(i, width) {
        dweight[i] += dy[i] * (x[i] - mean) * scale;
        dx[i] = scale * (dy[i] * norm.weight[i] - (x[i] - mean) * along);
    }
    if (!norm.is_centred) return;
    float shift = mean_of(dx, width);
    VECTORISED EACH(i, width) dx[i] -= shift;
}

// x holds the gate, and then what it lets through. Both write y.
typedef enum { NO_GATE, SILU, GELU, GELU_TANH } Activation;
void gate_token(Activation kind, const Element *x, float *y, Size width);
void gate_token_back(Activation kind, const Element *x, const float *dy, float *y, float *dx,
                     Size width);

// Turns logits into softmax(logits + bias) − one-hot(target), and returns the target's loss.
float softmax_token(float *logits, const float *bias, Size target, Size width);
