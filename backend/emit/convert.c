/* Conversions between element types. */
#include <math.h>

#include "backend/device/plain.h"
#include "backend/emit/apply.h"

enum { HALF_BITS = 16, MAX_PAIRS = 32, E8M0_NAN = 0xff };
enum { F32_FRACTION_BITS = 23, F32_BIAS = 127, F32_HALF_UNIT = 1 << (F32_FRACTION_BITS - 1) };

ElementType element_for(DType dtype)
{
    if (dtype == DTYPE_BOOL)
        return ELEMENT_I1;
    return dtype == DTYPE_F32   ? ELEMENT_F32
           : dtype == DTYPE_F64 ? ELEMENT_F64
                                : element_of_size(dtype_bytes(dtype));
}

ElementType element_in_memory(DType dtype)
{
    return dtype == DTYPE_BOOL ? ELEMENT_I8 : element_for(dtype);
}

Value emit_number(Gen *g, DType dtype, Number number)
{
    if (dtype == DTYPE_BOOL)
        return gen_integer(g, ELEMENT_I1, number.i);
    Value bits = gen_integer(g, element_of_size(dtype_bytes(dtype)), (int64_t)number_bits(number, dtype));
    return gen_bitcast(g, bits, element_for(dtype));
}

static bool goes_in_pairs(const Gen *g, Value value)
{
    return g->target.is_gpu && type_of(value).width % 2 == 0;
}

/* A GPU holds two bf16s in a register, and widens each with one instruction. */
static Value widen_bf16(Gen *g, Value bits)
{
    if (!goes_in_pairs(g, bits))
        return gen_bitcast(g, gen_opi(g, OP_SHL, gen_cast_unsigned(g, bits, ELEMENT_I32), HALF_BITS),
                           ELEMENT_F32);
    Value words = gen_bitcast(g, bits, ELEMENT_I32), elements[2 * MAX_PAIRS];
    int count = type_of(words).width;
    for (int i = 0; i < count; i++) {
        Value word = gen_element(g, words, i);
        elements[2 * i] = gpu_do(g, GPU_WIDEN_LOW_BF16, VALUES(word));
        elements[2 * i + 1] = gpu_do(g, GPU_WIDEN_HIGH_BF16, VALUES(word));
    }
    return gen_join(g, elements, 2 * count);
}

/* On a GPU the conversion is hidden from LLVM, which would narrow a maximum to pairs of f16. ptxas 13.0 joins
 * two such maxima into one instruction, and loses the sign of a constant in it. */
static Value widen_f16(Gen *g, Value bits)
{
    if (!g->target.is_gpu || gen_is_constant(bits))
        return gen_cast(g, gen_bitcast(g, bits, ELEMENT_F16), ELEMENT_F32);
    int count = type_of(bits).width;
    Value *elements = NEW_ARRAY(&g->ctx->arena, Value, count);
    for (int i = 0; i < count; i++)
        elements[i] = gpu_do(g, GPU_WIDEN_F16, VALUES(gen_element(g, bits, i)));
    return gen_join(g, elements, count);
}

/* The bits of an f8e4m3, moved into place, are an f16 that is 2^8 times too small. */
static Value widen_f8e4m3(Gen *g, Value bits)
{
    enum { SIGN = 0x80, MAGNITUDE = 0x7f, BIAS_GAP = 1 << 8 };
    Value wide = gen_cast_unsigned(g, bits, ELEMENT_I16);
    Value magnitude = gen_opi(g, OP_AND, wide, MAGNITUDE);
    Value sign = gen_opi(g, OP_SHL, gen_opi(g, OP_AND, wide, SIGN), 8);
    Value half = gen_op(g, OP_OR, sign, gen_opi(g, OP_SHL, magnitude, 7));
    Value value = gen_opi(g, OP_MUL, widen_f16(g, half), BIAS_GAP);
    return gen_select(g, gen_opi(g, OP_EQ, magnitude, MAGNITUDE), gen_f32(g, NAN), value);
}

/* An f8e8m0 is the exponent field of an f32. Its two ends, 2^-127 and NaN, also set the fraction's top bit.
 */
static Value widen_f8e8m0(Gen *g, Value bits)
{
    Value code = gen_cast_unsigned(g, bits, ELEMENT_I32);
    Value field = gen_opi(g, OP_SHL, code, F32_FRACTION_BITS);
    Value is_end = gen_opi(g, OP_EQ, gen_opi(g, OP_AND, gen_opi(g, OP_ADD, code, 1), E8M0_NAN - 1), 0);
    Value end = gen_opi(g, OP_OR, field, F32_HALF_UNIT);
    return gen_bitcast(g, gen_select(g, is_end, end, field), ELEMENT_F32);
}

static Value widen(Gen *g, Value bits, DType from)
{
    switch (from) {
    case DTYPE_F8E4M3:
        return widen_f8e4m3(g, bits);
    case DTYPE_F8E5M2: /* the high byte of an f16 */
        return widen_f16(g, gen_opi(g, OP_SHL, gen_cast_unsigned(g, bits, ELEMENT_I16), 8));
    case DTYPE_F8E8M0:
        return widen_f8e8m0(g, bits);
    case DTYPE_F16:
        return widen_f16(g, bits);
    default:
        return widen_bf16(g, bits);
    }
}

/* Larger magnitudes get the code of `limit`: the largest number, or the infinity that follows it. */
static Value narrow_f8(Gen *g, Value value, int fraction_bits, int bias, int limit)
{
    enum { NAN_CODE = 0x7f, SIGN = 0x80 };
    double least_normal = ldexp(1, 1 - bias), subnormal_unit = ldexp(least_normal, -fraction_bits);
    Value magnitude = gen_opi(g, OP_MIN, gen_intrinsic(g, "llvm.fabs", VALUES(value)), limit);
    Value rounded = round_off(g, gen_bitcast(g, magnitude, ELEMENT_I32), F32_FRACTION_BITS - fraction_bits);
    Value normal = gen_opi(g, OP_SUB, rounded, (F32_BIAS - bias) << fraction_bits);
    Value units =
        gen_intrinsic(g, "llvm.roundeven", VALUES(gen_mul(g, magnitude, gen_f32(g, 1 / subnormal_unit))));
    Value subnormal = gen_cast(g, units, ELEMENT_I32);
    Value code = gen_select(g, gen_op(g, OP_LT, magnitude, gen_f32(g, least_normal)), subnormal, normal);
    code = gen_select(g, gen_op(g, OP_NE, value, value), gen_int(g, NAN_CODE), code);
    Value sign = gen_opi(g, OP_AND, gen_opi(g, OP_USHR, gen_bitcast(g, value, ELEMENT_I32), 24), SIGN);
    return gen_cast(g, gen_op(g, OP_OR, code, sign), ELEMENT_I8);
}

static Value narrow_f8e8m0(Gen *g, Value value)
{
    Value bits = gen_opi(g, OP_AND, gen_bitcast(g, value, ELEMENT_I32), INT32_MAX);
    Value code = gen_opi(g, OP_USHR, gen_opi(g, OP_ADD, bits, F32_HALF_UNIT), F32_FRACTION_BITS);
    code = gen_opi(g, OP_MIN, code, E8M0_NAN);
    return gen_cast(g, gen_select(g, gen_opi(g, OP_EQ, bits, F32_HALF_UNIT), gen_int(g, 0), code),
                    ELEMENT_I8);
}

static Value narrow_on_gpu(Gen *g, Value value, DType to)
{
    bool pairs = goes_in_pairs(g, value);
    int count = type_of(value).width / (pairs ? 2 : 1);
    Instruction one = to == DTYPE_F16 ? GPU_NARROW_F16 : GPU_NARROW_BF16,
                two = to == DTYPE_F16 ? GPU_NARROW_PAIR_F16 : GPU_NARROW_PAIR_BF16;
    Value parts[MAX_PAIRS];
    for (int i = 0; i < count; i++) {
        Value first = gen_element(g, value, pairs ? 2 * i : i);
        parts[i] = pairs ? gpu_do(g, two, VALUES(first, gen_element(g, value, 2 * i + 1)))
                         : gpu_do(g, one, VALUES(first));
    }
    return gen_bitcast(g, gen_join(g, parts, count), ELEMENT_I16);
}

/* The GPUs that multiply 8-bit floats also round to them, two at a time. */
static Value narrow_f8e4m3_in_pairs(Gen *g, Value value)
{
    int width = type_of(value).width, count = (width + 1) / 2;
    Value pairs[MAX_PAIRS];
    for (int i = 0; i < count; i++) {
        Value first = gen_element(g, value, 2 * i);
        pairs[i] = gpu_do(g, GPU_NARROW_PAIR_F8E4M3,
                          VALUES(first, width > 1 ? gen_element(g, value, 2 * i + 1) : first));
    }
    return width > 1 ? gen_bitcast(g, gen_join(g, pairs, count), ELEMENT_I8)
                     : gen_cast(g, pairs[0], ELEMENT_I8);
}

static Value narrow(Gen *g, Value value, DType to)
{
    if (to == DTYPE_F8E4M3 && g->target.wgmma && (type_of(value).width == 1 || goes_in_pairs(g, value)))
        return narrow_f8e4m3_in_pairs(g, value);
    if (to == DTYPE_F8E4M3)
        return narrow_f8(g, value, 3, 7, 448);
    if (to == DTYPE_F8E5M2)
        return narrow_f8(g, value, 2, 15, 1 << 16);
    if (to == DTYPE_F8E8M0)
        return narrow_f8e8m0(g, value);
    if (g->target.is_gpu)
        return narrow_on_gpu(g, value, to);
    return to == DTYPE_BF16 ? narrow_bf16(g, value)
                            : gen_bitcast(g, gen_cast(g, value, ELEMENT_F16), ELEMENT_I16);
}

Value emit_convert(Gen *g, Value value, DType from, DType to)
{
    ASSERT(type_of(value).width <= 2 * MAX_PAIRS);
    if (from == to)
        return value;
    if (dtype_compute(from) != from)
        return emit_convert(g, widen(g, value, from), DTYPE_F32, to);
    if (dtype_compute(to) != to)
        return narrow(g, emit_convert(g, value, from, DTYPE_F32), to);
    if (to == DTYPE_BOOL)
        return gen_opi(g, OP_NE, value, 0);
    if (dtype_is_float(from) && !dtype_is_float(to))
        value = gen_saturate(g, value);
    return (from == DTYPE_U8 ? gen_cast_unsigned : gen_cast)(g, value, element_for(to));
}
