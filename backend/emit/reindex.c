#include "backend/emit/reindex.h"

typedef struct {
    Context *ctx;
    Expr at[ROLE_COUNT]; /* NULL for a variable that stays */
    bool swaps_factors, widens_fp8;
    Map rewritten;
    Map old_origins, origins;
} Reindexer;

static Scalar reindex_scalar(Reindexer *r, Scalar s);

static Expr reindex_leaf(void *data, Expr leaf)
{
    Reindexer *r = data;
    if (leaf->kind == EXPR_VALUE)
        return scalar_value(r->ctx, reindex_scalar(r, leaf->payload), leaf->a);
    return leaf->kind == EXPR_VAR && r->at[leaf->constant] ? r->at[leaf->constant] : leaf;
}

static Expr reindex(Reindexer *r, Expr index)
{
    return index ? expr_rewrite(r->ctx, index, reindex_leaf, r) : NULL;
}

static void widen_factors(Context *ctx, struct ScalarNode *matmul, Scalar *operands)
{
    bool is_scaled = matmul_is_scaled(matmul);
    for (int i = 0; i < 2; i++) {
        operands[i] = scalar_apply(ctx, PRIM_CONVERT, is_scaled ? DTYPE_F32 : DTYPE_BF16, &operands[i], 1);
        if (is_scaled)
            operands[i] = scalar_apply(ctx, PRIM_MUL, DTYPE_F32, (Scalar[]){operands[i], operands[2 + i]}, 2);
    }
    matmul->count = 2;
    matmul->flag = false;
}

static Scalar reindex_scalar(Reindexer *r, Scalar s)
{
    Context *ctx = r->ctx;
    Scalar known = map_get(&r->rewritten, s);
    if (known)
        return known;
    struct ScalarNode node = *s;
    Scalar *operands = NEW_ARRAY(&ctx->arena, Scalar, s->count);
    bool swaps = r->swaps_factors && s->kind == SCALAR_MATMUL;
    for (int i = 0; i < s->count; i++)
        operands[swaps && (i < 2 || matmul_is_scaled(s)) ? i ^ 1 : i] = reindex_scalar(r, s->operands[i]);
    node.operands = operands;
    if (r->widens_fp8 && s->kind == SCALAR_MATMUL && dtype_is_storage(operands[0]->dtype))
        widen_factors(ctx, &node, operands);
    node.index = reindex(r, s->index);
    node.mask = reindex(r, s->mask);
    for (int role = 0; role < ROLE_COUNT; role++)
        node.roles |= s->roles & ROLE_BIT(role) && r->at[role] ? r->at[role]->vars : 0;
    Scalar made = scalar_intern(ctx, node);
    map_put(&ctx->arena, &r->rewritten, s, made);
    map_put(&ctx->arena, &r->origins, made, map_get(&r->old_origins, s));
    return made;
}

static const Kernel *reindex_kernel(Reindexer *r, const Kernel *from, const Expr *extents)
{
    Context *ctx = r->ctx;
    Kernel *to = arena_copy(&ctx->arena, from, sizeof *from);
    for (int role = 0; role < ROLE_COUNT; role++)
        to->extents[role] = extents[role];
    r->old_origins = from->origins;
    ScalarWalk walk = {.ctx = ctx};
    to->stores.items = arena_copy(&ctx->arena, from->stores.items, from->stores.count * sizeof(Store));
    to->stores.capacity = to->stores.count;
    VEC_EACH (store, to->stores) {
        store->value = reindex_scalar(r, store->value);
        store->index = reindex(r, store->index);
        store->mask = reindex(r, store->mask);
        walk_scalar(&walk, store->value);
        walk_index(&walk, store->index);
        walk_index(&walk, store->mask);
    }
    to->scalars = walk.found;
    to->origins = r->origins;
    return to;
}

const Kernel *kernel_reindex(Context *ctx, const Kernel *kernel, const Expr *extents, Role role,
                             Expr position)
{
    Reindexer r = {.ctx = ctx};
    r.at[role] = position;
    return reindex_kernel(&r, kernel, extents);
}

const Kernel *kernel_without_fp8(Context *ctx, const Kernel *kernel)
{
    VEC_EACH (s, kernel->scalars)
        if ((*s)->kind == SCALAR_MATMUL && dtype_is_storage((*s)->operands[0]->dtype))
            return reindex_kernel(&(Reindexer){.ctx = ctx, .widens_fp8 = true}, kernel, kernel->extents);
    return kernel;
}

const Kernel *kernel_transposed(Context *ctx, const Kernel *kernel)
{
    Kernel transposed = *kernel;
    transposed.extents[ROLE_ROW] = kernel->extents[ROLE_COLUMN];
    transposed.extents[ROLE_COLUMN] = kernel->extents[ROLE_ROW];
    Reindexer r = {.ctx = ctx, .swaps_factors = true};
    r.at[ROLE_ROW] = kernel_var(ctx, &transposed, ROLE_COLUMN);
    r.at[ROLE_COLUMN] = kernel_var(ctx, &transposed, ROLE_ROW);
    return reindex_kernel(&r, kernel, transposed.extents);
}
