// The inner loop of PBKDF2-HMAC-SHA256, for 16 salts at once. The compiler maps the lanes to the widest
// vector instructions that the machine has. challenge.py builds and calls it.

#include <stdint.h>

enum { LANES = 16 };
typedef uint32_t lanes __attribute__((vector_size(4 * LANES), aligned(4)));

#define ROTATE(x, n) ((x) >> (n) | (x) << (32 - (n)))

// One block of SHA-256. `k` has the 64 round constants, and `w` is overwritten.
static inline void compress(const uint32_t *k, const lanes *start, lanes *w, lanes *out) {
    lanes a = start[0], b = start[1], c = start[2], d = start[3];
    lanes e = start[4], f = start[5], g = start[6], h = start[7];
#pragma GCC unroll 64
    for (int i = 0; i < 64; i++) {
        if (i >= 16) {
            lanes x = w[(i + 1) & 15], y = w[(i + 14) & 15];
            w[i & 15] += (ROTATE(x, 7) ^ ROTATE(x, 18) ^ x >> 3) + w[(i + 9) & 15] +
                         (ROTATE(y, 17) ^ ROTATE(y, 19) ^ y >> 10);
        }
        lanes first = h + (ROTATE(e, 6) ^ ROTATE(e, 11) ^ ROTATE(e, 25)) + (g ^ (e & (f ^ g))) + k[i] + w[i & 15];
        lanes second = (ROTATE(a, 2) ^ ROTATE(a, 13) ^ ROTATE(a, 22)) + ((a & b) | (c & (a | b)));
        h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
    }
    lanes end[8] = {a, b, c, d, e, f, g, h};
    for (int i = 0; i < 8; i++) out[i] = start[i] + end[i];
}

// `constants` are SHA-256's 64 round constants and then its 8 initial words. `key` is the HMAC key as 16 words.
// `u` has the first iteration's output, word by word, and `result` gets each lane's first word of the derived key.
void derive(const uint32_t *constants, const uint32_t *key, lanes *u, int iterations, lanes *result) {
    const lanes zero = {0};
    lanes initial[8], keyed[2][8], w[16];
    for (int i = 0; i < 8; i++) initial[i] = zero + constants[64 + i];
    for (int side = 0; side < 2; side++) {
        for (int i = 0; i < 16; i++) w[i] = zero + (key[i] ^ (side ? 0x5c5c5c5cu : 0x36363636u));
        compress(constants, initial, w, keyed[side]);
    }
    *result = u[0];
    for (int block = 0; block < 2 * (iterations - 1); block++) {
        // A digest, padded as a message of 96 bytes.
        for (int i = 0; i < 8; i++) w[i] = u[i], w[8 + i] = zero;
        w[8] += 0x80000000u, w[15] += 96 * 8;
        compress(constants, keyed[block & 1], w, u);
        if (block & 1) *result ^= u[0];
    }
}
