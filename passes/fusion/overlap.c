/* Lets collectives run beside the kernels. Each starts as early as its buffers allow, and is waited for only
 * by the first step that needs it. Small ones are held back to start together, which makes them one message.
 * Nothing here depends on the rank, so all ranks keep the same order. */
#include "passes/fusion/collect.h"
#include "passes/passes.h"

enum {
    BUCKET_BYTES = 4 << 20,
    PRODUCTS_AHEAD = 2 /* that a collective may pass if its result takes memory that was free till then */
};

/* Steps that always run together: none governs another. */
typedef struct {
    Context *ctx;
    Step *steps;
    int count;
} Run;

static bool conflict(const Step *a, const Step *b)
{
    for (int i = 0; i < a->kernel->arguments.count; i++)
        for (int j = 0; j < b->kernel->arguments.count; j++)
            if (a->bindings[i].buffer == b->bindings[j].buffer &&
                (a->kernel->arguments.items[i].is_written || b->kernel->arguments.items[j].is_written))
                return true;
    return false;
}

static void swap_with_next(Step *step)
{
    Step first = step[0];
    step[0] = step[1];
    step[1] = first;
}

static void start_early(Run run, int position)
{
    const Step *exchange = &run.steps[position];
    bool takes_memory =
        exchange->bindings[1].buffer->kind == BUFFER_TEMPORARY &&
        (exchange->bindings[0].buffer->kind != BUFFER_TEMPORARY || exchange->node->prim == PRIM_ALL_GATHER);
    for (int passed = 0; position > 0 && !conflict(&run.steps[position - 1], &run.steps[position]);
         position--) {
        const Step *before = &run.steps[position - 1];
        passed += before->kernel->kind >= KERNEL_MATMUL;
        if (takes_memory && (passed > PRODUCTS_AHEAD || before->kind == STEP_EXCHANGE))
            return;
        swap_with_next(&run.steps[position - 1]);
    }
}

/* The next exchange after those from `first` to before `end`, if they can wait for it; else -1. */
static int next_company(Run run, int first, int end)
{
    for (int next = end; next < run.count; next++) {
        for (int i = first; i < end; i++)
            if (conflict(&run.steps[i], &run.steps[next]))
                return -1;
        if (run.steps[next].kind == STEP_EXCHANGE)
            return next;
    }
    return -1;
}

static void form_buckets(Run run)
{
    for (int first = 0, end; first < run.count; first = end) {
        end = first + 1;
        for (int64_t room = BUCKET_BYTES; run.steps[first].kind == STEP_EXCHANGE; end++) {
            room -= exchange_bytes(run.ctx, &run.steps[end - 1])->max;
            int next = room > 0 ? next_company(run, first, end) : -1;
            if (next < 0)
                break;
            for (; end < next; first++, end++)
                for (int i = end - 1; i >= first; i--)
                    swap_with_next(&run.steps[i]);
        }
    }
}

typedef struct {
    Context *ctx;
    Schedule made;
    int finished; /* the exchanges before this step have been waited for */
} Waiter;

/* For the exchanges that `next` needs, or for all if that is NULL. */
static void add_wait(Waiter *waiter, const Step *next)
{
    Arena *arena = &waiter->ctx->arena;
    const Step *steps = waiter->made.steps.items;
    int last = waiter->made.steps.count - 1;
    while (waiter->finished <= last && steps[waiter->finished].kind != STEP_EXCHANGE)
        waiter->finished++;
    while (last >= waiter->finished &&
           !(steps[last].kind == STEP_EXCHANGE && (!next || conflict(&steps[last], next))))
        last--;
    if (last < waiter->finished)
        return;
    /* Neighbours end together. */
    while (last + 1 < waiter->made.steps.count && steps[last + 1].kind == STEP_EXCHANGE)
        last++;
    Kernel *kernel = kernel_stand_in(waiter->ctx, "wait");
    VEC(Binding) held = {0};
    for (; waiter->finished <= last; waiter->finished++) {
        const Step *step = &steps[waiter->finished];
        for (int i = 0; step->kind == STEP_EXCHANGE && i < step->kernel->arguments.count; i++) {
            if (i && step->bindings[i].buffer == step->bindings[0].buffer)
                continue;
            Argument argument = step->kernel->arguments.items[i];
            argument.is_written = false;
            VEC_PUSH(arena, kernel->arguments, argument);
            VEC_PUSH(arena, held, step->bindings[i]);
        }
    }
    VEC_PUSH(arena, waiter->made.steps,
             (Step){.kind = STEP_WAIT,
                    .awaited = last,
                    .graph = steps[last].graph,
                    .kernel = kernel,
                    .bindings = held.items,
                    .operators = "wait",
                    .boundary = "it launches nothing"});
}

static void add_run(Waiter *waiter, Run run)
{
    for (int i = 0; i < run.count; i++)
        if (run.steps[i].kind == STEP_EXCHANGE)
            start_early(run, i);
    form_buckets(run);
    for (int i = 0; i < run.count; i++) {
        add_wait(waiter, &run.steps[i]);
        VEC_PUSH(&waiter->ctx->arena, waiter->made.steps, run.steps[i]);
    }
    add_wait(waiter, NULL);
}

static void add_steps(Waiter *waiter, Step *steps, int count)
{
    int start = 0;
    for (int i = 0; i < count; i++) {
        if (steps[i].kind == STEP_LAUNCH || steps[i].kind == STEP_EXCHANGE)
            continue;
        add_run(waiter, (Run){waiter->ctx, steps + start, i - start});
        int control = waiter->made.steps.count;
        VEC_PUSH(&waiter->ctx->arena, waiter->made.steps, steps[i]);
        add_steps(waiter, steps + i + 1, steps[i].length);
        waiter->made.steps.items[control].length = waiter->made.steps.count - control - 1;
        i += steps[i].length;
        start = i + 1;
    }
    if (start < count)
        add_run(waiter, (Run){waiter->ctx, steps + start, count - start});
}

static void overlap(Context *ctx, Schedule *schedule)
{
    Waiter waiter = {.ctx = ctx};
    add_steps(&waiter, schedule->steps.items, schedule->steps.count);
    schedule->steps = waiter.made.steps;
}

void pass_overlap(Unit *unit)
{
    if (!unit->plan)
        pass_fuse(unit);
    Plan *plan = unit->plan;
    overlap(plan->module->ctx, &plan->load);
    VEC_EACH (entry, plan->entries)
        overlap(plan->module->ctx, entry);
    plan_collect(plan);
}
