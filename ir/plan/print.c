/* The `fused` and `plan` dumps. */
#include <inttypes.h>

#include "ir/base/text.h"
#include "ir/graph/cuda_kernel.h"
#include "ir/graph/print.h"
#include "ir/plan/plan.h"

static const char *const ROLE_NAMES[ROLE_COUNT] = {"batch", "row", "column", "k", "key"};
static const char *const L2_POLICY_NAMES[L2_POLICY_COUNT] = {"", " streamed", " kept"};

typedef struct {
    Context *ctx;
    Text text;
    Map names; /* of the scalars of the kernel being printed */
} Printer;

static const char *leaf_name(void *data, Expr leaf)
{
    Printer *printer = data;
    return leaf->kind == EXPR_VAR ? ROLE_NAMES[leaf->constant] : map_get(&printer->names, leaf->payload);
}

static const char *index_text(Printer *printer, Expr index)
{
    return expr_format(printer->ctx, index, leaf_name, printer);
}

static const char *constant_text(Context *ctx, Scalar s)
{
    if (s->dtype == DTYPE_BOOL)
        return s->value.i ? "True" : "False";
    return dtype_is_float(s->dtype) ? float_text(ctx, s->value.f)
                                    : arena_printf(&ctx->arena, "%" PRId64, s->value.i);
}

static const char *operation_name(Printer *printer, Scalar s)
{
    Arena *arena = &printer->ctx->arena;
    switch (s->kind) {
    case SCALAR_CHECK_INDEX:
        return arena_printf(arena, "%s[%s]", s->flag ? "wrap_index" : "check_index",
                            index_text(printer, s->index));
    case SCALAR_CHECK_DIVISOR:
        return "check_divisor";
    case SCALAR_CHECK_TRUE:
        return "check_true";
    case SCALAR_ROW_TOTAL:
        return arena_printf(arena, "row_total[%s]", prim_info(s->prim)->name);
    case SCALAR_REDUCE:
        return arena_printf(arena, "reduce[%s]", prim_info(s->prim)->name);
    case SCALAR_SCAN:
        return arena_printf(arena, "scan[%d]", s->number);
    case SCALAR_SORT:
        return s->flag ? "argsort[descending]" : "argsort";
    case SCALAR_MATMUL:
        return s->flag ? "matmul[promoted]" : "matmul";
    case SCALAR_ATTENTION:
        return "attention";
    case SCALAR_STATISTIC:
        return arena_printf(arena, "statistic[%d]", s->number);
    case SCALAR_B2B_MATMUL:
        return "b2b_matmul";
    default:
        return prim_info(s->prim)->name;
    }
}

static void print_mask(Printer *printer, Expr mask)
{
    if (mask && !expr_is(mask, 1))
        text_printf(&printer->text, " if %s", index_text(printer, mask));
    text_puts(&printer->text, "\n");
}

static void print_scalar(Printer *printer, Scalar s, int number)
{
    Context *ctx = printer->ctx;
    Text *text = &printer->text;
    const char *name = arena_printf(&ctx->arena, "v%d", number);
    map_put(&ctx->arena, &printer->names, s, name);
    text_printf(text, "    %s: %s = ", name, dtype_name(s->dtype));
    if (s->kind == SCALAR_INDEX) {
        text_puts(text, index_text(printer, s->index));
    } else if (s->kind == SCALAR_LOAD) {
        text_printf(text, "a%d[%s]", s->number, index_text(printer, s->index));
    } else {
        text_printf(text, "%s(", operation_name(printer, s));
        for (int i = 0; i < s->count; i++)
            text_printf(text, "%s%s", i ? ", " : "", (const char *)map_get(&printer->names, s->operands[i]));
        text_puts(text, ")");
    }
    print_mask(printer, s->mask);
}

static void print_handwritten(Printer *printer, const Arg *args)
{
    Context *ctx = printer->ctx;
    Shape grid = arg_as_shape(args[CUDA_GRID]), block = arg_as_shape(args[CUDA_BLOCK]);
    text_printf(&printer->text, "    %s<<<%s, %s, %s>>> of %s\n", args[CUDA_NAME].string,
                shape_text(ctx, &grid), shape_text(ctx, &block), expr_text(ctx, args[CUDA_SHARED].size),
                args[CUDA_FILE].string);
}

static void print_kernel(Printer *printer, const Kernel *kernel)
{
    Context *ctx = printer->ctx;
    Text *text = &printer->text;
    text_printf(text, "kernel %s(", kernel->name);
    for (int i = 0; i < kernel->arguments.count; i++)
        text_printf(text, "%sa%d%s", i ? ", " : "", i, L2_POLICY_NAMES[kernel_l2_policy(kernel, i)]);
    text_puts(text, ")");
    const char *separator = " for";
    for (int role = 0; role < ROLE_COUNT; role++) {
        if (expr_is(kernel->extents[role], 1))
            continue;
        text_printf(text, "%s %s < %s", separator, ROLE_NAMES[role], expr_text(ctx, kernel->extents[role]));
        separator = ",";
    }
    text_puts(text, " {\n");
    if (kernel->handwritten)
        print_handwritten(printer, kernel->handwritten->args);
    printer->names = (Map){0};
    int number = 0;
    VEC_EACH (s, kernel->scalars) {
        if ((*s)->kind == SCALAR_CONSTANT)
            map_put(&ctx->arena, &printer->names, *s, constant_text(ctx, *s));
        else
            print_scalar(printer, *s, number++);
    }
    VEC_EACH (store, kernel->stores) {
        text_printf(text, "    a%d[%s] %s= %s", store->argument, index_text(printer, store->index),
                    store->combiner == PRIM_COPY ? "" : prim_info(store->combiner)->name,
                    (const char *)map_get(&printer->names, store->value));
        if (store->partial_rows)
            text_printf(text, " in partials of %d rows", store->partial_rows);
        print_mask(printer, store->mask);
    }
    text_puts(text, "}\n\n");
}

static void print_streams(Text *text, const char *verb, int streams)
{
    for (int stream = 0; stream < STREAM_COUNT; stream++)
        if (streams >> stream & 1)
            text_printf(text, ", %s side stream %d", verb, stream);
}

/* An event has the number of the step that it follows. */
static void print_stream_order(Text *text, StreamOrder order, int number)
{
    if (order.stream)
        text_printf(text, " on side stream %d", order.stream);
    print_streams(text, "after forking", order.forks);
    for (int stream = 0; stream < STREAM_COUNT; stream++)
        if (order.awaits[stream])
            text_printf(text, ", after event %d", number - order.awaits[stream]);
    if (order.is_awaited)
        text_printf(text, ", then event %d", number);
    print_streams(text, "then joining", order.joins);
}

static void print_step(Printer *printer, const Step *step, int number, const int *parents)
{
    Text *text = &printer->text;
    for (int outer = number; outer >= 0; outer = parents[outer])
        text_puts(text, "    ");
    text_printf(text, "%d: %s(", number, step->kernel->name);
    for (int i = 0; i < step->kernel->arguments.count; i++)
        text_printf(text, "%s%s%s", i ? ", " : "", step->kernel->arguments.items[i].is_written ? "&" : "",
                    step->bindings[i].buffer->name);
    text_puts(text, ")");
    VEC_EACH (buffer, step->prefetched)
        text_printf(text, "%s%s", buffer == step->prefetched.items ? " prefetching " : ", ", (*buffer)->name);
    print_stream_order(text, step->order, number);
    if (step->kind == STEP_COLLECTIVE)
        text_printf(text, " on the collective stream, then event %d", number);
    if (step->kind == STEP_WAIT)
        text_printf(text, " for event %d", step->awaited);
    text_printf(text, "%s%s", step->sources.count ? "  # " : "", step_sources_text(printer->ctx, step));
    if (step->kind == STEP_COLLECTIVE)
        text_printf(text, "%s%s bytes; %s", step->sources.count ? ": " : "  # ",
                    expr_text(printer->ctx, collective_bytes(printer->ctx, step)), collective_reason(step));
    text_puts(text, "\n");
}

static void print_schedule(Printer *printer, const Schedule *schedule, const char *title, bool has_lifetimes)
{
    Context *ctx = printer->ctx;
    Text *text = &printer->text;
    text_printf(text, "%s {\n", title);
    VEC_EACH (item, schedule->temporaries) {
        const Buffer *buffer = *item;
        text_printf(text, "    %s: %s", buffer->name, type_text(ctx, buffer->type));
        if (!type_is_contiguous(ctx, buffer->type))
            text_printf(text, " strides %s", shape_text(ctx, &buffer->type->strides));
        if (has_lifetimes)
            text_printf(text, " lives %d..%d", buffer->first_step, buffer->last_step);
        text_puts(text, "\n");
    }
    const int *parents = schedule_parents(ctx, schedule);
    for (int i = 0; i < schedule->steps.count; i++)
        print_step(printer, &schedule->steps.items[i], i, parents);
    text_puts(text, "}\n");
}

const char *plan_text(const Plan *plan)
{
    Context *ctx = plan->module->ctx;
    Printer printer = {.ctx = ctx, .text = {.arena = &ctx->arena}};
    VEC_EACH (kernel, plan->kernels)
        print_kernel(&printer, *kernel);
    if (plan->load.steps.count)
        print_schedule(&printer, &plan->load, "load", plan->has_lifetimes);
    VEC_EACH (entry, plan->entries)
        print_schedule(&printer, entry, arena_printf(&ctx->arena, "entry %s", entry->graph->name),
                       plan->has_lifetimes);
    return text_string(&printer.text);
}
