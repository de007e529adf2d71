#include "passes/util/match.h"

static bool is_static(const Arg *args, int count)
{
    for (int i = 0; i < count; i++) {
        if (args[i].kind == ARG_INT && !expr_is_constant(args[i].size))
            return false;
        if (args[i].kind == ARG_LIST && !is_static(args[i].items, args[i].count))
            return false;
        if (args[i].kind == ARG_GRAPH)
            VEC_EACH (node, args[i].graph->nodes)
                if (!is_static((*node)->args, (*node)->arg_count))
                    return false;
    }
    return true;
}

bool node_is_sealed(const Node *node)
{
    return node->kind == NODE_GLOBAL ? node->global->is_sealed
                                     : node->prim == PRIM_LAYOUT && node->args[2].boolean;
}

static bool picks_matrices(const Node *node)
{
    return node->prim == PRIM_GATHER && node->operands[0]->type->shape.rank > 2;
}

bool tensor_is_dequantized(const Tensor *tensor)
{
    const Node *node = tensor->node;
    while (node_is(node, FAMILY_VIEW) || picks_matrices(node) ||
           (node_is(node, FAMILY_POINTWISE) && node->prim != PRIM_LAYOUT))
        node = node->operands[0]->node;
    return node_is_sealed(node);
}

bool *find_fixed(const Graph *graph)
{
    bool *is_fixed = NEW_ARRAY(&graph->ctx->arena, bool, graph->tensor_count);
    VEC_EACH (each, graph->nodes) {
        const Node *node = *each;
        bool fixed = node->kind == NODE_GLOBAL
                         ? node->global->kind != GLOBAL_STATE
                         : node->kind == NODE_PRIMITIVE && !node_is(node, FAMILY_CONTROL) &&
                               !node_is(node, FAMILY_COLLECTIVE) && !node_is(node, FAMILY_HANDWRITTEN) &&
                               node->prim != PRIM_CHECK && is_static(node->args, node->arg_count);
        for (int i = 0; i < node->operand_count; i++)
            fixed = fixed && is_fixed[node->operands[i]->id] && !node_is_sealed(node->operands[i]->node);
        for (int i = 0; i < node->result_count; i++)
            is_fixed[node->results[i]->id] = fixed;
    }
    return is_fixed;
}

const bool *rewrite_fixed(Rewriter *r)
{
    if (!r->state)
        r->state = find_fixed(r->from);
    return r->state;
}

static bool moves_only_unit_axes(const Node *permute)
{
    int last = -1;
    for (int i = 0; i < permute->args[1].count; i++) {
        int axis = arg_as_axis(permute->args[1].items[i]);
        if (expr_is(permute->operands[0]->type->shape.at[axis], 1))
            continue;
        if (axis < last)
            return false;
        last = axis;
    }
    return true;
}

bool keeps_order(Context *ctx, const Node *node)
{
    if (node->prim == PRIM_BROADCAST)
        return shape_elements(ctx, &node->operands[0]->type->shape) ==
               shape_elements(ctx, &node->results[0]->type->shape);
    return node->prim == PRIM_RESHAPE || (node->prim == PRIM_PERMUTE && moves_only_unit_axes(node));
}

Tensor *before_reshapes(Context *ctx, Tensor *tensor)
{
    while (keeps_order(ctx, tensor->node))
        tensor = tensor->node->operands[0];
    return tensor;
}

const Node *only_user(const Tensor *tensor)
{
    return tensor->users.count == 1 ? tensor->users.items[0] : NULL;
}

bool matmul_is_scores(const Node *matmul)
{
    VEC_EACH (user, matmul->results[0]->users)
        if (node_names_matmul(*user, matmul->results[0]))
            return true;
    return false;
}

Tensor *other_operand(const Node *node, const Tensor *operand)
{
    return node->operands[node->operands[0] == operand];
}

Expr size_from_end(const Tensor *tensor, int position)
{
    return tensor->type->shape.at[tensor->type->shape.rank - position];
}

bool node_is_root(const Node *node)
{
    return node->kind == NODE_PRIMITIVE && prim_info(node->prim)->family >= FAMILY_SCATTER;
}

bool node_is_call(const Node *node)
{
    return node_is(node, FAMILY_CONTROL) || node_is(node, FAMILY_COLLECTIVE) ||
           node_is(node, FAMILY_MEASURE) || node_is(node, FAMILY_HANDWRITTEN);
}

bool node_stands_alone(const Node *node)
{
    return node->prim == PRIM_SCATTER || node_is_call(node);
}
