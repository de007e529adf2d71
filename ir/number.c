#include "ir/number.h"

#include <math.h>
#include <string.h>

#include "ir/base/context.h"

/* A binary float narrower than f64. Without infinities, only the last code is NaN and large numbers saturate.
 */
typedef struct {
    int exponent_bits, fraction_bits;
    bool has_infinity;
} Format;

enum { F64_FRACTION_BITS = 52, F64_EXPONENT_BITS = 11, F64_BIAS = 1023, F64_SIGN_BIT = 63 };

static Format format_of(DType dtype)
{
    switch (dtype) {
    case DTYPE_F8E4M3:
        return (Format){4, 3, false};
    case DTYPE_F16:
        return (Format){5, 10, true};
    case DTYPE_BF16:
        return (Format){8, 7, true};
    default:
        return (Format){8, 23, true};
    }
}

static uint64_t low_bits(int count)
{
    return ((uint64_t)1 << count) - 1;
}

/* Of an exponent that a normal f64 can have. */
static double power_of_two(int exponent)
{
    return (Number){.i = (int64_t)(exponent + F64_BIAS) << F64_FRACTION_BITS}.f;
}

/* The exponent of the smallest normal number. */
static int least_exponent(Format format)
{
    return 2 - (1 << (format.exponent_bits - 1));
}

/* The code after that of the largest finite number. */
static uint64_t overflow_code(Format format)
{
    return format.has_infinity ? low_bits(format.exponent_bits) << format.fraction_bits
                               : low_bits(format.exponent_bits + format.fraction_bits);
}

/* Rounds to nearest even. A NaN keeps what fits of its payload. */
static uint64_t encode_magnitude(Number value, Format format)
{
    uint64_t overflow = overflow_code(format);
    if (isnan(value.f)) {
        uint64_t payload =
            ((uint64_t)value.i & low_bits(F64_FRACTION_BITS)) >> (F64_FRACTION_BITS - format.fraction_bits);
        return overflow | (payload ? payload : (uint64_t)1 << (format.fraction_bits - 1));
    }
    uint64_t largest = format.has_infinity ? overflow : overflow - 1;
    if (isinf(value.f))
        return largest;
    int least = least_exponent(format);
    int own = (int)((uint64_t)value.i >> F64_FRACTION_BITS & low_bits(F64_EXPONENT_BITS)) - F64_BIAS;
    int exponent = own < least ? least : own;
    /* Adding 2^52 leaves the nearest integer in the fraction. */
    Number shifted = {.f = fabs(value.f) * power_of_two(format.fraction_bits - exponent) + 0x1p52};
    uint64_t units = (uint64_t)shifted.i & low_bits(F64_FRACTION_BITS);
    uint64_t code = ((uint64_t)(exponent - least) << format.fraction_bits) + units;
    return code < largest ? code : largest;
}

static Number decode_magnitude(uint64_t code, Format format)
{
    uint64_t fraction = code & low_bits(format.fraction_bits);
    if (code >= overflow_code(format)) {
        Number special = {.f = INFINITY};
        special.i |= (int64_t)(fraction << (F64_FRACTION_BITS - format.fraction_bits));
        return special;
    }
    int field = (int)(code >> format.fraction_bits);
    uint64_t units = field ? fraction + ((uint64_t)1 << format.fraction_bits) : fraction;
    int exponent = least_exponent(format) + (field ? field - 1 : 0);
    return (Number){.f = (double)(int64_t)units * power_of_two(exponent - format.fraction_bits)};
}

uint64_t number_bits(Number value, DType dtype)
{
    int width = 8 * dtype_bytes(dtype);
    if (width == 64)
        return (uint64_t)value.i;
    if (!dtype_is_float(dtype))
        return (uint64_t)value.i & low_bits(width);
    if (dtype == DTYPE_F32 && !isnan(value.f)) {
        float single = (float)value.f;
        uint32_t bits;
        memcpy(&bits, &single, sizeof bits);
        return bits;
    }
    uint64_t sign = (uint64_t)value.i >> F64_SIGN_BIT;
    return sign << (width - 1) | encode_magnitude(value, format_of(dtype));
}

Number number_from_bits(uint64_t bits, DType dtype)
{
    int width = 8 * dtype_bytes(dtype);
    if (width == 64)
        return (Number){.i = (int64_t)bits};
    if (!dtype_is_float(dtype))
        return (Number){.i = dtype_wrap(dtype, (int64_t)(bits & low_bits(width)))};
    if (dtype == DTYPE_F32) {
        uint32_t word = (uint32_t)bits;
        float single;
        memcpy(&single, &word, sizeof single);
        if (!isnan(single))
            return (Number){.f = single};
    }
    Number value = decode_magnitude(bits & low_bits(width - 1), format_of(dtype));
    value.i |= (int64_t)((bits >> (width - 1)) << F64_SIGN_BIT);
    return value;
}

static int64_t saturate(double value)
{
    if (isnan(value))
        return 0;
    if (value >= 0x1p63)
        return INT64_MAX;
    return value <= -0x1p63 ? INT64_MIN : (int64_t)value;
}

Number number_convert(Number value, DType from, DType to)
{
    if (from == to)
        return value;
    if (dtype_is_float(to)) {
        if (!dtype_is_float(from))
            value.f = to == DTYPE_F64 ? (double)value.i : (double)(float)value.i;
        return (Number){.f = dtype_round(to, value.f)};
    }
    if (dtype_is_float(from))
        value.i = to == DTYPE_BOOL ? value.f != 0 : saturate(value.f);
    return (Number){.i = dtype_wrap(to, value.i)};
}

Number number_identity(Prim combiner, DType dtype)
{
    bool is_float = dtype_is_float(dtype);
    switch (combiner) {
    case PRIM_ADD:
        return is_float ? (Number){.f = 0} : (Number){.i = 0};
    case PRIM_MUL:
        return is_float ? (Number){.f = 1} : (Number){.i = 1};
    case PRIM_MAXIMUM:
        return is_float ? (Number){.f = -INFINITY} : (Number){.i = dtype_min(dtype)};
    case PRIM_MINIMUM:
        return is_float ? (Number){.f = INFINITY} : (Number){.i = dtype_max(dtype)};
    default:
        UNREACHABLE();
    }
}

static double (*const UNARY_FUNCTIONS[PRIM_COUNT])(double) = {
    [PRIM_ABS] = fabs,    [PRIM_FLOOR] = floor, [PRIM_CEIL] = ceil,   [PRIM_ROUND] = nearbyint,
    [PRIM_TRUNC] = trunc, [PRIM_SQRT] = sqrt,   [PRIM_EXP] = exp,     [PRIM_EXP2] = exp2,
    [PRIM_EXPM1] = expm1, [PRIM_LOG] = log,     [PRIM_LOG2] = log2,   [PRIM_LOG10] = log10,
    [PRIM_LOG1P] = log1p, [PRIM_SIN] = sin,     [PRIM_COS] = cos,     [PRIM_TAN] = tan,
    [PRIM_ASIN] = asin,   [PRIM_ACOS] = acos,   [PRIM_ATAN] = atan,   [PRIM_SINH] = sinh,
    [PRIM_COSH] = cosh,   [PRIM_TANH] = tanh,   [PRIM_ASINH] = asinh, [PRIM_ACOSH] = acosh,
    [PRIM_ATANH] = atanh, [PRIM_ERF] = erf,     [PRIM_ERFC] = erfc,   [PRIM_FAST_EXP] = exp,
};

static double maximum(double a, double b)
{
    if (isnan(a) || isnan(b))
        return NAN;
    return a > b || (a == b && !signbit(a)) ? a : b;
}

/* In f64. Rounding that to f32 gives what f32 arithmetic would, except for fma. */
static double apply_float(Prim prim, DType dtype, const Number *x)
{
    if (UNARY_FUNCTIONS[prim])
        return UNARY_FUNCTIONS[prim](x[0].f);
    switch (prim) {
    case PRIM_NEG:
        return -x[0].f;
    case PRIM_RSQRT:
        return 1 / sqrt(x[0].f);
    case PRIM_POW:
        return pow(x[0].f, x[1].f);
    case PRIM_ATAN2:
        return atan2(x[0].f, x[1].f);
    case PRIM_ADD:
        return x[0].f + x[1].f;
    case PRIM_SUB:
        return x[0].f - x[1].f;
    case PRIM_MUL:
        return x[0].f * x[1].f;
    case PRIM_FMA:
        return dtype == DTYPE_F64 ? fma(x[0].f, x[1].f, x[2].f)
                                  : fmaf((float)x[0].f, (float)x[1].f, (float)x[2].f);
    case PRIM_DIV:
    case PRIM_FAST_DIV:
        return x[0].f / x[1].f;
    case PRIM_FMOD:
        return fmod(x[0].f, x[1].f);
    case PRIM_MAXIMUM:
        return maximum(x[0].f, x[1].f);
    case PRIM_MINIMUM:
        return isnan(x[0].f) || isnan(x[1].f) ? NAN : -maximum(-x[0].f, -x[1].f);
    default:
        UNREACHABLE();
    }
}

static int64_t negate(int64_t value)
{
    return (int64_t)(0 - (uint64_t)value);
}

static int64_t divide(Prim prim, int64_t a, int64_t b)
{
    ASSERT(b != 0);
    int64_t quotient = b == -1 ? negate(a) : a / b;
    int64_t remainder = b == -1 ? 0 : a % b;
    if ((prim == PRIM_FLOOR_DIV || prim == PRIM_FLOOR_MOD) && remainder && (remainder < 0) != (b < 0)) {
        quotient--;
        remainder += b;
    }
    return prim == PRIM_DIV || prim == PRIM_FLOOR_DIV ? quotient : remainder;
}

static int64_t shift(Prim prim, DType dtype, int64_t value, int64_t count)
{
    if (count < 0 || count >= 8 * (int64_t)dtype_bytes(dtype))
        return prim == PRIM_SHIFT_RIGHT && value < 0 ? -1 : 0;
    return prim == PRIM_SHIFT_RIGHT ? value >> count : (int64_t)((uint64_t)value << count);
}

/* Modulo 2^64. */
static int64_t apply_integer(Prim prim, DType dtype, const Number *x)
{
    if (prim_divides(prim))
        return divide(prim, x[0].i, x[1].i);
    switch (prim) {
    case PRIM_NEG:
        return negate(x[0].i);
    case PRIM_ABS:
        return x[0].i < 0 ? negate(x[0].i) : x[0].i;
    case PRIM_BITWISE_NOT:
        return dtype == DTYPE_BOOL ? !x[0].i : ~x[0].i;
    case PRIM_ADD:
        return (int64_t)((uint64_t)x[0].i + (uint64_t)x[1].i);
    case PRIM_SUB:
        return (int64_t)((uint64_t)x[0].i - (uint64_t)x[1].i);
    case PRIM_MUL:
        return (int64_t)((uint64_t)x[0].i * (uint64_t)x[1].i);
    case PRIM_MAXIMUM:
        return x[0].i > x[1].i ? x[0].i : x[1].i;
    case PRIM_MINIMUM:
        return x[0].i < x[1].i ? x[0].i : x[1].i;
    case PRIM_BITWISE_AND:
        return x[0].i & x[1].i;
    case PRIM_BITWISE_OR:
        return x[0].i | x[1].i;
    case PRIM_BITWISE_XOR:
        return x[0].i ^ x[1].i;
    case PRIM_SHIFT_LEFT:
    case PRIM_SHIFT_RIGHT:
        return shift(prim, dtype, x[0].i, x[1].i);
    default:
        UNREACHABLE();
    }
}

static bool compare(Prim prim, DType dtype, Number a, Number b)
{
    bool is_equal = dtype_is_float(dtype) ? a.f == b.f : a.i == b.i;
    bool is_less = dtype_is_float(dtype) ? a.f < b.f : a.i < b.i;
    if (prim == PRIM_EQ || prim == PRIM_NE)
        return is_equal == (prim == PRIM_EQ);
    return is_less || (prim == PRIM_LE && is_equal);
}

Number number_apply(Prim prim, DType from, DType to, const Number *operands)
{
    switch (prim) {
    case PRIM_CONVERT:
        return number_convert(operands[0], from, to);
    case PRIM_BITCAST:
        return number_from_bits(number_bits(operands[0], from), to);
    case PRIM_COPY:
    case PRIM_LAYOUT:
        return operands[0];
    case PRIM_WHERE:
        return operands[operands[0].i ? 1 : 2];
    default:
        break;
    }
    if (prim_is_comparison(prim))
        return (Number){.i = compare(prim, from, operands[0], operands[1])};
    if (dtype_is_float(to))
        return (Number){.f = dtype_round(to, apply_float(prim, to, operands))};
    return (Number){.i = dtype_wrap(to, apply_integer(prim, to, operands))};
}
