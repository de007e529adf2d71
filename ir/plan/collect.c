/* Derives the lists of a plan that follow from its steps: its kernels and its temporaries. */
#include "ir/base/text.h"
#include "ir/graph/cuda_kernel.h"
#include "ir/plan/plan.h"

typedef struct {
    Context *ctx;
    Plan *plan;
    Map kernels; /* by their key */
} Collector;

static void append_words(Text *key, const uintptr_t *words, int count)
{
    text_append(key, words, (size_t)count * sizeof *words);
}

static Text kernel_key(Context *ctx, const Kernel *kernel)
{
    Text key = {.arena = &ctx->arena};
    append_words(&key,
                 (uintptr_t[]){kernel->kind, kernel->arguments.count, kernel->checks.count,
                               kernel->prefetched_bytes.count},
                 4);
    VEC_EACH (bytes, kernel->prefetched_bytes)
        text_append(&key, bytes, sizeof *bytes);
    text_append(&key, (const void *)kernel->extents, sizeof kernel->extents);
    VEC_EACH (argument, kernel->arguments) {
        uintptr_t words[] = {argument->dtype, argument->is_written, argument->is_constant,
                             (uintptr_t)argument->elements};
        append_words(&key, words, COUNT_OF(words));
    }
    VEC_EACH (store, kernel->stores) {
        uintptr_t words[] = {store->argument,         (uintptr_t)store->index, (uintptr_t)store->mask,
                             (uintptr_t)store->value, store->combiner,         store->is_by_row,
                             store->partial_rows,     store->is_scattered};
        append_words(&key, words, COUNT_OF(words));
    }
    for (int i = CUDA_FILE; kernel->handwritten && i < kernel->handwritten->arg_count; i++)
        arg_key(&key, kernel->handwritten->args[i]);
    return key;
}

static const Kernel *shared_kernel(Collector *collector, const Step *step)
{
    const Kernel *kernel = step->kernel;
    Context *ctx = collector->ctx;
    Text key = kernel_key(ctx, kernel);
    Kernel *shared = map_get_bytes(&collector->kernels, key.data, key.length);
    if (shared)
        return shared;
    shared = arena_copy(&ctx->arena, kernel, sizeof *kernel);
    shared->loc = step->sources.items;
    shared->number = collector->plan->kernels.count;
    shared->name = arena_printf(&ctx->arena, "%s_%d", kernel->stem, shared->number);
    VEC_PUSH(&ctx->arena, collector->plan->kernels, shared);
    map_put_bytes(&ctx->arena, &collector->kernels, key.data, key.length, shared);
    return shared;
}

static void collect_schedule(Collector *collector, Schedule *schedule)
{
    Arena *arena = &collector->ctx->arena;
    Map seen = {0};
    schedule->temporaries = (BufferList){0};
    VEC_EACH (step, schedule->steps) {
        if (step->kind == STEP_LAUNCH)
            step->kernel = shared_kernel(collector, step);
        for (int i = 0; i < step->kernel->arguments.count; i++) {
            Buffer *buffer = step->bindings[i].buffer;
            if (buffer->kind != BUFFER_TEMPORARY || map_get(&seen, buffer))
                continue;
            map_put(arena, &seen, buffer, buffer);
            buffer->name = arena_printf(arena, "%%%d", schedule->temporaries.count);
            VEC_PUSH(arena, schedule->temporaries, buffer);
        }
    }
}

void plan_collect(Plan *plan)
{
    Collector collector = {.ctx = plan->module->ctx, .plan = plan};
    plan->kernels.count = 0;
    collect_schedule(&collector, &plan->load);
    VEC_EACH (entry, plan->entries)
        collect_schedule(&collector, entry);
}
