#include "ir/plan/plan.h"

#include "ir/base/text.h"

Expr kernel_var(Context *ctx, const Kernel *kernel, Role role)
{
    return expr_var(ctx, (int)role, kernel->extents[role]);
}

L2Policy kernel_l2_policy(const Kernel *kernel, int argument)
{
    return kernel->l2_policies ? kernel->l2_policies[argument] : L2_NORMAL;
}

ScalarList kernel_find(Context *ctx, const Kernel *kernel, ScalarKind kind)
{
    ScalarList found = {0};
    VEC_EACH (s, kernel->scalars)
        if ((*s)->kind == kind)
            VEC_PUSH(&ctx->arena, found, *s);
    return found;
}

bool kernel_is_copy(const Kernel *kernel)
{
    if (kernel->kind != KERNEL_POINTWISE || kernel->arguments.count != 2 || kernel->scalars.count != 1 ||
        kernel->stores.count != 1)
        return false;
    const Store *store = &kernel->stores.items[0];
    Scalar value = store->value;
    return !store->is_scattered && value->kind == SCALAR_LOAD && value->index == store->index &&
           kernel->arguments.items[0].elements == kernel->arguments.items[1].elements;
}

static Expr points(Context *ctx, const Kernel *kernel, uint64_t roles)
{
    Expr count = expr_int(ctx, 1);
    for (int role = 0; role < ROLE_COUNT; role++)
        if (roles & ROLE_BIT(role))
            count = expr_mul(ctx, count, kernel->extents[role]);
    return count;
}

Expr kernel_bytes(Context *ctx, const Kernel *kernel)
{
    Expr *touched = NEW_ARRAY(&ctx->arena, Expr, kernel->arguments.count);
    for (int i = 0; i < kernel->arguments.count; i++)
        touched[i] = kernel->handwritten ? kernel->arguments.items[i].elements : expr_int(ctx, 0);
    VEC_EACH (s, kernel->scalars)
        if ((*s)->kind == SCALAR_LOAD)
            touched[(*s)->number] = expr_add(ctx, touched[(*s)->number], points(ctx, kernel, (*s)->roles));
    VEC_EACH (store, kernel->stores)
        touched[store->argument] =
            expr_add(ctx, touched[store->argument], points(ctx, kernel, store->index->vars));
    Expr bytes = expr_int(ctx, 0);
    for (int i = 0; i < kernel->arguments.count; i++) {
        Argument argument = kernel->arguments.items[i];
        Expr elements = expr_min(ctx, touched[i], argument.elements);
        bytes = expr_add(ctx, bytes, expr_scale(ctx, elements, dtype_bytes(argument.dtype)));
    }
    return bytes;
}

Expr kernel_flops(Context *ctx, const Kernel *kernel)
{
    Expr flops = expr_int(ctx, 0);
    VEC_EACH (item, kernel->scalars) {
        Scalar s = *item;
        bool contracts =
            s->kind == SCALAR_MATMUL || s->kind == SCALAR_ATTENTION || s->kind == SCALAR_B2B_MATMUL;
        bool computes = s->kind == SCALAR_REDUCE || s->kind == SCALAR_SCAN ||
                        (s->kind == SCALAR_APPLY && s->prim != PRIM_CONVERT);
        if (!dtype_is_float(s->dtype) || !(contracts || computes))
            continue;
        uint64_t roles = s->roles;
        for (int i = 0; i < s->count; i++)
            roles |= s->operands[i]->roles;
        if (matmul_batches_divide_k(s))
            roles &= ~ROLE_BIT(ROLE_BATCH);
        flops = expr_add(ctx, flops, expr_scale(ctx, points(ctx, kernel, roles), contracts ? 2 : 1));
    }
    return flops;
}

Kernel *kernel_stand_in(Context *ctx, const char *name)
{
    Kernel *kernel = NEW(&ctx->arena, Kernel);
    *kernel = (Kernel){.name = name, .number = -1};
    for (int role = 0; role < ROLE_COUNT; role++)
        kernel->extents[role] = expr_int(ctx, 1);
    return kernel;
}

Expr collective_bytes(Context *ctx, const Step *step)
{
    const Argument *ends = step->kernel->arguments.items;
    return expr_scale(ctx, expr_max(ctx, ends[0].elements, ends[1].elements), dtype_bytes(ends[0].dtype));
}

const char *collective_reason(const Step *step)
{
    return step->node->args[step->node->arg_count - 1].string;
}

bool step_is_in_place_collective(const Step *step)
{
    return step->kind == STEP_COLLECTIVE &&
           (step->node->prim == PRIM_ALL_REDUCE || step->node->prim == PRIM_BROADCAST_FROM);
}

bool step_can_work_in_place(Context *ctx, const Step *step, int read, int write)
{
    const Kernel *kernel = step->kernel;
    if (step->kind != STEP_LAUNCH)
        return step_is_in_place_collective(step);
    if (!(kernel->kind == KERNEL_POINTWISE || kernel->kind == KERNEL_MATMUL || kernel->kind == KERNEL_REDUCE))
        return false;
    Expr written = NULL;
    bool has_point_stores = false;
    VEC_EACH (store, kernel->stores) {
        bool is_own = store->argument == write;
        has_point_stores |= !store->is_by_row;
        if (is_own && (written || store->is_scattered || store->partial_rows || !expr_is(store->mask, 1)))
            return false;
        written = is_own ? store->index : written;
    }
    /* Stores by row and by point happen at different times. */
    bool follows_all_passes = kernel->kind == KERNEL_REDUCE && expr_uses(written, ROLE_COLUMN);
    if (kernel->kind == KERNEL_REDUCE && has_point_stores && !follows_all_passes)
        return false;
    ScalarWalk elsewhere = {.ctx = ctx};
    VEC_EACH (s, kernel->scalars)
        if (scalar_is_root(*s) && !follows_all_passes)
            walk_scalar(&elsewhere, *s);
    VEC_EACH (s, kernel->scalars)
        if ((*s)->kind == SCALAR_LOAD && (*s)->number == read &&
            ((*s)->index != written || map_get(&elsewhere.seen, *s)))
            return false;
    return true;
}

int *schedule_parents(Context *ctx, const Schedule *schedule)
{
    int *parents = NEW_ARRAY(&ctx->arena, int, schedule->steps.count);
    for (int step = 0; step < schedule->steps.count; step++) {
        int parent = step - 1;
        while (parent >= 0 && parent + schedule->steps.items[parent].length < step)
            parent = parents[parent];
        parents[step] = parent;
    }
    return parents;
}

int schedule_needs_until(const Schedule *schedule, const int *parents, int first, int use)
{
    int last = use;
    for (int step = use; step > first; step = parents[step])
        if (schedule->steps.items[step].kind == STEP_WHILE)
            last = step + schedule->steps.items[step].length;
    return last;
}

const char *step_sources_text(Context *ctx, const Step *step)
{
    Text text = {.arena = &ctx->arena};
    VEC_EACH (loc, step->sources)
        text_printf(&text, "%s%s:%d", text.length ? ", " : "", loc->source->name, loc->line);
    return text_string(&text);
}
