/* Makes one matmul of several that apply different weights to one input, as the projections to
 * queries, keys and values do. Hoisting then joins the weights at load. Weights that come with the call stay
 * where they are, and are packed only where the kernel can read them as a stack.
 *
 * The bias and the rounding are packed too. A matmul with more of an epilogue than that stays apart, since
 * nothing after a slice can be fused into the matmul. */
#include "ir/plan/stack.h"
#include "passes/layout/tf32.h"
#include "passes/passes.h"
#include "passes/simplify/fold.h"
#include "passes/simplify/simplify.h"
#include "passes/util/match.h"
#include "passes/weights/repack.h"
#include "passes/weights/stack.h"

/* Keeps each slice of the result aligned. */
enum { COLUMN_MULTIPLE = 8 };
enum { MOST_SCATTERED_STEPS = 4 };

typedef struct {
    const Tensor *weights;
    const Tensor *bias; /* a vector, or NULL */
    const Tensor *result;
    bool is_live;
} Projection;

typedef VEC(Projection) ProjectionList;

/* A norm, as of the queries and keys of some models, has a kernel of its own. */
static bool is_summed(const Node *user)
{
    const Node *next = node_is(user, FAMILY_POINTWISE) ? only_user(user->results[0]) : NULL;
    return next && node_is(next, FAMILY_REDUCE);
}

/* So has a scatter, as into a KV cache, and it takes in the few pointwise steps before it. */
static bool is_scattered(const Node *user, int steps)
{
    if (!node_is(user, FAMILY_POINTWISE) || !steps)
        return user->prim == PRIM_SCATTER;
    VEC_EACH (next, user->results[0]->users)
        if (!is_scattered(*next, steps - 1))
            return false;
    return true;
}

static bool has_epilogue(const Tensor *tensor)
{
    const Node *view = only_user(tensor);
    if (view && (view->prim == PRIM_RESHAPE || view->prim == PRIM_PERMUTE || view->prim == PRIM_CONVERT))
        return has_epilogue(view->results[0]);
    VEC_EACH (user, tensor->users)
        if (is_summed(*user) || is_scattered(*user, MOST_SCATTERED_STEPS) ||
            (!node_is(*user, FAMILY_POINTWISE) && (*user)->kind != NODE_OUTPUT))
            return false;
    return true;
}

static bool comes_with_call(const Tensor *tensor)
{
    const Node *node = tensor->node;
    return node->kind == NODE_INPUT || (node->prim == PRIM_CONVERT && comes_with_call(node->operands[0]));
}

static const Tensor *bias_of(const bool *is_fixed, bool is_live, const Node *add, const Tensor *matmul)
{
    if (!add || add->prim != PRIM_ADD)
        return NULL;
    const Node *stretch = other_operand(add, matmul)->node;
    if (stretch->prim != PRIM_BROADCAST)
        return NULL;
    const Tensor *bias = stretch->operands[0];
    return (is_fixed[bias->id] || (is_live && comes_with_call(bias))) && bias->type->shape.rank == 1 &&
                   size_from_end(bias, 1) == size_from_end(matmul, 1)
               ? bias
               : NULL;
}

static bool match_projection(Rewriter *r, const Node *node, const Tensor *input, Projection *projection)
{
    const bool *is_fixed = rewrite_fixed(r), is_live = matmul_can_be_stacked(r->ctx, r->data, node);
    if (node->prim != PRIM_MATMUL || node->operands[0] != input || input->type->shape.rank != 2 ||
        !dtype_is_float(input->type->dtype) || is_fixed[input->id] ||
        !(is_live || is_fixed[node->operands[1]->id]) ||
        !expr_is_multiple(size_from_end(node->operands[1], 1), COLUMN_MULTIPLE))
        return false;
    const Tensor *result = node->results[0];
    const Tensor *bias = bias_of(is_fixed, is_live, only_user(result), result);
    if (bias)
        result = only_user(result)->results[0];
    const Node *user = only_user(result);
    if (user && user->prim == PRIM_CONVERT)
        result = user->results[0];
    *projection = (Projection){node->operands[1], bias, result, is_live};
    return result->type->dtype == input->type->dtype && !has_epilogue(result);
}

/* -0 is the bias that changes nothing. Live biases are joined by a kernel, which all layers share. */
static Tensor *packed_bias(Rewriter *r, const ProjectionList *projections, DType dtype)
{
    Tensor **pieces = NEW_ARRAY(&r->ctx->arena, Tensor *, projections->count);
    bool has_bias = false;
    for (int i = 0; i < projections->count; i++) {
        const Projection *projection = &projections->items[i];
        Shape shape = {1, {size_from_end(projection->weights, 1)}};
        has_bias = has_bias || projection->bias;
        pieces[i] = projection->bias ? rewrite_early(r, projection->bias)
                                     : build_constant(r->to, (Number){.f = -0.0}, dtype, &shape);
    }
    Tensor *bias = has_bias ? cat_of(r->to, pieces, projections->count, 0) : NULL;
    return bias && projections->items->is_live ? laid_out(r->to, bias, bias->type) : bias;
}

static void build_packed(Rewriter *r, Tensor *input, const ProjectionList *projections)
{
    Graph *graph = r->to;
    Tensor **pieces = NEW_ARRAY(&r->ctx->arena, Tensor *, projections->count);
    for (int i = 0; i < projections->count; i++)
        pieces[i] = transposed(graph, rewrite_early(r, projections->items[i].weights));
    Tensor *weights = transposed(graph, cat_of(graph, pieces, projections->count, 0));
    Tensor *result = BUILD(graph, PRIM_MATMUL, arg_tensor(input), arg_tensor(weights));
    Tensor *bias = packed_bias(r, projections, result->type->dtype);
    result = convert_to(graph, bias ? apply_to(graph, PRIM_ADD, result, bias) : result, input->type->dtype);
    Expr start = expr_int(r->ctx, 0);
    VEC_EACH (projection, *projections) {
        Expr columns = size_from_end(projection->weights, 1);
        rewrite_set(r, projection->result, slice_of(graph, result, 1, start, columns));
        start = expr_add(r->ctx, start, columns);
    }
}

/* Packs when it meets the first of the matmuls. The others are still copied, and left for dce. */
static void pack_if_first(Rewriter *r, const Node *node)
{
    const Tensor *input = node->operands[0];
    bool is_live = matmul_can_be_stacked(r->ctx, r->data, node);
    ProjectionList projections = {0};
    VEC_EACH (user, input->users) {
        Projection projection;
        if (!match_projection(r, *user, input, &projection) || r->map[projection.result->id] ||
            projection.is_live != is_live || (is_live && projections.count == MAX_STACKED) ||
            matmul_use(*user) != matmul_use(node) ||
            !dequantize_alike(find_dequantize(projection.weights, 0), find_dequantize(node->operands[1], 0)))
            continue;
        if (!projections.count && *user != node)
            return;
        VEC_PUSH(&r->ctx->arena, projections, projection);
    }
    if (projections.count > 1)
        build_packed(r, rewrite_get(r, input), &projections);
}

static void copy_or_pack(Rewriter *r, const Node *node)
{
    if (node->prim == PRIM_MATMUL)
        pack_if_first(r, node);
    if (!node->result_count || !r->map[node->results[0]->id])
        rewrite_copy(r, node);
}

void pass_pack(Unit *unit)
{
    rewrite_module(unit->module, copy_or_pack, &unit->target);
}
