#include "passes/split/columns.h"

#include "passes/simplify/simplify.h"
#include "passes/util/match.h"

typedef struct {
    Context *ctx;
    const Origin *origins;
    const Tensor *matmul;
    Index point; /* of the matmul */
    Map seen;    /* from a tensor to its index */
} Walk;

/* Whether the tensor's element at `index` needs no element of the matmul but the one at the walk's point. */
static bool needs_own_point(Walk *walk, const Tensor *tensor, const Index *index)
{
    if (walk->origins[tensor->id].latest != walk->matmul)
        return true;
    const Index *known = tensor == walk->matmul ? &walk->point : map_get(&walk->seen, tensor);
    if (known)
        return shape_equal(known, index);
    map_put(&walk->ctx->arena, &walk->seen, tensor, arena_copy(&walk->ctx->arena, index, sizeof *index));
    const Node *node = tensor->node;
    if (!node_is_one_to_one(node))
        return false;
    Index inner = index_in_operand(walk->ctx, node, index);
    for (int i = 0; i < node->operand_count; i++)
        if (!needs_own_point(walk, node->operands[i], &inner))
            return false;
    return true;
}

bool runs_down_columns(Context *ctx, const Origin *origins, const Tensor *x, const Axes *reduced)
{
    const Tensor *matmul = origins[x->id].latest;
    const Shape *shape = &x->type->shape;
    Axes all = axes_all(shape->rank), kept = axes_filter(&all, reduced, false);
    if (!matmul || !origins[matmul->id].matmul || shape_is_empty(shape) ||
        axes_elements(ctx, reduced, shape) != size_from_end(matmul, 2) ||
        axes_elements(ctx, &kept, shape) != size_from_end(matmul, 1))
        return false;
    Walk walk = {ctx, origins, matmul, .point = index_of_axes(ctx, &matmul->type->shape)};
    Index index = {0};
    index_unflatten(ctx, walk.point.at[walk.point.rank - 2], shape, reduced, &index);
    index_unflatten(ctx, walk.point.at[walk.point.rank - 1], shape, &kept, &index);
    return needs_own_point(&walk, x, &index);
}

/* Whether the broadcast stretches exactly those axes. */
static bool stretches(const Node *broadcast, const Axes *axes)
{
    const Shape *from = &broadcast->operands[0]->type->shape, *to = &broadcast->results[0]->type->shape;
    for (int axis = 0, source = from->rank - to->rank; axis < to->rank; axis++, source++) {
        Expr size = source < 0 ? NULL : from->at[source];
        if (axes_hold(axes, axis) ? size && !expr_is(size, 1) : size != to->at[axis])
            return false;
    }
    return true;
}

Deviations match_deviations(const Node *node)
{
    const Node *square = node->prim == PRIM_SUM ? node->operands[0]->node : NULL;
    if (!square || square->prim != PRIM_MUL || square->operands[0] != square->operands[1] ||
        square->operands[0]->node->prim != PRIM_SUB)
        return (Deviations){0};
    Tensor *x = square->operands[0]->node->operands[0];
    const Node *center = square->operands[0]->node->operands[1]->node;
    Axes reduced = axes_of_arg(node->args[1]);
    if (!dtype_is_float(x->type->dtype) || center->prim != PRIM_BROADCAST || !stretches(center, &reduced))
        return (Deviations){0};
    bool is_widened = x->type->dtype == DTYPE_F32 && x->node->prim == PRIM_CONVERT &&
                      dtype_is_half(x->node->operands[0]->type->dtype);
    return (Deviations){x, center->operands[0], is_widened};
}

/* The raw sums cancel where the mean is large, so they must be nearly exact. In f32, the square of a 16-bit
 * float is exact. So are both sums over the 16 rows of a partial if its bf16s lie within a factor of 4; if
 * they do not, its own deviations dwarf the rounding. For f16 the rounding is of the order of that of x
 * itself. All later stages are in f64. */
Tensor *deviations_from_sums(Graph *graph, Tensor *sums, Tensor *squares, Tensor *center, Expr count)
{
    center = convert_to(graph, reshape_to(graph, center, &sums->type->shape), DTYPE_F64);
    Tensor *rows = BUILD(graph, PRIM_SCALAR, arg_size(count), arg_dtype(DTYPE_F64));
    Tensor *shift = apply_to(graph, PRIM_MUL, center, rows);
    shift = apply_to(graph, PRIM_SUB, shift, apply_to(graph, PRIM_ADD, sums, sums));
    Tensor *total = apply_to(graph, PRIM_ADD, squares, apply_to(graph, PRIM_MUL, shift, center));
    return convert_to(graph, apply_number(graph, PRIM_MAXIMUM, total, 0), DTYPE_F32);
}
