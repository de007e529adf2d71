/* Picks the rule by a primitive's family, and has those of sources and pointwise primitives. */
#include "ir/graph/control.h"
#include "ir/graph/cuda_kernel.h"
#include "ir/infer/internal.h"

static const Type *infer_source(Context *ctx, const Node *node)
{
    if (node->prim == PRIM_SCALAR)
        return type_contiguous(ctx, node->args[1].dtype, &(Shape){0});
    if (node->prim == PRIM_REQUIRE)
        return type_contiguous(ctx, DTYPE_BOOL, &(Shape){0});
    return type_contiguous(ctx, DTYPE_I64, &(Shape){1, {node->args[0].size}});
}

static const Type *infer_cast(Context *ctx, const Node *node)
{
    const Type *x = infer_accepted(ctx, node, 0);
    DType to = node->args[1].dtype;
    if (node->prim == PRIM_BITCAST &&
        (!infer_accepts(node->prim, to) || dtype_bytes(to) != dtype_bytes(x->dtype)))
        REJECT(ctx, node, "cannot read %s as %s", type_text(ctx, x), dtype_name(to));
    return infer_laid_out_like(ctx, to, x);
}

static const Type *infer_copy(Context *ctx, const Node *node)
{
    const Type *x = node->operands[0]->type;
    Shape strides = infer_one_for_each_axis(ctx, node, node->args[1], x);
    return type_strided(ctx, x->dtype, &x->shape, &strides);
}

static DType pointwise_dtype(Context *ctx, const Node *node, const Type *x)
{
    if (node->prim == PRIM_REAL || node->prim == PRIM_IMAG)
        return dtype_part(x->dtype);
    if (node->prim != PRIM_COMPLEX)
        return prim_is_comparison(node->prim) ? DTYPE_BOOL : x->dtype;
    if (dtype_is_half(x->dtype))
        REJECT(ctx, node, "does not take %s: convert it to f32 first", type_text(ctx, x));
    return dtype_complex(x->dtype);
}

static const Type *infer_pointwise(Context *ctx, const Node *node)
{
    if (node->prim == PRIM_CONVERT || node->prim == PRIM_BITCAST)
        return infer_cast(ctx, node);
    if (node->prim == PRIM_COPY || node->prim == PRIM_LAYOUT)
        return infer_copy(ctx, node);
    const Type *types[MAX_POINTWISE_OPERANDS] = {node->operands[0]->type};
    int first_value = node->prim == PRIM_WHERE;
    if (first_value && types[0]->dtype != DTYPE_BOOL)
        REJECT(ctx, node, "needs a bool condition, not %s", type_text(ctx, types[0]));
    const Type *x = infer_accepted(ctx, node, first_value);
    for (int i = first_value; i < node->operand_count; i++) {
        types[i] = node->operands[i]->type;
        infer_check_same_dtype(ctx, node, x, types[i]);
        infer_check_same_shape(ctx, node, types[0], types[i]);
    }
    int order[MAX_RANK];
    type_order(ctx, types, node->operand_count, order);
    return type_ordered(ctx, pointwise_dtype(ctx, node, x), &x->shape, order);
}

static const Type *infer_measure(Context *ctx, const Node *node)
{
    const Type *x = node->operands[0]->type;
    Expr dim = node->args[1].size;
    if (x->dtype != DTYPE_I64 || x->shape.rank || dim->kind != EXPR_DIM || dim->constant == RANK_DIM)
        REJECT(ctx, node, "needs i64[] and a dim, but got %s and %s", type_text(ctx, x), expr_text(ctx, dim));
    return type_contiguous(ctx, DTYPE_BOOL, &(Shape){1, {expr_int(ctx, 0)}});
}

int infer_result_count(Context *ctx, const Node *node)
{
    if (node_is(node, FAMILY_CONTROL))
        return control_check(ctx, node);
    if (node->prim == PRIM_CUDA_KERNEL)
        return cuda_kernel_check(ctx, node);
    if (node->prim == PRIM_ATTEND && node->args[4].boolean)
        return 3;
    if (node->prim == PRIM_RECUR && node->args[2].count)
        return node->args[2].count;
    return node->prim == PRIM_SCAN && node->operand_count ? node->operand_count : 1;
}

const Type *infer_type(Context *ctx, const Node *node, int result)
{
    switch (prim_info(node->prim)->family) {
    case FAMILY_SOURCE:
        return infer_source(ctx, node);
    case FAMILY_POINTWISE:
        return infer_pointwise(ctx, node);
    case FAMILY_VIEW:
        return infer_view(ctx, node);
    case FAMILY_JOIN:
        return node->prim == PRIM_PAD ? infer_pad(ctx, node) : infer_cat(ctx, node);
    case FAMILY_GATHER:
        return infer_picked(ctx, node);
    case FAMILY_SCATTER:
        return infer_scatter(ctx, node);
    case FAMILY_REDUCE:
        return infer_reduce(ctx, node);
    case FAMILY_SCAN:
        return (node->prim == PRIM_SCAN ? infer_scan : infer_recur)(ctx, node, result);
    case FAMILY_SORT:
        return infer_argsort(ctx, node);
    case FAMILY_CONTRACT:
        return node_holds_scores(node) ? infer_weighing(ctx, node, result) : infer_matmul(ctx, node);
    case FAMILY_COLLECTIVE:
        return infer_collective(ctx, node);
    case FAMILY_MEASURE:
        return infer_measure(ctx, node);
    case FAMILY_HANDWRITTEN:
        return cuda_kernel_type(ctx, node, result);
    case FAMILY_CONTROL:
        return control_type(ctx, node, result);
    }
    UNREACHABLE();
}
