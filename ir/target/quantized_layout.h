/* How quantized weights lie in a GPU's memory: passes/weights/codes.c puts them so, and the kernels that
 * dequantize them in registers check that they do.
 *
 * The inputs of an output are cut into spans of 64 bytes, and those of 8 outputs lie together, so that a warp
 * fetches them as one vector for each lane. A lane then holds what the tensor cores want from it: for lane t
 * of an output's four, the pairs of inputs that start at 8 j + 2 t. A word has the first of a pair in its low
 * half and the second in its high half, and a half holds 2 or 4 codes, of neighbouring j. */
#ifndef TG_IR_TARGET_QUANTIZED_LAYOUT_H
#define TG_IR_TARGET_QUANTIZED_LAYOUT_H

#include <stdint.h>

enum {
    SPAN_BYTES = 64,
    SPAN_OUTPUTS = 8,
    SPAN_LANES = 4,
    SPAN_WORDS = 4, /* of a lane */
    CODE_HALF_BITS = 16
};

enum { INT4_BITS = 4, INT4_MAX = 15, LEAST_GROUP = 32, LARGEST_GROUP = 128 };

/* An e2m1's sign and magnitude, moved to these places of an f16, make a number that is F4_FACTOR too small.
 */
enum { F4_SIGN = 8, F4_MAGNITUDE = 7, F4_SIGN_SHIFT = 12, F4_MAGNITUDE_SHIFT = 9, F4_FACTOR = 1 << 14 };

/* A GEMV keeps its left operand in shared memory, if it has no more bytes than this. */
enum { MAX_QUANTIZED_GEMV_BYTES = 48 << 10 };

static inline int span_inputs(int bits)
{
    return 8 * SPAN_BYTES / bits;
}

/* The most of so many inputs that can share a scale and a zero. */
static inline int int4_group(int64_t inputs)
{
    int group = LARGEST_GROUP;
    while (inputs % group)
        group /= 2;
    return group;
}

#endif
