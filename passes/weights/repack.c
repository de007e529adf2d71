/* Keeps weights that come quantized in their own codes, scales and zeros. Where those fit a format of the
 * quantized kernels, they are laid out for them, as are stacks of such matrices. All others lie row by row,
 * and the ordinary kernels dequantize them as they read. */
#include "passes/weights/repack.h"

#include <string.h>

#include "passes/passes.h"
#include "passes/simplify/fold.h"
#include "passes/simplify/legalize.h"
#include "passes/simplify/simplify.h"
#include "passes/util/indexing.h"
#include "passes/util/match.h"
#include "passes/weights/codes.h"

/* All matrices of a stack as one, in the new graph. */
typedef struct {
    const Node *node;
    Tensor *codes, *zeros, *scales; /* f32[outputs, inputs] */
    int64_t inputs, group;
} Matrix;

static bool has_format(const Node *node, const char *format)
{
    return strcmp(node->args[FORMAT].string, format) == 0;
}

static bool has_zeros(const Node *node)
{
    Number zero;
    return !constant_value(node->operands[ZEROS], &zero) || zero.f != 0;
}

bool dequantize_alike(const Node *a, const Node *b)
{
    if (!a || !b)
        return a == b;
    return has_format(a, b->args[FORMAT].string) && a->args[GROUP].size == b->args[GROUP].size &&
           a->args[SCALE_TYPE].dtype == b->args[SCALE_TYPE].dtype && has_zeros(a) == has_zeros(b) &&
           strcmp(a->args[SUMS].string, b->args[SUMS].string) == 0;
}

const Node *find_dequantize(const Tensor *tensor, int axis)
{
    const Node *node = tensor->node;
    DType dtype = tensor->type->dtype;
    if (shape_is_empty(&tensor->type->shape) || !(dtype == DTYPE_F32 || dtype_is_half(dtype)) || axis < 0)
        return NULL;
    if (node->prim == PRIM_DEQUANTIZE)
        return axis == tensor->type->shape.rank - 1 && node->args[GROUP].size->min > 0 &&
                       dtype_is_float(node->args[SCALE_TYPE].dtype)
                   ? node
                   : NULL;
    if (node->prim == PRIM_CONVERT)
        return find_dequantize(node->operands[0], axis);
    if (node->prim == PRIM_RESHAPE) {
        const Tensor *source = node->operands[0];
        int last = source->type->shape.rank - 1;
        bool keeps_axis = axis == tensor->type->shape.rank - 1 && last >= 0 &&
                          size_from_end(source, 1) == size_from_end(tensor, 1);
        return keeps_axis ? find_dequantize(source, last) : NULL;
    }
    if (node->prim == PRIM_PERMUTE)
        return find_dequantize(node->operands[0], arg_as_axis(node->args[1].items[axis]));
    if ((node->prim != PRIM_CAT && node->prim != PRIM_SLICE) || arg_as_axis(node->args[1]) == axis)
        return NULL;
    const Node *first = find_dequantize(node->operands[0], axis);
    for (int i = 1; first && i < node->operand_count; i++)
        if (!dequantize_alike(first, find_dequantize(node->operands[i], axis)))
            return NULL;
    return first;
}

Tensor *dequantize_part(Rewriter *r, const Tensor *old, DequantizeArgument part, DType dtype)
{
    const Node *node = old->node;
    if (node->prim == PRIM_DEQUANTIZE)
        return convert_to(r->to, rewrite_get(r, node->operands[part]), dtype);
    if (node->prim == PRIM_CONVERT)
        return dequantize_part(r, node->operands[0], part, dtype);
    Tensor **pieces = NEW_ARRAY(&r->ctx->arena, Tensor *, node->operand_count);
    bool are_same = true;
    Number first = {0}, value;
    for (int i = 0; i < node->operand_count; i++) {
        pieces[i] = dequantize_part(r, node->operands[i], part, dtype);
        are_same = are_same && constant_value(pieces[i], i ? &value : &first) && (!i || value.f == first.f);
    }
    if (are_same)
        return build_constant(r->to, first, dtype, &old->type->shape);
    return node->prim == PRIM_CAT ? cat_of(r->to, pieces, node->operand_count, arg_as_axis(node->args[1]))
                                  : simplify(r->to, rewrite_on(r, node, pieces[0])->node);
}

/* `axis` is the last, or the first of two. */
static Matrix matrix_of(Rewriter *r, const Tensor *old, int axis)
{
    const Shape *shape = &old->type->shape;
    Expr inputs = shape->at[axis];
    Shape flat = {2, {expr_div(r->ctx, shape_elements(r->ctx, shape), inputs), inputs}};
    Tensor *parts[FORMAT];
    for (DequantizeArgument i = 0; i < FORMAT; i++) {
        Tensor *part = dequantize_part(r, old, i, DTYPE_F32);
        parts[i] = axis == shape->rank - 1 ? reshape_to(r->to, part, &flat) : transposed(r->to, part);
    }
    const Node *node = find_dequantize(old, axis);
    return (Matrix){
        node,          parts[CODES],     parts[ZEROS],
        parts[SCALES], inputs->constant, integer_gcd(inputs->constant, node->args[GROUP].size->constant)};
}

static Shape in_groups(Context *ctx, const Tensor *x, int64_t group)
{
    Expr groups = expr_int(ctx, size_from_end(x, 1)->constant / group);
    return (Shape){3, {size_from_end(x, 2), groups, expr_int(ctx, group)}};
}

/* Gives [outputs, groups, 1]. */
static Tensor *first_of_groups(Graph *graph, Tensor *x, int64_t group, DType dtype)
{
    Context *ctx = graph->ctx;
    Shape cut = in_groups(ctx, x, group);
    return convert_to(
        graph, slice_of(graph, reshape_to(graph, x, &cut), 2, expr_int(ctx, 0), expr_int(ctx, 1)), dtype);
}

static Tensor *stored_by_group(Graph *graph, Tensor *x, int64_t group, DType dtype)
{
    if (constant_value(x, &(Number){0}))
        return x;
    Shape cut = in_groups(graph->ctx, x, group);
    Tensor *kept = convert_to(graph, sealed(graph, first_of_groups(graph, x, group, dtype)), DTYPE_F32);
    return reshape_to(graph, broadcast_to(graph, kept, &cut), &x->type->shape);
}

DType dequantize_byte_type(const Node *node)
{
    return has_format(node, "int8")     ? DTYPE_I8
           : has_format(node, "f8e4m3") ? DTYPE_F8E4M3
           : has_format(node, "f8e5m2") ? DTYPE_F8E5M2
                                        : DTYPE_F32;
}

static Tensor *stored_in_rows(Graph *graph, const Matrix *m)
{
    Tensor *codes;
    if (has_format(m->node, "int4"))
        codes = stored_nibbles(graph, convert_to(graph, m->codes, DTYPE_I16));
    else if (has_format(m->node, "f4e2m1"))
        codes = stored_f4(graph, m->codes);
    else
        codes = sealed(graph, convert_to(graph, m->codes, dequantize_byte_type(m->node)));
    Tensor *steps = apply_to(graph, PRIM_SUB, convert_to(graph, codes, DTYPE_F32),
                             stored_by_group(graph, m->zeros, m->group, DTYPE_I8));
    return apply_to(graph, PRIM_MUL, steps,
                    stored_by_group(graph, m->scales, m->group, m->node->args[SCALE_TYPE].dtype));
}

static bool is_int4_for_kernels(const Matrix *m)
{
    return has_format(m->node, "int4") && dtype_is_half(m->node->args[SCALE_TYPE].dtype) &&
           m->group % LEAST_GROUP == 0;
}

static bool are_bytes_for_kernels(const Matrix *m)
{
    return has_format(m->node, "int8") || has_format(m->node, "f8e4m3");
}

/* Gives the f32 weights in the form that the quantized kernels scale by group, or NULL. `input` is the type
 * of what they multiply. */
static Tensor *stored_in_spans(Graph *graph, const Target *target, const Matrix *m, DType input)
{
    DType scale_type = m->node->args[SCALE_TYPE].dtype;
    if (is_int4_for_kernels(m)) {
        Tensor *codes = convert_to(graph, m->codes, DTYPE_I16);
        Tensor *scale = first_of_groups(graph, m->scales, int4_group(m->group), scale_type);
        return stored_int4(graph, target, codes, scale,
                           first_of_groups(graph, m->zeros, int4_group(m->group), DTYPE_I32));
    }
    if (!target_has_mma_sync(target) || m->group % LEAST_GROUP)
        return NULL;
    if (has_format(m->node, "f4e2m1") && scale_type == DTYPE_F8E8M0)
        return stored_mxfp4(graph, target, m->codes,
                            first_of_groups(graph, m->scales, LEAST_GROUP, scale_type));
    if (!are_bytes_for_kernels(m) || !dtype_is_half(input) ||
        (has_zeros(m->node) && !dtype_is_half(scale_type)))
        return NULL;
    int64_t group = integer_gcd(m->group, span_inputs(8));
    Tensor *codes = convert_to(graph, m->codes, dequantize_byte_type(m->node));
    Tensor *scale = first_of_groups(graph, m->scales, group, has_zeros(m->node) ? scale_type : DTYPE_F32);
    if (has_zeros(m->node))
        return stored_int8(graph, target, codes, scale, first_of_groups(graph, m->zeros, group, DTYPE_I32));
    return stored_scaled_bytes(graph, target, codes, scale_with_nans(graph, codes, scale));
}

static Tensor *repacked_matmul(Graph *graph, const Target *target, Tensor *a, const Matrix *m)
{
    int tile = int4_group(is_int4_for_kernels(m) ? m->group : m->inputs);
    if (!are_bytes_for_kernels(m) || has_zeros(m->node) || m->group != m->inputs) {
        Tensor *weights = stored_in_spans(graph, target, m, a->type->dtype);
        return matmul_with_stored(graph, target, a, weights ? weights : stored_in_rows(graph, m), tile);
    }
    Tensor *codes = convert_to(graph, m->codes, dequantize_byte_type(m->node));
    Tensor *scales = scale_with_nans(graph, codes, first_of_groups(graph, m->scales, m->group, DTYPE_F32));
    scales = reshape_to(graph, scales, &(Shape){1, {size_from_end(codes, 2)}});
    codes = stored_bytes(graph, target, codes);
    return apply_to(graph, PRIM_MUL, matmul_with_stored(graph, target, a, codes, tile), scales);
}

/* The type in which an old tensor is used. */
static DType used_type(const Tensor *tensor)
{
    const Node *user = only_user(tensor);
    return (user && user->prim == PRIM_CONVERT ? user->results[0] : tensor)->type->dtype;
}

/* For weights that are not one matmul's operand, as experts are. */
static Tensor *repacked_alone(Rewriter *r, const Tensor *old)
{
    const Shape *shape = &old->type->shape;
    Matrix m = matrix_of(r, old, shape->rank - 1);
    bool is_for_kernels = target_has_mma_sync(r->data) && shape->rank > 2 &&
                          expr_is_multiple(size_from_end(old, 2), SPAN_OUTPUTS);
    Tensor *weights = is_for_kernels ? stored_in_spans(r->to, r->data, &m, used_type(old)) : NULL;
    return convert_to(r->to, reshape_to(r->to, weights ? weights : stored_in_rows(r->to, &m), shape),
                      old->type->dtype);
}

/* Gives the same view or choice of dequantized weights, without their rounding to 16 bits. */
static Tensor *before_rounding(Graph *graph, Tensor *x)
{
    const Node *node = x->node;
    if (node->prim == PRIM_CONVERT && dtype_is_half(x->type->dtype) &&
        node->operands[0]->type->dtype == DTYPE_F32)
        return node->operands[0];
    if (!node_is(node, FAMILY_VIEW) && node->prim != PRIM_GATHER)
        return x;
    Arg *args = arena_copy(&graph->ctx->arena, node->args, node->arg_count * sizeof(Arg));
    args[0].tensor = before_rounding(graph, node->operands[0]);
    const Frame *outer = graph->ctx->frame;
    graph->ctx->frame = &(Frame){.loc = node->loc};
    Tensor *result = build_primitive(graph, node->prim, args, node->arg_count)->results[0];
    graph->ctx->frame = outer;
    return result;
}

static bool is_quantized_weight(Rewriter *r, const Tensor *old, int axis)
{
    return rewrite_fixed(r)[old->id] && find_dequantize(old, axis);
}

/* Gives NULL to leave the matmul as it is. */
static Tensor *with_quantized_operand(Rewriter *r, const Node *node)
{
    Tensor **x = rewrite_operands(r, node), *of_codes = matmul_of_fp8(r, r->data, node);
    if (of_codes)
        return of_codes;
    if (x[1]->type->shape.rank == 2 && is_quantized_weight(r, node->operands[1], 0) &&
        expr_is_multiple(size_from_end(x[1], 2), LEAST_GROUP)) {
        Matrix matrix = matrix_of(r, node->operands[1], 0);
        return repacked_matmul(r->to, r->data, x[0], &matrix);
    }
    bool is_thin = size_from_end(x[0], 2)->max <= GEMV_SIDE && !shape_is_empty(&x[0]->type->shape);
    return is_thin && tensor_is_dequantized(x[1]) ? matmul_as_gemv(r->to, x[0], before_rounding(r->to, x[1]))
                                                  : NULL;
}

static Tensor *repacked(Rewriter *r, const Node *node)
{
    if (node->prim == PRIM_MATMUL && !matmul_is_scores(node))
        return with_quantized_operand(r, node);
    if (node->prim != PRIM_DEQUANTIZE && node->prim != PRIM_CAT)
        return NULL;
    if (is_quantized_weight(r, node->results[0], node->results[0]->type->shape.rank - 1))
        return repacked_alone(r, node->results[0]);
    if (node->prim == PRIM_CAT)
        return NULL;
    Tensor **x = rewrite_operands(r, node);
    return apply_to(r->to, PRIM_MUL, apply_to(r->to, PRIM_SUB, x[CODES], x[ZEROS]), x[SCALES]);
}

static void copy_or_repack(Rewriter *r, const Node *node)
{
    Tensor *result = repacked(r, node);
    if (result)
        rewrite_set(r, node->results[0], result);
    else
        rewrite_copy(r, node);
}

void pass_repack(Unit *unit)
{
    rewrite_module(unit->module, copy_or_repack, &unit->target);
}
