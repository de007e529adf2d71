#include "passes/attention/statistics.h"

#include <math.h>
#include <string.h>

static Tensor *before_barriers(Context *ctx, Tensor *tensor)
{
    tensor = before_reshapes(ctx, tensor);
    return tensor->node->prim == PRIM_BARRIER ? before_barriers(ctx, tensor->node->operands[0]) : tensor;
}

static bool same_attribute(Context *ctx, Arg a, Arg b)
{
    Text first = {.arena = &ctx->arena}, second = {.arena = &ctx->arena};
    arg_key(&first, a);
    arg_key(&second, b);
    return first.length == second.length && !memcmp(text_string(&first), text_string(&second), first.length);
}

/* Whether they have the same elements in the same order, being the same work on what barriers hide. */
static bool same_elements(Context *ctx, Tensor *a, Tensor *b, Map *equals)
{
    a = before_barriers(ctx, a);
    b = before_barriers(ctx, b);
    if (a == b || map_get(equals, a) == b)
        return true;
    const Node *x = a->node, *y = b->node;
    if (x->prim != y->prim ||
        !(node_is(x, FAMILY_POINTWISE) || node_is(x, FAMILY_VIEW) || x->prim == PRIM_MATMUL))
        return false;
    for (int i = 0; i < x->arg_count; i++) {
        Arg p = x->args[i], q = y->args[i];
        if (p.kind != ARG_TENSOR ? !same_attribute(ctx, p, q)
                                 : !shape_equal(&p.tensor->type->shape, &q.tensor->type->shape) ||
                                       !same_elements(ctx, p.tensor, q.tensor, equals))
            return false;
    }
    map_put(&ctx->arena, equals, a, b);
    return true;
}

/* The x of where(x == bad, good, x), or NULL. */
static Tensor *guarded(Context *ctx, const Tensor *tensor, double bad, double good)
{
    if (!tensor || tensor->node->prim != PRIM_WHERE)
        return NULL;
    Tensor *const *operands = tensor->node->operands, *x = before_reshapes(ctx, operands[2]);
    const Node *test = before_reshapes(ctx, operands[0])->node;
    return test->prim == PRIM_EQ && before_reshapes(ctx, test->operands[0]) == x &&
                   is_float_constant(test->operands[1], bad) && is_float_constant(operands[1], good)
               ? x
               : NULL;
}

bool repeats_statistics(Context *ctx, const Node *attend, const Tensor *total, Repetition *repetition)
{
    Expr keys = size_from_end(attend->operands[0], 1);
    total = attend->args[3].boolean ? guarded(ctx, total, 0, 1) : total;
    if (!total || total->node->prim != PRIM_SUM)
        return false;
    Tensor *powers = before_reshapes(ctx, total->node->operands[0]);
    const Node *shifted =
        powers->node->prim == PRIM_EXP ? before_reshapes(ctx, powers->node->operands[0])->node : NULL;
    if (!shifted || shifted->prim != PRIM_SUB)
        return false;
    const Tensor *shift = row_values(ctx, shifted->operands[1], keys);
    const Tensor *top = attend->args[3].boolean ? guarded(ctx, shift, -INFINITY, 0) : shift;
    Map equals = {0};
    if (!reduces_rows(ctx, total, PRIM_SUM, powers) ||
        !reduces_rows(ctx, top, PRIM_AMAX, shifted->operands[0]) ||
        size_from_end(total->node->operands[0], 1) != keys ||
        size_from_end(top->node->operands[0], 1) != keys ||
        !same_elements(ctx, attend->operands[0], shifted->operands[0], &equals))
        return false;
    *repetition = (Repetition){powers, shift, map_get(&equals, attend->operands[1])};
    return true;
}

Tensor *take_given_statistics(Context *ctx, const Node *exp, Tensor **given)
{
    Tensor *scores = exp->operands[0];
    given[0] = given[1] = NULL;
    for (int i = 0; i < STATISTIC_COUNT && scores->type->shape.rank >= 2; i++) {
        const Node *sub = before_reshapes(ctx, scores)->node;
        Tensor *values = sub->prim == PRIM_SUB
                             ? row_values(ctx, sub->operands[1], size_from_end(exp->operands[0], 1))
                             : NULL;
        if (!guarded(ctx, values, -INFINITY, 0))
            break;
        given[1] = given[0];
        given[0] = values;
        scores = sub->operands[0];
    }
    return given[0] ? scores : NULL;
}
