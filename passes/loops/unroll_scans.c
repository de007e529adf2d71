/* Lets each turn of a scan_loop with a matmul take several steps, as a recurrent layer needs whose weights do
 * not fit one kernel. A turn has a cost of its own, and on a GPU ends the overlap of kernels. The steps that
 * are left over follow the loop, and a short scan becomes no loop at all. */
#include "ir/graph/control.h"
#include "passes/passes.h"
#include "passes/simplify/simplify.h"
#include "passes/util/rewrite.h"

enum { STEPS_IN_A_TURN = 16, MAX_BODY_NODES = 96 };

static bool is_worth_unrolling(const Node *scan, Expr length)
{
    const Graph *body = scan->args[LOOP_BODY].graph;
    if (!expr_is_constant(length) || length->constant < 1 || body->nodes.count > MAX_BODY_NODES ||
        body->functions.count || body->assertions)
        return false;
    int carried = scan->args[SCAN_CARRIED].count, first_invariant = carried + scan->args[SCAN_STACKS].count;
    VEC_EACH (node, body->nodes) {
        const Tensor *weights = (*node)->prim == PRIM_MATMUL ? (*node)->operands[1] : NULL;
        while (weights && node_is(weights->node, FAMILY_VIEW))
            weights = weights->node->operands[0];
        for (int i = first_invariant; weights && i < body->inputs.count; i++)
            if (body->inputs.items[i] == weights->node)
                return true;
    }
    return false;
}

static void copy(Rewriter *r, const Node *node)
{
    rewrite_copy(r, node);
}

/* The same elements, with the first `old` axes replaced by `sizes`. */
static Tensor *with_leading_axes(Graph *graph, Tensor *x, int old, Shape sizes)
{
    for (int axis = old; axis < x->type->shape.rank; axis++)
        sizes.at[sizes.rank++] = x->type->shape.at[axis];
    return reshape_to(graph, x, &sizes);
}

/* Takes `count` steps, from position `first` of the stacks. `operands` and what it returns are like the
 * scan's. */
static Tensor **take_steps(Graph *graph, const Node *scan, Tensor *const *operands, int64_t first, int count)
{
    Context *ctx = graph->ctx;
    const Graph *step = scan->args[LOOP_BODY].graph;
    int carried = scan->args[SCAN_CARRIED].count, stacks = scan->args[SCAN_STACKS].count;
    Tensor **inputs =
        (Tensor **)arena_copy(&ctx->arena, (const void *)operands, scan->operand_count * sizeof(Tensor *));
    Tensor **rows = NEW_ARRAY(&ctx->arena, Tensor *, scan->result_count * count), **results = NULL;
    Rewriter r = rewrite_begin(graph, step, copy, NULL);
    Expr one = expr_int(ctx, 1);
    for (int at = 0; at < count; at++) {
        for (int i = carried; i < carried + stacks; i++)
            inputs[i] = with_leading_axes(
                graph, slice_of(graph, operands[i], 0, expr_int(ctx, first + at), one), 1, (Shape){0});
        results = rewrite_call(&r, step, inputs, false);
        for (int i = 0; i < carried; i++)
            inputs[i] = results[i];
        for (int i = carried; i < scan->result_count; i++)
            rows[i * count + at] = with_leading_axes(graph, results[i], 0, (Shape){1, {one}});
    }
    for (int i = carried; i < scan->result_count; i++)
        results[i] = cat_of(graph, rows + (ptrdiff_t)i * count, count, 0);
    return results;
}

/* Takes the first `turns` times STEPS_IN_A_TURN steps. */
static Tensor **take_turns(Graph *graph, const Node *scan, Tensor *const *operands, int64_t turns)
{
    Context *ctx = graph->ctx;
    int carried = scan->args[SCAN_CARRIED].count, stacks = scan->args[SCAN_STACKS].count,
        given = carried + stacks;
    Expr length = expr_int(ctx, turns * STEPS_IN_A_TURN);
    Shape blocks = {2, {expr_int(ctx, turns), expr_int(ctx, STEPS_IN_A_TURN)}};
    Graph *body = graph_like(scan->args[LOOP_BODY].graph);
    Tensor **outer = NEW_ARRAY(&ctx->arena, Tensor *, scan->operand_count);
    Tensor **inner = NEW_ARRAY(&ctx->arena, Tensor *, scan->operand_count);
    for (int i = 0; i < scan->operand_count; i++) {
        bool is_stack = i >= carried && i < given;
        outer[i] = is_stack ? with_leading_axes(
                                  graph, slice_of(graph, operands[i], 0, expr_int(ctx, 0), length), 1, blocks)
                            : operands[i];
        inner[i] = is_stack ? build_input(body, NULL, type_of_row(ctx, outer[i]->type))
                            : build_input_like(body, outer[i]);
    }
    Tensor **ends = take_steps(body, scan, inner, 0, STEPS_IN_A_TURN);
    for (int i = 0; i < scan->result_count; i++)
        build_output(body, NULL, ends[i]);
    Arg args[] = {arg_tensors(ctx, outer, carried), arg_tensors(ctx, outer + carried, stacks),
                  arg_graph(body), arg_tensors(ctx, outer + given, scan->operand_count - given)};
    const Node *loop = build_primitive(graph, PRIM_SCAN_LOOP, args, COUNT_OF(args));
    for (int i = 0; i < scan->result_count; i++)
        ends[i] = i < carried ? loop->results[i]
                              : with_leading_axes(graph, loop->results[i], 2, (Shape){1, {length}});
    return ends;
}

static void unroll(Rewriter *r, const Node *scan, int64_t length)
{
    int carried = scan->args[SCAN_CARRIED].count;
    int64_t turns = length >= 2 * (int64_t)STEPS_IN_A_TURN ? length / STEPS_IN_A_TURN : 0;
    int64_t done = turns * STEPS_IN_A_TURN;
    Tensor **operands = rewrite_operands(r, scan);
    Tensor **looped = turns ? take_turns(r->to, scan, operands, turns) : NULL;
    for (int i = 0; looped && i < carried; i++)
        operands[i] = looped[i];
    Tensor **results = done < length ? take_steps(r->to, scan, operands, done, (int)(length - done)) : looped;
    for (int i = carried; looped && results != looped && i < scan->result_count; i++)
        results[i] = cat_of(r->to, (Tensor *[]){looped[i], results[i]}, 2, 0);
    rewrite_results(r, scan, results);
}

static void copy_or_unroll(Rewriter *r, const Node *node)
{
    Expr length = node->prim == PRIM_SCAN_LOOP
                      ? node->operands[node->args[SCAN_CARRIED].count]->type->shape.at[0]
                      : NULL;
    if (length && is_worth_unrolling(node, length))
        unroll(r, node, length->constant);
    else
        rewrite_copy(r, node);
}

void pass_unroll_scans(Unit *unit)
{
    rewrite_module(unit->module, copy_or_unroll, NULL);
}
