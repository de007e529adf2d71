#include "passes/util/rewrite.h"

Rewriter rewrite_begin(Graph *to, const Graph *from, RewriteHook hook, void *data)
{
    Context *ctx = from->ctx;
    Tensor **map = NEW_ARRAY(&ctx->arena, Tensor *, from->tensor_count);
    return (Rewriter){.ctx = ctx, .from = from, .to = to, .hook = hook, .data = data, .map = map};
}

static void run(Rewriter *r)
{
    const Frame *outer = r->ctx->frame;
    Frame frame = {0};
    r->ctx->frame = &frame;
    VEC_EACH (node, r->from->nodes) {
        frame.loc = (*node)->loc;
        r->hook(r, *node);
    }
    r->ctx->frame = outer;
}

Graph *graph_like(const Graph *from)
{
    Graph *to = graph_new(from->ctx, from->name);
    to->loc = from->loc;
    return to;
}

Tensor *build_input_like(Graph *graph, const Tensor *tensor)
{
    return build_input(graph, NULL, type_contiguous(graph->ctx, tensor->type->dtype, &tensor->type->shape));
}

Graph *rewrite_graph(const Graph *from, RewriteHook hook, void *data)
{
    Rewriter r = rewrite_begin(graph_like(from), from, hook, data);
    r.enters_functions = true;
    run(&r);
    return r.to;
}

Rewriter rewrite_into(Graph *to, const Graph *from, RewriteHook hook, void *data)
{
    Rewriter r = rewrite_begin(to, from, hook, data);
    run(&r);
    return r;
}

void rewrite_module(Module *module, RewriteHook hook, void *data)
{
    VEC_EACH (entry, module->entries)
        *entry = rewrite_graph(*entry, hook, data);
    if (module->load)
        module->load = rewrite_graph(module->load, hook, data);
}

Tensor *rewrite_get(const Rewriter *r, const Tensor *old)
{
    ASSERT(r->map[old->id]);
    return r->map[old->id];
}

void rewrite_set(Rewriter *r, const Tensor *old, Tensor *replacement)
{
    ASSERT(old->type->dtype == replacement->type->dtype);
    ASSERT(shape_equal(&old->type->shape, &replacement->type->shape));
    r->map[old->id] = replacement;
}

static Arg map_leaf(void *data, Arg leaf)
{
    const Rewriter *r = data;
    if (leaf.kind == ARG_TENSOR)
        return arg_tensor(rewrite_get(r, leaf.tensor));
    return r->enters_functions ? arg_graph(rewrite_graph(leaf.graph, r->hook, r->data)) : leaf;
}

const Arg *rewrite_args(Rewriter *r, const Node *node)
{
    Arg list = {.kind = ARG_LIST, .count = node->arg_count, .items = node->args};
    /* The body of a hand-written kernel is what the kernel is checked against, so it keeps its arithmetic. */
    Rewriter mapper = *r;
    mapper.enters_functions &= node->prim != PRIM_CUDA_KERNEL;
    return arg_map(r->ctx, list, map_leaf, &mapper).items;
}

static Node *build_copy(Rewriter *r, const Node *node)
{
    switch (node->kind) {
    case NODE_INPUT:
        return build_input(r->to, node->name, node->results[0]->type)->node;
    case NODE_GLOBAL:
        return build_global(r->to, node->global)->node;
    case NODE_OUTPUT:
        if (node->global)
            build_global_output(r->to, node->global, rewrite_get(r, node->operands[0]));
        else
            build_output(r->to, node->name, rewrite_get(r, node->operands[0]));
        return r->to->outputs.items[r->to->outputs.count - 1];
    default:
        return build_like(r->to, node, rewrite_args(r, node));
    }
}

Node *rewrite_copy(Rewriter *r, const Node *node)
{
    Node *copy = build_copy(r, node);
    rewrite_results(r, node, copy->results);
    return copy;
}

Tensor *rewrite_early(Rewriter *r, const Tensor *old)
{
    if (!r->map[old->id]) {
        for (int i = 0; i < old->node->operand_count; i++)
            rewrite_early(r, old->node->operands[i]);
        rewrite_copy(r, old->node);
    }
    return r->map[old->id];
}

Tensor *rewrite_on(Rewriter *r, const Node *node, Tensor *operand)
{
    Arg *args = arena_copy(&r->ctx->arena, rewrite_args(r, node), node->arg_count * sizeof(Arg));
    args[0] = arg_tensor(operand);
    return build_like(r->to, node, args)->results[0];
}

Tensor **rewrite_call(const Rewriter *r, const Graph *body, Tensor *const *inputs, bool is_shared)
{
    Rewriter inner = rewrite_begin(r->to, body, r->hook, r->data);
    inner.enters_functions = r->enters_functions;
    for (int i = 0; i < body->inputs.count; i++)
        rewrite_set(&inner, body->inputs.items[i]->results[0], inputs[i]);
    const Frame *outer = r->ctx->frame;
    Frame frame = *outer;
    r->ctx->frame = &frame;
    VEC_EACH (each, body->nodes) {
        if (!is_shared)
            frame.loc = (*each)->loc;
        if ((*each)->kind != NODE_INPUT && (*each)->kind != NODE_OUTPUT)
            r->hook(&inner, *each);
    }
    r->ctx->frame = outer;
    Tensor **outputs = NEW_ARRAY(&r->ctx->arena, Tensor *, body->outputs.count);
    for (int i = 0; i < body->outputs.count; i++)
        outputs[i] = rewrite_get(&inner, body->outputs.items[i]->operands[0]);
    return outputs;
}

Tensor **rewrite_operands(const Rewriter *r, const Node *node)
{
    Tensor **operands = NEW_ARRAY(&r->ctx->arena, Tensor *, node->operand_count);
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = rewrite_get(r, node->operands[i]);
    return operands;
}

void rewrite_results(Rewriter *r, const Node *node, Tensor *const *results)
{
    for (int i = 0; i < node->result_count; i++)
        rewrite_set(r, node->results[i], results[i]);
}

void rewrite_inline(Rewriter *r, const Node *node)
{
    rewrite_results(r, node, rewrite_call(r, node->body, rewrite_operands(r, node), true));
}
