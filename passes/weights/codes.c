#include "passes/weights/codes.h"

#include "passes/simplify/legalize.h"
#include "passes/simplify/simplify.h"
#include "passes/util/match.h"

enum { MAX_AXES = 7, FIELDS = CODE_HALF_BITS / INT4_BITS };

/* How a matrix of [outputs, n] lies in memory. Each of its axes is padded to a multiple of its tile and cut
 * into the tile's number and some axes within it; these are then put in another order. */
typedef struct {
    int row_tile, column_tile;
    int count, columns[MAX_AXES]; /* the axes within a tile of columns */
    int order[MAX_AXES];
} Arrangement;

enum { AXIS_ROW_TILE, AXIS_ROW, AXIS_COLUMN_TILE, AXIS_COLUMN };

/* In these two the last axis counts the codes in 16 bits. */
static Arrangement nibbles_in_rows(int tile)
{
    return (Arrangement){1, tile, 2, {FIELDS, tile / FIELDS}, {0, 1, 2, 4, 3}};
}

static Arrangement arrangement_of_codes(const Target *target, int bits, int group)
{
    int fields = CODE_HALF_BITS / bits;
    if (target->is_gpu)
        return (Arrangement){
            SPAN_OUTPUTS, span_inputs(bits), 4, {SPAN_WORDS, fields, SPAN_LANES, 2}, {0, 2, 1, 5, 3, 6, 4}};
    return bits == INT4_BITS ? nibbles_in_rows(group) : (Arrangement){1, 1, 0, {0}, {0, 1, 2}};
}

static Arrangement arrangement_of_scales(const Target *target, int bits, int group)
{
    int in_span = target->is_gpu ? span_inputs(bits) / group : 1;
    return (Arrangement){target->is_gpu ? SPAN_OUTPUTS : 1, in_span, 1, {in_span}, {0, 2, 1, 3}};
}

static Tensor *padded_to_tiles(Graph *graph, Tensor *x, int tile)
{
    Context *ctx = graph->ctx;
    Expr tiles = expr_ceil_div(ctx, size_from_end(x, 1), expr_int(ctx, tile));
    return pad_last(graph, x, expr_scale(ctx, tiles, tile), (Number){0});
}

static Tensor *arranged(Graph *graph, Tensor *x, const Arrangement *how)
{
    Context *ctx = graph->ctx;
    x = transposed(graph, padded_to_tiles(graph, transposed(graph, x), how->row_tile));
    x = padded_to_tiles(graph, x, how->column_tile);
    Shape cut = {.rank = AXIS_COLUMN + how->count};
    cut.at[AXIS_ROW] = expr_int(ctx, how->row_tile);
    cut.at[AXIS_ROW_TILE] = expr_div(ctx, size_from_end(x, 2), cut.at[AXIS_ROW]);
    cut.at[AXIS_COLUMN_TILE] = expr_div(ctx, size_from_end(x, 1), expr_int(ctx, how->column_tile));
    for (int i = 0; i < how->count; i++)
        cut.at[AXIS_COLUMN + i] = expr_int(ctx, how->columns[i]);
    return permute_to(graph, reshape_to(graph, x, &cut), how->order);
}

/* The matrix of that shape again. */
static Tensor *restored(Graph *graph, Tensor *x, const Arrangement *how, const Shape *shape)
{
    Context *ctx = graph->ctx;
    int inverse[MAX_AXES];
    for (int axis = 0; axis < x->type->shape.rank; axis++)
        inverse[how->order[axis]] = axis;
    x = permute_to(graph, x, inverse);
    const Expr *cut = x->type->shape.at;
    Expr rows = expr_scale(ctx, cut[AXIS_ROW_TILE], how->row_tile);
    x = reshape_to(graph, x, &(Shape){2, {rows, expr_scale(ctx, cut[AXIS_COLUMN_TILE], how->column_tile)}});
    for (int axis = 0; axis < 2; axis++)
        x = slice_of(graph, x, axis, expr_int(ctx, 0), shape->at[axis]);
    return x;
}

Tensor *sealed(Graph *graph, Tensor *x)
{
    const Type *type = type_contiguous(graph->ctx, x->type->dtype, &x->type->shape);
    return BUILD(graph, PRIM_LAYOUT, arg_tensor(x), arg_shape(graph->ctx, &type->strides), arg_bool(true));
}

/* Returns the matrix as it is read back from a derived weight. */
static Tensor *stored(Graph *graph, Tensor *x, Arrangement how)
{
    return restored(graph, sealed(graph, arranged(graph, x, &how)), &how, &x->type->shape);
}

Tensor *reduce_last(Graph *graph, Prim prim, Tensor *x)
{
    Shape kept = x->type->shape;
    int last = kept.rank - 1;
    kept.at[last] = expr_int(graph->ctx, 1);
    return reshape_to(graph, SIMPLE(graph, prim, arg_tensor(x), arg_axes(graph->ctx, &last, 1)), &kept);
}

/* Does what `stored` does for i16s below 16, several of which share a word. */
static Tensor *stored_in_fields(Graph *graph, Tensor *codes, Arrangement how)
{
    Tensor *fields = arranged(graph, codes, &how);
    const Shape *shape = &fields->type->shape;
    Tensor *shifts = apply_number(graph, PRIM_MUL, counting_along(graph, shape, shape->rank - 1), INT4_BITS);
    shifts = convert_to(graph, shifts, DTYPE_I16);
    Tensor *words =
        sealed(graph, reduce_last(graph, PRIM_SUM, apply_to(graph, PRIM_SHIFT_LEFT, fields, shifts)));
    fields = apply_to(graph, PRIM_SHIFT_RIGHT, broadcast_to(graph, words, shape), shifts);
    return restored(graph, apply_number(graph, PRIM_BITWISE_AND, fields, INT4_MAX), &how,
                    &codes->type->shape);
}

Tensor *bitcast_to(Graph *graph, Tensor *x, DType dtype)
{
    return BUILD(graph, PRIM_BITCAST, arg_tensor(x), arg_dtype(dtype));
}

/* Stores an element for each group, given as [outputs, groups, 1], and reads it for each input of `codes`. */
static Tensor *stored_for_groups(Graph *graph, const Target *target, Tensor *x, const Tensor *codes, int bits)
{
    const Shape *shape = &codes->type->shape;
    Shape cut = x->type->shape;
    cut.at[2] = expr_div(graph->ctx, shape->at[1], cut.at[1]);
    Tensor *kept = stored(graph, reshape_to(graph, x, &(Shape){2, {cut.at[0], cut.at[1]}}),
                          arrangement_of_scales(target, bits, (int)cut.at[2]->constant));
    return reshape_to(graph, broadcast_to(graph, reshape_to(graph, kept, &x->type->shape), &cut), shape);
}

/* A word has the bits of a group's scale below its zero. */
static Tensor *words_of(Graph *graph, Tensor *scale, Tensor *zero)
{
    Tensor *bits = convert_to(graph, bitcast_to(graph, scale, DTYPE_I16), DTYPE_I32);
    bits = apply_number(graph, PRIM_BITWISE_AND, bits, UINT16_MAX);
    zero = apply_number(graph, PRIM_SHIFT_LEFT, convert_to(graph, zero, DTYPE_I32), CODE_HALF_BITS);
    return apply_to(graph, PRIM_BITWISE_OR, bits, zero);
}

static Tensor *scale_in(Graph *graph, Tensor *words, DType half)
{
    return convert_to(graph, bitcast_to(graph, convert_to(graph, words, DTYPE_I16), half), DTYPE_F32);
}

Tensor *stored_nibbles(Graph *graph, Tensor *codes)
{
    int tile = int4_group(size_from_end(codes, 1)->constant);
    return stored_in_fields(graph, codes, nibbles_in_rows(tile < FIELDS ? FIELDS : tile));
}

static Tensor *moved_bits(Graph *graph, Tensor *x, int mask, Prim shift, int count)
{
    if (shift == PRIM_SHIFT_LEFT)
        return apply_number(graph, shift, apply_number(graph, PRIM_BITWISE_AND, x, mask), count);
    return apply_number(graph, PRIM_BITWISE_AND, apply_number(graph, shift, x, count), mask);
}

static Tensor *moved_f4(Graph *graph, Tensor *x, Prim shift)
{
    return apply_to(graph, PRIM_BITWISE_OR, moved_bits(graph, x, F4_SIGN, shift, F4_SIGN_SHIFT),
                    moved_bits(graph, x, F4_MAGNITUDE, shift, F4_MAGNITUDE_SHIFT));
}

static Tensor *nibbles_of_f4(Graph *graph, Tensor *values)
{
    Tensor *small = convert_to(graph, apply_number(graph, PRIM_DIV, values, F4_FACTOR), DTYPE_F16);
    return moved_f4(graph, bitcast_to(graph, small, DTYPE_I16), PRIM_SHIFT_RIGHT);
}

static Tensor *f4_of_nibbles(Graph *graph, Tensor *nibbles)
{
    Tensor *small = bitcast_to(graph, moved_f4(graph, nibbles, PRIM_SHIFT_LEFT), DTYPE_F16);
    return apply_number(graph, PRIM_MUL, convert_to(graph, small, DTYPE_F32), F4_FACTOR);
}

Tensor *stored_f4(Graph *graph, Tensor *codes)
{
    return f4_of_nibbles(graph, stored_nibbles(graph, nibbles_of_f4(graph, codes)));
}

Tensor *stored_mxfp4(Graph *graph, const Target *target, Tensor *codes, Tensor *scale)
{
    Arrangement how = arrangement_of_codes(target, INT4_BITS, LEAST_GROUP);
    codes = f4_of_nibbles(graph, stored_in_fields(graph, nibbles_of_f4(graph, codes), how));
    scale = convert_to(graph, stored_for_groups(graph, target, scale, codes, INT4_BITS), DTYPE_F32);
    return apply_to(graph, PRIM_MUL, codes, scale);
}

Tensor *stored_int4(Graph *graph, const Target *target, Tensor *codes, Tensor *scale, Tensor *zero)
{
    int group = (int)(size_from_end(codes, 1)->constant / size_from_end(scale, 2)->constant);
    codes = stored_in_fields(graph, codes, arrangement_of_codes(target, INT4_BITS, group));
    Tensor *words = stored_for_groups(graph, target, words_of(graph, scale, zero), codes, INT4_BITS);
    zero = apply_number(graph, PRIM_BITWISE_AND, apply_number(graph, PRIM_SHIFT_RIGHT, words, CODE_HALF_BITS),
                        INT4_MAX);
    zero = convert_to(graph, zero, DTYPE_F32);
    scale = scale_in(graph, words, scale->type->dtype);
    Tensor *offset = SIMPLE(graph, PRIM_NEG, arg_tensor(apply_to(graph, PRIM_MUL, zero, scale)));
    codes = convert_to(graph, codes, DTYPE_F32);
    return BUILD(graph, PRIM_FMA, arg_tensor(codes), arg_tensor(scale), arg_tensor(offset));
}

Tensor *stored_bytes(Graph *graph, const Target *target, Tensor *codes)
{
    return stored(graph, codes, arrangement_of_codes(target, 8, 1));
}

Tensor *stored_int8(Graph *graph, const Target *target, Tensor *codes, Tensor *scale, Tensor *zero)
{
    codes = convert_to(graph, stored_bytes(graph, target, codes), DTYPE_F32);
    Tensor *words = stored_for_groups(graph, target, words_of(graph, scale, zero), codes, 8);
    zero = convert_to(graph, apply_number(graph, PRIM_SHIFT_RIGHT, words, CODE_HALF_BITS), DTYPE_I8);
    Tensor *steps = apply_to(graph, PRIM_SUB, codes, convert_to(graph, zero, DTYPE_F32));
    return apply_to(graph, PRIM_MUL, steps, scale_in(graph, words, scale->type->dtype));
}

Tensor *in_span_order(Graph *graph, Tensor *x)
{
    Context *ctx = graph->ctx;
    Expr two = expr_int(ctx, 2), spans = expr_div(ctx, size_from_end(x, 1), expr_int(ctx, span_inputs(8)));
    Shape cut = {
        6, {size_from_end(x, 2), spans, expr_int(ctx, SPAN_LANES), expr_int(ctx, SPAN_WORDS), two, two}};
    return reshape_to(graph, permute_to(graph, reshape_to(graph, x, &cut), (int[]){0, 1, 3, 5, 2, 4}),
                      &x->type->shape);
}

Tensor *scale_with_nans(Graph *graph, Tensor *codes, Tensor *scale)
{
    if (codes->type->dtype != DTYPE_F8E4M3)
        return scale;
    Shape cut = scale->type->shape;
    cut.at[2] = expr_div(graph->ctx, size_from_end(codes, 1), cut.at[1]);
    Tensor *largest =
        reduce_last(graph, PRIM_AMAX, reshape_to(graph, convert_to(graph, codes, DTYPE_F32), &cut));
    Tensor *is_number = apply_to(graph, PRIM_EQ, largest, largest);
    return BUILD(graph, PRIM_WHERE, arg_tensor(is_number), arg_tensor(scale), arg_tensor(largest));
}

Tensor *times_stored_scales(Graph *graph, const Target *target, Tensor *codes, Tensor *scale)
{
    Tensor *kept = stored_for_groups(graph, target, scale, codes, 8);
    return apply_to(graph, PRIM_MUL, convert_to(graph, codes, DTYPE_F32), kept);
}

Tensor *stored_scaled_bytes(Graph *graph, const Target *target, Tensor *codes, Tensor *scale)
{
    return times_stored_scales(graph, target, stored_bytes(graph, target, codes), scale);
}

/* Sums in runs of a few terms first, since the CPU's reductions are in f64. */
static Tensor *gemv_in_stages(Graph *graph, Tensor *a, Tensor *weights, int group)
{
    Context *ctx = graph->ctx;
    int64_t inputs = size_from_end(a, 1)->constant;
    Expr one = expr_int(ctx, 1), outputs = size_from_end(weights, 2), rows = size_from_end(a, 2);
    Shape terms = {
        5,
        {outputs, one, expr_int(ctx, inputs / group), expr_int(ctx, FIELDS), expr_int(ctx, group / FIELDS)}};
    weights = reshape_to(graph, convert_to(graph, weights, DTYPE_F32), &terms);
    terms.at[0] = one;
    terms.at[1] = rows;
    a = reshape_to(graph, convert_to(graph, a, DTYPE_F32), &terms);
    terms.at[0] = outputs;
    terms.at[3] = one;
    Tensor *total = NULL;
    for (int i = 0; i < FIELDS; i++) {
        Tensor *weight = broadcast_to(graph, slice_of(graph, weights, 3, expr_int(ctx, i), one), &terms);
        Tensor *input = broadcast_to(graph, slice_of(graph, a, 3, expr_int(ctx, i), one), &terms);
        total = total ? BUILD(graph, PRIM_FMA, arg_tensor(weight), arg_tensor(input), arg_tensor(total))
                      : apply_to(graph, PRIM_MUL, weight, input);
    }
    return transposed(graph, SIMPLE(graph, PRIM_SUM, arg_tensor(total), arg_axes(ctx, (int[]){2, 3, 4}, 3)));
}

Tensor *matmul_with_stored(Graph *graph, const Target *target, Tensor *a, Tensor *dequantized, int group)
{
    Expr rows = size_from_end(a, 2);
    if (!target->is_gpu && rows->max <= GEMV_SIDE)
        return gemv_in_stages(graph, a, dequantized, group);
    if (expr_is(rows, 1) &&
        size_from_end(a, 1)->max * dtype_bytes(a->type->dtype) <= MAX_QUANTIZED_GEMV_BYTES)
        return matmul_as_gemv(graph, a, transposed(graph, convert_to(graph, dequantized, DTYPE_F32)));
    dequantized = convert_to(graph, dequantized, a->type->dtype);
    return BUILD(graph, PRIM_MATMUL, arg_tensor(a), arg_tensor(transposed(graph, dequantized)));
}
