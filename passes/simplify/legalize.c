/* Rewrites what no kernel skeleton handles, or handles well, in terms of what one does: reductions of
 * nothing, matmuls so thin that they are GEMVs, and joins of very many pieces. */
#include "passes/simplify/legalize.h"

#include "ir/plan/skinny_matmul.h"
#include "passes/passes.h"
#include "passes/simplify/fold.h"
#include "passes/simplify/simplify.h"
#include "passes/util/indexing.h"
#include "passes/util/match.h"

enum {
    MAX_PIECES = 32,
    GEMV_SIDE_ON_TENSOR_CORES = 2, /* which stay bound by memory however little of a tile is used */
    THIN_K = 4,
    LARGE_SIDE_ON_CPU = 64 /* from which its GEMM is the faster for two rows or more */
};

bool matmul_is_gemv(const Target *target, const Node *matmul)
{
    const Tensor *result = matmul->results[0];
    if (matmul->prim != PRIM_MATMUL || matmul_is_scores(matmul) || tensor_is_dequantized(matmul->operands[1]))
        return false;
    DType dtype = matmul->operands[0]->type->dtype;
    if (!target->is_gpu && size_from_end(result, 2)->max > 1 &&
        size_from_end(result, 1)->max >= LARGE_SIDE_ON_CPU &&
        size_from_end(matmul->operands[0], 1)->max >= LARGE_SIDE_ON_CPU)
        return false;
    int64_t thin = target->is_gpu && dtype_is_half(dtype) ? GEMV_SIDE_ON_TENSOR_CORES : GEMV_SIDE;
    Expr rows = size_from_end(result, 2), columns = size_from_end(result, 1);
    bool is_skinny = dtype_is_half(dtype) && result->type->shape.rank == 2 &&
                     matmul_is_skinny(target, rows, columns, size_from_end(matmul->operands[0], 1));
    return columns->max <= thin || rows->max <= (is_skinny ? 1 : thin) ||
           size_from_end(matmul->operands[0], 1)->max <= THIN_K;
}

/* [..., n, k] as [..., n, 1, k] for a `position` of 2, and as [..., 1, n, k] for 3; then widened. */
static Tensor *with_unit_axis(Graph *graph, Tensor *x, int position)
{
    Shape shape = x->type->shape;
    shape.rank++;
    for (int axis = shape.rank - 1; axis > shape.rank - position; axis--)
        shape.at[axis] = shape.at[axis - 1];
    shape.at[shape.rank - position] = expr_int(graph->ctx, 1);
    return convert_to(graph, reshape_to(graph, x, &shape), dtype_compute(x->type->dtype));
}

/* result[..., i, j] is the sum over k of outer[..., i, k] * inner[..., j, k]. */
static Tensor *sum_of_products(Graph *graph, Tensor *outer, Tensor *inner)
{
    Tensor *left = with_unit_axis(graph, outer, 2);
    Tensor *right = with_unit_axis(graph, inner, 3);
    Shape shape = left->type->shape;
    int last = shape.rank - 1;
    shape.at[last - 1] = size_from_end(inner, 2);
    Tensor *terms = apply_to(graph, PRIM_MUL, broadcast_to(graph, left, &shape), right);
    return SIMPLE(graph, PRIM_SUM, arg_tensor(terms), arg_axes(graph->ctx, &last, 1));
}

/* The shorter side varies fastest, so that neighbouring sums share their part of the larger operand. */
Tensor *matmul_as_gemv(Graph *graph, Tensor *a, Tensor *b)
{
    Tensor *columns = transposed(graph, b);
    int64_t rows = size_from_end(a, 2)->max;
    if (rows == 1 || rows > GEMV_SIDE)
        return sum_of_products(graph, a, columns);
    return transposed(graph, sum_of_products(graph, columns, a));
}

static Tensor *nested_cat(Graph *graph, Tensor **pieces, int count, int axis)
{
    while (count > MAX_PIECES) {
        int groups = 0;
        for (int first = 0; first < count; first += MAX_PIECES) {
            Tensor *group =
                cat_of(graph, pieces + first, count - first < MAX_PIECES ? count - first : MAX_PIECES, axis);
            const Type *type = type_contiguous(graph->ctx, group->type->dtype, &group->type->shape);
            pieces[groups++] = laid_out(graph, group, type);
        }
        count = groups;
    }
    return cat_of(graph, pieces, count, axis);
}

/* NULL if the node is fine as it is. */
static Tensor *legal_form(Rewriter *r, const Node *node)
{
    bool is_matmul = node->prim == PRIM_MATMUL;
    if ((is_matmul || node_is(node, FAMILY_REDUCE)) && shape_is_empty(&node->operands[0]->type->shape)) {
        const Type *type = node->results[0]->type;
        Number identity = number_identity(is_matmul ? PRIM_ADD : prim_combiner(node->prim), type->dtype);
        return build_constant(r->to, identity, type->dtype, &type->shape);
    }
    if (is_matmul && matmul_is_gemv(r->data, node))
        return matmul_as_gemv(r->to, rewrite_get(r, node->operands[0]), rewrite_get(r, node->operands[1]));
    if (node->prim != PRIM_CAT || node->operand_count <= MAX_PIECES)
        return NULL;
    return nested_cat(r->to, rewrite_operands(r, node), node->operand_count, arg_as_axis(node->args[1]));
}

static void copy_or_legalize(Rewriter *r, const Node *node)
{
    Tensor *legal = legal_form(r, node);
    if (legal)
        rewrite_set(r, node->results[0], legal);
    else
        rewrite_copy(r, node);
}

void pass_legalize(Unit *unit)
{
    rewrite_module(unit->module, copy_or_legalize, &unit->target);
}
