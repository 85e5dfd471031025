// Dropout whose mask is a hash of each element's place, so the backward pass can make it again.

typedef struct { double rate; Size key; } Dropout;

// Wellons's lowbias32.
INLINE uint32_t hashed(uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352d;
    x = (x ^ x >> 15) * 0x846ca68b;
    return x ^ x >> 16;
}

// y = x·mask / (1 − rate), for the elements from the place `first`. y may be x itself.
INLINE void drop(Dropout dropout, const float *x, float *y, Size first, Size count) {
    uint32_t lowest_kept = dropout.rate * 0x1p32, start = dropout.key + first;
    float scale = 1 / (1 - dropout.rate);
    VECTORISED EACH(i, count) y[i] = x[i] * (hashed(start + (uint32_t)i) < lowest_kept ? 0 : scale);
}
