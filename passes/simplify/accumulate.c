/* Turns y + scatter(zeros, ..., "add"), as the gradient of a table with two uses has it, into a scatter that
 * adds to y. The zeros then need no memory, and the sum no pass of its own. It only reorders a sum. */
#include "passes/passes.h"
#include "passes/simplify/fold.h"
#include "passes/simplify/simplify.h"
#include "passes/util/match.h"

static bool adds_to_zeros(const Tensor *tensor)
{
    const Node *node = tensor->node;
    Number start;
    return node->prim == PRIM_SCATTER && only_user(tensor) && !dtype_is_half(tensor->type->dtype) &&
           prim_scatter_combiner(node->args[4].string) == PRIM_ADD &&
           constant_value(node->operands[0], &start) && !start.i;
}

static void copy_or_accumulate(Rewriter *r, const Node *node)
{
    for (int i = 0; node->prim == PRIM_ADD && i < node->operand_count; i++) {
        if (!adds_to_zeros(node->operands[i]))
            continue;
        const Node *scatter = node->operands[i]->node;
        /* Adding the zeros still turns -0 into +0. */
        Tensor *start = apply_number(r->to, PRIM_ADD, rewrite_get(r, node->operands[1 - i]), 0);
        /* A tensor with other users needs a copy, which the kernel that makes it can then store too. */
        if (node->operands[1 - i]->users.count > 1)
            start = laid_out(r->to, start, type_contiguous(r->ctx, start->type->dtype, &start->type->shape));
        Frame frame = {.loc = scatter->loc};
        const Frame *outer = r->ctx->frame;
        r->ctx->frame = &frame;
        rewrite_set(r, node->results[0], rewrite_on(r, scatter, start));
        r->ctx->frame = outer;
        return;
    }
    rewrite_copy(r, node);
}

void pass_accumulate(Unit *unit)
{
    rewrite_module(unit->module, copy_or_accumulate, NULL);
}
