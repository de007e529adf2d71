/* Keeps evaluation within bounds, so that a runaway program is refused quickly. */
#include <inttypes.h>

#include "frontend/eval/evaluator.h"

enum { MEBIBYTE = 1 << 20 };

void spend(Evaluator *ev, int64_t steps)
{
    if (ev->is_finished)
        return;
    ev->steps += steps;
    if (ev->steps > MAX_STEPS)
        fail(ev->ctx, "evaluation takes more than %d steps; loops and calls are unrolled at compile time",
             MAX_STEPS);
    if (ev->arena->size > (size_t)MAX_MEBIBYTES * MEBIBYTE)
        fail(ev->ctx, "evaluation needs more than %d MiB of memory", MAX_MEBIBYTES);
    if (ev->trace && ev->trace->graph->nodes.count > MAX_NODES)
        fail(ev->ctx, "the graph has more than %d nodes; loops are unrolled, so use scan or while_loop",
             MAX_NODES);
}

void check_item_count(Evaluator *ev, int64_t count)
{
    if (count > MAX_ITEMS)
        fail(ev->ctx, "a list or a string has at most %d items, not %" PRId64, MAX_ITEMS, count);
}

/* Stops counting past the limit. */
static int count_parts(Expr e, int count)
{
    if (!e || count > MAX_SIZE_PARTS)
        return count;
    count = count_parts(e->b, count_parts(e->a, count + 1));
    for (int i = 0; i < e->term_count; i++)
        count = count_parts(e->terms[i].factor, count);
    return count;
}

Value check_size(Evaluator *ev, Value number)
{
    if (!value_is_integral(number) || expr_is_constant(number.integer))
        return number;
    int parts = count_parts(number.integer, 0);
    if (parts > MAX_SIZE_PARTS)
        fail(ev->ctx, "an expression over dims has more than %d parts", MAX_SIZE_PARTS);
    spend(ev, parts);
    return number;
}

void nest(Evaluator *ev)
{
    spend(ev, 1);
    if (++ev->nesting > MAX_NESTING)
        fail(ev->ctx, "expressions, values or definitions are nested more than %d deep", MAX_NESTING);
}

void unnest(Evaluator *ev)
{
    ev->nesting--;
}

/* A pass may have put frames of its own in the context, so the evaluator's are told apart by depth. */
void frame_enter(Evaluator *ev, Frame *frame, Loc loc, const char *function)
{
    if (++ev->call_depth > MAX_CALL_DEPTH)
        fail(ev->ctx, "calls are nested more than %d deep; does '%s' call itself without end?",
             MAX_CALL_DEPTH, function ? function : "a definition");
    *frame = (Frame){.loc = loc, .function = function, .caller = ev->ctx->frame};
    ev->ctx->frame = ev->frame = frame;
}

void frame_leave(Evaluator *ev, Frame *frame)
{
    ev->ctx->frame = frame->caller;
    ev->frame = --ev->call_depth ? (Frame *)frame->caller : NULL;
}
