#include "ir/graph/build.h"

#include <inttypes.h>
#include <string.h>

#include "ir/infer/rules.h"

Module *module_new(Context *ctx)
{
    Module *module = NEW(&ctx->arena, Module);
    module->ctx = ctx;
    module->world_size = 1;
    return module;
}

Expr module_add_dim(Module *module, const char *name, int64_t min, int64_t max)
{
    Context *ctx = module->ctx;
    if (min < 0 || min > max)
        fail(ctx, "the range %" PRId64 "..%" PRId64 " of dim '%s' %s", min, max, name,
             min < 0 ? "holds negative sizes" : "is empty");
    Expr dim = expr_dim(ctx, name, module->dims.count, min, max);
    VEC_PUSH(&ctx->arena, module->dims, dim);
    return dim;
}

Global *module_add_global(Module *module, GlobalKind kind, const char *key, const Type *type)
{
    Context *ctx = module->ctx;
    if (map_get_string(&module->keys, key))
        fail(ctx, "the checkpoint key '%s' is declared twice", key);
    if (!shape_is_static(&type->shape))
        fail(ctx, "the sizes of a weight or a state must be constant, but '%s' is %s", key,
             type_text(ctx, type));
    Global *global = NEW(&ctx->arena, Global);
    *global = (Global){.kind = kind, .key = key, .type = type, .loc = user_loc(ctx)};
    map_put_string(&ctx->arena, &module->keys, key, global);
    VEC_PUSH(&ctx->arena, module->globals, global);
    return global;
}

Graph *graph_new(Context *ctx, const char *name)
{
    Graph *graph = NEW(&ctx->arena, Graph);
    graph->ctx = ctx;
    graph->name = name;
    graph->loc = user_loc(ctx);
    return graph;
}

/* Counts the tensors in the arguments, and lists them too once the node has room for them. */
static void find_operands(Node *node, const Arg *args, int count)
{
    for (int i = 0; i < count; i++) {
        if (args[i].kind == ARG_LIST)
            find_operands(node, args[i].items, args[i].count);
        else if (args[i].kind == ARG_TENSOR && node->operands)
            node->operands[node->operand_count++] = args[i].tensor;
        else if (args[i].kind == ARG_TENSOR)
            node->operand_count++;
    }
}

static bool belongs_to(const Tensor *tensor, const Graph *graph)
{
    return tensor->node->id < graph->nodes.count && graph->nodes.items[tensor->node->id] == tensor->node;
}

static Node *add_node(Graph *graph, NodeKind kind, const Arg *args, int count)
{
    Context *ctx = graph->ctx;
    Node *node = NEW(&ctx->arena, Node);
    *node = (Node){.kind = kind, .id = graph->nodes.count, .loc = user_loc(ctx), .prim = PRIM_COUNT};
    node->args = arg_list(ctx, args, count).items;
    node->arg_count = count;
    find_operands(node, args, count);
    node->operands = NEW_ARRAY(&ctx->arena, Tensor *, node->operand_count);
    node->operand_count = 0;
    find_operands(node, args, count);
    for (int i = 0; i < node->operand_count; i++) {
        if (!belongs_to(node->operands[i], graph))
            fail(ctx, "a function given to an operator may use only its own arguments, not a %s from outside",
                 type_text(ctx, node->operands[i]->type));
        VEC_PUSH(&ctx->arena, node->operands[i]->users, node);
    }
    VEC_PUSH(&ctx->arena, graph->nodes, node);
    return node;
}

/* The caller gives them their types. */
static void add_results(Graph *graph, Node *node, int count)
{
    node->results = NEW_ARRAY(&graph->ctx->arena, Tensor *, count);
    node->result_count = count;
    for (int i = 0; i < count; i++) {
        node->results[i] = NEW(&graph->ctx->arena, Tensor);
        *node->results[i] = (Tensor){.node = node, .id = graph->tensor_count++};
    }
}

static Tensor *add_placeholder(Graph *graph, NodeKind kind, const Type *type)
{
    Node *node = add_node(graph, kind, NULL, 0);
    add_results(graph, node, 1);
    node->results[0]->type = type;
    return node->results[0];
}

Tensor *build_input(Graph *graph, const char *name, const Type *type)
{
    Tensor *input = add_placeholder(graph, NODE_INPUT, type);
    input->node->name = name;
    VEC_PUSH(&graph->ctx->arena, graph->inputs, input->node);
    return input;
}

Tensor *build_global(Graph *graph, const Global *global)
{
    Tensor *value = map_get(&graph->globals, global);
    if (!value) {
        value = add_placeholder(graph, NODE_GLOBAL, global->type);
        value->node->global = global;
        map_put(&graph->ctx->arena, &graph->globals, global, value);
    }
    return value;
}

static Node *add_output(Graph *graph, Tensor *value)
{
    Arg arg = arg_tensor(value);
    Node *node = add_node(graph, NODE_OUTPUT, &arg, 1);
    VEC_PUSH(&graph->ctx->arena, graph->outputs, node);
    return node;
}

void build_output(Graph *graph, const char *name, Tensor *value)
{
    add_output(graph, value)->name = name;
}

void build_global_output(Graph *graph, const Global *global, Tensor *value)
{
    Context *ctx = graph->ctx;
    if (value->type->dtype != global->type->dtype || !shape_equal(&value->type->shape, &global->type->shape))
        fail(ctx, "cannot assign %s to the state '%s', which is %s", type_text(ctx, value->type), global->key,
             type_text(ctx, global->type));
    add_output(graph, value)->global = global;
}

/* Converts a constant to the element type that it fills, so that equal values are equal arguments. */
static void normalize_value(Context *ctx, Node *node)
{
    const char *signature = prim_info(node->prim)->signature;
    const char *letter = strchr(signature, 'v');
    if (!letter)
        return;
    Arg *value = (Arg *)&node->args[letter - signature];
    DType dtype = dtype_part(node->results[0]->type->dtype);
    if (value->kind != ARG_INT || expr_is_constant(value->size))
        *value = arg_number(ctx, arg_as_number(*value, dtype), dtype);
}

Node *build_primitive(Graph *graph, Prim prim, const Arg *args, int count)
{
    infer_check_signature(graph->ctx, prim, args, count);
    Node *node = add_node(graph, NODE_PRIMITIVE, args, count);
    node->prim = prim;
    add_results(graph, node, infer_result_count(graph->ctx, node));
    node->returns_list = node_is(node, FAMILY_SCAN) || prim == PRIM_CUDA_KERNEL ||
                         node_is(node, FAMILY_CONTROL) || node->result_count > 1;
    for (int i = 0; i < node->result_count; i++)
        node->results[i]->type = infer_type(graph->ctx, node, i);
    normalize_value(graph->ctx, node);
    for (int i = 0; i < count && node_is(node, FAMILY_CONTROL); i++)
        if (args[i].kind == ARG_GRAPH)
            VEC_PUSH(&graph->ctx->arena, graph->functions, args[i].graph);
    graph->assertions |= node_assertions(node);
    return node;
}

/* An operator's body for one set of argument types. */
typedef struct {
    const Graph *body;
    bool returns_list;
} Expansion;

static Arg as_input(void *body, Arg leaf)
{
    return leaf.kind == ARG_TENSOR ? arg_tensor(build_input(body, NULL, leaf.tensor->type)) : leaf;
}

static const Expansion *expand(Context *ctx, const Operator *op, Arg args)
{
    Graph *body = graph_new(ctx, op->name);
    Arg inputs = arg_map(ctx, args, as_input, body);
    Arg result = op->expand(op, body, inputs.items);
    Expansion *expansion = NEW(&ctx->arena, Expansion);
    *expansion = (Expansion){.body = body, .returns_list = result.kind == ARG_LIST};
    Arg results = expansion->returns_list ? result : arg_list(ctx, &result, 1);
    for (int i = 0; i < results.count; i++) {
        if (results.items[i].kind != ARG_TENSOR)
            fail(ctx, "the operator '%s' must give a tensor or a list of tensors", op->name);
        build_output(body, NULL, results.items[i].tensor);
    }
    return expansion;
}

static const Expansion *cached_expansion(Context *ctx, const Operator *op, Arg args)
{
    Text key = {.arena = &ctx->arena};
    text_append(&key, (const void *)&op, sizeof(const Operator *));
    arg_key(&key, args);
    const Expansion *expansion = map_get_bytes(&ctx->calls, key.data, key.length);
    if (!expansion) {
        expansion = expand(ctx, op, args);
        map_put_bytes(&ctx->arena, &ctx->calls, key.data, key.length, expansion);
    }
    return expansion;
}

static Node *add_call(Graph *graph, const Operator *op, const Arg *args, Expansion expansion)
{
    Node *node = add_node(graph, NODE_OPERATOR, args, op->parameter_count);
    node->op = op;
    node->body = expansion.body;
    node->returns_list = expansion.returns_list;
    add_results(graph, node, node->body->outputs.count);
    for (int i = 0; i < node->result_count; i++)
        node->results[i]->type = node->body->outputs.items[i]->operands[0]->type;
    graph->assertions |= node_assertions(node);
    return node;
}

Node *build_operator(Graph *graph, const Operator *op, const Arg *args)
{
    Arg list = {.kind = ARG_LIST, .count = op->parameter_count, .items = args};
    return add_call(graph, op, args, *cached_expansion(graph->ctx, op, list));
}

Node *build_like(Graph *graph, const Node *node, const Arg *args)
{
    if (node->kind == NODE_PRIMITIVE)
        return build_primitive(graph, node->prim, args, node->arg_count);
    return add_call(graph, node->op, args, (Expansion){node->body, node->returns_list});
}

Arg node_result(Context *ctx, const Node *node)
{
    return node->returns_list ? arg_tensors(ctx, node->results, node->result_count)
                              : arg_tensor(node->results[0]);
}
