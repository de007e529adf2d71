#include "ir/graph.h"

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

Arg arg_none(void)
{
    return (Arg){.kind = ARG_NONE};
}

Arg arg_bool(bool value)
{
    return (Arg){.kind = ARG_BOOL, .boolean = value};
}

Arg arg_size(Expr value)
{
    return (Arg){.kind = ARG_INT, .size = value};
}

Arg arg_int(Context *ctx, int64_t value)
{
    return arg_size(expr_int(ctx, value));
}

Arg arg_float(double value)
{
    return (Arg){.kind = ARG_FLOAT, .real = value};
}

Arg arg_string(const char *value)
{
    return (Arg){.kind = ARG_STRING, .string = value};
}

Arg arg_dtype(DType value)
{
    return (Arg){.kind = ARG_DTYPE, .dtype = value};
}

Arg arg_tensor(Tensor *value)
{
    return (Arg){.kind = ARG_TENSOR, .tensor = value};
}

Arg arg_graph(const Graph *value)
{
    return (Arg){.kind = ARG_GRAPH, .graph = value};
}

Arg arg_number(Context *ctx, Number value, DType dtype)
{
    if (dtype_is_float(dtype))
        return arg_float(value.f);
    return dtype == DTYPE_BOOL ? arg_bool(value.i) : arg_int(ctx, value.i);
}

static Arg list_of(const Arg *items, int count)
{
    return (Arg){.kind = ARG_LIST, .count = count, .items = items};
}

Arg arg_list(Context *ctx, const Arg *items, int count)
{
    Arg *copies = NEW_ARRAY(&ctx->arena, Arg, count);
    for (int i = 0; i < count; i++)
        copies[i] = items[i];
    return list_of(copies, count);
}

Arg arg_tensors(Context *ctx, Tensor *const *tensors, int count)
{
    Arg *items = NEW_ARRAY(&ctx->arena, Arg, count);
    for (int i = 0; i < count; i++)
        items[i] = arg_tensor(tensors[i]);
    return list_of(items, count);
}

Arg arg_axes(Context *ctx, const int *axes, int count)
{
    Arg *items = NEW_ARRAY(&ctx->arena, Arg, count);
    for (int i = 0; i < count; i++)
        items[i] = arg_int(ctx, axes[i]);
    return list_of(items, count);
}

Arg arg_shape(Context *ctx, const Shape *shape)
{
    Arg *items = NEW_ARRAY(&ctx->arena, Arg, shape->rank);
    for (int i = 0; i < shape->rank; i++)
        items[i] = arg_size(shape->at[i]);
    return list_of(items, shape->rank);
}

Shape arg_as_shape(Arg list)
{
    ASSERT(list.kind == ARG_LIST && list.count <= MAX_RANK);
    Shape shape = {.rank = list.count};
    for (int i = 0; i < list.count; i++)
        shape.at[i] = list.items[i].size;
    return shape;
}

int arg_as_axis(Arg axis)
{
    ASSERT(axis.kind == ARG_INT && expr_is_constant(axis.size));
    return (int)axis.size->constant;
}

Number arg_as_number(Arg value, DType dtype)
{
    if (value.kind == ARG_FLOAT)
        return number_convert((Number){.f = value.real}, DTYPE_F64, dtype);
    if (value.kind == ARG_BOOL)
        return number_convert((Number){.i = value.boolean}, DTYPE_BOOL, dtype);
    ASSERT(value.kind == ARG_INT && expr_is_constant(value.size));
    return number_convert((Number){.i = value.size->constant}, DTYPE_I64, dtype);
}

static bool has_leaves(Arg arg)
{
    for (int i = 0; arg.kind == ARG_LIST && i < arg.count; i++)
        if (has_leaves(arg.items[i]))
            return true;
    return arg.kind == ARG_TENSOR || arg.kind == ARG_GRAPH;
}

Arg arg_map(Context *ctx, Arg arg, ArgLeafFn leaf, void *data)
{
    if (!has_leaves(arg))
        return arg;
    if (arg.kind != ARG_LIST)
        return leaf(data, arg);
    Arg *items = NEW_ARRAY(&ctx->arena, Arg, arg.count);
    for (int i = 0; i < arg.count; i++)
        items[i] = arg_map(ctx, arg.items[i], leaf, data);
    return list_of(items, arg.count);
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
    arg_key(key, list_of(node->args, node->arg_count));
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

const char *node_name(const Node *node)
{
    return node->op ? node->op->name : prim_info(node->prim)->name;
}
