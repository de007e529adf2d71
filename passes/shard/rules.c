/* How each primitive works on parts. A rule that does not apply returns false, and the primitive then works
 * on whole operands, which is always right. */
#include <math.h>

#include "passes/fold.h"
#include "passes/fusion/indexing.h"
#include "passes/match.h"
#include "passes/shard/spread.h"
#include "passes/simplify.h"

static bool is_split(Spread spread)
{
    return spread.kind == SPREAD_SPLIT;
}

static Tensor **operands_as(Sharder *s, const Node *node, Spread spread)
{
    Tensor **operands = NEW_ARRAY(&s->ctx->arena, Tensor *, node->operand_count);
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = spread_as(s, node->operands[i], spread);
    return operands;
}

static bool finish(Sharder *s, const Node *node, Tensor *const *operands, Spread result)
{
    const Node *copy = spread_rebuild(s, node, operands, result);
    for (int i = 0; i < node->result_count; i++)
        s->locals[node->results[i]->id] = (Local){result, copy->results[i]};
    return true;
}

/* A sum that ends up in a split state, as a gradient does, is best finished only in parts. */
static Spread preferred(const Sharder *s, const Tensor *tensor)
{
    Spread spread = spread_of(s, tensor);
    return spread.kind == SPREAD_PARTIAL ? s->wishes[tensor->id] : spread;
}

/* Where splits conflict, the others give way: weights to the data, and a broadcast, whose source is small, to
 * anything. */
static int weight_of(const Sharder *s, const Tensor *tensor)
{
    Spread spread = preferred(s, tensor);
    return is_split(spread) ? 1 + (tensor->node->prim != PRIM_BROADCAST) + 2 * spread.is_from_input : 0;
}

/* The split that most deserves to stay, or else WHOLE. */
static Spread leading_split(const Sharder *s, Tensor *const *operands, int count)
{
    const Tensor *leader = NULL;
    for (int i = 0; i < count; i++)
        if (weight_of(s, operands[i]) > (leader ? weight_of(s, leader) : 0))
            leader = operands[i];
    return leader ? preferred(s, leader) : WHOLE;
}

/* For a primitive whose operands and results line up, except along `fixed_axis`. */
static bool through_aligned(Sharder *s, const Node *node, int fixed_axis)
{
    Spread spread = leading_split(s, node->operands, node->operand_count);
    return is_split(spread) && spread.axis != fixed_axis &&
           finish(s, node, operands_as(s, node, spread), spread);
}

/* If the tensor is linear in one operand, and the only user of that: that operand. */
static const Tensor *linear_source(const Tensor *tensor)
{
    const Node *node = tensor->node;
    Number factor;
    bool is_float = dtype_is_float(tensor->type->dtype) && tensor->type->dtype != DTYPE_F8E4M3;
    bool scales = (node->prim == PRIM_MUL || node->prim == PRIM_DIV) && is_float &&
                  constant_value(node->operands[1], &factor) && isnormal(factor.f);
    bool casts = node->prim == PRIM_CONVERT && is_float && dtype_is_float(node->operands[0]->type->dtype);
    bool moves = node->prim == PRIM_RESHAPE || node->prim == PRIM_PERMUTE || node->prim == PRIM_COPY;
    return (scales || casts || moves) && only_user(node->operands[0]) ? node->operands[0] : NULL;
}

/* The partial sum that the tensor is, or is linear in; else WHOLE. Each rank rounds its own share of a
 * batch's sum, as in PyTorch's data parallelism. No other sum is rounded before it is finished. */
static Spread partial_behind(const Sharder *s, const Tensor *old)
{
    bool rounds = dtype_is_half(old->type->dtype);
    for (; spread_of(s, old).kind != SPREAD_PARTIAL; old = linear_source(old)) {
        if (!only_user(old) || !linear_source(old))
            return WHOLE;
        rounds = rounds || old->node->prim == PRIM_CONVERT;
    }
    return !rounds || spread_of(s, old).is_from_input ? spread_of(s, old) : WHOLE;
}

/* The collective that has already finished this sum is then left without a user. */
static Tensor *partial_form(Sharder *s, const Tensor *old)
{
    const Node *node = old->node;
    if (spread_of(s, old).kind == SPREAD_PARTIAL)
        return s->locals[old->id].tensor;
    Tensor *operands[] = {partial_form(s, node->operands[0]),
                          node->operand_count > 1 ? spread_as(s, node->operands[1], WHOLE) : NULL};
    return spread_rebuild(s, node, operands, WHOLE)->results[0];
}

/* A sum of partial sums, as the gradient of a weight with two uses is, needs one collective for all. */
static bool through_pointwise(Sharder *s, const Node *node)
{
    bool stays_partial = node->prim == PRIM_ADD || node->prim == PRIM_SUB || node->prim == PRIM_NEG;
    for (int i = 0; i < node->operand_count; i++)
        stays_partial = stays_partial && partial_behind(s, node->operands[i]).kind == SPREAD_PARTIAL;
    if (!stays_partial)
        return node->prim != PRIM_LAYOUT && through_aligned(s, node, -1);
    Tensor *operands[MAX_POINTWISE_OPERANDS];
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = partial_form(s, node->operands[i]);
    return finish(s, node, operands, partial_behind(s, node->operands[0]));
}

/* The ranks keep their place in row-major order. */
static Spread reshaped_split(const Sharder *s, const Shape *from, const Shape *to, Spread split)
{
    Context *ctx = s->ctx;
    for (int axis = 0; axis < split.axis; axis++)
        split.blocks = expr_mul(ctx, split.blocks, from->at[axis]);
    for (split.axis = 0; split.axis < to->rank && split.blocks && !shape_is_empty(to); split.axis++) {
        if (expr_exact_div(ctx, to->at[split.axis], expr_mul(ctx, split.blocks, s->ranks)))
            return split;
        split.blocks = expr_exact_div(ctx, split.blocks, to->at[split.axis]);
    }
    return WHOLE;
}

static Spread viewed_split(const Sharder *s, const Node *node, Spread split)
{
    int axis = 0;
    switch (node->prim) {
    case PRIM_BROADCAST:
        return spread_along(split, split.axis + node->args[1].count - node->operands[0]->type->shape.rank);
    case PRIM_RESHAPE:
        return reshaped_split(s, &node->operands[0]->type->shape, &node->results[0]->type->shape, split);
    case PRIM_PERMUTE:
        while (arg_as_axis(node->args[1].items[axis]) != split.axis)
            axis++;
        return spread_along(split, axis);
    case PRIM_SLICE:
        return arg_as_axis(node->args[1]) == split.axis ? WHOLE : split;
    case PRIM_PAD:
        return expr_is(node->args[1].items[split.axis].size, 0) &&
                       expr_is(node->args[2].items[split.axis].size, 0)
                   ? split
                   : WHOLE;
    default:
        return split;
    }
}

static bool through_view(Sharder *s, const Node *node)
{
    Local operand = s->locals[node->operands[0]->id];
    if (operand.spread.kind == SPREAD_PARTIAL)
        return (node->prim == PRIM_RESHAPE || node->prim == PRIM_PERMUTE) &&
               finish(s, node, &operand.tensor, operand.spread);
    Spread result = is_split(operand.spread) ? viewed_split(s, node, operand.spread) : WHOLE;
    return is_split(result) && finish(s, node, &operand.tensor, result);
}

static bool can_be_partial(const Node *node)
{
    DType dtype = node->results[0]->type->dtype;
    return dtype != DTYPE_I16 && dtype != DTYPE_BOOL && dtype != DTYPE_F8E4M3;
}

/* Only sums are left to the libraries, whose maxima do not propagate NaN. */
static bool through_reduce(Sharder *s, const Node *node)
{
    Local operand = s->locals[node->operands[0]->id];
    Axes reduced = axes_of_arg(node->args[1]);
    bool sums = node->prim == PRIM_SUM && can_be_partial(node);
    if (!is_split(operand.spread))
        return sums && operand.spread.kind == SPREAD_PARTIAL &&
               finish(s, node, &operand.tensor, operand.spread);
    if (!axes_hold(&reduced, operand.spread.axis)) {
        Spread result = operand.spread;
        for (int i = 0; i < reduced.count; i++)
            result.axis -= reduced.at[i] < operand.spread.axis;
        return finish(s, node, &operand.tensor, result);
    }
    finish(s, node, &operand.tensor, sums ? spread_partial(operand.spread) : WHOLE);
    Tensor **result = &s->locals[node->results[0]->id].tensor;
    if (!sums) {
        Tensor *all = BUILD(s->to, PRIM_ALL_GATHER, arg_tensor(*result), arg_size(s->ranks),
                            arg_string("a reduction goes over a split axis"));
        *result = BUILD(s->to, node->prim, arg_tensor(all), arg_axes(s->ctx, (int[]){0}, 1));
    }
    return true;
}

/* The right operand, which is the weight, leads a tie; but rows of the data stay split, as the queries of a
 * split sequence then do. */
static bool through_matmul(Sharder *s, const Node *node)
{
    const Tensor *a = node->operands[0], *b = node->operands[1];
    int rows = a->type->shape.rank - 2, columns = rows + 1;
    bool keeps_rows =
        is_split(spread_of(s, a)) && spread_of(s, a).is_from_input && spread_of(s, a).axis == rows;
    bool is_right = weight_of(s, b) >= weight_of(s, a) + keeps_rows;
    Spread leader = preferred(s, is_right ? b : a);
    bool is_inner = leader.axis == (is_right ? rows : columns);
    if (!is_split(leader) || (is_inner && !can_be_partial(node)))
        return false;
    Tensor *operands[2];
    operands[0] = spread_as(s, a,
                            is_inner                 ? spread_along(leader, columns)
                            : leader.axis == columns ? WHOLE
                                                     : leader);
    operands[1] = spread_as(s, b,
                            is_inner              ? spread_along(leader, rows)
                            : leader.axis == rows ? WHOLE
                                                  : leader);
    return finish(s, node, operands, is_inner ? spread_partial(leader) : leader);
}

/* If index number `axis` of a gather or a scatter just counts through that whole axis: the axis of the index
 * along which it does. Else -1. */
static int counted_axis(const Sharder *s, const Node *node, int axis)
{
    Tensor *index = node->operands[1 + axis];
    Tensor *source = index->node->prim == PRIM_BROADCAST ? index->node->operands[0] : index;
    const Node *iota = before_reshapes(s->ctx, source)->node;
    const Shape *shape = &source->type->shape;
    if (iota->prim != PRIM_IOTA || iota->args[0].size != node->operands[0]->type->shape.at[axis])
        return -1;
    for (int i = 0; i < shape->rank; i++)
        if (shape->at[i] == iota->args[0].size && !expr_is(shape->at[i], 1))
            return i + index->type->shape.rank - shape->rank;
    return -1;
}

/* How the first operand of a gather or a scatter lies when its indices are split like that. */
static Spread indexed_spread(const Sharder *s, const Node *node, Spread split)
{
    for (int axis = 0; axis < node->args[1].count; axis++)
        if (counted_axis(s, node, axis) == split.axis)
            return spread_along(split, axis);
    return WHOLE;
}

Spread spread_before(const Sharder *s, const Node *node, Spread split)
{
    if (node->prim == PRIM_GATHER)
        return indexed_spread(s, node, split);
    if (node->prim == PRIM_PERMUTE)
        return spread_along(split, arg_as_axis(node->args[1].items[split.axis]));
    if (node->prim == PRIM_RESHAPE)
        return reshaped_split(s, &node->results[0]->type->shape, &node->operands[0]->type->shape, split);
    return node_is(node, FAMILY_POINTWISE) || node->prim == PRIM_BARRIER ? split : WHOLE;
}

/* The split of the indices: that which they or the updates have, or which the first operand's asks for. */
static Spread split_of_indices(const Sharder *s, const Node *node)
{
    Spread own = leading_split(s, node->operands + 1, node->operand_count - 1),
           source = spread_of(s, node->operands[0]);
    int counted = is_split(source) ? counted_axis(s, node, source.axis) : -1;
    return counted >= 0 && !(is_split(own) && own.is_from_input) ? spread_along(source, counted) : own;
}

static Tensor **indexed_operands(Sharder *s, const Node *node, Spread split, Spread source)
{
    Tensor **operands = NEW_ARRAY(&s->ctx->arena, Tensor *, node->operand_count);
    Shape part = spread_shape(s, &node->operands[1]->type->shape, split);
    operands[0] = spread_as(s, node->operands[0], source);
    for (int i = 1; i < node->operand_count; i++)
        operands[i] = is_split(source) && i == 1 + source.axis ? counting_along(s->to, &part, split.axis)
                                                               : spread_as(s, node->operands[i], split);
    return operands;
}

static Tensor *size_like(Graph *graph, Expr size)
{
    return BUILD(graph, PRIM_SCALAR, arg_size(size), arg_dtype(DTYPE_I64));
}

/* `x` where `keeps` holds, and elsewhere what adds nothing: -0. */
static Tensor *or_nothing(Graph *graph, Tensor *keeps, Tensor *x)
{
    const Type *type = x->type;
    Tensor *condition = broadcast_to(graph, keeps, &type->shape);
    Tensor *nothing =
        build_constant(graph, arg_as_number(arg_float(-0.0), type->dtype), type->dtype, &type->shape);
    return BUILD(graph, PRIM_WHERE, arg_tensor(condition), arg_tensor(x), arg_tensor(nothing));
}

/* Each rank looks up the rows that it has, as for a table that is split by its vocabulary. */
static bool through_split_table(Sharder *s, const Node *node, Spread source)
{
    Graph *graph = s->to;
    const Shape *whole = &node->operands[0]->type->shape;
    Expr rows = spread_shape(s, whole, source).at[source.axis];
    if (!expr_is(source.blocks, 1) || rows->min < 1 || !can_be_partial(node))
        return false;
    Tensor **operands = NEW_ARRAY(&s->ctx->arena, Tensor *, node->operand_count);
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = spread_as(s, node->operands[i], i ? WHOLE : source);
    Tensor **index = &operands[1 + source.axis];
    Tensor *positions = BUILD(graph, PRIM_IOTA, arg_size(whole->at[source.axis]));
    Tensor *checked =
        BUILD(graph, PRIM_GATHER, arg_tensor(positions), arg_tensors(s->ctx, index, 1), node->args[2]);
    Tensor *owner = apply_to(graph, PRIM_FLOOR_DIV, checked, size_like(graph, rows));
    Tensor *is_own = apply_to(graph, PRIM_EQ, owner, size_like(graph, s->rank));
    *index = apply_to(graph, PRIM_FLOOR_MOD, checked, size_like(graph, rows));
    Tensor *found = spread_rebuild(s, node, operands, WHOLE)->results[0];
    s->locals[node->results[0]->id] = (Local){spread_partial(source), or_nothing(graph, is_own, found)};
    return true;
}

static bool through_gather(Sharder *s, const Node *node)
{
    Spread split = split_of_indices(s, node), source = spread_of(s, node->operands[0]);
    if (!is_split(split))
        return is_split(source) && through_split_table(s, node, source);
    return finish(s, node, indexed_operands(s, node, split, indexed_spread(s, node, split)), split);
}

/* Updates that are split along no axis of the result can still be added up apart. */
static bool through_scatter(Sharder *s, const Node *node)
{
    Spread split = split_of_indices(s, node);
    if (!is_split(split) || !node->args[1].count)
        return false;
    Spread result = indexed_spread(s, node, split);
    bool adds = prim_scatter_combiner(node->args[4].string) == PRIM_ADD && can_be_partial(node);
    if (!is_split(result) && !adds)
        return false;
    Tensor **operands = indexed_operands(s, node, split, result);
    if (!is_split(result))
        operands[0] =
            or_nothing(s->to, apply_number(s->to, PRIM_EQ, size_like(s->to, s->rank), 0), operands[0]);
    return finish(s, node, operands, is_split(result) ? result : spread_partial(split));
}

static bool apply_rule(Sharder *s, const Node *node)
{
    switch (prim_info(node->prim)->family) {
    case FAMILY_POINTWISE:
        return through_pointwise(s, node);
    case FAMILY_VIEW:
        return through_view(s, node);
    case FAMILY_JOIN:
        return node->prim == PRIM_PAD ? through_view(s, node)
                                      : through_aligned(s, node, arg_as_axis(node->args[1]));
    case FAMILY_GATHER:
        return through_gather(s, node);
    case FAMILY_SCATTER:
        return through_scatter(s, node);
    case FAMILY_REDUCE:
        return through_reduce(s, node);
    case FAMILY_SCAN:
        return through_aligned(s, node, arg_as_axis(node->args[2]));
    case FAMILY_SORT:
        return through_aligned(s, node, arg_as_axis(node->args[1]));
    default:
        return node->prim == PRIM_MATMUL && through_matmul(s, node);
    }
}

/* A partial sum is finished at once, in the form that it is likely to be wanted in, so that fusion does not
 * put it off. That goes again if nothing uses it. */
void spread_through(Sharder *s, const Node *node)
{
    if (!apply_rule(s, node))
        finish(s, node, operands_as(s, node, WHOLE), WHOLE);
    const Tensor *result = node->results[0];
    if (spread_of(s, result).kind == SPREAD_PARTIAL)
        spread_as(s, result, preferred(s, result));
}
