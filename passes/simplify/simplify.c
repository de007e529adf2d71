/* Removes the work that generic operator bodies leave behind, and shrinks the shapes that work is done on.
 *
 * Every rule keeps NaN, infinities, the sign of zero and each rounding. A rule looks at a node whose operands
 * are already simple, and what it builds is simplified in turn, so one run leaves nothing for a second. The
 * nodes that it replaces stay until dce. */
#include "passes/simplify/simplify.h"

#include <math.h>

#include "ir/infer/rules.h"
#include "passes/passes.h"
#include "passes/simplify/fold.h"
#include "passes/util/rewrite.h"

/* Whether every value of `from` is also one of `to`. */
static bool converts_exactly(DType from, DType to)
{
    if (from == DTYPE_BOOL)
        return to != DTYPE_F8E8M0;
    if (dtype_bytes(to) <= dtype_bytes(from) || (from == DTYPE_F8E8M0 && to == DTYPE_F16))
        return false;
    if (dtype_is_float(from))
        return dtype_is_float(to);
    return !dtype_is_float(to) || dtype_round(to, (double)dtype_max(from)) == (double)dtype_max(from);
}

static Tensor *simplify_convert(Graph *graph, const Node *node)
{
    Tensor *x = node->operands[0];
    if (x->type->dtype == node->args[1].dtype)
        return x;
    /* Repeated heads are rounded before they are repeated, so that no kernel stores the repetition. */
    if (x->node->prim == PRIM_RESHAPE && x->node->operands[0]->node->prim == PRIM_BROADCAST &&
        node->prim == PRIM_CONVERT && x->type->dtype == DTYPE_F32 && dtype_is_half(node->args[1].dtype))
        return reshape_to(graph, SIMPLE(graph, PRIM_CONVERT, x->node->args[0], node->args[1]),
                          &x->type->shape);
    if (node->prim != PRIM_CONVERT || x->node->prim != PRIM_CONVERT)
        return NULL;
    Tensor *source = x->node->operands[0];
    if (!converts_exactly(source->type->dtype, x->type->dtype))
        return NULL;
    return SIMPLE(graph, PRIM_CONVERT, arg_tensor(source), node->args[1]);
}

static bool commutes(Prim prim)
{
    return prim == PRIM_ADD || prim == PRIM_MUL || prim == PRIM_MAXIMUM || prim == PRIM_MINIMUM ||
           prim == PRIM_BITWISE_AND || prim == PRIM_BITWISE_OR || prim == PRIM_BITWISE_XOR;
}

/* Whether prim(x, c) is x for every x. */
static bool is_identity(Prim prim, DType dtype, Number c)
{
    bool is_float = dtype_is_float(dtype);
    switch (prim) {
    case PRIM_ADD:
        return is_float ? c.f == 0 && signbit(c.f) : c.i == 0;
    case PRIM_SUB:
        return is_float ? c.f == 0 && !signbit(c.f) : c.i == 0;
    case PRIM_BITWISE_OR:
    case PRIM_BITWISE_XOR:
    case PRIM_SHIFT_LEFT:
    case PRIM_SHIFT_RIGHT:
        return c.i == 0;
    case PRIM_BITWISE_AND:
        return c.i == dtype_wrap(dtype, -1);
    case PRIM_MUL:
    case PRIM_DIV:
    case PRIM_FLOOR_DIV:
        return is_float ? c.f == 1 : c.i == 1;
    case PRIM_MAXIMUM:
    case PRIM_MINIMUM:
        return is_float ? c.f == number_identity(prim, dtype).f : c.i == number_identity(prim, dtype).i;
    default:
        return false;
    }
}

/* Whether prim(x, c) is c for every x. */
static bool absorbs(Prim prim, DType dtype, Number c)
{
    if (dtype_is_float(dtype))
        return false;
    if (prim == PRIM_BITWISE_OR)
        return c.i == dtype_wrap(dtype, -1);
    return (prim == PRIM_MUL || prim == PRIM_BITWISE_AND) && c.i == 0;
}

static bool has_exact_reciprocal(double value, DType dtype)
{
    int exponent;
    double reciprocal = 1 / value;
    return fabs(frexp(value, &exponent)) == 0.5 && isfinite(reciprocal) &&
           dtype_round(dtype, reciprocal) == reciprocal;
}

/* Simplifies prim(x, constant). */
static Tensor *simplify_with_constant(Graph *graph, Prim prim, Tensor *x, Tensor *constant)
{
    DType dtype = x->type->dtype;
    Number c;
    if (!constant_value(constant, &c))
        return NULL;
    if (is_identity(prim, dtype, c))
        return x;
    if (absorbs(prim, dtype, c))
        return constant;
    if (!dtype_is_float(dtype) && (prim == PRIM_FMOD || prim == PRIM_FLOOR_MOD) && c.i == 1)
        return build_constant(graph, (Number){.i = 0}, dtype, &x->type->shape);
    if (dtype_is_float(dtype) && prim == PRIM_DIV && has_exact_reciprocal(c.f, dtype)) {
        Tensor *reciprocal = build_constant(graph, (Number){.f = 1 / c.f}, dtype, &x->type->shape);
        return SIMPLE(graph, PRIM_MUL, arg_tensor(x), arg_tensor(reciprocal));
    }
    return NULL;
}

static Tensor *simplify_arithmetic(Graph *graph, const Node *node)
{
    Tensor *const *x = node->operands;
    Number condition;
    if (node->prim == PRIM_COPY)
        return x[0];
    if (node->prim == PRIM_CONVERT || node->prim == PRIM_BITCAST)
        return simplify_convert(graph, node);
    if ((node->prim == PRIM_NEG || node->prim == PRIM_BITWISE_NOT) && x[0]->node->prim == node->prim)
        return x[0]->node->operands[0];
    if (node->prim == PRIM_WHERE && constant_value(x[0], &condition))
        return x[condition.i ? 1 : 2];
    if (node->operand_count != 2)
        return NULL;
    Tensor *simple = simplify_with_constant(graph, node->prim, x[0], x[1]);
    return simple || !commutes(node->prim) ? simple : simplify_with_constant(graph, node->prim, x[1], x[0]);
}

/* The smallest shape that the sources of all the node's operands broadcast to. False unless every operand is
 * a broadcast. */
static bool common_source_shape(Context *ctx, const Node *node, Shape *common)
{
    *common = (Shape){0};
    for (int i = 0; i < node->operand_count; i++) {
        if (node->operands[i]->node->prim != PRIM_BROADCAST)
            return false;
        int rank = node->operands[i]->node->operands[0]->type->shape.rank;
        while (common->rank < rank)
            common->at[common->rank++] = expr_int(ctx, 1);
    }
    for (int i = 0; i < node->operand_count; i++) {
        const Shape *source = &node->operands[i]->node->operands[0]->type->shape;
        for (int axis = 0; axis < source->rank; axis++)
            if (!expr_is(source->at[axis], 1))
                common->at[common->rank - source->rank + axis] = source->at[axis];
    }
    return true;
}

/* An integer division of no elements cannot fail, but the same division before the broadcast could. */
static bool emptiness_hides_a_fault(Context *ctx, const Node *node)
{
    const Type *type = node->results[0]->type;
    Number divisor;
    return prim_divides(node->prim) && !dtype_is_float(type->dtype) &&
           shape_elements(ctx, &type->shape)->min <= 0 &&
           !(constant_value(node->operands[1], &divisor) && divisor.i);
}

/* f(broadcast(x), broadcast(y)) is broadcast(f(x, y)). */
static Tensor *sink_broadcasts(Graph *graph, const Node *node)
{
    const Shape *shape = &node->results[0]->type->shape;
    Shape small;
    if (!common_source_shape(graph->ctx, node, &small) || shape_equal(&small, shape) ||
        emptiness_hides_a_fault(graph->ctx, node))
        return NULL;
    Arg args[MAX_POINTWISE_OPERANDS];
    for (int i = 0; i < node->arg_count; i++) {
        args[i] = node->args[i];
        if (args[i].kind == ARG_TENSOR)
            args[i].tensor = broadcast_to(graph, args[i].tensor->node->operands[0], &small);
    }
    Tensor *result = simplify(graph, build_primitive(graph, node->prim, args, node->arg_count));
    return broadcast_to(graph, result, shape);
}

static Tensor *simplify_pointwise(Graph *graph, const Node *node)
{
    if (node->prim == PRIM_LAYOUT || node->prim == PRIM_CHECK || node->prim == PRIM_DEQUANTIZE)
        return NULL;
    Tensor *simple = simplify_arithmetic(graph, node);
    return simple ? simple : sink_broadcasts(graph, node);
}

static Tensor *simplify_reshape(Graph *graph, Tensor *x, const Shape *shape)
{
    if (shape_equal(&x->type->shape, shape))
        return x;
    if (x->node->prim != PRIM_RESHAPE && x->node->prim != PRIM_BROADCAST)
        return NULL;
    Tensor *source = x->node->operands[0];
    if (shape_elements(graph->ctx, &source->type->shape) != shape_elements(graph->ctx, shape))
        return NULL;
    return reshape_to(graph, source, shape);
}

static Tensor *simplify_permute(Graph *graph, Tensor *x, Arg order)
{
    bool keeps_order = true;
    for (int axis = 0; axis < order.count; axis++)
        keeps_order = keeps_order && arg_as_axis(order.items[axis]) == axis;
    if (keeps_order)
        return x;
    if (x->node->prim != PRIM_PERMUTE)
        return NULL;
    int both[MAX_RANK];
    for (int axis = 0; axis < order.count; axis++)
        both[axis] = arg_as_axis(x->node->args[1].items[arg_as_axis(order.items[axis])]);
    return permute_to(graph, x->node->operands[0], both);
}

static Tensor *simplify_slice(Graph *graph, const Node *node)
{
    Context *ctx = graph->ctx;
    Tensor *x = node->operands[0];
    int axis = arg_as_axis(node->args[1]);
    Expr length = node->args[3].size;
    int64_t step = node->args[4].size->constant;
    if (length == x->type->shape.at[axis] && (step == 1 || length->max <= 1))
        return x;
    const Node *inner = x->node;
    if (inner->prim != PRIM_SLICE || arg_as_axis(inner->args[1]) != axis || length->max == 0 ||
        inner->args[3].size->max <= 1)
        return NULL;
    int64_t inner_step = inner->args[4].size->constant;
    Expr start = expr_add(ctx, inner->args[2].size, expr_scale(ctx, node->args[2].size, inner_step));
    step = length->max > 1 ? step * inner_step : 1;
    if (!infer_slice_fits(ctx, inner->operands[0]->type->shape.at[axis], start, length, step))
        return NULL;
    return SIMPLE(graph, PRIM_SLICE, inner->args[0], node->args[1], arg_size(start), arg_size(length),
                  arg_int(ctx, step));
}

static Tensor *simplify_view(Graph *graph, const Node *node)
{
    Tensor *x = node->operands[0];
    const Shape *shape = &node->results[0]->type->shape;
    if (x->node->prim == PRIM_BROADCAST &&
        (node->prim == PRIM_BROADCAST || x->node->operands[0]->type->shape.rank == 0))
        return broadcast_to(graph, x->node->operands[0], shape);
    switch (node->prim) {
    case PRIM_BROADCAST:
        return shape_equal(&x->type->shape, shape) ? x : NULL;
    case PRIM_RESHAPE:
        return simplify_reshape(graph, x, shape);
    case PRIM_BARRIER:
        return NULL;
    case PRIM_PERMUTE:
        return simplify_permute(graph, x, node->args[1]);
    default:
        return simplify_slice(graph, node);
    }
}

/* The tensor whose consecutive slices the operands of a cat are, or NULL. */
static Tensor *rejoined(Context *ctx, const Node *cat)
{
    const Node *first = cat->operands[0]->node;
    Expr end = expr_int(ctx, 0);
    for (int i = 0; i < cat->operand_count; i++) {
        const Node *slice = cat->operands[i]->node;
        if (slice->prim != PRIM_SLICE || slice->operands[0] != first->operands[0] ||
            slice->args[1].size != cat->args[1].size || slice->args[2].size != end ||
            !expr_is(slice->args[4].size, 1))
            return NULL;
        end = expr_add(ctx, end, slice->args[3].size);
    }
    return shape_equal(&first->operands[0]->type->shape, &cat->results[0]->type->shape) ? first->operands[0]
                                                                                        : NULL;
}

/* Drops the pieces of a cat that are empty along its axis, and a join that adds nothing. */
static Tensor *simplify_join(Graph *graph, const Node *node)
{
    if (shape_equal(&node->operands[0]->type->shape, &node->results[0]->type->shape))
        return node->operands[0];
    if (node->prim != PRIM_CAT)
        return NULL;
    int axis = arg_as_axis(node->args[1]);
    Tensor **pieces = NEW_ARRAY(&graph->ctx->arena, Tensor *, node->operand_count);
    int count = 0;
    for (int i = 0; i < node->operand_count; i++)
        if (!expr_is(node->operands[i]->type->shape.at[axis], 0))
            pieces[count++] = node->operands[i];
    if (count == node->operand_count)
        return rejoined(graph->ctx, node);
    return cat_of(graph, pieces, count, axis);
}

/* A reduction of one element is that element, except that a sum starts from +0 and so turns -0 into it. */
static Tensor *simplify_reduce(Graph *graph, const Node *node)
{
    Tensor *x = node->operands[0];
    Arg axes = node->args[1];
    for (int i = 0; i < axes.count; i++)
        if (!expr_is(x->type->shape.at[arg_as_axis(axes.items[i])], 1))
            return NULL;
    const Type *type = node->results[0]->type;
    Tensor *element = reshape_to(graph, x, &type->shape);
    if (node->prim != PRIM_SUM || !dtype_is_float(type->dtype))
        return element;
    Tensor *zero = build_constant(graph, (Number){.f = 0}, type->dtype, &type->shape);
    return SIMPLE(graph, PRIM_ADD, arg_tensor(element), arg_tensor(zero));
}

static Tensor *apply_rules(Graph *graph, const Node *node)
{
    switch (prim_info(node->prim)->family) {
    case FAMILY_POINTWISE:
        return simplify_pointwise(graph, node);
    case FAMILY_VIEW:
        return simplify_view(graph, node);
    case FAMILY_JOIN:
        return simplify_join(graph, node);
    case FAMILY_REDUCE:
        return simplify_reduce(graph, node);
    case FAMILY_GATHER:
        return node->operand_count == 1 ? node->operands[0] : NULL;
    default:
        return NULL;
    }
}

Tensor *simplify(Graph *graph, const Node *node)
{
    Tensor *simple = fold_node(graph, node);
    if (!simple)
        simple = apply_rules(graph, node);
    return simple ? simple : node->results[0];
}

static void copy_and_simplify(Rewriter *r, const Node *node)
{
    const Node *copy = rewrite_copy(r, node);
    if (node->kind == NODE_PRIMITIVE)
        rewrite_set(r, node->results[0], simplify(r->to, copy));
}

void pass_simplify(Unit *unit)
{
    rewrite_module(unit->module, copy_and_simplify, NULL);
}
