/* Cache blocking for a scatter that adds rows to a table too large for the L2 cache, as message passing on a
 * graph does. All the updates of a few columns come before any of the next, so that part of the table stays
 * in the cache meanwhile, and so does that part of a table that the updates are gathered from. */
#include "backend/emit/reindex.h"
#include "backend/gpu/gpu.h"

enum {
    LEAST_UPDATES = 2, /* for each element of the table, or there is no reuse */
    MOST_OVERFLOW = 4  /* a block of columns that is this many times the cache hardly stays in it */
};

/* Gives the length of the rows that an index picks by data, or 0. */
static int64_t picked_row_length(Expr index, Expr var)
{
    Terms terms = expr_terms(index);
    for (int i = 0; i < terms.count && index->has_value; i++) {
        Term term = term_at(&terms, i);
        if (term.coefficient == 1 && term.factor->kind == EXPR_MOD && term.factor->a == var &&
            expr_is_constant(term.factor->b))
            return term.factor->b->constant;
    }
    return 0;
}

/* Counts the bytes of one column of all the tables whose rows are picked. */
static double column_bytes(const Kernel *kernel, const Store *store, Expr var, int64_t length)
{
    const Argument *arguments = kernel->arguments.items;
    double bytes = (double)arguments[store->argument].elements->max * dtype_bytes(store->value->dtype);
    VEC_EACH (s, kernel->scalars)
        if ((*s)->kind == SCALAR_LOAD && picked_row_length((*s)->index, var) == length)
            bytes += (double)arguments[(*s)->number].elements->max * dtype_bytes((*s)->dtype);
    return bytes / (double)length;
}

bool gpu_blocked_scatter(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    const Store *store = kernel->stores.items;
    if (kernel->stores.count != 1 || store->combiner == PRIM_COPY)
        return false;
    Expr var = kernel_var(ctx, kernel, ROLE_ROW), updates = kernel->extents[ROLE_ROW];
    int64_t length = picked_row_length(store->index, var), columns = length;
    if (!length || !expr_is_multiple(updates, length) ||
        updates->max / LEAST_UPDATES < kernel->arguments.items[store->argument].elements->max)
        return false;
    int line = lowering->target.l2_line_bytes / dtype_bytes(store->value->dtype);
    double bytes = column_bytes(kernel, store, var, length), room = lowering->target.l2_bytes;
    while (line && columns % (2 * line) == 0 && bytes * (double)columns > room / 2)
        columns /= 2;
    if (columns == length || bytes * (double)columns > MOST_OVERFLOW * room)
        return false;
    Expr width = expr_int(ctx, columns),
         rows = expr_max(ctx, expr_div(ctx, updates, expr_int(ctx, length)), expr_int(ctx, 1));
    Expr piece = expr_div(ctx, var, width),
         block = expr_min(ctx, expr_div(ctx, piece, rows), expr_int(ctx, length / columns - 1));
    Expr start =
        expr_add(ctx, expr_scale(ctx, expr_mod(ctx, piece, rows), length), expr_scale(ctx, block, columns));
    Expr position = expr_add(ctx, start, expr_mod(ctx, var, width));
    lowering->kernel = kernel_reindex(ctx, kernel, kernel->extents, ROLE_ROW, position);
    gpu_pointwise(lowering);
    lowering->launches.items[lowering->launches.count - 1]->schedule =
        arena_printf(&ctx->arena, "scatter, %d columns at a time", (int)columns);
    return true;
}
