/* Questions about modules, graphs and nodes, and the keys by which equal ones are found. */
#include "ir/graph/graph.h"

#include <string.h>

Expr module_rank(const Module *module)
{
    return module->world_size == 1 ? expr_int(module->ctx, 0)
                                   : expr_dim(module->ctx, "rank()", RANK_DIM, 0, module->world_size - 1);
}

bool module_has_shards(const Module *module)
{
    bool has_shards = false;
    VEC_EACH (global, module->globals)
        has_shards = has_shards || (*global)->type->is_sharded;
    VEC_EACH (entry, module->entries)
        VEC_EACH (input, (*entry)->inputs)
            has_shards = has_shards || (*input)->results[0]->type->is_sharded;
    return has_shards && module->world_size > 1;
}

static void key_int(Text *key, int value)
{
    text_append(key, &value, sizeof value);
}

static void key_address(Text *key, const void *address)
{
    text_append(key, (const void *)&address, sizeof address);
}

static void graph_key(Text *key, const Graph *graph)
{
    key_int(key, graph->nodes.count);
    VEC_EACH (node, graph->nodes)
        node_key(key, *node);
}

void arg_key(Text *key, Arg arg)
{
    key_int(key, (int)arg.kind);
    switch (arg.kind) {
    case ARG_NONE:
        break;
    case ARG_BOOL:
        key_int(key, arg.boolean);
        break;
    case ARG_INT:
        key_address(key, arg.size);
        break;
    case ARG_FLOAT:
        text_append(key, &arg.real, sizeof arg.real);
        break;
    case ARG_STRING:
        text_append(key, arg.string, strlen(arg.string) + 1);
        break;
    case ARG_DTYPE:
        key_int(key, (int)arg.dtype);
        break;
    case ARG_LIST:
        key_int(key, arg.count);
        for (int i = 0; i < arg.count; i++)
            arg_key(key, arg.items[i]);
        break;
    case ARG_TENSOR:
        key_address(key, arg.tensor->type);
        break;
    case ARG_GRAPH:
        graph_key(key, arg.graph);
        break;
    }
}

void node_key(Text *key, const Node *node)
{
    key_int(key, (int)node->kind);
    key_int(key, (int)node->prim);
    key_address(key, node->op ? (const void *)node->op : (const void *)node->global);
    if (node->kind == NODE_INPUT)
        key_address(key, node->results[0]->type);
    arg_key(key, (Arg){.kind = ARG_LIST, .count = node->arg_count, .items = node->args});
    for (int i = 0; i < node->operand_count; i++)
        key_int(key, node->operands[i]->id);
}

bool graph_reads(const Graph *graph, const Global *global)
{
    VEC_EACH (function, graph->functions)
        if (graph_reads(*function, global))
            return true;
    return map_get(&graph->globals, global);
}

int node_assertions(const Node *node)
{
    if (node->prim == PRIM_REQUIRE || node->prim == PRIM_CHECK)
        return node->prim == PRIM_REQUIRE ? ASSERTS_ON_DIMS : ASSERTS_ON_TENSORS;
    if (node->prim == PRIM_MEASURE)
        return MEASURES_A_DIM;
    if (node->prim == PRIM_CUDA_KERNEL) /* its body does not run, and the frontend repeats the assertions */
        return 0;
    int kinds = node->body ? node->body->assertions : 0;
    for (int i = 0; i < node->arg_count; i++)
        if (node->args[i].kind == ARG_GRAPH)
            kinds |= node->args[i].graph->assertions;
    return kinds;
}

bool *graph_find_live(const Graph *graph)
{
    bool *is_live = NEW_ARRAY(&graph->ctx->arena, bool, graph->nodes.count);
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        is_live[id] = is_live[id] || node->kind == NODE_OUTPUT || node_assertions(node);
        for (int i = 0; is_live[id] && i < node->operand_count; i++)
            is_live[node->operands[i]->node->id] = true;
    }
    return is_live;
}

const char *node_name(const Node *node)
{
    return node->op ? node->op->name : prim_info(node->prim)->name;
}
