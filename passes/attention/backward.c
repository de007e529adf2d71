/* Finds where the softmax of a prim.attend is computed again, as its gradient does, and only feeds matmuls.
 * Each of those becomes a prim.b2b_matmul, which makes its weights from the row statistics that the attention
 * keeps, so that the scores never reach memory in the backward pass either.
 *
 * A backward pass that is a program of its own has no attention, and is given the statistics instead. Its
 * forward pass asks for them by repeating the softmax, and gets those that the attention keeps. */
#include "passes/attention/b2b_matmul.h"
#include "passes/passes.h"
#include "passes/simplify/fold.h"
#include "passes/simplify/simplify.h"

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

static bool reaches_matmul(Context *ctx, const Tensor *tensor, Map *seen)
{
    if (map_get(seen, tensor))
        return false;
    map_put(&ctx->arena, seen, tensor, tensor);
    VEC_EACH (user, tensor->users)
        if ((*user)->prim == PRIM_MATMUL || ((is_elementwise(ctx, *user) || swaps_sides(*user)) &&
                                             reaches_matmul(ctx, (*user)->results[0], seen)))
            return true;
    return false;
}

/* On the way to an exit, a flow goes on only where that makes less to store. */
static bool continues_flow(Context *ctx, const Node *user)
{
    if (!is_elementwise(ctx, user) && !swaps_sides(user))
        return false;
    return reaches_matmul(ctx, user->results[0], &(Map){0}) ||
           (user->prim == PRIM_CONVERT && dtype_is_half(user->results[0]->type->dtype));
}

/* Whether every use of the tensor ends at an exit, or as one operand of a matmul that a b2b_matmul can do. */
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
        if (user->prim != PRIM_MATMUL && !continues_flow(ctx, user)) {
            holds = !sides.is_transposed;
            VEC_PUSH(&ctx->arena, flow->exits, tensor);
        } else if (holds && swaps_sides(user)) {
            holds =
                follow(ctx, flow, user->results[0], (Sides){sides.columns, sides.rows, !sides.is_transposed});
        } else if (user->prim == PRIM_MATMUL) {
            bool is_right = user->operands[1] == tensor;
            holds = holds && !map_get(&flow->inside, user->operands[!is_right]) &&
                    (is_right ? has_keys(sides.columns, sides.rows) : has_keys(sides.rows, sides.columns)) &&
                    is_head_size(flow->target, size_from_end(user->results[0], 1 + is_right));
            VEC_PUSH(&ctx->arena, flow->sinks, user);
        } else {
            holds = is_elementwise(ctx, user) && follow(ctx, flow, user->results[0], sides);
        }
        if (!holds)
            return false;
    }
    return true;
}

/* Whether the tensor is 0 wherever the weights are. */
static bool vanishes(const Softmax *softmax, const Tensor *tensor)
{
    const Node *node = tensor->node;
    Tensor *const *x = node->operands;
    Number divisor;
    if (tensor == softmax->weights || !map_get(&softmax->flow.inside, tensor))
        return tensor == softmax->weights || is_float_constant(tensor, 0);
    if (node->prim == PRIM_MUL)
        return vanishes(softmax, x[0]) || vanishes(softmax, x[1]);
    if (node->prim == PRIM_WHERE || node->prim == PRIM_ADD || node->prim == PRIM_SUB)
        return vanishes(softmax, x[node->operand_count - 2]) && vanishes(softmax, x[node->operand_count - 1]);
    bool keeps_zero = node_is(node, FAMILY_VIEW) || node->prim == PRIM_NEG || node->prim == PRIM_CONVERT ||
                      node->prim == PRIM_COPY ||
                      (node->prim == PRIM_DIV && constant_value(x[1], &divisor) && divisor.f != 0);
    return keeps_zero && vanishes(softmax, x[0]);
}

/* Takes the tensor, or what it comes from, as the other matmul, if that has no sinks but the softmax's. */
static void adopt_matmul(Context *ctx, Softmax *softmax, const Tensor *tensor, Sides sides, Map *seen)
{
    const Node *node = tensor->node;
    if (softmax->other || map_get(&softmax->flow.inside, tensor) || map_get(seen, tensor))
        return;
    map_put(&ctx->arena, seen, tensor, tensor);
    for (int i = 0; i < node->operand_count && is_elementwise(ctx, node); i++)
        adopt_matmul(ctx, softmax, node->operands[i], sides, seen);
    const Type *query = softmax->matmul->node->operands[0]->type;
    if (node->prim != PRIM_MATMUL || !has_sides(tensor, sides) ||
        node->operands[0]->type->dtype != query->dtype ||
        size_from_end(node->operands[0], 1) != query->shape.at[query->shape.rank - 1])
        return;
    Flow both = {.target = softmax->flow.target};
    if (follow(ctx, &both, softmax->weights,
               *(const Sides *)map_get(&softmax->flow.inside, softmax->weights)) &&
        follow(ctx, &both, tensor, sides) && both.sinks.count == softmax->flow.sinks.count &&
        both.exits.count == softmax->flow.exits.count) {
        softmax->other = tensor;
        softmax->flow = both;
    }
}

static void mark_scored(Context *ctx, Softmax *softmax, const Tensor *tensor)
{
    if (map_get(&softmax->scored, tensor))
        return;
    map_put(&ctx->arena, &softmax->scored, tensor, softmax);
    VEC_EACH (user, tensor->users)
        if (is_elementwise(ctx, *user))
            mark_scored(ctx, softmax, (*user)->results[0]);
}

typedef struct {
    const Node *attend;
    int result;
} Kept;

/* Each map leads from an old node to what replaces it. */
typedef struct {
    Map softmaxes;  /* from a sink */
    Map statistics; /* from a repeated shift or logarithm, to its Kept */
    Map exits;      /* from the node of an exit, to its Softmax */
    Map keepers;    /* the attentions that must keep their statistics */
} Findings;

/* Only the scores' cotangents may leave. Where the weights themselves do, they are in memory anyway. */
static bool exits_are_cotangents(Context *ctx, const Softmax *softmax, Sides sides)
{
    Flow later = {.target = softmax->flow.target};
    if (softmax->flow.exits.count && softmax->other)
        follow(ctx, &later, softmax->other, sides);
    VEC_EACH (exit, softmax->flow.exits)
        if (!map_get(&later.inside, *exit) || !vanishes(softmax, *exit) ||
            (softmax->attend && (*exit)->node->id < softmax->attend->id))
            return false;
    return true;
}

/* Notes the softmax's sinks if b2b_matmuls can do all of them. */
static void add_sinks(Context *ctx, Findings *found, Softmax *softmax)
{
    const Tensor *matmul = softmax->matmul;
    Sides sides = {size_from_end(matmul, 2), size_from_end(matmul, 1), false};
    if (!softmax->repeated || !follow(ctx, &softmax->flow, softmax->weights, sides))
        return;
    VEC_EACH (sink, softmax->flow.sinks) {
        const Tensor *weights = (*sink)->operands[is_on_right(&softmax->flow, *sink)];
        if (map_get(&found->softmaxes, *sink) || (softmax->attend && (*sink)->id < softmax->attend->id) ||
            !vanishes(softmax, weights) || weights->type->dtype != matmul->node->operands[0]->type->dtype)
            return;
    }
    Flow own = softmax->flow;
    Map seen = {0};
    for (int i = 1; i < own.tensors.count; i++) {
        const Tensor *tensor = own.tensors.items[i];
        for (int j = 0; j < tensor->node->operand_count; j++)
            adopt_matmul(ctx, softmax, tensor->node->operands[j],
                         *(const Sides *)map_get(&own.inside, tensor), &seen);
    }
    if (!softmax->flow.sinks.count || !exits_are_cotangents(ctx, softmax, sides))
        return;
    VEC_EACH (exit, softmax->flow.exits)
        map_put(&ctx->arena, &found->exits, (*exit)->node, softmax);
    mark_scored(ctx, softmax, matmul);
    mark_scored(ctx, softmax, softmax->repeated);
    VEC_EACH (sink, softmax->flow.sinks)
        map_put(&ctx->arena, &found->softmaxes, *sink, softmax);
    if (softmax->attend)
        map_put(&ctx->arena, &found->keepers, softmax->attend, softmax->attend);
}

/* Returns whether the quotient repeats the attention's softmax. */
static bool add_repeated(Rewriter *r, const Node *quotient, const Node *attend)
{
    Context *ctx = r->ctx;
    const Tensor *total = row_values(ctx, quotient->operands[1], size_from_end(attend->operands[0], 1));
    Repetition repetition;
    if (!repeats_statistics(ctx, attend, total, &repetition) ||
        repetition.powers != before_reshapes(ctx, quotient->operands[0]))
        return false;
    Softmax *softmax = NEW(&ctx->arena, Softmax);
    *softmax = (Softmax){.attend = attend,
                         .scores = attend->operands[0],
                         .matmul = attend->operands[1],
                         .weights = quotient->results[0],
                         .repeated = repetition.matmul,
                         .flow.target = r->data};
    add_sinks(ctx, r->state, softmax);
    return true;
}

/* Returns whether the logarithm is that of the attention's sums. */
static bool add_statistics(Rewriter *r, const Node *log, const Node *attend)
{
    Context *ctx = r->ctx;
    Findings *found = r->state;
    Repetition repetition;
    if (!repeats_statistics(ctx, attend, before_reshapes(ctx, log->operands[0]), &repetition) ||
        repetition.shift->node->id < attend->id)
        return false;
    const Node *nodes[STATISTIC_COUNT] = {repetition.shift->node, log};
    for (int i = 0; i < STATISTIC_COUNT; i++)
        map_put(&ctx->arena, &found->statistics, nodes[i],
                arena_copy(&ctx->arena, &(Kept){attend, 1 + i}, sizeof(Kept)));
    map_put(&ctx->arena, &found->keepers, attend, attend);
    return true;
}

/* Finds a matmul of queries and keys that the weights follow from, and that feeds nothing but them. */
static const Tensor *find_scored_matmul(Rewriter *r, const Tensor *weights, const Tensor *tensor, Map *seen)
{
    const Node *node = tensor->node;
    const Tensor *found = NULL;
    if (map_get(seen, tensor))
        return NULL;
    map_put(&r->ctx->arena, seen, tensor, tensor);
    for (int i = 0; i < node->operand_count && is_elementwise(r->ctx, node) && !found; i++)
        found = find_scored_matmul(r, weights, node->operands[i], seen);
    Sides sides = {size_from_end(weights, 2), size_from_end(weights, 1), false};
    if (node->prim != PRIM_MATMUL || !has_sides(tensor, sides))
        return found;
    bool suits = is_attention_type(node->operands[0]->type->dtype) &&
                 is_head_size(r->data, size_from_end(node->operands[0], 1));
    Flow all = {.target = r->data}, own = all;
    return suits && follow(r->ctx, &all, tensor, sides) && follow(r->ctx, &own, weights, sides) &&
                   all.sinks.count == own.sinks.count && all.exits.count == own.exits.count
               ? tensor
               : NULL;
}

static void add_given(Rewriter *r, const Node *exp)
{
    Softmax softmax = {.weights = exp->results[0], .flow.target = r->data};
    softmax.scores = take_given_statistics(r->ctx, exp, softmax.given);
    if (softmax.scores)
        softmax.repeated = softmax.matmul = find_scored_matmul(r, softmax.weights, softmax.scores, &(Map){0});
    if (softmax.matmul)
        add_sinks(r->ctx, r->state, arena_copy(&r->ctx->arena, &softmax, sizeof softmax));
}

static void find_softmaxes(Rewriter *r)
{
    r->state = NEW(&r->ctx->arena, Findings);
    NodeList attends = {0};
    VEC_EACH (node, r->from->nodes)
        if ((*node)->prim == PRIM_ATTEND)
            VEC_PUSH(&r->ctx->arena, attends, *node);
    int passed = 0;
    VEC_EACH (node, r->from->nodes) {
        Prim prim = (*node)->prim;
        passed += prim == PRIM_ATTEND;
        if ((prim != PRIM_DIV && prim != PRIM_LOG && prim != PRIM_EXP) ||
            (*node)->results[0]->type->dtype != DTYPE_F32)
            continue;
        if (prim == PRIM_EXP)
            add_given(r, *node);
        /* The latest first. Attention that was written by hand comes after its softmax. */
        bool is_found = prim == PRIM_EXP;
        for (int i = 0; i < attends.count && !is_found; i++)
            is_found = (prim == PRIM_DIV ? add_repeated : add_statistics)(
                r, *node, attends.items[i < passed ? passed - 1 - i : i]);
    }
}

static void copy_or_replace(Rewriter *r, const Node *node)
{
    if (!r->state)
        find_softmaxes(r);
    const Findings *found = r->state;
    const Softmax *softmax = map_get(&found->softmaxes, node);
    const Kept *kept = map_get(&found->statistics, node);
    if (softmax) {
        rewrite_set(r, node->results[0], b2b_matmul_for(r, softmax, node));
    } else if (map_get(&found->exits, node)) {
        rewrite_set(r, node->results[0], scores_for_exit(r, map_get(&found->exits, node), node->results[0]));
    } else if (kept) {
        Tensor *statistic = rewrite_get(r, kept->attend->results[0])->node->results[kept->result];
        rewrite_set(r, node->results[0], reshape_to(r->to, statistic, &node->results[0]->type->shape));
    } else if (map_get(&found->keepers, node)) {
        const Arg *args = rewrite_args(r, node);
        Tensor *result =
            BUILD(r->to, PRIM_ATTEND, args[0], args[1], args[2], args[3], arg_bool(true), args[5]);
        rewrite_results(r, node, result->node->results);
    } else {
        rewrite_copy(r, node);
    }
}

void pass_attention_backward(Unit *unit)
{
    if (unit->no_fusion)
        return;
    rewrite_module(unit->module, copy_or_replace, &unit->target);
    /* Bounds change an attention's scores, which could then no longer be matched with their repetition. */
    pass_dce(unit);
    bound_padding_masks(unit->module);
}
