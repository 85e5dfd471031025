// The costly parts of optim/sparse_adam.py and optim/muon.py, which have the equations.
#include "common.h"
#include "product.h"

enum { AHEAD = 8 };  // rows that are fetched before their turn
enum { PER_LINE = 16 };  // floats in a cache line

typedef struct {
    Size count, width;
    const Size *rows;  // no two alike
    const float *gradients;
    float *weights, *squares;  // the last has been multiplied by β2
    double beta2, correction, lr, eps;
} AdamJob;

void sparse_adam(Thread *thread, const AdamJob *job) {
    Size width = job->width;
    EACH_PART OWN(n, job->count) {
        const float *gradient = job->gradients + n * width;
        const float *later = job->weights + job->rows[smaller(n + AHEAD, job->count - 1)] * width;
        for (Size i = 0; i < width; i += PER_LINE) __builtin_prefetch(later + i);
        float *weight = job->weights + job->rows[n] * width, fresh = 0;
        EACH(i, width) fresh += gradient[i] * gradient[i];
        float square = job->squares[job->rows[n]] += fresh * (float)((1 - job->beta2) / width);
        float rate = job->lr / (sqrtf(square / (float)job->correction) + job->eps);
        VECTORISED EACH(i, width) weight[i] -= rate * gradient[i];
    }
}

typedef struct {
    Size count, rows, columns, rounds;
    const float *coefficients;  // [rounds, 3]
    const float *matrices;
    float *results;
} MuonJob;

// Writes scale·x as Elements, and leaves then·scale·x for a product to add to.
static void rescale(Floats x, float scale, Matrix narrow_x, float then, Size rows, Size columns) {
    EACH(i, rows) {
        VECTORISED EACH(j, columns) ROW(x, i)[j] *= scale;
        narrow(ROW(narrow_x, i), ROW(x, i), columns);
        VECTORISED EACH(j, columns) ROW(x, i)[j] *= then;
    }
}

// A is XXᵀ for a wide matrix, and XᵀX for a tall one.
void orthogonalise(Thread *thread, const MuonJob *job) {
    Size rows = job->rows, columns = job->columns, side = smaller(rows, columns);
    Floats x = new_floats(thread, rows, columns), a = new_floats(thread, side, side);
    Matrix narrow_x = new_matrix(thread, rows, columns), narrow_a = new_matrix(thread, side, side);
    Packed x_space = new_packed(thread, rows, columns), a_space = new_packed(thread, side, side);
    Packed transpose_space = new_packed(thread, columns, rows);
    EACH_PART OWN(n, job->count) {
        const float *matrix = job->matrices + n * rows * columns;
        float squares = 0;
        EACH(i, rows * columns) squares += matrix[i] * matrix[i];
        EACH(i, rows) memcpy(ROW(x, i), matrix + i * columns, columns * sizeof(float));
        EACH(round, job->rounds) {
            const float *abc = job->coefficients + 3 * round;
            rescale(x, round ? 1 : 1 / (sqrtf(squares) + 1e-7f), narrow_x, abc[0], rows, columns);
            Packed packed_x = packed(x_space, narrow_x, rows, columns);
            if (rows > columns) product(a, SET, transposed(packed_x), packed_x, side, rows, side);
            else {
                Packed transpose = packed_transpose(transpose_space, narrow_x, rows, columns);
                product(a, SET, as_is(narrow_x), transpose, side, columns, side);
            }
            // bA + cA² = c·((b/c)·A + A²)
            rescale(a, 1, narrow_a, abc[1] / abc[2], side, side);
            Packed packed_a = packed(a_space, narrow_a, side, side);
            product(a, ADD, as_is(narrow_a), packed_a, side, side, side);
            rescale(a, abc[2], narrow_a, 1, side, side);
            if (rows > columns) {
                packed_a = packed(a_space, narrow_a, side, side);
                product(x, ADD, as_is(narrow_x), packed_a, rows, side, columns);
            } else product(x, ADD, as_is(narrow_a), packed_x, rows, side, columns);
        }
        copy_out(job->results + n * rows * columns, x, rows, columns);
    }
}
