#include "passes/rewrite.h"

static Rewriter begin(Graph *to, const Graph *from, RewriteHook hook, void *data)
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

static Graph *rewrite_as_new(const Graph *from, RewriteHook hook, void *data, bool enters_functions)
{
    Graph *to = graph_new(from->ctx, from->name);
    to->loc = from->loc;
    Rewriter r = begin(to, from, hook, data);
    r.enters_functions = enters_functions;
    run(&r);
    return to;
}

Graph *rewrite_graph(const Graph *from, RewriteHook hook, void *data)
{
    return rewrite_as_new(from, hook, data, false);
}

Rewriter rewrite_into(Graph *to, const Graph *from, RewriteHook hook, void *data)
{
    Rewriter r = begin(to, from, hook, data);
    run(&r);
    return r;
}

static void rewrite_all(Module *module, RewriteHook hook, void *data, bool enters_functions)
{
    VEC_EACH (entry, module->entries)
        *entry = rewrite_as_new(*entry, hook, data, enters_functions);
    if (module->load)
        module->load = rewrite_as_new(module->load, hook, data, enters_functions);
}

void rewrite_module(Module *module, RewriteHook hook, void *data)
{
    rewrite_all(module, hook, data, false);
}

void rewrite_module_and_functions(Module *module, RewriteHook hook, void *data)
{
    rewrite_all(module, hook, data, true);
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
    return r->enters_functions ? arg_graph(rewrite_as_new(leaf.graph, r->hook, r->data, true)) : leaf;
}

const Arg *rewrite_args(Rewriter *r, const Node *node)
{
    Arg list = {.kind = ARG_LIST, .count = node->arg_count, .items = node->args};
    return arg_map(r->ctx, list, map_leaf, r).items;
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
    for (int i = 0; i < node->result_count; i++)
        rewrite_set(r, node->results[i], copy->results[i]);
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

void rewrite_inline(Rewriter *r, const Node *node)
{
    const Graph *body = node->body;
    Rewriter inner = begin(r->to, body, r->hook, r->data);
    inner.enters_functions = r->enters_functions;
    for (int i = 0; i < node->operand_count; i++)
        rewrite_set(&inner, body->inputs.items[i]->results[0], rewrite_get(r, node->operands[i]));
    VEC_EACH (each, body->nodes)
        if ((*each)->kind != NODE_INPUT && (*each)->kind != NODE_OUTPUT)
            r->hook(&inner, *each);
    for (int i = 0; i < node->result_count; i++)
        rewrite_set(r, node->results[i], rewrite_get(&inner, body->outputs.items[i]->operands[0]));
}
