/* How Hopper's tensor cores add products of 8-bit floats. The 32 products and the accumulator are aligned to
 * the largest of their exponents, and each is cut off 13 bits after the point. So is their sum. A product's
 * exponent is the sum of its factors', without normalizing. */
#ifndef TG_RUNTIME_SIM_FP8_H
#define TG_RUNTIME_SIM_FP8_H

#include <stdbool.h>

#include "runtime/base/narrow.h"

enum { TG_SIM_FP8_DEPTH = 32, TG_SIM_FP8_FRACTION_BITS = 13, TG_SIM_F32_FRACTION_BITS = 23 };

/* A row of A or a column of B. It starts as zeros. */
typedef struct {
    float values[TG_SIM_FP8_DEPTH];
    int16_t exponents[TG_SIM_FP8_DEPTH];
    bool has_special; /* an infinity or a NaN */
} TgSimFp8Line;

/* Gives 0 an exponent that is too low to count. */
static inline int tg_sim_exponent(float value, int least)
{
    enum { BIAS = 127, OF_ZERO = -1000 };
    int exponent = (int)(tg_bits_of_float(fabsf(value)) >> TG_SIM_F32_FRACTION_BITS) - BIAS;
    return value == 0 ? OF_ZERO : exponent > least ? exponent : least;
}

static inline void tg_sim_fp8_set(TgSimFp8Line *line, int k, uint8_t bits, bool is_e5m2)
{
    enum { LEAST_OF_E4M3 = -6, LEAST_OF_E5M2 = -14 };
    float value = line->values[k] = is_e5m2 ? tg_widen_f8e5m2(bits) : tg_widen_f8e4m3(bits);
    line->exponents[k] = (int16_t)tg_sim_exponent(value, is_e5m2 ? LEAST_OF_E5M2 : LEAST_OF_E4M3);
    line->has_special |= !isfinite(value);
}

static inline float tg_sim_fp8_dot(const TgSimFp8Line *a, const TgSimFp8Line *b, float sum)
{
    enum { BIAS = 127, LEAST = -100, DROPPED = TG_SIM_F32_FRACTION_BITS - TG_SIM_FP8_FRACTION_BITS };
    if (a->has_special || b->has_special || !isfinite(sum)) {
        for (int k = 0; k < TG_SIM_FP8_DEPTH; k++)
            sum += a->values[k] * b->values[k];
        return sum;
    }
    int16_t top = (int16_t)(sum == 0 ? LEAST : tg_sim_exponent(sum, LEAST));
    for (int k = 0; k < TG_SIM_FP8_DEPTH; k++) {
        int16_t exponent = (int16_t)(a->exponents[k] + b->exponents[k]);
        top = (int16_t)(exponent > top ? exponent : top);
    }
    float per_unit =
        tg_float_of_bits((uint32_t)(BIAS + TG_SIM_FP8_FRACTION_BITS - top) << TG_SIM_F32_FRACTION_BITS);
    int32_t units = (int32_t)(sum * per_unit);
    for (int k = 0; k < TG_SIM_FP8_DEPTH; k++)
        units += (int32_t)(a->values[k] * b->values[k] * per_unit);
    return tg_float_of_bits(tg_bits_of_float((float)units / per_unit) >> DROPPED << DROPPED);
}

#endif
