#include "passes/util/positions.h"

#include "passes/simplify/simplify.h"
#include "passes/util/inline.h"

/* Finds out whether an index is more than arithmetic on positions. */
typedef struct {
    Inliner inliner;
    bool enters_cats, reads_data;
} DataProbe;

/* Stops at the first tensor that is more than arithmetic on positions. */
static Scalar fetch_data(Inliner *inliner, const Tensor *tensor, const Index *index, Expr mask)
{
    (void)index;
    (void)mask;
    const Node *node = tensor->node;
    bool is_arithmetic = node_is(node, FAMILY_SOURCE) || node_is(node, FAMILY_VIEW) ||
                         (node_is(node, FAMILY_POINTWISE) && node->prim != PRIM_LAYOUT) ||
                         (node->prim == PRIM_CAT && ((DataProbe *)inliner)->enters_cats);
    if (is_arithmetic && !dtype_is_float(tensor->type->dtype))
        return NULL;
    ((DataProbe *)inliner)->reads_data = true;
    return scalar_constant(inliner->ctx, tensor->type->dtype, (Number){0});
}

bool gather_positions(Context *ctx, const Node *node, Shape *positions)
{
    if (node->prim != PRIM_GATHER || shape_is_empty(&node->results[0]->type->shape))
        return false;
    DataProbe probe = {.inliner = {.ctx = ctx, .fetch = fetch_data}};
    Index index = index_of_axes(ctx, &node->results[0]->type->shape);
    Expr valid = expr_int(ctx, 1);
    *positions = inline_indices(&probe.inliner, node, &index, valid, &valid);
    return !probe.reads_data && !probe.inliner.checks.count;
}

bool tensor_reads_data(Context *ctx, const Tensor *tensor, const Index *index, Expr mask)
{
    DataProbe probe = {.inliner = {.ctx = ctx, .fetch = fetch_data}};
    inline_tensor(&probe.inliner, tensor, index, mask);
    return probe.reads_data;
}

Expr tensor_as_index(Context *ctx, const Tensor *tensor, const Index *index)
{
    DataProbe probe = {.inliner = {.ctx = ctx, .fetch = fetch_data}, .enters_cats = true};
    Scalar element = inline_tensor(&probe.inliner, tensor, index, expr_int(ctx, 1));
    return probe.reads_data || probe.inliner.checks.count ? NULL : scalar_as_index(ctx, element);
}

bool node_makes_patches(Context *ctx, const Node *node)
{
    Shape positions;
    return node->prim == PRIM_PAD || gather_positions(ctx, node, &positions);
}

/* Builds as a tensor any index that views can make. */
static Tensor *tensor_of_position(Graph *graph, const Shape *shape, Expr position)
{
    Context *ctx = graph->ctx;
    if (!position->vars)
        return broadcast_to(graph, BUILD(graph, PRIM_SCALAR, arg_size(position), arg_dtype(DTYPE_I64)),
                            shape);
    if (position->kind == EXPR_VAR)
        return counting_along(graph, shape, (int)position->constant - FIRST_AXIS_SLOT);
    if (position->kind != EXPR_SUM) {
        static const Prim PRIMS[] = {
            [EXPR_DIV] = PRIM_FLOOR_DIV, [EXPR_MOD] = PRIM_FLOOR_MOD, [EXPR_PRODUCT] = PRIM_MUL};
        ASSERT(position->kind == EXPR_DIV || position->kind == EXPR_MOD || position->kind == EXPR_PRODUCT);
        Tensor *first = tensor_of_position(graph, shape, position->a);
        return apply_to(graph, PRIMS[position->kind], first, tensor_of_position(graph, shape, position->b));
    }
    Tensor *sum = tensor_of_position(graph, shape, expr_int(ctx, position->constant));
    for (const Term *term = position->terms; term < position->terms + position->term_count; term++) {
        Tensor *factor = tensor_of_position(graph, shape, term->factor);
        Tensor *coefficient = tensor_of_position(graph, shape, expr_int(ctx, term->coefficient));
        sum = apply_to(graph, PRIM_ADD, sum, apply_to(graph, PRIM_MUL, factor, coefficient));
    }
    return sum;
}

Tensor *gather_at(Graph *graph, Tensor *x, const Shape *shape, const Index *positions)
{
    if (!positions->rank)
        return broadcast_to(graph, x, shape);
    Tensor *indices[MAX_RANK];
    for (int axis = 0; axis < positions->rank; axis++)
        indices[axis] = tensor_of_position(graph, shape, positions->at[axis]);
    return BUILD(graph, PRIM_GATHER, arg_tensor(x), arg_tensors(graph->ctx, indices, positions->rank),
                 arg_bool(false));
}
