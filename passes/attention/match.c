/* Finds attention by its structure, and makes it one prim.attend, so that the scores never reach memory:
 *
 *   matmul -> pointwise changes -> softmax -> zeros for masked rows -> dropout -> narrowing -> matmul
 *
 * with reshapes anywhere between them, and all but the matmuls and the softmax optional.
 * Nothing else may use a tensor on that way, except the gradient of that
 * softmax. The attention then gets scores of its own, and leaves the old ones for backward.c.
 * The rows' logsumexp may follow the last matmul, and then comes from the attention's statistics. */
#include <math.h>

#include "passes/attention/match.h"
#include "passes/layout/operand.h"
#include "passes/passes.h"
#include "passes/simplify/fold.h"
#include "passes/simplify/simplify.h"

enum { MAX_HEAD_SIZE = 256, LEAST_CPU_ROWS = 16 };

typedef struct {
    Context *ctx;
    const Target *target;
    const bool *is_fixed;
    bool may_be_fitted;
    const Node *last; /* the matmul with the values */
    const Node *quotient;
    RowDot dot; /* of the softmax's gradient, if there is one */
    Tensor *scores;
    Tensor *spared;     /* the weights that dropout leaves, or NULL */
    Tensor *masked_top; /* the row maximum whose being -inf zeroes a row, or NULL */
    const Tensor *lse;  /* the rows' logsumexp, or NULL */
    Map seen;
} Match;

/* A block must have room for a few rows of each operand. */
bool is_head_size(const Target *target, Expr size)
{
    int most = target_is_short_of_shared(target) ? MAX_HEAD_SIZE / 2 : MAX_HEAD_SIZE;
    return expr_is_constant(size) && size->constant > 0 && size->constant <= most &&
           size->constant % HEAD_MULTIPLE == 0;
}

bool has_keys(Expr rows, Expr keys)
{
    return keys->min > 0 || keys == rows;
}

bool is_attention_type(DType dtype)
{
    return dtype_is_half(dtype) || dtype == DTYPE_F32;
}

bool is_float_constant(const Tensor *tensor, double wanted)
{
    Number value;
    return dtype_is_float(tensor->type->dtype) && constant_value(tensor, &value) && value.f == wanted;
}

Tensor *row_values(Context *ctx, Tensor *tensor, Expr keys)
{
    tensor = before_reshapes(ctx, tensor);
    if (tensor->node->prim != PRIM_BROADCAST || size_from_end(tensor, 1) != keys)
        return NULL;
    Tensor *values = tensor->node->operands[0];
    Expr repeated = expr_mul(ctx, shape_elements(ctx, &values->type->shape), keys);
    bool is_column = !values->type->shape.rank || expr_is(size_from_end(values, 1), 1);
    return is_column && repeated == shape_elements(ctx, &tensor->type->shape) ? before_reshapes(ctx, values)
                                                                              : NULL;
}

bool reduces_rows(Context *ctx, const Tensor *values, Prim prim, Tensor *rows)
{
    if (!values || values->node->prim != prim)
        return false;
    Tensor *operand = values->node->operands[0];
    Arg axes = values->node->args[1];
    return before_reshapes(ctx, operand) == before_reshapes(ctx, rows) && axes.count == 1 &&
           arg_as_axis(axes.items[0]) == operand->type->shape.rank - 1;
}

static Tensor *along_keys(const Match *m, Tensor *tensor)
{
    return row_values(m->ctx, tensor, size_from_end(m->last->operands[0], 1));
}

/* Matches where(top == -inf, 0, x). */
static bool match_zeroing(Match *m, const Node *where)
{
    const Tensor *condition = along_keys(m, where->operands[0]);
    if (m->masked_top || !condition || condition->node->prim != PRIM_EQ ||
        !is_float_constant(condition->node->operands[1], -INFINITY) ||
        !is_float_constant(where->operands[1], 0))
        return false;
    m->masked_top = before_reshapes(m->ctx, condition->node->operands[0]);
    return true;
}

/* Matches where(spared, x, 0). */
static bool match_dropout(Match *m, const Node *where)
{
    if (m->spared || !is_float_constant(where->operands[2], 0))
        return false;
    m->spared = where->operands[0];
    return true;
}

/* Steps back from the narrow weights to what should be their softmax. */
static const Node *find_quotient(Match *m)
{
    Tensor *weights = m->last->operands[0];
    for (;;) {
        const Node *node = before_reshapes(m->ctx, weights)->node;
        if (node->prim == PRIM_CONVERT && node->results[0]->type->dtype == m->last->operands[0]->type->dtype)
            weights = node->operands[0];
        else if (node->prim == PRIM_WHERE && match_zeroing(m, node))
            weights = node->operands[2];
        else if (node->prim == PRIM_WHERE && match_dropout(m, node))
            weights = node->operands[1];
        else
            return node;
    }
}

/* The first user of that primitive, past any reshapes, or NULL. */
static const Node *find_user(Context *ctx, const Tensor *tensor, Prim prim)
{
    const Node *found = NULL;
    for (int i = 0; i < tensor->users.count && !found; i++) {
        const Node *user = tensor->users.items[i];
        found = user->prim == prim       ? user
                : keeps_order(ctx, user) ? find_user(ctx, user->results[0], prim)
                                         : NULL;
    }
    return found;
}

/* Matches where(top == -inf, -inf, top + log(total)). A kernel may keep any number near the top in its place,
 * so only this sum can be taken from it. Nor do its statistics tell which rows it zeroed. */
static const Tensor *find_logsumexp(const Match *m, const Tensor *top, const Tensor *total)
{
    const Node *log = m->masked_top ? NULL : find_user(m->ctx, total, PRIM_LOG);
    const Node *add = log ? find_user(m->ctx, log->results[0], PRIM_ADD) : NULL;
    const Node *where = add ? find_user(m->ctx, add->results[0], PRIM_WHERE) : NULL;
    if (!where || where->id < m->last->id || !is_float_constant(where->operands[1], -INFINITY) ||
        before_reshapes(m->ctx, where->operands[2]) != add->results[0] ||
        (before_reshapes(m->ctx, add->operands[0]) != top &&
         before_reshapes(m->ctx, add->operands[1]) != top))
        return NULL;
    const Node *test = before_reshapes(m->ctx, where->operands[0])->node;
    return test->prim == PRIM_EQ && before_reshapes(m->ctx, test->operands[0]) == top &&
                   is_float_constant(test->operands[1], -INFINITY)
               ? where->results[0]
               : NULL;
}

static bool match_softmax(Match *m)
{
    const Node *quotient = m->quotient = find_quotient(m);
    if (quotient->prim != PRIM_DIV || quotient->results[0]->type->dtype != DTYPE_F32)
        return false;
    Tensor *powers = before_reshapes(m->ctx, quotient->operands[0]);
    const Tensor *total = along_keys(m, quotient->operands[1]);
    if (powers->node->prim != PRIM_EXP || !reduces_rows(m->ctx, total, PRIM_SUM, powers))
        return false;
    const Node *shifted = before_reshapes(m->ctx, powers->node->operands[0])->node;
    if (shifted->prim != PRIM_SUB)
        return false;
    m->scores = before_reshapes(m->ctx, shifted->operands[0]);
    const Tensor *top = along_keys(m, shifted->operands[1]);
    m->lse = find_logsumexp(m, top, total);
    return reduces_rows(m->ctx, top, PRIM_AMAX, m->scores) && (!m->masked_top || m->masked_top == top);
}

bool is_elementwise(Context *ctx, const Node *node)
{
    return (node_is(node, FAMILY_POINTWISE) && node->prim != PRIM_LAYOUT) || keeps_order(ctx, node);
}

/* Whether all that depends on `from` goes through `end` or the logsumexp. */
static bool ends_in(const Match *m, const Tensor *from, const Tensor *end, bool must_be_elementwise,
                    Map *seen)
{
    if (from == end || from == m->lse || map_get(seen, from))
        return true;
    map_put(&m->ctx->arena, seen, from, from);
    VEC_EACH (each, from->users) {
        const Node *user = *each;
        if (user->id > (m->lse ? m->lse : end)->node->id || user->result_count != 1 ||
            (must_be_elementwise && !is_elementwise(m->ctx, user)) ||
            !ends_in(m, user->results[0], end, must_be_elementwise, seen))
            return false;
    }
    return true;
}

static bool has_head(const Match *m, const Tensor *operand)
{
    Expr size = size_from_end(operand, 1);
    return is_head_size(
        m->target, m->may_be_fitted && size->min >= HEAD_MULTIPLE ? padded_head_size(m->ctx, size) : size);
}

/* A matmul of weights alone is better hoisted. */
static bool is_query_by_key(const Match *m, const Tensor *matmul)
{
    const Tensor *weights = m->last->operands[0];
    const Tensor *query = matmul->node->operands[0];
    DType dtype = weights->type->dtype;
    bool is_widened = is_widened_from(query, dtype) && is_widened_from(matmul->node->operands[1], dtype);
    return (query->type->dtype == dtype || (m->may_be_fitted && is_widened)) && has_head(m, query) &&
           shape_equal(&matmul->type->shape, &weights->type->shape) && !m->is_fixed[matmul->id] &&
           (m->dot.sum || ends_in(m, matmul, m->scores, true, &(Map){0}));
}

static const Tensor *find_matmul(Match *m, const Tensor *tensor)
{
    const Node *node = tensor->node;
    if (node->prim == PRIM_MATMUL)
        return is_query_by_key(m, tensor) ? tensor : NULL;
    if (!is_elementwise(m->ctx, node) || map_get(&m->seen, tensor))
        return NULL;
    map_put(&m->ctx->arena, &m->seen, tensor, tensor);
    const Tensor *matmul = NULL;
    for (int i = 0; i < node->operand_count && !matmul; i++)
        matmul = find_matmul(m, node->operands[i]);
    return matmul;
}

static bool depends_on(Context *ctx, const Tensor *tensor, const Tensor *source, Map *seen)
{
    if (tensor->id <= source->id || map_get(seen, tensor))
        return tensor == source;
    map_put(&ctx->arena, seen, tensor, tensor);
    for (int i = 0; i < tensor->node->operand_count; i++)
        if (depends_on(ctx, tensor->node->operands[i], source, seen))
            return true;
    return false;
}

/* Gives the first matmul. */
static const Tensor *match_attention(Match *m)
{
    const Tensor *weights = m->last->operands[0];
    const Tensor *values = m->last->operands[1];
    if (!is_attention_type(values->type->dtype) || !has_head(m, values) ||
        !has_keys(size_from_end(weights, 2), size_from_end(values, 2)) || !match_softmax(m))
        return NULL;
    RowDot dot = find_row_dot(m->ctx, m->quotient->results[0]);
    if (!m->masked_top && !m->spared && dot.last == m->last && dot.sum->id > m->last->id)
        m->dot = dot;
    if (!m->dot.sum && (!only_user(weights) || !ends_in(m, m->scores, weights, false, &(Map){0})))
        return NULL;
    const Tensor *matmul = find_matmul(m, m->scores);
    return matmul && m->spared && depends_on(m->ctx, m->spared, matmul, &(Map){0}) ? NULL : matmul;
}

/* The matmuls of a gradient would have to change too. */
const Tensor *match_unfitted_attention(Context *ctx, const Target *target, const bool *is_fixed,
                                       const Node *last)
{
    Match m = {.ctx = ctx, .target = target, .is_fixed = is_fixed, .may_be_fitted = true, .last = last};
    const Tensor *matmul = last->prim == PRIM_MATMUL ? match_attention(&m) : NULL;
    return m.dot.sum ? NULL : matmul;
}

typedef struct {
    const Target *target;
    Map dots;    /* from a RowDot's sum to it */
    Map attends; /* from the node of a logsumexp to the new attention */
} Finder;

/* The CPU's kernel has a row in each lane, and the scores of a few rows take little room. But only that
 * kernel skips the keys that a mask hides, which are most of those in a paged cache. */
static bool is_worth_trying(const Target *target, const Match *m)
{
    const Node *node = m->last;
    return node->prim == PRIM_MATMUL &&
           (target->is_gpu || size_from_end(node->results[0], 2)->max >= LEAST_CPU_ROWS ||
            operand_is_paged(m->ctx, node->operands[1], m->is_fixed));
}

static Tensor *logsumexp_of(Graph *graph, const Node *attend, const Shape *shape)
{
    Tensor *top = reshape_to(graph, attend->results[1], shape);
    Tensor *lse = apply_to(graph, PRIM_ADD, top, reshape_to(graph, attend->results[2], shape));
    Tensor *lowest = build_constant(graph, (Number){.f = -INFINITY}, DTYPE_F32, shape);
    Tensor *is_empty = apply_to(graph, PRIM_EQ, top, lowest);
    return BUILD(graph, PRIM_WHERE, arg_tensor(is_empty), arg_tensor(lowest), arg_tensor(lse));
}

static void copy_or_attend(Rewriter *r, const Node *node)
{
    Finder *finder = r->data;
    const RowDot *dot = map_get(&finder->dots, node);
    if (dot) {
        rewrite_set(r, node->results[0], row_dot_of_results(r, dot));
        return;
    }
    const Node *attend = map_get(&finder->attends, node);
    if (attend) {
        rewrite_set(r, node->results[0], logsumexp_of(r->to, attend, &node->results[0]->type->shape));
        return;
    }
    Match m = {.ctx = r->ctx, .target = finder->target, .is_fixed = rewrite_fixed(r), .last = node};
    const Tensor *old = is_worth_trying(finder->target, &m) ? match_attention(&m) : NULL;
    Tensor *matmul = old ? rewrite_get(r, old) : NULL, *scores = NULL;
    /* An earlier attention may have taken the matmul as its last one. */
    if (matmul && matmul->node->prim == PRIM_MATMUL)
        scores = m.dot.sum ? repeat_scores(r, m.scores, old, &matmul) : rewrite_get(r, m.scores);
    if (!scores) {
        rewrite_copy(r, node);
        return;
    }
    if (m.dot.sum)
        map_put(&r->ctx->arena, &finder->dots, m.dot.sum, arena_copy(&r->ctx->arena, &m.dot, sizeof m.dot));
    scores = reshape_to(r->to, scores, &matmul->type->shape);
    Tensor *spared = m.spared ? reshape_to(r->to, rewrite_get(r, m.spared), &matmul->type->shape) : NULL;
    Tensor *result = BUILD(r->to, PRIM_ATTEND, arg_tensor(scores), arg_tensor(matmul),
                           arg_tensor(rewrite_get(r, node->operands[1])), arg_bool(m.masked_top),
                           arg_bool(m.lse), arg_tensors(r->ctx, &spared, spared != NULL));
    rewrite_set(r, node->results[0], result);
    if (m.lse)
        map_put(&r->ctx->arena, &finder->attends, m.lse->node, result->node);
}

void pass_attention(Unit *unit)
{
    if (unit->no_fusion)
        return;
    if (unit->target.is_gpu) {
        rewrite_module(unit->module, fit_attention, &unit->target);
        pass_dce(unit);
    }
    rewrite_module(unit->module, supply_last_matmul, NULL);
    rewrite_module(unit->module, copy_or_attend, &(Finder){.target = &unit->target});
    pass_dce(unit);
    move_scales_to_scores(unit->module);
}
