#include "backend/emit/launch.h"

#include <stddef.h>

#include "backend/emit/apply.h"

enum { SM_COUNT_DIM = 1 << 20, MAX_SM_COUNT = 4096 };

Expr size_sm_count(Context *ctx)
{
    return expr_dim(ctx, "sm_count", SM_COUNT_DIM, 1, MAX_SM_COUNT);
}

const char *launch_next_name(const Lowering *lowering)
{
    Arena *arena = &lowering->ctx->arena;
    int earlier = lowering->launches.count;
    const char *name = arena_printf(arena, "%s%s", lowering->prefix, lowering->kernel->name);
    return earlier ? arena_printf(arena, "%s__%d", name, earlier) : name;
}

/* The skeleton's own instructions belong to the kernel's last root, or else to its first line. */
static const Loc *chief_origin(const Kernel *kernel)
{
    const Loc *loc = kernel->loc;
    VEC_EACH (s, kernel->scalars)
        if (scalar_is_root(*s) && map_get(&kernel->origins, *s))
            loc = map_get(&kernel->origins, *s);
    return loc;
}

static void find_overwritten(const Lowering *lowering, const Schedule *schedule)
{
    const Kernel *kernel = lowering->kernel;
    VEC_EACH (step, schedule->steps) {
        if (step->kernel->name != kernel->name)
            continue;
        for (int i = 0; i < kernel->arguments.count; i++)
            for (int j = 0; j < kernel->arguments.count && kernel->arguments.items[i].is_written; j++)
                lowering->is_overwritten[j] |= step->bindings[i].buffer == step->bindings[j].buffer;
    }
}

Emitter *launch_begin(Lowering *lowering, int threads)
{
    Context *ctx = lowering->ctx;
    const char *name = launch_next_name(lowering);
    if (!lowering->is_overwritten) {
        lowering->is_overwritten = NEW_ARRAY(&ctx->arena, bool, lowering->kernel->arguments.count);
        find_overwritten(lowering, &lowering->plan->load);
        VEC_EACH (entry, lowering->plan->entries)
            find_overwritten(lowering, entry);
    }
    Launch *launch = NEW(&ctx->arena, Launch);
    *launch = (Launch){
        .name = name, .gen = gen_begin(ctx, lowering->target, name), .threads = threads, .cluster = 1};
    if (lowering->target.is_gpu) {
        ASSERT(threads <= lowering->target.block_threads);
        launch->shared_bytes = exchange_bytes(&lowering->target, threads);
    }
    VEC_PUSH(&ctx->arena, lowering->launches, launch);
    gen_locate(launch->gen, chief_origin(lowering->kernel));
    Emitter *e = NEW(&ctx->arena, Emitter);
    *e = (Emitter){
        .ctx = ctx, .g = launch->gen, .kernel = lowering->kernel, .lowering = lowering, .launch = launch};
    return e;
}

void launch_describe(Emitter *e, const char *format, ...)
{
    Arena *arena = &e->ctx->arena;
    va_list arguments;
    va_start(arguments, format);
    const char *phrase = arena_vprintf(arena, format, arguments), *before = e->launch->schedule;
    va_end(arguments);
    e->launch->schedule = before ? arena_printf(arena, "%s, %s", before, phrase) : phrase;
}

void launch_end(Emitter *e, Expr blocks)
{
    e->launch->blocks = blocks;
    gen_end(e->g, e->launch->threads, e->launch->resident_blocks);
}

int lowering_scratch(Lowering *lowering, Expr bytes)
{
    VEC_PUSH(&lowering->ctx->arena, lowering->scratch, bytes);
    return lowering->scratch.count - 1;
}

static Value input_value(Emitter *e, LaunchInput input, ElementType element)
{
    VEC_EACH (known, e->launch->inputs)
        if (known->kind == input.kind && known->number == input.number && known->size == input.size &&
            !input.map)
            return known->value;
    input.value = input.map ? gen_tensor_map_parameter(e->g) : gen_parameter(e->g, element);
    VEC_PUSH(&e->ctx->arena, e->launch->inputs, input);
    return input.value;
}

static Memory input_memory(Emitter *e, InputKind kind, int number, ElementType element, Caching caching)
{
    return (Memory){.base = input_value(e, (LaunchInput){.kind = kind, .number = number}, ELEMENT_POINTER),
                    .element = element,
                    .caching = caching};
}

Memory launch_argument(Emitter *e, int number)
{
    Argument argument = e->kernel->arguments.items[number];
    Memory memory = input_memory(e, INPUT_ARGUMENT, number, element_in_memory(argument.dtype),
                                 argument.is_constant ? CACHE_CONSTANT : CACHE_NORMAL);
    memory.l2_policy = kernel_l2_policy(e->kernel, number);
    memory.is_overwritten = e->lowering->is_overwritten[number];
    return memory;
}

Value launch_prefetched(Emitter *e, int number)
{
    return input_value(e, (LaunchInput){.kind = INPUT_PREFETCHED, .number = number}, ELEMENT_POINTER);
}

Memory launch_scratch(Emitter *e, int number, ElementType element)
{
    return input_memory(e, INPUT_SCRATCH, number, element, CACHE_NORMAL);
}

Memory launch_counters(Emitter *e, int count)
{
    if (count > e->lowering->counters)
        e->lowering->counters = count;
    return input_memory(e, INPUT_COUNTERS, 0, ELEMENT_I32, CACHE_COHERENT);
}

Value launch_size(Emitter *e, Expr size)
{
    if (expr_is_constant(size))
        return gen_integer(e->g, ELEMENT_I64, size->constant);
    return input_value(e, (LaunchInput){.kind = INPUT_SIZE, .size = size}, ELEMENT_I64);
}

Value launch_tensor_map(Emitter *e, TensorMap map)
{
    LaunchInput input = {.kind = INPUT_TENSOR_MAP, .map = arena_copy(&e->ctx->arena, &map, sizeof map)};
    return input_value(e, input, ELEMENT_POINTER);
}

void launch_raise(Emitter *e, int check, Value value)
{
    enum { WORD = sizeof(int64_t), FAULT_WORDS = sizeof(TgFault) / WORD };
    Gen *g = e->g;
    Memory faults = input_memory(e, INPUT_FAULTS, 0, ELEMENT_I64, CACHE_NORMAL);
    Value first = input_value(e, (LaunchInput){.kind = INPUT_FIRST_CHECK}, ELEMENT_I64);
    Value fault = gen_opi(g, OP_MUL, gen_opi(g, OP_ADD, first, check + 1), FAULT_WORDS);
    Value raised = gen_integer(g, ELEMENT_I64, 1);
    memory_store(g, faults, (Place){.index = fault, .offset = offsetof(TgFault, value) / WORD, .width = 1},
                 gen_cast(g, value, ELEMENT_I64));
    memory_store(g, faults, (Place){.index = fault, .width = 1}, raised);
    memory_store(g, faults, (Place){.index = gen_int(g, 0), .width = 1}, raised);
}
