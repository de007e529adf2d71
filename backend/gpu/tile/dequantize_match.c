/* Recognizes the scalars that passes/weights/codes.c writes, and proves from their indices that the codes lie
 * as the kernels expect. */
#include "backend/gpu/tile/dequantize.h"
#include "backend/gpu/vectors.h"
#include "ir/plan/access.h"

enum { MAX_INPUTS = 1 << 24 };

static bool is_applied(Scalar s, Prim prim, DType dtype)
{
    return s && s->kind == SCALAR_APPLY && s->prim == prim && s->dtype == dtype;
}

/* These give the first operand, or NULL if `s` is NULL or something else. */
static Scalar operand_of(Scalar s, Prim prim, DType dtype)
{
    return is_applied(s, prim, dtype) ? s->operands[0] : NULL;
}

static Scalar operand_beside(Scalar s, Prim prim, DType dtype, int64_t number)
{
    return is_applied(s, prim, dtype) && s->operands[1]->kind == SCALAR_CONSTANT &&
                   s->operands[1]->value.i == number
               ? s->operands[0]
               : NULL;
}

static Scalar before_widening(Scalar s)
{
    Scalar narrow = operand_of(s, PRIM_CONVERT, DTYPE_F32);
    return narrow && dtype_is_half(narrow->dtype) ? narrow : s;
}

static bool loads_weight(const Kernel *kernel, Scalar s, DType dtype)
{
    return s && s->kind == SCALAR_LOAD && s->dtype == dtype && expr_is(s->mask, 1) &&
           kernel->arguments.items[s->number].is_constant;
}

static bool match_bytes(const Kernel *kernel, Scalar load, QuantizedWeights *weights)
{
    weights->load = load;
    return loads_weight(kernel, load, DTYPE_I8) || loads_weight(kernel, load, DTYPE_F8E4M3);
}

/* Matches code * scale. */
static bool match_scaled_bytes(const Kernel *kernel, Scalar weight, QuantizedWeights *weights)
{
    Scalar load = operand_of(operand_of(weight, PRIM_MUL, DTYPE_F32), PRIM_CONVERT, DTYPE_F32);
    if (!match_bytes(kernel, load, weights) || !loads_weight(kernel, weight->operands[1], DTYPE_F32))
        return false;
    weights->scales = weight->operands[1];
    weights->scale_type = DTYPE_F32;
    return true;
}

/* Matches the scale in the low half of a group's word, whose high half gives `zero`. */
static bool match_word(const Kernel *kernel, Scalar scale, Scalar zero, QuantizedWeights *weights)
{
    weights->scales = operand_beside(zero, PRIM_SHIFT_RIGHT, DTYPE_I32, CODE_HALF_BITS);
    Scalar narrow = before_widening(scale);
    weights->scale_type = narrow->dtype;
    weights->has_zeros = true;
    return loads_weight(kernel, weights->scales, DTYPE_I32) &&
           operand_of(operand_of(narrow, PRIM_BITCAST, narrow->dtype), PRIM_CONVERT, DTYPE_I16) ==
               weights->scales;
}

/* Matches (code - zero) * scale. */
static bool match_bytes_with_zeros(const Kernel *kernel, Scalar weight, QuantizedWeights *weights)
{
    Scalar steps = operand_of(weight, PRIM_MUL, DTYPE_F32);
    weights->load = operand_of(operand_of(steps, PRIM_SUB, DTYPE_F32), PRIM_CONVERT, DTYPE_F32);
    if (!loads_weight(kernel, weights->load, DTYPE_I8))
        return false;
    Scalar zero = operand_of(operand_of(steps->operands[1], PRIM_CONVERT, DTYPE_F32), PRIM_CONVERT, DTYPE_I8);
    return match_word(kernel, weight->operands[1], zero, weights);
}

/* Gives the shift that brings a nibble to the bottom of its 16 bits, or NULL. */
static Expr match_nibble(Context *ctx, const Kernel *kernel, Scalar code, QuantizedWeights *weights)
{
    Scalar shifted = operand_beside(code, PRIM_BITWISE_AND, DTYPE_I16, INT4_MAX);
    weights->load = operand_of(shifted, PRIM_SHIFT_RIGHT, DTYPE_I16);
    if (!loads_weight(kernel, weights->load, DTYPE_I16))
        return NULL;
    Scalar shift = operand_of(shifted->operands[1], PRIM_CONVERT, DTYPE_I16);
    return shift ? scalar_as_index(ctx, shift) : NULL;
}

static Scalar before_moving(Scalar s, int mask, int shift)
{
    return operand_beside(operand_beside(s, PRIM_SHIFT_LEFT, DTYPE_I16, shift), PRIM_BITWISE_AND, DTYPE_I16,
                          mask);
}

/* Matches e2m1 * scale, and gives what match_nibble does. */
static Expr match_f4(Context *ctx, const Kernel *kernel, Scalar weight, QuantizedWeights *weights)
{
    Scalar value = operand_of(weight, PRIM_MUL, DTYPE_F32);
    Scalar small = operand_of(operand_of(value, PRIM_MUL, DTYPE_F32), PRIM_CONVERT, DTYPE_F32);
    Scalar bits = operand_of(small, PRIM_BITCAST, DTYPE_F16);
    Scalar code = before_moving(operand_of(bits, PRIM_BITWISE_OR, DTYPE_I16), F4_SIGN, F4_SIGN_SHIFT);
    if (!code || code != before_moving(bits->operands[1], F4_MAGNITUDE, F4_MAGNITUDE_SHIFT) ||
        value->operands[1] != scalar_constant(ctx, DTYPE_F32, (Number){.f = F4_FACTOR}))
        return NULL;
    weights->scales = operand_of(weight->operands[1], PRIM_CONVERT, DTYPE_F32);
    weights->scale_type = DTYPE_F8E8M0;
    return loads_weight(kernel, weights->scales, DTYPE_F8E8M0) ? match_nibble(ctx, kernel, code, weights)
                                                               : NULL;
}

/* Matches fma(code, scale, -(zero * scale)), and gives what match_nibble does. */
static Expr match_int4(Context *ctx, const Kernel *kernel, Scalar weight, QuantizedWeights *weights)
{
    Scalar code = operand_of(operand_of(weight, PRIM_FMA, DTYPE_F32), PRIM_CONVERT, DTYPE_F32);
    Expr shift = match_nibble(ctx, kernel, code, weights);
    if (!shift)
        return NULL;
    Scalar offset = operand_of(weight->operands[2], PRIM_NEG, DTYPE_F32);
    Scalar zero = operand_of(operand_of(offset, PRIM_MUL, DTYPE_F32), PRIM_CONVERT, DTYPE_F32);
    if (!zero || offset->operands[1] != weight->operands[1])
        return NULL;
    zero = operand_beside(zero, PRIM_BITWISE_AND, DTYPE_I32, INT4_MAX);
    return match_word(kernel, weight->operands[1], zero, weights) ? shift : NULL;
}

/* Looks at an index at one input of any span. */
typedef struct {
    Context *ctx;
    const Kernel *kernel;
    const QuantizedWeights *weights;
} Prober;

static Expr at_input(Prober p, Expr index, int input)
{
    int inputs = span_inputs(p.weights->bits);
    Expr start = expr_scale(p.ctx, expr_var(p.ctx, SLOT_VECTOR, expr_int(p.ctx, p.weights->spans)), inputs);
    return index_replace(p.ctx, index, p.weights->k, expr_offset(p.ctx, start, input));
}

static int64_t distance_in_span(Prober p, Scalar load, int input)
{
    Expr distance = expr_sub(p.ctx, at_input(p, load->index, input), at_input(p, load->index, 0));
    return expr_is_constant(distance) ? distance->constant : -1;
}

static bool has_whole_spans(Prober p, Scalar load, int elements)
{
    return expr_is_multiple(at_input(p, load->index, 0), elements) &&
           expr_is_multiple(p.kernel->arguments.items[load->number].elements, elements);
}

/* Gives the bits from the start of the span to an input's code. */
static int position_of_code(int bits, int input)
{
    int fields = CODE_HALF_BITS / bits, pair = input / (2 * SPAN_LANES), lane = input / 2 % SPAN_LANES;
    return ((lane * SPAN_WORDS + pair / fields) * 2 + input % 2) * CODE_HALF_BITS + pair % fields * bits;
}

static bool lies_in_spans(Prober p, Expr shift)
{
    const QuantizedWeights *weights = p.weights;
    int inputs = span_inputs(weights->bits), element_bits = 8 * dtype_bytes(weights->load->dtype);
    for (int input = 0; input < inputs && input < p.kernel->extents[weights->k]->constant; input++) {
        int position = position_of_code(weights->bits, input);
        if (distance_in_span(p, weights->load, input) != position / element_bits ||
            !expr_is(at_input(p, shift, input), position % element_bits) ||
            (weights->scales &&
             distance_in_span(p, weights->scales, input) != input * weights->groups / inputs))
            return false;
    }
    return has_whole_spans(p, weights->load, 8 * SPAN_BYTES / element_bits) &&
           (!weights->scales || (has_whole_spans(p, weights->scales, weights->groups) &&
                                 weights->groups * dtype_bytes(weights->scales->dtype) % WORD_BYTES == 0));
}

uint64_t quantized_chosen_by(const QuantizedWeights *weights)
{
    return index_value_roles(weights->load->index) |
           (weights->scales ? index_value_roles(weights->scales->index) : 0);
}

bool quantized_match(Context *ctx, const Kernel *kernel, Scalar input, Scalar weight, Role k,
                     QuantizedWeights *weights)
{
    Expr inputs = kernel->extents[k];
    input = before_widening(input);
    weight = before_widening(weight);
    bool is_wide = input->dtype == DTYPE_F32;
    if (!expr_is_constant(inputs) || inputs->min < 1 || inputs->max > MAX_INPUTS ||
        !expr_is_multiple(inputs, LEAST_GROUP) || !(is_wide || dtype_is_half(input->dtype)))
        return false;
    *weights = (QuantizedWeights){.k = k,
                                  .input = input,
                                  .planes = is_wide ? MAX_PLANES : 1,
                                  .half = is_wide ? DTYPE_BF16 : input->dtype};
    Scalar converted = operand_of(weight, PRIM_CONVERT, weight->dtype);
    Scalar exact = weight->dtype == weights->half ? converted : weight;
    bool is_bytes = match_bytes(kernel, converted, weights) ||
                    (!is_wide && (match_scaled_bytes(kernel, exact, weights) ||
                                  match_bytes_with_zeros(kernel, exact, weights)));
    Expr shift = is_bytes ? expr_int(ctx, 0)
                          : (is_applied(exact, PRIM_FMA, DTYPE_F32) ? match_int4 : match_f4)(ctx, kernel,
                                                                                             exact, weights);
    if (!shift || quantized_chosen_by(weights) & ROLE_BIT(k) ||
        (weights->scales && weights->scales->index->has_value != quantized_is_chosen(weights)))
        return false;
    weights->bits = is_bytes ? 8 : INT4_BITS;
    weights->is_rounded = weights->scales && weight->dtype != DTYPE_F32;
    weights->parts =
        weights->scales && !weights->is_rounded && weights->scale_type != DTYPE_F8E8M0 ? MAX_WEIGHT_PARTS : 1;
    int span = span_inputs(weights->bits);
    weights->spans = (int)ceil_div(inputs->constant, span);
    for (int group = (int)integer_gcd(inputs->constant, span); group >= LEAST_GROUP; group /= 2) {
        weights->groups = weights->scales ? span / group : 0;
        if (lies_in_spans((Prober){ctx, kernel, weights}, shift))
            return true;
    }
    return false;
}

bool quantized_alike(const QuantizedWeights *a, const QuantizedWeights *b)
{
    return a->input->dtype == b->input->dtype && a->load->dtype == b->load->dtype && a->parts == b->parts &&
           a->groups == b->groups && a->scale_type == b->scale_type;
}
