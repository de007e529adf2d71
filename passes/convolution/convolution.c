/* Replaces convolutions that an implicit GEMM does badly, or with more work than they need. */
#include "passes/convolution/convolution.h"

#include "passes/passes.h"
#include "passes/simplify/simplify.h"
#include "passes/util/match.h"
#include "passes/util/positions.h"

/* The constant by which `position` grows with `var`, which is 1 along an axis of one element; else 0. */
static int64_t step_of(Context *ctx, Expr position, Expr var)
{
    Expr stride = var->vars ? expr_stride(ctx, position, var) : expr_int(ctx, 1);
    return stride && expr_is_constant(stride) ? stride->constant : 0;
}

static bool match_axis(Context *ctx, const Shape *patches, Expr position, int axis, Convolution *c)
{
    Index index = index_of_axes(ctx, patches);
    Expr window = index.at[1 + axis], tap = index.at[1 + c->rank + axis];
    Expr kernel = patches->at[1 + c->rank + axis];
    WindowAxis *own = &c->axes[axis];
    *own = (WindowAxis){c->image->type->shape.at[1 + axis], patches->at[1 + axis],       kernel->max,
                        step_of(ctx, position, window),     step_of(ctx, position, tap), own->before};
    if (!expr_is_constant(kernel) || own->stride < 1 || own->dilation < 1)
        return false;
    c->taps *= own->kernel;
    return position ==
           expr_add(ctx, expr_scale(ctx, window, own->stride), expr_scale(ctx, tap, own->dilation));
}

/* Steps over a border of zeros around the spatial axes. */
static void match_border(const Tensor *source, Convolution *c)
{
    const Node *pad = source->node;
    c->image = source;
    if (pad->prim != PRIM_PAD || arg_as_number(pad->args[3], source->type->dtype).i)
        return;
    Shape before = arg_as_shape(pad->args[1]), after = arg_as_shape(pad->args[2]);
    for (int axis = 0; axis < before.rank; axis++) {
        bool is_spatial = axis > 0 && axis <= c->rank;
        if (!expr_is_constant(before.at[axis]) || !expr_is_constant(after.at[axis]) ||
            (!is_spatial && (before.at[axis]->constant || after.at[axis]->constant)))
            return;
    }
    for (int axis = 0; axis < c->rank; axis++)
        c->axes[axis].before = before.at[1 + axis]->constant;
    c->image = pad->operands[0];
}

bool convolution_match(Context *ctx, const Node *node, Convolution *c)
{
    if (node->prim != PRIM_MATMUL || node->results[0]->type->shape.rank != 2 ||
        shape_is_empty(&node->results[0]->type->shape) || matmul_is_scores(node))
        return false;
    const Tensor *patches = before_reshapes(ctx, node->operands[0]);
    const Shape *shape = &patches->type->shape;
    Index positions;
    if (!gather_positions(ctx, patches->node, &positions))
        return false;
    *c = (Convolution){node, .batch = shape->at[0], .taps = 1, .rank = positions.rank - 2};
    if (c->rank < 1 || c->rank > MAX_SPATIAL_AXES || shape->rank != 2 * c->rank + 2)
        return false;
    match_border(patches->node->operands[0], c);
    Index index = index_of_axes(ctx, shape);
    Expr inputs = size_from_end(patches, 1), outputs = size_from_end(node->results[0], 1);
    if (positions.at[0] != index.at[0] || positions.at[c->rank + 1] != index.at[shape->rank - 1] ||
        c->image->type->shape.at[0] != c->batch || size_from_end(c->image, 1) != inputs ||
        !expr_is_constant(inputs) || !expr_is_constant(outputs))
        return false;
    c->inputs = inputs->constant;
    c->outputs = outputs->constant;
    for (int axis = 0; axis < c->rank; axis++)
        if (!match_axis(ctx, shape, positions.at[1 + axis], axis, c))
            return false;
    return expr_is(size_from_end(node->operands[0], 1), c->taps * c->inputs);
}

Tensor *convolution_filters(Rewriter *r, const Convolution *c)
{
    Shape shape = {1, {expr_int(r->ctx, c->outputs)}};
    for (int axis = 0; axis < c->rank; axis++)
        shape.at[shape.rank++] = expr_int(r->ctx, c->axes[axis].kernel);
    shape.at[shape.rank++] = expr_int(r->ctx, c->inputs);
    return reshape_to(r->to, transposed(r->to, rewrite_get(r, c->matmul->operands[1])), &shape);
}

Tensor *gather_or_zero(Graph *graph, Tensor *x, const Shape *shape, const Index *positions)
{
    Context *ctx = graph->ctx;
    Shape before = {.rank = positions->rank}, after = before;
    Index moved = before;
    for (int axis = 0; axis < positions->rank; axis++) {
        Expr position = positions->at[axis], end = expr_offset(ctx, expr_upper_bound(ctx, position), 1);
        int64_t overhang = expr_sub(ctx, end, x->type->shape.at[axis])->max;
        before.at[axis] = expr_int(ctx, position->min < 0 ? -position->min : 0);
        after.at[axis] = expr_int(ctx, overhang > 0 ? overhang : 0);
        moved.at[axis] = expr_add(ctx, position, before.at[axis]);
    }
    Tensor *bordered = SIMPLE(graph, PRIM_PAD, arg_tensor(x), arg_shape(ctx, &before), arg_shape(ctx, &after),
                              arg_number(ctx, (Number){0}, x->type->dtype));
    return gather_at(graph, bordered, shape, &moved);
}

/* A gather that slides less than a constant past a dynamic image has a border of constant width. */
static bool has_bounded_overhang(Context *ctx, const Convolution *c)
{
    enum { MOST_OVERHANG = 1 << 16 };
    for (const WindowAxis *axis = c->axes; axis < c->axes + c->rank; axis++)
        if (axis->stride != 1 || expr_sub(ctx, axis->count, axis->size)->max > MOST_OVERHANG)
            return false;
    return true;
}

static void copy_or_replace(Rewriter *r, const Node *node)
{
    Convolution c;
    Tensor *result = NULL;
    if (convolution_match(r->ctx, node, &c) && has_bounded_overhang(r->ctx, &c) &&
        !tensor_is_dequantized(node->operands[1])) {
        result = convolve_before_upsampling(r, r->data, &c);
        result = result ? result : convolve_by_taps(r, r->data, &c);
    }
    result = result ? result : correlate_few_channels(r, r->data, node);
    if (result)
        rewrite_set(r, node->results[0], result);
    else
        rewrite_copy(r, node);
}

void pass_convolutions(Unit *unit)
{
    rewrite_module(unit->module, copy_or_replace, &unit->target);
}
