/* Finds, in each call, the first and the last key that a mask of padding shows. Attention skips the keys
 * outside bounds that are written as comparisons with their position, so the mask gets two such comparisons,
 * which change none of its values. All layers that have the mask share the bounds. */
#include <math.h>

#include "passes/attention/match.h"
#include "passes/simplify/simplify.h"
#include "passes/util/positions.h"

enum {
    BLOCK_KEYS = 128,      /* that a kernel may skip only together */
    BLOCK_ROWS = 64,       /* fewer take about as long */
    LEAST_SCORES = 1 << 22 /* which pay for the kernel that finds the bounds */
};

/* Returns the attention whose scores alone the tensor goes into, unless a gradient needs them again. */
static const Node *attention_using(Context *ctx, const Tensor *scores)
{
    const Node *user = only_user(scores);
    if (user && user->prim == PRIM_ATTEND)
        return user->operands[0] == scores && user->result_count == 1 ? user : NULL;
    return user && is_elementwise(ctx, user) ? attention_using(ctx, user->results[0]) : NULL;
}

static bool is_worth_bounding(const Tensor *scores)
{
    const Shape *shape = &scores->type->shape;
    double batches = shape->rank > 2 ? (double)shape->at[0]->max : 1,
           keys = (double)size_from_end(scores, 1)->max;
    return keys > BLOCK_KEYS &&
           batches * fmax((double)size_from_end(scores, 2)->max, BLOCK_ROWS) * keys >= LEAST_SCORES;
}

/* Positions, and their order against data, give attention its bounds as they are. */
static bool states_its_bounds(Context *ctx, const Tensor *mask)
{
    const Node *node = mask->node;
    if (node_is(node, FAMILY_VIEW) || node->prim == PRIM_BITWISE_NOT)
        return states_its_bounds(ctx, node->operands[0]);
    Index index = index_of_axes(ctx, &mask->type->shape);
    return node->prim == PRIM_LT || node->prim == PRIM_LE || tensor_as_index(ctx, mask, &index);
}

/* Returns the mask with one row that the condition repeats for all queries, or NULL. */
static const Tensor *mask_of_keys(Context *ctx, const Tensor *condition, Expr keys)
{
    const Tensor *mask = condition->node->prim == PRIM_BROADCAST ? condition->node->operands[0] : NULL;
    int rank = mask ? mask->type->shape.rank : 0;
    return rank && size_from_end(mask, 1) == keys && (rank == 1 || expr_is(size_from_end(mask, 2), 1)) &&
                   !states_its_bounds(ctx, mask)
               ? mask
               : NULL;
}

/* Gives the first position that shows for PRIM_AMIN, and the last for PRIM_AMAX. */
static Tensor *outermost(Graph *graph, Prim prim, Tensor *shows, const Shape *scores)
{
    Shape shape = shows->type->shape;
    int last = shape.rank - 1;
    Tensor *none =
        BUILD(graph, PRIM_SCALAR, arg_size(prim == PRIM_AMIN ? shape.at[last] : expr_int(graph->ctx, -1)),
              arg_dtype(DTYPE_I64));
    none = broadcast_to(graph, none, &shape);
    Tensor *positions = BUILD(graph, PRIM_WHERE, arg_tensor(shows),
                              arg_tensor(counting_along(graph, &shape, last)), arg_tensor(none));
    shape.at[last] = expr_int(graph->ctx, 1);
    positions =
        convert_to(graph, positions, size_from_end(shows, 1)->max <= INT32_MAX ? DTYPE_I32 : DTYPE_I64);
    Tensor *found = BUILD(graph, prim, arg_tensor(positions), arg_axes(graph->ctx, &last, 1));
    return broadcast_to(graph, convert_to(graph, reshape_to(graph, found, &shape), DTYPE_I64), scores);
}

/* The comparisons have the shape of the scores, so that they stay in the attention's kernel. */
static Tensor *with_bounds(Graph *graph, Tensor *shows, const Shape *scores)
{
    Tensor *key = counting_along(graph, scores, scores->rank - 1), *all = broadcast_to(graph, shows, scores);
    for (int is_last = 0; is_last < 2; is_last++) {
        Tensor *bound = outermost(graph, is_last ? PRIM_AMAX : PRIM_AMIN, shows, scores);
        Tensor *holds =
            BUILD(graph, PRIM_LE, arg_tensor(is_last ? key : bound), arg_tensor(is_last ? bound : key));
        all = BUILD(graph, PRIM_BITWISE_AND, arg_tensor(all), arg_tensor(holds));
    }
    return all;
}

static Tensor *bounded(Rewriter *r, const Node *where)
{
    bool shows = is_float_constant(where->operands[2], -INFINITY);
    const Node *attend = shows || is_float_constant(where->operands[1], -INFINITY)
                             ? attention_using(r->ctx, where->results[0])
                             : NULL;
    const Tensor *old = attend && is_worth_bounding(attend->operands[0])
                            ? mask_of_keys(r->ctx, where->operands[0], size_from_end(attend->operands[0], 1))
                            : NULL;
    if (!old)
        return NULL;
    Tensor *mask =
        shows ? rewrite_get(r, old) : SIMPLE(r->to, PRIM_BITWISE_NOT, arg_tensor(rewrite_get(r, old)));
    Tensor **operands = rewrite_operands(r, where);
    return BUILD(r->to, PRIM_WHERE, arg_tensor(with_bounds(r->to, mask, &where->results[0]->type->shape)),
                 arg_tensor(operands[shows ? 1 : 2]), arg_tensor(operands[shows ? 2 : 1]));
}

static void copy_or_bound(Rewriter *r, const Node *node)
{
    Tensor *scores = node->prim == PRIM_WHERE ? bounded(r, node) : NULL;
    if (scores)
        rewrite_set(r, node->results[0], scores);
    else
        rewrite_copy(r, node);
}

void bound_padding_masks(Module *module)
{
    rewrite_module(module, copy_or_bound, NULL);
}
