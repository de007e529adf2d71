#include "ir/plan/stack.h"

enum { BAND_LINE_MULTIPLE = 8 }; /* a box of TMA must start where its swizzle does */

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

/* Gives the pitch, or NULL. A band shows as a remainder. */
static Expr find_band(Context *ctx, Expr index, Expr outer, int64_t *band)
{
    Terms terms = expr_terms(index);
    for (int i = 0; i < terms.count; i++) {
        Term term = term_at(&terms, i);
        if (term.factor->kind == EXPR_MOD && term.factor->a == outer && expr_is_constant(term.factor->b)) {
            *band = term.factor->b->constant;
            return expr_int(ctx, term.coefficient);
        }
    }
    return expr_stride(ctx, index, outer);
}

/* Whether the load reads that part. `line` counts the lines of all the matrices, the skipped ones included.
 */
static bool reads_part(Context *ctx, const MatrixStack *stack, int part, Expr line, Expr k)
{
    const int64_t *first = stack->first + part, sides = stack->band ? 2 : 1;
    line = expr_offset(ctx, line, -sides * first[0]);
    Expr started = expr_nonnegative(ctx, line), lines = expr_int(ctx, sides * (first[1] - first[0]));
    return first[0] < first[1] &&
           (stack->band ? first[1] % stack->band : first[0] % STACK_LINE_MULTIPLE) == 0 &&
           stack->loads[part]->index == expr_add(ctx, expr_mul(ctx, line, stack->view.pitch), k) &&
           stack->loads[part]->mask == expr_mul(ctx, started, expr_less(ctx, line, lines));
}

static Expr line_in_bands(Context *ctx, Expr outer, int64_t band)
{
    Expr lines = expr_int(ctx, band), earlier = expr_scale(ctx, expr_div(ctx, outer, lines), 2 * band);
    return expr_add(ctx, earlier, expr_mod(ctx, outer, lines));
}

/* The pitch and the first lines are guessed from the indices, and then every index and mask is compared with
 * what they imply. */
bool matrix_stack(Context *ctx, Scalar s, Expr outer, Expr k, MatrixStack *stack)
{
    Expr conditions[MAX_STACKED];
    *stack = (MatrixStack){0};
    if (outer->kind != EXPR_VAR || !expr_is_constant(outer->a) || !find_parts(s, stack, conditions))
        return false;
    Expr pitch = find_band(ctx, stack->loads[0]->index, outer, &stack->band);
    if ((stack->count < 2 && !stack->band) || stack->band % BAND_LINE_MULTIPLE || !pitch ||
        !expr_is_constant(pitch) || pitch->constant <= 0 ||
        !expr_is_multiple(pitch, MATRIX_ALIGNMENT_BYTES / dtype_bytes(s->dtype)))
        return false;
    int64_t skipped = expr_terms(stack->loads[0]->index).constant ? stack->band : 0;
    Expr line = stack->band ? expr_offset(ctx, line_in_bands(ctx, outer, stack->band), skipped) : outer;
    stack->view = (MatrixView){.start = expr_scale(ctx, pitch, skipped), .pitch = pitch};
    for (int i = 1; i < stack->count; i++)
        stack->first[i] =
            (skipped - expr_terms(stack->loads[i]->index).constant / pitch->constant) / (stack->band ? 2 : 1);
    stack->first[stack->count] = outer->a->constant;
    for (int i = 0; i < stack->count; i++)
        if (stack->loads[i]->mask != conditions[i] || !reads_part(ctx, stack, i, line, k))
            return false;
    return true;
}
