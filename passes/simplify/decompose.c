/* Lowers a module by replacing operators with their bodies, so that later passes need to know only the few
 * operators of the level below. The last level also has no complex numbers. */
#include "ir/graph/cuda_kernel.h"
#include "passes/passes.h"
#include "passes/simplify/lower_complex.h"
#include "passes/util/rewrite.h"

static void inline_operator(Rewriter *r, const Node *node)
{
    const Frame *outer = r->ctx->frame;
    Frame frame = *outer;
    if (!frame.loc.operation)
        frame.loc.operation = node->op->name;
    r->ctx->frame = &frame;
    rewrite_inline(r, node);
    r->ctx->frame = outer;
}

static void decompose_kernel(Rewriter *r, const Node *node, const Target *target)
{
    const Graph *body = node->args[CUDA_BODY].graph;
    if (target->kind != TARGET_CUDA) {
        rewrite_results(r, node, rewrite_call(r, body, rewrite_operands(r, node), false));
        return;
    }
    Arg *args = arena_copy(&r->ctx->arena, rewrite_args(r, node), node->arg_count * sizeof *args);
    args[CUDA_BODY] = arg_graph(rewrite_graph(body, r->hook, r->data));
    rewrite_results(r, node, build_like(r->to, node, args)->results);
}

static void decompose_node(Rewriter *r, const Node *node)
{
    const Unit *unit = r->data;
    if (node->kind == NODE_OPERATOR && node->op->level < unit->module->level)
        inline_operator(r, node);
    else if (node->prim == PRIM_CUDA_KERNEL)
        decompose_kernel(r, node, &unit->target);
    else
        rewrite_copy(r, node);
}

static void lower_to(Unit *unit, Level level)
{
    Module *module = unit->module;
    if (module->level >= level)
        return;
    module->level = level;
    rewrite_module(module, decompose_node, unit);
}

void pass_decompose_aten(Unit *unit)
{
    lower_to(unit, LEVEL_CORE);
}

void pass_decompose(Unit *unit)
{
    lower_to(unit, LEVEL_PRIMS);
    if (module_has_complex(unit->module))
        lower_complex(unit->module);
}
