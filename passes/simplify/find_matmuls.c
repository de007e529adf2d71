/* Finds the matmuls that are written as a product of two broadcasts and a sum, as in Mamba-2:
 *
 *     (a[:, None, :] * b[None, :, :]).sum(-1)
 *
 * A reduction loads both factors of every term, where a GEMM uses each many times. Only f32 is taken, whose
 * products are then not rounded before they are added, and only where a matmul would keep its full precision.
 */
#include "passes/passes.h"
#include "passes/simplify/simplify.h"
#include "passes/util/indexing.h"
#include "passes/util/match.h"

enum { LEAST_SIDE = 16, LEAST_TERMS = 1 << 20 };

typedef enum { AXES_BATCH, AXES_ROWS, AXES_COLUMNS, AXES_K, AXES_KINDS } AxisKind;

typedef struct {
    const Shape *shape;       /* of the terms */
    const Tensor *factors[2]; /* before their broadcasts */
    Axes axes[AXES_KINDS];
} Contraction;

static bool is_stretched(const Contraction *c, int factor, int axis)
{
    const Shape *own = &c->factors[factor]->type->shape;
    int source = axis - (c->shape->rank - own->rank);
    return !expr_is(c->shape->at[axis], 1) && (source < 0 || own->at[source] != c->shape->at[axis]);
}

static bool classify_axes(Contraction *c, const Axes *summed)
{
    for (int axis = 0; axis < c->shape->rank; axis++) {
        bool lacks_left = is_stretched(c, 0, axis), lacks_right = is_stretched(c, 1, axis);
        bool is_summed = axes_hold(summed, axis);
        if (is_summed ? lacks_left || lacks_right : lacks_left && lacks_right)
            return false;
        Axes *axes = &c->axes[is_summed     ? AXES_K
                              : lacks_right ? AXES_ROWS
                              : lacks_left  ? AXES_COLUMNS
                                            : AXES_BATCH];
        axes->at[axes->count++] = axis;
    }
    return true;
}

static bool match_contraction(Context *ctx, const Node *sum, Contraction *c)
{
    const Tensor *terms = sum->operands[0];
    const Node *mul = terms->node;
    if (mul->prim != PRIM_MUL || terms->type->dtype != DTYPE_F32 || !only_user(terms) ||
        mul->operands[0]->node->prim != PRIM_BROADCAST || mul->operands[1]->node->prim != PRIM_BROADCAST)
        return false;
    *c = (Contraction){.shape = &terms->type->shape,
                       .factors = {mul->operands[0]->node->operands[0], mul->operands[1]->node->operands[0]}};
    Axes summed = axes_of_arg(sum->args[1]);
    bool is_large = classify_axes(c, &summed) && shape_elements(ctx, c->shape)->max >= LEAST_TERMS;
    for (int kind = AXES_ROWS; kind < AXES_KINDS; kind++)
        is_large = is_large && axes_elements(ctx, &c->axes[kind], c->shape)->max >= LEAST_SIDE;
    return is_large;
}

/* Lists the axes of the first `count` kinds in `kinds`, one kind after another. */
static Axes axes_in_order(const Contraction *c, const AxisKind *kinds, int count)
{
    Axes order = {0};
    for (int i = 0; i < count; i++)
        for (int j = 0; j < c->axes[kinds[i]].count; j++)
            order.at[order.count++] = c->axes[kinds[i]].at[j];
    return order;
}

/* Rearranges a factor as [batch, its own side, k]. */
static Tensor *as_matrices(Rewriter *r, const Contraction *c, int factor)
{
    AxisKind kinds[] = {AXES_BATCH, factor ? AXES_COLUMNS : AXES_ROWS, AXES_K,
                        factor ? AXES_ROWS : AXES_COLUMNS};
    Shape own = *c->shape, matrices = {.rank = 3};
    for (int axis = 0; axis < own.rank; axis++)
        own.at[axis] = is_stretched(c, factor, axis) ? expr_int(r->ctx, 1) : own.at[axis];
    for (int i = 0; i < matrices.rank; i++)
        matrices.at[i] = axes_elements(r->ctx, &c->axes[kinds[i]], c->shape);
    Tensor *x = reshape_to(r->to, rewrite_get(r, c->factors[factor]), &own);
    Axes order = axes_in_order(c, kinds, AXES_KINDS);
    return reshape_to(r->to, permute_to(r->to, x, order.at), &matrices);
}

static Tensor *as_matmul(Rewriter *r, const Contraction *c)
{
    Tensor *left = as_matrices(r, c, 0);
    Tensor *right = transposed(r->to, as_matrices(r, c, 1));
    Axes kept = axes_in_order(c, (AxisKind[]){AXES_BATCH, AXES_ROWS, AXES_COLUMNS}, 3);
    Shape shape = {.rank = kept.count};
    int order[MAX_RANK];
    for (int i = 0; i < kept.count; i++) {
        int place = 0;
        for (int j = 0; j < kept.count; j++)
            place += kept.at[j] < kept.at[i];
        order[place] = i;
        shape.at[i] = c->shape->at[kept.at[i]];
    }
    Tensor *result = BUILD(r->to, PRIM_MATMUL, arg_tensor(left), arg_tensor(right));
    return permute_to(r->to, reshape_to(r->to, result, &shape), order);
}

static void copy_or_multiply(Rewriter *r, const Node *node)
{
    Contraction c;
    if (node->prim == PRIM_SUM && match_contraction(r->ctx, node, &c))
        rewrite_set(r, node->results[0], as_matmul(r, &c));
    else
        rewrite_copy(r, node);
}

void pass_find_matmuls(Unit *unit)
{
    if (!unit->no_fusion && !target_allows_tf32(&unit->target, MATMUL_PLAIN))
        rewrite_module(unit->module, copy_or_multiply, NULL);
}
