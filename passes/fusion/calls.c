/* Adds the steps that are no generated kernels: choices, loops, collectives, measures and hand-written
 * kernels. Like all steps, they are added from the last to the first. */
#include <ctype.h>
#include <string.h>

#include "ir/graph/control.h"
#include "ir/graph/cuda_kernel.h"
#include "ir/graph/measure.h"
#include "passes/fusion/fuser.h"

/* A function's operands lie contiguously. One that has been given another layout needs a copy. */
static Buffer *argument_buffer(Fuser *fuser, const Tensor *operand)
{
    if (shape_is_empty(&operand->type->shape) ||
        !type_is_contiguous(fuser->ctx, fuser->materialized.layout[operand->id]))
        return temporary_like(fuser->ctx, operand);
    return fuser_buffer(fuser, operand);
}

/* Runs `function` under `test`, on the buffers in `inputs`. */
static void add_control(Fuser *fuser, const Node *node, StepKind kind, Binding test, const Graph *function,
                        Buffer **inputs, Buffer **targets)
{
    static const char *const NAMES[] = {[STEP_IF] = "if", [STEP_UNLESS] = "unless", [STEP_WHILE] = "while"};
    Context *ctx = fuser->ctx;
    int end = fuser->schedule->steps.count;
    schedule_add_graph(fuser->planner, fuser->schedule, function, inputs, targets);
    Kernel *kernel = kernel_stand_in(ctx, NAMES[kind]);
    VEC_PUSH(&ctx->arena, kernel->arguments, (Argument){.dtype = DTYPE_BOOL, .elements = expr_int(ctx, 1)});
    Step step = {.kind = kind,
                 .node = node,
                 .length = fuser->schedule->steps.count - end,
                 .graph = fuser->graph,
                 .kernel = kernel,
                 .bindings = arena_copy(&ctx->arena, &test, sizeof test),
                 .boundary = "it decides what runs next"};
    step_describe(ctx, &step, (SourceList){&node, 1, 1});
    VEC_PUSH(&ctx->arena, fuser->schedule->steps, step);
}

/* A loop's `go` and what it carries have buffers of their own, which each round updates as a call does state.
 */
static void add_choice_or_loop(Fuser *fuser, const Node *node)
{
    Context *ctx = fuser->ctx;
    bool loops = node->prim == PRIM_WHILE_LOOP;
    Buffer **operands = NEW_ARRAY(&ctx->arena, Buffer *, node->operand_count);
    Buffer **results = NEW_ARRAY(&ctx->arena, Buffer *, node->result_count);
    for (int i = 0; i < node->result_count; i++)
        results[i] =
            loops || fuser->is_needed[node->results[i]->id] ? fuser_buffer(fuser, node->results[i]) : NULL;
    int carried = loops ? 1 + node->result_count : 0;
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = i >= carried ? argument_buffer(fuser, node->operands[i])
                      : i          ? results[i - 1]
                                   : temporary_like(ctx, node->operands[0]);
    Binding test = {operands[0], node->operands[0], operands[0]->type};
    if (loops) {
        add_control(fuser, node, STEP_WHILE, test, node->args[LOOP_BODY].graph, operands + 1, operands);
    } else {
        Buffer **others = operands + 1 + node->args[COND_THEN_OPERANDS].count;
        add_control(fuser, node, STEP_UNLESS, test, node->args[COND_ELSE].graph, others, results);
        add_control(fuser, node, STEP_IF, test, node->args[COND_THEN].graph, operands + 1, results);
    }
    for (int i = node->operand_count - 1; i >= 0; i--)
        if (!shape_is_empty(&node->operands[i]->type->shape) &&
            operands[i] != fuser_buffer(fuser, node->operands[i]))
            fuser_add_copy(fuser, node->operands[i], operands[i], "a choice or a loop starts from it");
}

static void add_collective(Fuser *fuser, const Node *node)
{
    Context *ctx = fuser->ctx;
    const Tensor *source = node->operands[0], *result = node->results[0];
    Buffer *from = argument_buffer(fuser, source), *to = fuser_buffer(fuser, result);
    Binding ends[] = {{from, source, from->type}, {to, result, to->type}};
    bool combines = node->args[1].kind == ARG_STRING && node->prim != PRIM_ALL_TO_ALL;
    Kernel *kernel = kernel_stand_in(
        ctx, combines ? arena_printf(&ctx->arena, "%s[%s]", node_name(node), node->args[1].string)
                      : node_name(node));
    for (int i = 0; i < COUNT_OF(ends); i++) {
        const Type *type = ends[i].tensor->type;
        VEC_PUSH(
            &ctx->arena, kernel->arguments,
            (Argument){.dtype = type->dtype, .is_written = i, .elements = shape_elements(ctx, &type->shape)});
    }
    Step step = {.kind = STEP_COLLECTIVE,
                 .node = node,
                 .graph = fuser->graph,
                 .kernel = kernel,
                 .bindings = arena_copy(&ctx->arena, ends, sizeof ends),
                 .boundary = "the other ranks take part"};
    step_describe(ctx, &step, (SourceList){&node, 1, 1});
    VEC_PUSH(&ctx->arena, fuser->schedule->steps, step);
    if (from != fuser_buffer(fuser, source))
        fuser_add_copy(fuser, source, from, "a collective starts from it");
}

static void add_measure(Fuser *fuser, const Node *node)
{
    Context *ctx = fuser->ctx;
    Buffer *buffer = fuser_buffer(fuser, node->operands[0]);
    Binding value = {buffer, node->operands[0], buffer->type};
    Kernel *kernel = kernel_stand_in(ctx, arena_printf(&ctx->arena, "measure[%s]", measure_dim(node)->name));
    VEC_PUSH(&ctx->arena, kernel->arguments, (Argument){.dtype = DTYPE_I64, .elements = expr_int(ctx, 1)});
    Step step = {.kind = STEP_MEASURE,
                 .node = node,
                 .graph = fuser->graph,
                 .kernel = kernel,
                 .bindings = arena_copy(&ctx->arena, &value, sizeof value),
                 .boundary = "it decides the sizes of what runs next"};
    step_describe(ctx, &step, (SourceList){&node, 1, 1});
    VEC_PUSH(&ctx->arena, fuser->schedule->steps, step);
}

/* The kernel's own name, or else its file's, as an identifier. */
static const char *handwritten_stem(Context *ctx, const Node *node)
{
    const char *name = node->args[CUDA_NAME].string;
    if (!name[0])
        name = basename(node->args[CUDA_FILE].string);
    Text stem = {.arena = &ctx->arena};
    for (const char *c = name; *c; c++)
        if (isalnum((unsigned char)*c))
            text_printf(&stem, "%s%c",
                        !stem.length                    ? isdigit(*c) ? "k" : ""
                        : isalnum((unsigned char)c[-1]) ? ""
                                                        : "_",
                        *c);
    return stem.length ? text_string(&stem) : "kernel";
}

static void add_handwritten(Fuser *fuser, const Node *node)
{
    Context *ctx = fuser->ctx;
    int count = node->operand_count + node->result_count;
    Kernel *kernel = kernel_stand_in(ctx, NULL);
    kernel->kind = KERNEL_HANDWRITTEN;
    kernel->stem = handwritten_stem(ctx, node);
    kernel->handwritten = node;
    Step step = {.graph = fuser->graph,
                 .kernel = kernel,
                 .bindings = NEW_ARRAY(&ctx->arena, Binding, count),
                 .boundary = "it is hand-written"};
    for (int i = 0; i < count; i++) {
        bool is_result = i >= node->operand_count;
        const Tensor *tensor = is_result ? node->results[i - node->operand_count] : node->operands[i];
        /* No step writes an empty input, so the kernel gets a buffer of its own. */
        bool is_written = is_result || shape_is_empty(&tensor->type->shape);
        Buffer *buffer = is_result ? fuser_buffer(fuser, tensor) : argument_buffer(fuser, tensor);
        step.bindings[i] = (Binding){buffer, tensor, buffer->type};
        VEC_PUSH(&ctx->arena, kernel->arguments,
                 (Argument){.dtype = tensor->type->dtype,
                            .is_written = is_written,
                            .elements = shape_elements(ctx, &tensor->type->shape)});
    }
    step_describe(ctx, &step, (SourceList){&node, 1, 1});
    VEC_PUSH(&ctx->arena, fuser->schedule->steps, step);
    for (int i = 0; i < node->operand_count; i++)
        if (!kernel->arguments.items[i].is_written &&
            step.bindings[i].buffer != fuser_buffer(fuser, node->operands[i]))
            fuser_add_copy(fuser, node->operands[i], step.bindings[i].buffer,
                           "a hand-written kernel reads it");
}

void fuser_add_call(Fuser *fuser, const Node *node)
{
    if (node->prim == PRIM_MEASURE)
        add_measure(fuser, node);
    else if (node->prim == PRIM_CUDA_KERNEL)
        add_handwritten(fuser, node);
    else
        (node_is(node, FAMILY_CONTROL) ? add_choice_or_loop : add_collective)(fuser, node);
}
