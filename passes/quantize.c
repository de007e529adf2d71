/* Keeps the weights of matrix products in fewer bits: int8 or f8e4m3 with a scale for each output, or int4
 * with a scale and a zero for each group of inputs. Each weight is rounded to the nearest code.
 *
 * Quantizing depends on weights alone, and so is hoisted; its results are sealed, so decoding is not. A
 * product of few rows decodes as it reads. A larger one decodes into a temporary, for the tensor cores.
 *
 * Integer codes are packed in words. A group is `run` words, and field f of word w holds input f * run + w of
 * it, so that a vector of words goes with one vector of inputs for each field. */
#include <float.h>
#include <math.h>

#include "passes/legalize.h"
#include "passes/match.h"
#include "passes/passes.h"
#include "passes/simplify.h"

enum {
    WORD_BITS = 32,
    HALF_WORD_BITS = 16,
    LONGEST_RUN = 16,
    LEAST_GROUP = 32,
    VOCABULARY_RATIO = 12, /* of outputs to inputs */
    F32_FRACTION_BITS = FLT_MANT_DIG - 1,
    F32_EXPONENT_BIAS = FLT_MAX_EXP - 1,
    INT8_ZERO = 128,
    F8E4M3_MAX = 448
};

/* The axes of unpacked codes. */
enum { AXIS_OUTPUT, AXIS_GROUP, AXIS_FIELD, AXIS_WORD, CODE_RANK };

typedef struct {
    Graph *graph;
    int bits;
    Shape shape;   /* of the unpacked codes */
    Tensor *words; /* with a field axis of 1 */
    Tensor *zero,
        *scale; /* f32 that broadcast to the codes; `scale` is NULL where it applies to the product */
} Codes;

static Tensor *sealed(Graph *graph, Tensor *x)
{
    const Type *type = type_contiguous(graph->ctx, x->type->dtype, &x->type->shape);
    return BUILD(graph, PRIM_LAYOUT, arg_tensor(x), arg_shape(graph->ctx, &type->strides), arg_bool(true));
}

/* Over the axes from `first` to `last`, which it keeps with a size of 1. */
static Tensor *reduce_axes(Graph *graph, Prim prim, Tensor *x, int first, int last)
{
    Shape kept = x->type->shape;
    int axes[MAX_RANK];
    for (int axis = first; axis <= last; axis++) {
        axes[axis - first] = axis;
        kept.at[axis] = expr_int(graph->ctx, 1);
    }
    return reshape_to(graph, SIMPLE(graph, prim, arg_tensor(x), arg_axes(graph->ctx, axes, last - first + 1)),
                      &kept);
}

static Tensor *step_size(Graph *graph, Tensor *range, double steps)
{
    return apply_number(graph, PRIM_MAXIMUM, apply_number(graph, PRIM_DIV, range, steps), FLT_MIN);
}

static Tensor *rounded_quotient(Graph *graph, Tensor *x, Tensor *scale)
{
    return SIMPLE(graph, PRIM_ROUND, arg_tensor(apply_to(graph, PRIM_DIV, x, scale)));
}

static double largest_code(const Codes *codes)
{
    return (1 << codes->bits) - 1;
}

static Tensor *field_shifts(const Codes *codes)
{
    Graph *graph = codes->graph;
    Expr fields = codes->shape.at[AXIS_FIELD];
    Tensor *counting = convert_to(graph, BUILD(graph, PRIM_IOTA, arg_size(fields)), DTYPE_I32);
    return reshape_to(graph, apply_number(graph, PRIM_MUL, counting, codes->bits),
                      &(Shape){2, {fields, expr_int(graph->ctx, 1)}});
}

static Codes codes_for(Graph *graph, const Tensor *weights, int bits)
{
    Context *ctx = graph->ctx;
    int64_t inputs = size_from_end(weights, 1)->constant, fields = WORD_BITS / bits, run = LONGEST_RUN;
    while (inputs % (fields * run))
        run /= 2;
    Shape shape = {CODE_RANK,
                   {size_from_end(weights, 2), expr_int(ctx, inputs / (fields * run)), expr_int(ctx, fields),
                    expr_int(ctx, run)}};
    return (Codes){.graph = graph, .bits = bits, .shape = shape};
}

static void pack_words(Codes *codes, Tensor *grouped, Tensor *scale)
{
    Graph *graph = codes->graph;
    Tensor *code = apply_to(graph, PRIM_ADD, rounded_quotient(graph, grouped, scale), codes->zero);
    code = apply_number(graph, PRIM_MINIMUM, apply_number(graph, PRIM_MAXIMUM, code, 0), largest_code(codes));
    code = convert_to(graph, code, DTYPE_I32);
    code = apply_to(graph, PRIM_SHIFT_LEFT, code, field_shifts(codes));
    codes->words = sealed(graph, reduce_axes(graph, PRIM_SUM, code, AXIS_FIELD, AXIS_FIELD));
}

static Codes quantize_int8(Graph *graph, Tensor *weights, Tensor *scale)
{
    Codes codes = codes_for(graph, weights, 8);
    codes.zero = BUILD(graph, PRIM_SCALAR, arg_float(INT8_ZERO), arg_dtype(DTYPE_F32));
    Expr one = expr_int(graph->ctx, 1);
    scale = reshape_to(graph, scale, &(Shape){CODE_RANK, {codes.shape.at[AXIS_OUTPUT], one, one, one}});
    pack_words(&codes, reshape_to(graph, weights, &codes.shape), scale);
    return codes;
}

/* The range of a group always holds 0, so that the zero is one of the codes. */
static Codes quantize_int4(Graph *graph, Tensor *weights)
{
    Codes codes = codes_for(graph, weights, 4);
    Tensor *grouped = reshape_to(graph, weights, &codes.shape);
    Tensor *low =
        apply_number(graph, PRIM_MINIMUM, reduce_axes(graph, PRIM_AMIN, grouped, AXIS_FIELD, AXIS_WORD), 0);
    Tensor *high =
        apply_number(graph, PRIM_MAXIMUM, reduce_axes(graph, PRIM_AMAX, grouped, AXIS_FIELD, AXIS_WORD), 0);
    Tensor *narrow = convert_to(
        graph, step_size(graph, apply_to(graph, PRIM_SUB, high, low), largest_code(&codes)), DTYPE_BF16);
    Tensor *scale = convert_to(graph, narrow, DTYPE_F32);
    codes.zero = rounded_quotient(graph, SIMPLE(graph, PRIM_NEG, arg_tensor(low)), scale);
    pack_words(&codes, grouped, scale);
    codes.zero = convert_to(graph, sealed(graph, convert_to(graph, codes.zero, DTYPE_BF16)), DTYPE_F32);
    codes.scale = convert_to(graph, sealed(graph, narrow), DTYPE_F32);
    return codes;
}

/* As [outputs, inputs]. */
static Tensor *decode_all(const Codes *codes, const Shape *shape, DType dtype)
{
    Graph *graph = codes->graph;
    Tensor *words = broadcast_to(graph, codes->words, &codes->shape);
    Tensor *code = apply_to(graph, PRIM_SHIFT_RIGHT, words, field_shifts(codes));
    code = convert_to(graph, apply_number(graph, PRIM_BITWISE_AND, code, largest_code(codes)), DTYPE_F32);
    Tensor *value = apply_to(graph, PRIM_SUB, code, codes->zero);
    if (codes->scale)
        value = apply_to(graph, PRIM_MUL, value, codes->scale);
    return reshape_to(graph, convert_to(graph, value, dtype), shape);
}

/* One field less the zero. It is read where it lies, as the fraction of a float in which its lowest bit is
 * worth 1, since converting integers is several times slower than reading memory allows. */
static Tensor *decode_field(const Codes *codes, int field)
{
    Graph *graph = codes->graph;
    int position = field * codes->bits % HALF_WORD_BITS, exponent = F32_FRACTION_BITS - position;
    Tensor *bits = apply_number(graph, PRIM_SHIFT_RIGHT, codes->words, field * codes->bits - position);
    bits = apply_number(graph, PRIM_BITWISE_AND, bits, ldexp(largest_code(codes), position));
    bits = apply_number(graph, PRIM_BITWISE_OR, bits, ldexp(exponent + F32_EXPONENT_BIAS, F32_FRACTION_BITS));
    Tensor *offset = apply_number(graph, PRIM_ADD, codes->zero, ldexp(1, exponent));
    return apply_to(graph, PRIM_SUB, BUILD(graph, PRIM_BITCAST, arg_tensor(bits), arg_dtype(DTYPE_F32)),
                    offset);
}

/* From [outputs, groups, 1, n] to [outputs, rows, groups, words]. */
static Tensor *for_each_row(Graph *graph, Tensor *x, const Shape *terms)
{
    return broadcast_to(graph, permute_to(graph, x, (int[]){AXIS_OUTPUT, AXIS_FIELD, AXIS_GROUP, AXIS_WORD}),
                        terms);
}

/* Decoding leaves no time to compute the inputs again for each output, so they are read from memory. */
static Tensor *decoding_product(const Codes *codes, Tensor *a)
{
    Graph *graph = codes->graph;
    Context *ctx = graph->ctx;
    const Expr *sizes = codes->shape.at;
    Expr rows = size_from_end(a, 2);
    Shape terms = {CODE_RANK, {sizes[AXIS_OUTPUT], rows, sizes[AXIS_GROUP], sizes[AXIS_WORD]}};
    Shape grouped = codes->shape;
    grouped.at[0] = rows;
    if (before_reshapes(ctx, a)->node->kind == NODE_PRIMITIVE)
        a = laid_out(graph, a, type_contiguous(ctx, a->type->dtype, &a->type->shape));
    a = reshape_to(graph, convert_to(graph, a, DTYPE_F32), &grouped);
    Tensor *total = NULL;
    for (int field = 0; field < sizes[AXIS_FIELD]->constant; field++) {
        Tensor *weights = for_each_row(graph, decode_field(codes, field), &terms);
        Tensor *inputs = slice_of(graph, a, AXIS_FIELD, expr_int(ctx, field), expr_int(ctx, 1));
        inputs = broadcast_to(
            graph, reshape_to(graph, inputs, &(Shape){3, {rows, sizes[AXIS_GROUP], sizes[AXIS_WORD]}}),
            &terms);
        total = total ? BUILD(graph, PRIM_FMA, arg_tensor(weights), arg_tensor(inputs), arg_tensor(total))
                      : apply_to(graph, PRIM_MUL, weights, inputs);
    }
    if (codes->scale)
        total = apply_to(graph, PRIM_MUL, total, for_each_row(graph, codes->scale, &terms));
    return transposed(graph, SIMPLE(graph, PRIM_SUM, arg_tensor(total), arg_axes(ctx, (int[]){2, 3}, 2)));
}

static bool has_few_rows(const Tensor *a)
{
    return size_from_end(a, 2)->max <= THIN_SIDE;
}

static Tensor *product_with_codes(const Codes *codes, Tensor *a, const Tensor *weights)
{
    if (has_few_rows(a))
        return decoding_product(codes, a);
    Tensor *b = transposed(codes->graph, decode_all(codes, &weights->type->shape, a->type->dtype));
    return BUILD(codes->graph, PRIM_MATMUL, arg_tensor(a), arg_tensor(b));
}

static Tensor *product_with_f8(Graph *graph, Tensor *a, Tensor *scaled)
{
    Tensor *codes = sealed(graph, convert_to(graph, scaled, DTYPE_F8E4M3));
    if (has_few_rows(a))
        return product_as_reduction(graph, a, transposed(graph, codes));
    return BUILD(graph, PRIM_MATMUL, arg_tensor(a),
                 arg_tensor(transposed(graph, convert_to(graph, codes, a->type->dtype))));
}

static Tensor *quantized_product(Graph *graph, Quantization format, Tensor *a, Tensor *b)
{
    Tensor *weights = convert_to(graph, transposed(graph, b), DTYPE_F32);
    if (format == QUANTIZE_INT4) {
        Codes codes = quantize_int4(graph, weights);
        return product_with_codes(&codes, a, weights);
    }
    Tensor *largest = reduce_axes(graph, PRIM_AMAX, SIMPLE(graph, PRIM_ABS, arg_tensor(weights)), 1, 1);
    Tensor *scale = step_size(graph, largest, format == QUANTIZE_INT8 ? INT8_ZERO - 1 : F8E4M3_MAX);
    Tensor *product;
    if (format == QUANTIZE_INT8) {
        Codes codes = quantize_int8(graph, weights, scale);
        product = product_with_codes(&codes, a, weights);
    } else {
        product = product_with_f8(graph, a, apply_to(graph, PRIM_DIV, weights, scale));
    }
    return apply_to(graph, PRIM_MUL, product, transposed(graph, scale));
}

static bool applies_weights(Rewriter *r, const Node *node)
{
    if (node->prim != PRIM_MATMUL || product_is_scores(node))
        return false;
    const Tensor *b = node->operands[1];
    const bool *is_fixed = rewrite_fixed(r);
    return node->results[0]->type->dtype == DTYPE_F32 && b->type->shape.rank == 2 && is_fixed[b->id] &&
           !is_fixed[node->results[0]->id] && size_from_end(b, 2)->min > 0 &&
           expr_is_multiple(size_from_end(b, 2), LEAST_GROUP);
}

/* A vocabulary's logits are small differences of large sums, which the coarser formats ruin. */
static Quantization format_for(Quantization wanted, const Tensor *b)
{
    return size_from_end(b, 1)->max / size_from_end(b, 2)->max >= VOCABULARY_RATIO ? QUANTIZE_INT8 : wanted;
}

static void copy_or_quantize(Rewriter *r, const Node *node)
{
    if (!applies_weights(r, node)) {
        rewrite_copy(r, node);
        return;
    }
    const Unit *unit = r->data;
    Tensor **operands = rewrite_operands(r, node);
    rewrite_set(
        r, node->results[0],
        quantized_product(r->to, format_for(unit->quantization, operands[1]), operands[0], operands[1]));
}

void pass_quantize(Unit *unit)
{
    if (unit->quantization != QUANTIZE_NONE)
        rewrite_module(unit->module, copy_or_quantize, unit);
}
