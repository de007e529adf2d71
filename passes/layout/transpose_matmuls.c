/* Computes a matmul as (b^T a^T)^T where it is only stored transposed, as the gradient of a weight
 * that is kept as [in, out] is. Operands cost the same either way, and what follows then reads in sequence.
 *
 * A GPU also transposes the gradient of a convolution's weight. Its patches are then on the left, where the
 * GEMM gathers them from the image, and need not be stored. */
#include "passes/layout/operand.h"
#include "passes/passes.h"
#include "passes/simplify/legalize.h"
#include "passes/simplify/simplify.h"
#include "passes/util/indexing.h"
#include "passes/util/match.h"

enum { LEAST_SIDE = 64 };

typedef enum { STORED_STRAIGHT = 1, STORED_TRANSPOSED = 2 } Stored;

/* By tensor id: the ways in which a matrix reaches outputs through elementwise steps, as bits. */
static int *find_ways_stored(const Graph *graph)
{
    int *ways = NEW_ARRAY(&graph->ctx->arena, int, graph->tensor_count);
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        int way = node->kind == NODE_OUTPUT ? STORED_STRAIGHT : 0;
        if (node_is(node, FAMILY_POINTWISE) || node->prim == PRIM_ALL_REDUCE || node->prim == PRIM_PERMUTE)
            way = ways[node->results[0]->id];
        if (node->prim == PRIM_PERMUTE && !keeps_order(graph->ctx, node))
            way = (way & STORED_STRAIGHT ? STORED_TRANSPOSED : 0) |
                  (way & STORED_TRANSPOSED ? STORED_STRAIGHT : 0);
        for (int i = 0; i < node->operand_count; i++)
            ways[node->operands[i]->id] |= way;
    }
    return ways;
}

typedef struct {
    const int *ways;
    const bool *is_fixed;
} Facts;

/* A constant weight stays on the right, where kernels expect it. */
static bool is_better_transposed(const Facts *facts, const Node *node)
{
    if (node->prim != PRIM_MATMUL)
        return false;
    const Tensor *result = node->results[0];
    return result->type->shape.rank == 2 && facts->ways[result->id] == STORED_TRANSPOSED &&
           size_from_end(result, 1)->min >= LEAST_SIDE && size_from_end(result, 2)->min >= LEAST_SIDE &&
           !facts->is_fixed[node->operands[1]->id] && !tensor_is_dequantized(node->operands[1]) &&
           !matmul_is_scores(node);
}

static bool has_patches_on_right(Rewriter *r, const Node *node)
{
    const Target *target = r->data;
    const Facts *facts = r->state;
    if (node->prim != PRIM_MATMUL || !target->is_gpu || !dtype_is_half(node->operands[1]->type->dtype) ||
        facts->is_fixed[node->operands[1]->id] || shape_is_empty(&node->operands[1]->type->shape) ||
        matmul_is_scores(node) || matmul_is_gemv(target, node))
        return false;
    Operand plain = {node->operands[1], .is_right = true, .need = NEED_MATRIX}, gathered = plain;
    gathered.need = NEED_MATRIX_OR_PATCHES;
    const Tensor *patches = operand_storage(r->ctx, &plain, NULL, NULL).stored;
    const Tensor *image = operand_storage(r->ctx, &gathered, NULL, NULL).stored;
    return image->id < patches->id;
}

static void copy_or_transpose(Rewriter *r, const Node *node)
{
    if (!r->state)
        r->state = arena_copy(&r->ctx->arena, &(Facts){find_ways_stored(r->from), find_fixed(r->from)},
                              sizeof(Facts));
    if (!is_better_transposed(r->state, node) && !has_patches_on_right(r, node)) {
        rewrite_copy(r, node);
        return;
    }
    Tensor *left = transposed(r->to, rewrite_get(r, node->operands[1]));
    Tensor *right = transposed(r->to, rewrite_get(r, node->operands[0]));
    Tensor *matmul = BUILD(r->to, PRIM_MATMUL, arg_tensor(left), arg_tensor(right));
    rewrite_set(r, node->results[0], transposed(r->to, matmul));
}

void pass_transpose_matmuls(Unit *unit)
{
    rewrite_module(unit->module, copy_or_transpose, &unit->target);
}
