/* Calls tiny_mha.mlir with no Python. docs/export.md says how to build it. */
#include <stdio.h>

#include "tiny_mha.h"

static float x[16 * 16 * 16], w_in[48 * 16], b_in[48], w_out[16 * 16], b_out[16], y[16 * 16 * 16];

/* Eighths from -1 to 1, in a pattern that repeats after 17. */
static void fill(float *array, size_t bytes) {
    for (size_t i = 0; i < bytes / sizeof *array; i++) array[i] = (float)(i * 7 % 17) / 8 - 1;
}

int main(void) {
    fill(x, sizeof x);
    fill(w_in, sizeof w_in);
    fill(b_in, sizeof b_in);
    fill(w_out, sizeof w_out);
    fill(b_out, sizeof b_out);

    int code = tiny_mha(x, w_in, b_in, w_out, b_out, y, 2);
    if (code != tiny_mha_OK) {
        fprintf(stderr, "%s\n", tiny_mha_error(code));
        return 1;
    }
    for (size_t i = 0; i < sizeof y / sizeof *y; i++) printf("%.9g\n", y[i]);
    return 0;
}
