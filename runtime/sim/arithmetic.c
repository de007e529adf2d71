/* The instructions that one thread computes alone. An approximate one gives the nearest result here. */
#include <math.h>

#include "runtime/base/narrow.h"
#include "runtime/sim/abi.h"

enum { HALF_BITS = 16, BYTE_BITS = 8, NIBBLE_BITS = 4, WORD_BYTES = 4 };

float tg_sim_widen_f16(uint32_t word)
{
    return tg_widen_f16((uint16_t)word);
}

float tg_sim_widen_low_bf16(uint32_t word)
{
    return tg_widen_bf16((uint16_t)word);
}

float tg_sim_widen_high_bf16(uint32_t word)
{
    return tg_widen_bf16((uint16_t)(word >> HALF_BITS));
}

uint32_t tg_sim_narrow_f16(float value)
{
    return tg_narrow_f16(value);
}

uint32_t tg_sim_narrow_bf16(float value)
{
    return tg_narrow_bf16(value);
}

static uint32_t saturated_f8e4m3(float value)
{
    static const float LARGEST = 448;
    return tg_narrow_f8e4m3(isnan(value) ? NAN : fmaxf(fminf(value, LARGEST), -LARGEST));
}

uint32_t tg_sim_narrow_pair_f8e4m3(float low, float high)
{
    return saturated_f8e4m3(high) << HALF_BITS / 2 | saturated_f8e4m3(low);
}

uint32_t tg_sim_narrow_pair_f16(float low, float high)
{
    return tg_sim_narrow_f16(high) << HALF_BITS | tg_sim_narrow_f16(low);
}

uint32_t tg_sim_narrow_pair_bf16(float low, float high)
{
    return tg_sim_narrow_bf16(high) << HALF_BITS | tg_sim_narrow_bf16(low);
}

uint32_t tg_sim_round_tf32(uint32_t bits)
{
    return isnan(tg_float_of_bits(bits))
               ? INT32_MAX
               : (bits + TG_SIM_TF32_UNIT / 2) / TG_SIM_TF32_UNIT * TG_SIM_TF32_UNIT;
}

uint32_t tg_sim_and_or(uint32_t a, uint32_t b, uint32_t c)
{
    return (a & b) | c;
}

uint32_t tg_sim_permute_bytes(uint32_t word, uint32_t selector)
{
    uint32_t result = 0;
    for (int i = 0; i < WORD_BYTES; i++)
        result |= (word >> (selector >> i * NIBBLE_BITS) % WORD_BYTES * BYTE_BITS & UINT8_MAX)
                  << i * BYTE_BITS;
    return result;
}

static float flushed(float x)
{
    return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x;
}

float tg_sim_fast_exp2(float x)
{
    return flushed(exp2f(x));
}

float tg_sim_fast_reciprocal(float x)
{
    return flushed(1 / flushed(x));
}

float tg_sim_fast_div(float a, float b)
{
    return a / b;
}

/* An extreme keeps NaN, and takes -0 to be less than 0. */
static float extreme(float a, float b, int is_max)
{
    if (isnan(a) || isnan(b))
        return NAN;
    return (a == b ? !signbit(a) : a > b) == is_max ? a : b;
}

/* Rounding to f32 first changes no sum or product of 16-bit floats. It could change the last bit of an FMA,
 * but those of the kernels are exact in f32. */
static float apply(TgSimPairOp op, float a, float b, float c)
{
    switch (op) {
    case TG_SIM_ADD:
        return a + b;
    case TG_SIM_SUB:
        return a - b;
    case TG_SIM_MUL:
        return a * b;
    case TG_SIM_FMA:
        return fmaf(a, b, c);
    default:
        return extreme(a, b, op == TG_SIM_MAX);
    }
}

uint32_t tg_sim_apply_to_pairs(int32_t op, int32_t is_bf16, uint32_t a, uint32_t b, uint32_t c)
{
    float (*widen)(uint32_t) = is_bf16 ? tg_sim_widen_low_bf16 : tg_sim_widen_f16;
    float low = apply(op, widen(a), widen(b), widen(c));
    float high = apply(op, widen(a >> HALF_BITS), widen(b >> HALF_BITS), widen(c >> HALF_BITS));
    return is_bf16 ? tg_sim_narrow_pair_bf16(low, high) : tg_sim_narrow_pair_f16(low, high);
}
