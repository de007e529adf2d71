#include "ir/plan/access.h"

Access access_of_vector(Context *ctx, Expr index, int width, Expr *first)
{
    Expr elements = expr_split(ctx, index, ROLE_BIT(SLOT_ELEMENT), first);
    if (expr_is(elements, 0))
        return ACCESS_UNIFORM;
    if (elements->kind != EXPR_VAR)
        return ACCESS_SCATTERED;
    return expr_is_multiple(*first, width) ? ACCESS_ALIGNED : ACCESS_CONTIGUOUS;
}

typedef struct {
    Context *ctx;
    Role role;
    Expr by;
} Replacement;

static Expr replace_leaf(void *data, Expr leaf)
{
    const Replacement *replacement = data;
    if (!expr_uses(leaf, (int)replacement->role))
        return leaf;
    if (leaf->kind == EXPR_VAR)
        return replacement->by;
    uint64_t vars = (leaf->vars & ~ROLE_BIT(replacement->role)) | replacement->by->vars;
    return expr_value(replacement->ctx, leaf->payload, (uint64_t)leaf->constant, vars, leaf->a);
}

Expr index_replace(Context *ctx, Expr index, Role role, Expr by)
{
    return expr_rewrite(ctx, index, replace_leaf, &(Replacement){ctx, role, by});
}

Access access_along(Context *ctx, Expr index, Expr mask, Expr var, int width)
{
    if (var->kind != EXPR_VAR)
        return ACCESS_UNIFORM;
    Expr size = expr_int(ctx, width);
    Expr vector = expr_scale(ctx, expr_var(ctx, SLOT_VECTOR, expr_div(ctx, var->a, size)), width);
    Expr position = expr_add(ctx, vector, expr_var(ctx, SLOT_ELEMENT, size));
    Role role = (Role)var->constant;
    if (mask && expr_uses(index_replace(ctx, mask, role, position), SLOT_ELEMENT))
        return ACCESS_SCATTERED;
    Expr first;
    return access_of_vector(ctx, index_replace(ctx, index, role, position), width, &first);
}

/* Whether the expression differs between points or between calls with the same dims. */
static bool varies(Expr e)
{
    return e->vars || e->has_value;
}

static void note_value_roles(void *roles, Expr part)
{
    if (part->kind == EXPR_VALUE)
        *(uint64_t *)roles |= part->vars;
}

uint64_t index_value_roles(Expr index)
{
    uint64_t roles = 0;
    if (index->has_value)
        expr_visit(index, note_value_roles, &roles);
    return roles;
}

/* A tile lies within one batch element, so a value that depends on the batch alone is the same all over it.
 */
static bool is_uniform_over_tiles(Expr index)
{
    return !(index_value_roles(index) & ~ROLE_BIT(ROLE_BATCH));
}

static bool is_aligned_stride(Expr stride, int alignment)
{
    return !varies(stride) && stride->min >= 0 && !expr_is(stride, 0) && expr_is_multiple(stride, alignment);
}

/* Returns the first atom of a term that varies. */
static Expr varying_atom(Expr factor)
{
    if (factor->kind != EXPR_PRODUCT)
        return factor;
    return varies(factor->a) ? factor->a : varying_atom(factor->b);
}

static Expr varying_terms(Context *ctx, Expr offset)
{
    Expr sum = expr_int(ctx, 0);
    Terms terms = expr_terms(offset);
    for (int i = 0; i < terms.count; i++) {
        Term term = term_at(&terms, i);
        if (varies(term.factor))
            sum = expr_add(ctx, sum, expr_scale(ctx, term.factor, term.coefficient));
    }
    return sum;
}

static bool find_batch_axes(Context *ctx, Expr offset, int alignment, uint64_t vars, MatrixView *view)
{
    for (view->batch_axes = 0; !expr_is(offset, 0); view->batch_axes++) {
        Terms terms = expr_terms(offset);
        if (view->batch_axes == MAX_BATCH_AXES || !terms.count)
            return false;
        Expr atom = varying_atom(term_at(&terms, 0).factor), stride = expr_int(ctx, 0);
        for (int i = 0; i < terms.count; i++) {
            Term term = term_at(&terms, i);
            if (varying_atom(term.factor) == atom)
                stride = expr_add(ctx, stride,
                                  expr_scale(ctx, expr_exact_div(ctx, term.factor, atom), term.coefficient));
        }
        if (atom->min < 0 || atom->vars & ~vars || !is_aligned_stride(stride, alignment))
            return false;
        view->batch_index[view->batch_axes] = atom;
        view->batch_stride[view->batch_axes] = stride;
        offset = expr_sub(ctx, offset, expr_mul(ctx, atom, stride));
    }
    return true;
}

/* Splits the offset of a matrix into the view's start and its batch axes, which may depend on `vars`. */
static bool place_matrices(Context *ctx, Expr offset, int alignment, uint64_t vars, MatrixView *view)
{
    Expr batch = varying_terms(ctx, offset);
    view->start = expr_sub(ctx, offset, batch);
    return expr_proves_less_equal(ctx, expr_int(ctx, 0), view->start) &&
           expr_is_multiple(view->start, alignment) && find_batch_axes(ctx, batch, alignment, vars, view);
}

bool matrix_view(Context *ctx, Scalar s, Expr outer, Expr k, MatrixView *view)
{
    if (s->kind != SCALAR_LOAD || !expr_is(s->mask, 1) || !is_uniform_over_tiles(s->index))
        return false;
    int alignment = MATRIX_ALIGNMENT_BYTES / dtype_bytes(s->dtype);
    Expr outer_stride = expr_stride(ctx, s->index, outer), k_stride = expr_stride(ctx, s->index, k);
    if (!outer_stride || !k_stride)
        return false;
    view->page_lines = 0;
    view->is_transposed = k->vars ? !expr_is(k_stride, 1) : expr_is(outer_stride, 1);
    Expr across = view->is_transposed ? k : outer;
    view->pitch = view->is_transposed ? k_stride : outer_stride;
    if (!across->vars)
        view->pitch = expr_int(ctx, alignment);
    if ((view->is_transposed && !expr_is(outer_stride, 1)) || !is_aligned_stride(view->pitch, alignment))
        return false;
    Expr rest;
    expr_split(ctx, s->index, outer->vars | k->vars, &rest);
    return place_matrices(ctx, rest, alignment, ROLE_BIT(ROLE_BATCH), view);
}

static bool is_same_over_page(Expr e, Expr across, int64_t lines);

bool scalar_is_same_over(Scalar s, Expr across, int64_t lines)
{
    if (!(s->roles & across->vars))
        return true;
    bool is_same = !scalar_is_root(s) && is_same_over_page(s->index, across, lines) &&
                   is_same_over_page(s->mask, across, lines);
    for (int i = 0; i < s->count; i++)
        is_same = is_same && scalar_is_same_over(s->operands[i], across, lines);
    return is_same;
}

/* Whether `e`, which may be NULL, depends on `across` only through the number of its page. */
static bool is_same_over_page(Expr e, Expr across, int64_t lines)
{
    if (!e || !(e->vars & across->vars))
        return true;
    if (e->kind == EXPR_VALUE)
        return scalar_is_same_over(e->payload, across, lines);
    if (e->kind == EXPR_DIV && e->a == across && expr_is_multiple(e->b, lines))
        return true;
    bool is_same = e->kind != EXPR_VAR && is_same_over_page(e->a, across, lines) &&
                   is_same_over_page(e->b, across, lines);
    for (int i = 0; i < e->term_count; i++)
        is_same = is_same && is_same_over_page(e->terms[i].factor, across, lines);
    return is_same;
}

bool paged_view(Context *ctx, Scalar s, Expr across, Expr along, MatrixView *view)
{
    if (s->kind != SCALAR_LOAD || !expr_is(s->mask, 1))
        return false;
    int alignment = MATRIX_ALIGNMENT_BYTES / dtype_bytes(s->dtype);
    Terms terms = expr_terms(s->index);
    for (int i = 0; i < terms.count; i++) {
        Term line = term_at(&terms, i);
        if (line.factor->kind != EXPR_MOD || line.factor->a != across || !expr_is_constant(line.factor->b))
            continue;
        view->page_lines = line.factor->b->constant;
        view->pitch = expr_int(ctx, line.coefficient);
        Expr in_page = expr_add(ctx, expr_scale(ctx, line.factor, line.coefficient), along);
        Expr page = expr_sub(ctx, s->index, in_page);
        return is_aligned_stride(view->pitch, alignment) &&
               is_same_over_page(page, across, view->page_lines) &&
               place_matrices(ctx, page, alignment, ROLE_BIT(ROLE_BATCH) | across->vars, view);
    }
    return false;
}

Scalar matrix_gather(Context *ctx, Scalar s, Expr k)
{
    Expr mask = expr_int(ctx, 1);
    while (s->kind == SCALAR_APPLY && s->prim == PRIM_WHERE && s->operands[0]->kind == SCALAR_INDEX &&
           s->operands[2]->kind == SCALAR_CONSTANT && !s->operands[2]->value.i) {
        mask = expr_mul(ctx, mask, s->operands[0]->index);
        s = s->operands[1];
    }
    int width = MATRIX_ALIGNMENT_BYTES / dtype_bytes(s->dtype);
    if (s->kind != SCALAR_LOAD || s->mask != mask || k->kind != EXPR_VAR || !expr_is_multiple(k->a, width))
        return NULL;
    uint64_t looked_up = index_value_roles(s->index) & ~(ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_KEY));
    if (looked_up && (looked_up != ROLE_BIT(ROLE_ROW) || !expr_uses(k, ROLE_K) || expr_uses(mask, ROLE_K) ||
                      expr_uses(expr_sub(ctx, s->index, k), ROLE_K)))
        return NULL;
    return access_along(ctx, s->index, s->mask, k, width) == ACCESS_ALIGNED ? s : NULL;
}

bool index_runs_along(Context *ctx, const Kernel *kernel, Expr index, Role role)
{
    /* An axis of odd length hides from vectors, but shows as a remainder of stride 1. */
    Expr var = kernel_var(ctx, kernel, role);
    Terms terms = expr_terms(index);
    for (int i = 0; i < terms.count; i++) {
        Term term = term_at(&terms, i);
        if (term.coefficient == 1 &&
            (term.factor == var || (term.factor->kind == EXPR_MOD && term.factor->a == var)))
            return true;
    }
    Access access = access_along(ctx, index, NULL, var, 2);
    return access == ACCESS_ALIGNED || access == ACCESS_CONTIGUOUS;
}
