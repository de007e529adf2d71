/* Finds attention by its structure, and makes it one prim.attend, so that the scores never reach memory:
 *
 *   matmul -> pointwise changes -> softmax -> perhaps zeros for masked rows -> narrowing -> matmul
 *
 * with reshapes anywhere between them. Nothing else may use a tensor on that way. */
#include <math.h>

#include "passes/attention.h"
#include "passes/fold.h"
#include "passes/passes.h"
#include "passes/simplify.h"

enum { HEAD_MULTIPLE = 8, MAX_HEAD_SIZE = 256 };

typedef struct {
    Context *ctx;
    const bool *is_fixed;
    const Node *last; /* the product with the values */
    Tensor *scores;
    Tensor *masked_top; /* the row maximum whose being -inf zeroes a row, or NULL */
    Map seen;
} Match;

bool is_head_size(Expr size)
{
    return expr_is_constant(size) && size->constant > 0 && size->constant <= MAX_HEAD_SIZE &&
           size->constant % HEAD_MULTIPLE == 0;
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

/* For where(top == -inf, 0, x). */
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
        else
            return node;
    }
}

static bool match_softmax(Match *m)
{
    const Node *quotient = find_quotient(m);
    if (quotient->prim != PRIM_DIV || quotient->results[0]->type->dtype != DTYPE_F32)
        return false;
    Tensor *powers = before_reshapes(m->ctx, quotient->operands[0]);
    if (powers->node->prim != PRIM_EXP ||
        !reduces_rows(m->ctx, along_keys(m, quotient->operands[1]), PRIM_SUM, powers))
        return false;
    const Node *shifted = before_reshapes(m->ctx, powers->node->operands[0])->node;
    if (shifted->prim != PRIM_SUB)
        return false;
    m->scores = before_reshapes(m->ctx, shifted->operands[0]);
    const Tensor *top = along_keys(m, shifted->operands[1]);
    return reduces_rows(m->ctx, top, PRIM_AMAX, m->scores) && (!m->masked_top || m->masked_top == top);
}

bool is_elementwise(Context *ctx, const Node *node)
{
    return (node_is(node, FAMILY_POINTWISE) && node->prim != PRIM_LAYOUT) || keeps_order(ctx, node);
}

bool ends_in(Context *ctx, const Tensor *from, const Tensor *end, bool must_be_elementwise, Map *seen)
{
    if (from == end || map_get(seen, from))
        return true;
    map_put(&ctx->arena, seen, from, from);
    VEC_EACH (each, from->users) {
        const Node *user = *each;
        if (user->id > end->node->id || user->result_count != 1 ||
            (must_be_elementwise && !is_elementwise(ctx, user)) ||
            !ends_in(ctx, user->results[0], end, must_be_elementwise, seen))
            return false;
    }
    return true;
}

/* A product of weights alone is better hoisted. */
static bool is_query_by_key(const Match *m, const Tensor *product)
{
    const Tensor *weights = m->last->operands[0];
    const Tensor *query = product->node->operands[0];
    return query->type->dtype == weights->type->dtype && is_head_size(size_from_end(query, 1)) &&
           shape_equal(&product->type->shape, &weights->type->shape) && !m->is_fixed[product->id] &&
           ends_in(m->ctx, product, m->scores, true, &(Map){0});
}

static const Tensor *find_product(Match *m, const Tensor *tensor)
{
    const Node *node = tensor->node;
    if (node->prim == PRIM_MATMUL)
        return is_query_by_key(m, tensor) ? tensor : NULL;
    if (!is_elementwise(m->ctx, node) || map_get(&m->seen, tensor))
        return NULL;
    map_put(&m->ctx->arena, &m->seen, tensor, tensor);
    const Tensor *product = NULL;
    for (int i = 0; i < node->operand_count && !product; i++)
        product = find_product(m, node->operands[i]);
    return product;
}

/* Gives the first product. */
static const Tensor *match_attention(Match *m)
{
    const Tensor *weights = m->last->operands[0];
    const Tensor *values = m->last->operands[1];
    if (!dtype_is_half(values->type->dtype) || !is_head_size(size_from_end(values, 1)) ||
        size_from_end(values, 2)->min < 1 || !only_user(weights) || !match_softmax(m) ||
        !ends_in(m->ctx, m->scores, weights, false, &(Map){0}))
        return NULL;
    return find_product(m, m->scores);
}

static void copy_or_attend(Rewriter *r, const Node *node)
{
    Match m = {.ctx = r->ctx, .is_fixed = rewrite_fixed(r), .last = node};
    const Tensor *product = node->prim == PRIM_MATMUL ? match_attention(&m) : NULL;
    /* An earlier attention may have taken the product as its last one. */
    if (!product || rewrite_get(r, product)->node->prim != PRIM_MATMUL) {
        rewrite_copy(r, node);
        return;
    }
    Tensor *scores = reshape_to(r->to, rewrite_get(r, m.scores), &product->type->shape);
    rewrite_set(r, node->results[0],
                BUILD(r->to, PRIM_ATTEND, arg_tensor(scores), arg_tensor(rewrite_get(r, product)),
                      arg_tensor(rewrite_get(r, node->operands[1])), arg_bool(m.masked_top),
                      arg_bool(false)));
}

void pass_attention(Unit *unit)
{
    if (unit->target.is_gpu && !unit->no_fusion)
        rewrite_module(unit->module, copy_or_attend, NULL);
}
