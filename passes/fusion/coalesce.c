/* Removes copies, by making the source and the destination one buffer. This is how a kernel comes to write a
 * result straight to the caller, and how a state or a scatter's operand is updated in place. */
#include "passes/fusion/collect.h"
#include "passes/passes.h"

typedef struct {
    int step, argument;
} Use;

typedef VEC(Use) UseList;

typedef struct {
    Context *ctx;
    Schedule *schedule;
    Map uses; /* from a Buffer to its UseList */
} Coalescer;

static UseList *uses_of(Coalescer *coalescer, const Buffer *buffer)
{
    UseList *uses = map_get(&coalescer->uses, buffer);
    if (!uses) {
        uses = NEW(&coalescer->ctx->arena, UseList);
        map_put(&coalescer->ctx->arena, &coalescer->uses, buffer, uses);
    }
    return uses;
}

static const Kernel *kernel_at(const Coalescer *coalescer, Use use)
{
    return coalescer->schedule->steps.items[use.step].kernel;
}

static bool is_write(const Coalescer *coalescer, Use use)
{
    return kernel_at(coalescer, use)->arguments.items[use.argument].is_written;
}

/* Whether it moves all of argument 0 to the same places in argument 1. */
static bool is_plain_copy(const Kernel *kernel)
{
    if (kernel->kind != KERNEL_POINTWISE || kernel->arguments.count != 2 || kernel->scalars.count != 1 ||
        kernel->stores.count != 1)
        return false;
    const Store *store = &kernel->stores.items[0];
    Scalar value = store->value;
    return !store->is_scattered && value->kind == SCALAR_LOAD && value->index == store->index &&
           kernel->arguments.items[0].elements == kernel->arguments.items[1].elements;
}

/* Whether the step reads each element of one buffer only at the point where it writes that of the other. */
static bool reads_where_it_writes(const Coalescer *coalescer, Use read, Use write)
{
    const Kernel *kernel = kernel_at(coalescer, write);
    if (read.step != write.step || is_write(coalescer, read) || kernel->kind != KERNEL_POINTWISE)
        return false;
    Expr written = NULL;
    VEC_EACH (store, kernel->stores)
        if (store->argument == write.argument)
            written = store->index;
    VEC_EACH (s, kernel->scalars)
        if ((*s)->kind == SCALAR_LOAD && (*s)->number == read.argument && (*s)->index != written)
            return false;
    return true;
}

static bool can_share(const Coalescer *coalescer, int copy, const UseList *source, const UseList *target)
{
    Use first = source->items[0];
    int last = copy;
    VEC_EACH (use, *source) {
        if (use->step > copy && is_write(coalescer, *use))
            return false;
        first = use->step < first.step ? *use : first;
        last = use->step > last ? use->step : last;
    }
    VEC_EACH (use, *target) {
        bool overlaps = use->step >= first.step && use->step <= last;
        bool reads_the_copy = use->step > copy && !is_write(coalescer, *use);
        if (overlaps && use->step != copy && !reads_the_copy &&
            !reads_where_it_writes(coalescer, *use, first))
            return false;
    }
    return true;
}

static void try_copy(Coalescer *coalescer, int copy)
{
    Step *steps = coalescer->schedule->steps.items;
    Buffer *source = steps[copy].bindings[0].buffer, *target = steps[copy].bindings[1].buffer;
    UseList *moved = uses_of(coalescer, source), *kept = uses_of(coalescer, target);
    if (source == target || source->kind != BUFFER_TEMPORARY || !can_share(coalescer, copy, moved, kept))
        return;
    VEC_EACH (use, *moved) {
        steps[use->step].bindings[use->argument].buffer = target;
        VEC_PUSH(&coalescer->ctx->arena, *kept, *use);
    }
}

static void coalesce(Context *ctx, Schedule *schedule)
{
    Coalescer coalescer = {.ctx = ctx, .schedule = schedule};
    Step *steps = schedule->steps.items;
    for (int step = 0; step < schedule->steps.count; step++) {
        for (int argument = 0; argument < steps[step].kernel->arguments.count; argument++) {
            UseList *uses = uses_of(&coalescer, steps[step].bindings[argument].buffer);
            VEC_PUSH(&ctx->arena, *uses, (Use){step, argument});
        }
    }
    for (int step = schedule->steps.count - 1; step >= 0; step--)
        if (is_plain_copy(steps[step].kernel))
            try_copy(&coalescer, step);
    int kept = 0;
    VEC_EACH (step, schedule->steps)
        if (!is_plain_copy(step->kernel) || step->bindings[0].buffer != step->bindings[1].buffer)
            steps[kept++] = *step;
    schedule->steps.count = kept;
}

void pass_coalesce(Unit *unit)
{
    if (!unit->plan)
        pass_fuse(unit);
    Plan *plan = unit->plan;
    coalesce(plan->module->ctx, &plan->load);
    VEC_EACH (entry, plan->entries)
        coalesce(plan->module->ctx, entry);
    plan_collect(plan);
}
