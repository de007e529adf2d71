#include "ir/plan/stack.h"

/* A concatenation is a chain of choices, of which the outermost tests for the last part. */
static bool find_parts(Scalar s, MatrixStack *stack, Expr *conditions)
{
    bool chooses = s->kind == SCALAR_APPLY && s->prim == PRIM_WHERE && s->operands[0]->kind == SCALAR_INDEX;
    if (chooses && !find_parts(s->operands[2], stack, conditions))
        return false;
    Scalar load = chooses ? s->operands[1] : s;
    if (load->kind != SCALAR_LOAD || stack->count == MAX_STACKED)
        return false;
    conditions[stack->count] = chooses ? s->operands[0]->index : load->mask;
    stack->loads[stack->count++] = load;
    return true;
}

static Expr is_in_part(Context *ctx, const MatrixStack *stack, int part, Expr outer)
{
    Expr line = expr_offset(ctx, outer, -stack->first[part]), started = expr_nonnegative(ctx, line);
    Expr lines = expr_int(ctx, stack->first[part + 1] - stack->first[part]);
    return expr_mul(ctx, started, expr_less(ctx, line, lines));
}

/* The pitch and the first lines are guessed from the indices, and then every index and mask is compared with
 * what they imply. */
bool matrix_stack(Context *ctx, Scalar s, Expr outer, Expr k, MatrixStack *stack)
{
    Expr conditions[MAX_STACKED];
    *stack = (MatrixStack){0};
    if (outer->kind != EXPR_VAR || !expr_is_constant(outer->a) || !find_parts(s, stack, conditions) ||
        stack->count < 2)
        return false;
    Expr pitch = expr_stride(ctx, stack->loads[0]->index, outer);
    if (!pitch || !expr_is_constant(pitch) || pitch->constant <= 0 ||
        !expr_is_multiple(pitch, MATRIX_ALIGNMENT_BYTES / dtype_bytes(s->dtype)))
        return false;
    stack->view = (MatrixView){.start = expr_int(ctx, 0), .pitch = pitch};
    for (int i = 1; i < stack->count; i++)
        stack->first[i] = -expr_terms(stack->loads[i]->index).constant / pitch->constant;
    stack->first[stack->count] = outer->a->constant;
    for (int i = 0; i < stack->count; i++) {
        Scalar load = stack->loads[i];
        Expr index = expr_add(ctx, expr_mul(ctx, expr_offset(ctx, outer, -stack->first[i]), pitch), k);
        if (stack->first[i] % STACK_LINE_MULTIPLE || stack->first[i] >= stack->first[i + 1] ||
            load->index != index || load->mask != conditions[i] ||
            load->mask != is_in_part(ctx, stack, i, outer))
            return false;
    }
    return true;
}
