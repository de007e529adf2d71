#include "passes/util/epilogues.h"

#include "passes/util/match.h"

enum { LEAST_ELEMENTS = 1 << 17 };

static bool is_large_matmul(Context *ctx, const Node *node, int64_t least_elements)
{
    return node->prim == PRIM_MATMUL && dtype_is_half(node->operands[0]->type->dtype) &&
           !matmul_is_scores(node) && size_from_end(node->operands[0], 1)->min > 0 &&
           shape_elements(ctx, &node->results[0]->type->shape)->max >= least_elements;
}

static Origin origin_by_operands(Context *ctx, const Origin *origins, const Node *node)
{
    const Tensor *latest = NULL;
    for (int i = 0; i < node->operand_count; i++) {
        const Tensor *other = origins[node->operands[i]->id].latest;
        latest = other && (!latest || other->id > latest->id) ? other : latest;
    }
    bool follows = node_is(node, FAMILY_POINTWISE) || keeps_order(ctx, node);
    for (int i = 0; i < node->operand_count; i++) {
        const Origin *operand = &origins[node->operands[i]->id];
        follows = follows && (operand->latest != latest || operand->matmul);
    }
    return (Origin){latest, follows ? latest : NULL};
}

static const Origin *origins_from(const Graph *graph, int64_t least_elements)
{
    Context *ctx = graph->ctx;
    Origin *origins = NEW_ARRAY(&ctx->arena, Origin, graph->tensor_count);
    VEC_EACH (node, graph->nodes) {
        for (int i = 0; i < (*node)->result_count; i++) {
            const Tensor *result = (*node)->results[i];
            origins[result->id] =
                node_is_root(*node)
                    ? (Origin){result, is_large_matmul(ctx, *node, least_elements) ? result : NULL}
                    : origin_by_operands(ctx, origins, *node);
        }
    }
    return origins;
}

const Origin *find_origins(const Graph *graph)
{
    return origins_from(graph, LEAST_ELEMENTS);
}

const Origin *find_all_origins(const Graph *graph)
{
    return origins_from(graph, 0);
}
