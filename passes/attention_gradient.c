/* Finds where the softmax of a prim.attend is computed again, as its gradient does, and only feeds products.
 * Each of those becomes a prim.chain, which makes its weights from the row statistics that the attention
 * keeps, so that the scores never reach memory in the backward pass either. */
#include <math.h>
#include <string.h>

#include "passes/attention.h"
#include "passes/fold.h"
#include "passes/passes.h"
#include "passes/simplify.h"

enum { MAX_CHAIN_HEAD = 128 };

/* The tensors that follow from some one by elementwise steps and transpositions, up to products. */
typedef struct {
    Map inside; /* from a tensor to its Sides */
    VEC(const Tensor *) tensors;
    VEC(const Node *) sinks;
} Flow;

typedef struct {
    Expr rows, columns;
    bool is_transposed;
} Sides;

typedef struct {
    const Node *attend;
    const Tensor *weights; /* the quotient */
    const Tensor *other;   /* a second product that the sinks' operands are made of, or NULL */
    Flow flow;             /* from both */
    Map scored;            /* what follows from the attention's product */
} Softmax;

static bool swaps_sides(const Node *node)
{
    if (node->prim != PRIM_PERMUTE)
        return false;
    int rank = node->args[1].count;
    for (int i = 0; i < rank; i++)
        if (arg_as_axis(node->args[1].items[i]) != (i < rank - 2 ? i : 2 * rank - 3 - i))
            return false;
    return rank >= 2;
}

static bool has_sides(const Tensor *tensor, Sides sides)
{
    return tensor->type->shape.rank >= 2 && size_from_end(tensor, 2) == sides.rows &&
           size_from_end(tensor, 1) == sides.columns;
}

static bool is_chain_head(Expr size)
{
    return is_head_size(size) && size->constant <= MAX_CHAIN_HEAD;
}

/* Whether every use of the tensor ends as the left operand of a product that a chain can do. */
static bool follow(Context *ctx, Flow *flow, const Tensor *tensor, Sides sides)
{
    const Sides *known = map_get(&flow->inside, tensor);
    if (known)
        return known->is_transposed == sides.is_transposed;
    map_put(&ctx->arena, &flow->inside, tensor, arena_copy(&ctx->arena, &sides, sizeof sides));
    VEC_PUSH(&ctx->arena, flow->tensors, tensor);
    VEC_EACH (each, tensor->users) {
        const Node *user = *each;
        bool holds = has_sides(tensor, sides);
        if (holds && swaps_sides(user)) {
            holds =
                follow(ctx, flow, user->results[0], (Sides){sides.columns, sides.rows, !sides.is_transposed});
        } else if (user->prim == PRIM_MATMUL) {
            holds = holds && user->operands[1] != tensor && dtype_is_half(tensor->type->dtype) &&
                    sides.columns->min > 0 && is_chain_head(size_from_end(user->results[0], 1));
            VEC_PUSH(&ctx->arena, flow->sinks, user);
        } else {
            holds = is_elementwise(ctx, user) && follow(ctx, flow, user->results[0], sides);
        }
        if (!holds)
            return false;
    }
    return true;
}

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

/* Whether the quotient is the softmax that `attend` weighs with, down to what a masked row gives. */
static bool repeats_softmax(Context *ctx, const Node *quotient, const Node *attend)
{
    Expr keys = size_from_end(attend->operands[0], 1);
    Tensor *powers = before_reshapes(ctx, quotient->operands[0]);
    if (powers->node->prim != PRIM_EXP)
        return false;
    const Node *shifted = before_reshapes(ctx, powers->node->operands[0])->node;
    if (shifted->prim != PRIM_SUB)
        return false;
    const Tensor *top = row_values(ctx, shifted->operands[1], keys),
                 *total = row_values(ctx, quotient->operands[1], keys);
    if (attend->args[3].boolean) {
        top = guarded(ctx, top, -INFINITY, 0);
        total = guarded(ctx, total, 0, 1);
    }
    return reduces_rows(ctx, total, PRIM_SUM, powers) &&
           reduces_rows(ctx, top, PRIM_AMAX, shifted->operands[0]) &&
           size_from_end(total->node->operands[0], 1) == keys &&
           size_from_end(top->node->operands[0], 1) == keys &&
           same_elements(ctx, shifted->operands[0], attend->operands[0], &(Map){0});
}

/* Whether the tensor is 0 wherever the weights are. */
static bool vanishes(const Softmax *softmax, const Tensor *tensor)
{
    const Node *node = tensor->node;
    if (tensor == softmax->weights || !map_get(&softmax->flow.inside, tensor))
        return tensor == softmax->weights;
    if (node->prim == PRIM_MUL)
        return vanishes(softmax, node->operands[0]) || vanishes(softmax, node->operands[1]);
    return (node_is(node, FAMILY_VIEW) || node->prim == PRIM_CONVERT) && vanishes(softmax, node->operands[0]);
}

/* Takes the tensor, or what it comes from, as the other product, if that has no sinks but the softmax's. */
static void adopt_product(Context *ctx, Softmax *softmax, const Tensor *tensor, Sides sides, Map *seen)
{
    const Node *node = tensor->node;
    if (softmax->other || map_get(&softmax->flow.inside, tensor) || map_get(seen, tensor))
        return;
    map_put(&ctx->arena, seen, tensor, tensor);
    for (int i = 0; i < node->operand_count && is_elementwise(ctx, node); i++)
        adopt_product(ctx, softmax, node->operands[i], sides, seen);
    const Type *query = softmax->attend->operands[1]->node->operands[0]->type;
    if (node->prim != PRIM_MATMUL || !has_sides(tensor, sides) ||
        node->operands[0]->type->dtype != query->dtype ||
        size_from_end(node->operands[0], 1) != query->shape.at[query->shape.rank - 1])
        return;
    Flow both = {0};
    if (follow(ctx, &both, softmax->weights,
               *(const Sides *)map_get(&softmax->flow.inside, softmax->weights)) &&
        follow(ctx, &both, tensor, sides) && both.sinks.count == softmax->flow.sinks.count) {
        softmax->other = tensor;
        softmax->flow = both;
    }
}

/* `found` leads from each sink, and from the attention, to the softmax. */
static void add_softmax(Context *ctx, Map *found, const Node *quotient, const Node *attend)
{
    const Tensor *product = attend->operands[1];
    Softmax *softmax = NEW(&ctx->arena, Softmax);
    *softmax = (Softmax){.attend = attend, .weights = quotient->results[0]};
    Sides sides = {size_from_end(product, 2), size_from_end(product, 1), false};
    if (!is_chain_head(size_from_end(product->node->operands[0], 1)) ||
        !follow(ctx, &softmax->flow, softmax->weights, sides))
        return;
    VEC_EACH (sink, softmax->flow.sinks)
        if (map_get(found, *sink) || !vanishes(softmax, (*sink)->operands[0]) ||
            (*sink)->operands[0]->type->dtype != product->node->operands[0]->type->dtype)
            return;
    Flow own = softmax->flow;
    Map seen = {0};
    for (int i = 1; i < own.tensors.count; i++) {
        const Tensor *tensor = own.tensors.items[i];
        for (int j = 0; j < tensor->node->operand_count; j++)
            adopt_product(ctx, softmax, tensor->node->operands[j],
                          *(const Sides *)map_get(&own.inside, tensor), &seen);
    }
    ends_in(ctx, product, attend->operands[0], true, &softmax->scored);
    map_put(&ctx->arena, &softmax->scored, attend->operands[0], softmax);
    VEC_EACH (sink, softmax->flow.sinks)
        map_put(&ctx->arena, found, *sink, softmax);
    map_put(&ctx->arena, found, attend, softmax);
}

static Map *find_softmaxes(const Graph *graph)
{
    Context *ctx = graph->ctx;
    Map *found = NEW(&ctx->arena, Map);
    NodeList attends = {0};
    VEC_EACH (node, graph->nodes) {
        if ((*node)->prim == PRIM_ATTEND)
            VEC_PUSH(&ctx->arena, attends, *node);
        if ((*node)->prim != PRIM_DIV || (*node)->results[0]->type->dtype != DTYPE_F32)
            continue;
        int latest = attends.count - 1;
        while (latest >= 0 && !repeats_softmax(ctx, *node, attends.items[latest]))
            latest--;
        if (latest >= 0)
            add_softmax(ctx, found, *node, attends.items[latest]);
    }
    return found;
}

/* Builds tensors again in the shape of one sink's left operand. */
typedef struct {
    Rewriter *r;
    const Softmax *softmax;
    Shape shape;
    bool is_transposed; /* that operand, against the scores */
    Map done;
} Lifter;

static Shape shape_as(const Lifter *l, bool is_turned)
{
    Shape shape = l->shape;
    if (is_turned) {
        shape.at[shape.rank - 1] = l->shape.at[shape.rank - 2];
        shape.at[shape.rank - 2] = l->shape.at[shape.rank - 1];
    }
    return shape;
}

static Tensor *lift_leaf(const Lifter *l, Tensor *tensor, bool is_turned)
{
    Shape shape = shape_as(l, is_turned);
    tensor = reshape_to(l->r->to, tensor, &shape);
    return is_turned ? transposed(l->r->to, tensor) : tensor;
}

static Tensor *lift_product(const Lifter *l, const Node *product, bool is_turned)
{
    Tensor *operands[2];
    for (int i = 0; i < 2; i++) {
        Shape shape = shape_as(l, is_turned);
        shape.at[shape.rank - 1 - i] = size_from_end(product->operands[0], 1);
        Tensor *operand = reshape_to(l->r->to, rewrite_get(l->r, product->operands[i]), &shape);
        operands[i ^ is_turned] = is_turned ? transposed(l->r->to, operand) : operand;
    }
    return BUILD(l->r->to, PRIM_MATMUL, arg_tensor(operands[0]), arg_tensor(operands[1]));
}

static Tensor *lift_weights(Lifter *l);

static Tensor *lift(Lifter *l, const Tensor *tensor, bool is_turned)
{
    Context *ctx = l->r->ctx;
    const Node *node = tensor->node;
    const Sides *sides = map_get(&l->softmax->flow.inside, tensor);
    if (!sides && !map_get(&l->softmax->scored, tensor))
        return lift_leaf(l, rewrite_get(l->r, tensor), is_turned);
    is_turned = (sides && sides->is_transposed) != l->is_transposed;
    Tensor *lifted = map_get(&l->done, tensor);
    if (lifted)
        return lifted;
    if (tensor == l->softmax->weights) {
        lifted = lift_weights(l);
    } else if (node->prim == PRIM_MATMUL) {
        lifted = lift_product(l, node, is_turned);
    } else if (node_is(node, FAMILY_VIEW) || node->prim == PRIM_COPY) {
        lifted = lift(l, node->operands[0], is_turned);
    } else {
        Arg *args = arena_copy(&ctx->arena, node->args, node->arg_count * sizeof(Arg));
        for (int i = 0; i < node->operand_count; i++)
            args[i] = arg_tensor(lift(l, node->operands[i], is_turned));
        lifted = build_primitive(l->r->to, node->prim, args, node->arg_count)->results[0];
    }
    map_put(&ctx->arena, &l->done, tensor, lifted);
    return lifted;
}

/* For where(mask, x, -inf), with a mask that the product has no part in. */
static bool is_masking(const Lifter *l, const Node *node)
{
    return node->prim == PRIM_WHERE && is_float_constant(node->operands[2], -INFINITY) &&
           !map_get(&l->softmax->scored, node->operands[0]);
}

static Tensor *lift_row_values(const Lifter *l, Tensor *values)
{
    Shape scores = shape_as(l, l->is_transposed), column = scores;
    column.at[column.rank - 1] = expr_int(l->r->ctx, 1);
    return lift_leaf(l, broadcast_to(l->r->to, reshape_to(l->r->to, values, &column), &scores),
                     l->is_transposed);
}

/* Without the masks. A scaled product is small enough to take both statistics in one step; other scores may
 * be so large that they would swallow the second. */
static Tensor *lift_weights(Lifter *l)
{
    Graph *graph = l->r->to;
    const Node *attend = l->softmax->attend;
    Tensor *const *kept = rewrite_get(l->r, attend->results[0])->node->results, *power;
    Tensor *core = before_reshapes(l->r->ctx, attend->operands[0]);
    while (is_masking(l, core->node))
        core = before_reshapes(l->r->ctx, core->node->operands[1]);
    Tensor *const *factors = core->node->operands;
    Number scale;
    if (core->node->prim == PRIM_MUL && before_reshapes(l->r->ctx, factors[0]) == attend->operands[1] &&
        constant_value(factors[1], &scale)) {
        Tensor *shift = BUILD(graph, PRIM_NEG, arg_tensor(apply_to(graph, PRIM_ADD, kept[1], kept[2])));
        Tensor *product = lift(l, factors[0], false),
               *factor = build_constant(graph, scale, DTYPE_F32, &l->shape);
        power = BUILD(graph, PRIM_FMA, arg_tensor(product), arg_tensor(factor),
                      arg_tensor(lift_row_values(l, shift)));
    } else {
        power = lift(l, core, l->is_transposed);
        for (int i = 1; i <= 2; i++)
            power = apply_to(graph, PRIM_SUB, power, lift_row_values(l, kept[i]));
    }
    return BUILD(graph, PRIM_FAST_EXP, arg_tensor(power));
}

/* The masks come last, where a kernel can see what they hide. */
static Tensor *masked(Lifter *l, Tensor *weights, Tensor *scores)
{
    Graph *graph = l->r->to;
    const Node *node = before_reshapes(l->r->ctx, scores)->node;
    if (!is_masking(l, node))
        return weights;
    Tensor *mask = lift(l, node->operands[0], l->is_transposed);
    Tensor *zeros = build_constant(graph, (Number){.f = 0}, weights->type->dtype, &l->shape);
    return masked(l, BUILD(graph, PRIM_WHERE, arg_tensor(mask), arg_tensor(weights), arg_tensor(zeros)),
                  node->operands[1]);
}

static Tensor *chain_for(Rewriter *r, const Softmax *softmax, const Node *sink)
{
    const Tensor *left = sink->operands[0];
    const Sides *sides = map_get(&softmax->flow.inside, left);
    Lifter l = {r, softmax, left->type->shape, .is_transposed = sides->is_transposed};
    Tensor *weights = masked(&l, lift(&l, left, false), softmax->attend->operands[0]);
    Tensor *product = map_get(&l.done, softmax->attend->operands[1]);
    Tensor *other = softmax->other ? map_get(&l.done, softmax->other) : NULL;
    return BUILD(r->to, PRIM_CHAIN, arg_tensor(weights), arg_tensor(product),
                 arg_tensor(rewrite_get(r, sink->operands[1])), arg_tensor(other ? other : product));
}

static void copy_or_chain(Rewriter *r, const Node *node)
{
    if (!r->state)
        r->state = find_softmaxes(r->from);
    const Softmax *softmax = map_get(r->state, node);
    if (!softmax) {
        rewrite_copy(r, node);
    } else if (node->prim == PRIM_MATMUL) {
        rewrite_set(r, node->results[0], chain_for(r, softmax, node));
    } else {
        const Arg *args = rewrite_args(r, node);
        rewrite_set(r, node->results[0],
                    BUILD(r->to, PRIM_ATTEND, args[0], args[1], args[2], args[3], arg_bool(true)));
    }
}

void pass_attention_gradient(Unit *unit)
{
    if (unit->target.is_gpu && !unit->no_fusion)
        rewrite_module(unit->module, copy_or_chain, NULL);
}
