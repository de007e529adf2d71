/* Has each short matmul prefetch the weights of the next one into the L2 cache.
 *
 * A GEMM can fetch its own weights while the kernel before it runs only where an SM has room for both. In a
 * chain of short GEMMs few do, so each would start by waiting for DRAM, which has been idle meanwhile. */
#include "ir/plan/matmul_limits.h"
#include "ir/target/cost.h"
#include "passes/passes.h"

enum {
    SHORT_LAUNCHES = 2, /* a kernel is short if its work takes no longer than this many launches */
    MOST_STEPS_AHEAD = 4,
    LEAST_BYTES = 512 << 10 /* of a matmul whose weights take long enough to matter */
};

static bool is_short_matmul(Context *ctx, const Target *target, const Step *step)
{
    return step->kind == STEP_LAUNCH && step->kernel->kind == KERNEL_MATMUL && !step->order.stream &&
           expr_is(kernel_takes_wgmma(ctx, target, step->kernel), 1) &&
           cost_bound(target, kernel_work(ctx, step->kernel)).time <= SHORT_LAUNCHES * target->launch_time;
}

static bool has_buffer(const Step *step, const Buffer *buffer)
{
    for (int i = 0; i < step->kernel->arguments.count; i++)
        if (step->bindings[i].buffer == buffer)
            return true;
    return false;
}

/* Whether the kernel has as many loads of a constant argument as that has elements. A table has more. */
static bool reads_all_of(const Kernel *kernel, int number)
{
    Argument argument = kernel->arguments.items[number];
    double loads = 0;
    VEC_EACH (s, kernel->scalars) {
        if ((*s)->kind != SCALAR_LOAD || (*s)->number != number || (*s)->index->has_value)
            continue;
        double points = 1;
        for (int role = 0; role < ROLE_COUNT; role++)
            points *= (*s)->roles & ROLE_BIT(role) ? (double)kernel->extents[role]->min : 1;
        loads += points;
    }
    return argument.is_constant && expr_is_constant(argument.elements) &&
           loads >= (double)argument.elements->constant;
}

static void add_prefetches(Arena *arena, Step *step, const Step *next)
{
    Kernel *kernel = arena_copy(arena, step->kernel, sizeof *kernel);
    for (int i = 0; i < next->kernel->arguments.count; i++) {
        Argument argument = next->kernel->arguments.items[i];
        if (!reads_all_of(next->kernel, i) || has_buffer(step, next->bindings[i].buffer))
            continue;
        VEC_PUSH(arena, kernel->prefetched_bytes, argument.elements->constant * dtype_bytes(argument.dtype));
        VEC_PUSH(arena, step->prefetched, next->bindings[i].buffer);
    }
    step->kernel = kernel;
}

static void add_to_schedule(Context *ctx, const Target *target, Schedule *schedule)
{
    Step *last = NULL;
    VEC_EACH (step, schedule->steps) {
        if (step->kind != STEP_LAUNCH)
            last = NULL;
        if (!is_short_matmul(ctx, target, step))
            continue;
        if (last && step - last <= MOST_STEPS_AHEAD && kernel_bytes(ctx, step->kernel)->max >= LEAST_BYTES)
            add_prefetches(&ctx->arena, last, step);
        last = step;
    }
}

void pass_prefetch_weights(Unit *unit)
{
    if (!unit->target.wgmma)
        return;
    VEC_EACH (entry, unit->plan->entries)
        add_to_schedule(unit->module->ctx, &unit->target, entry);
    plan_collect(unit->plan);
}
