/* Runs the very kernels that `tgc build` makes, inside this process, and has the interpreter repeat each from
 * the buffers that it read. Errors therefore never add up, and the first kernel that differs is at fault. */
#include "driver/commands/verify.h"

#include <inttypes.h>
#include <stdlib.h>

#include "driver/commands/compare.h"
#include "driver/toolchain/link.h"
#include "ir/base/text.h"
#include "runtime/call/context.h"
#include "runtime/image.h"

typedef struct {
    const Plan *plan;
    const TgImage *image;
    void **constants; /* for each buffer: a weight's copy on the host, once there is one */
    int launches_checked;

    /* The step in progress, which may take several launches. */
    Arena step_arena;
    bool in_step;
    Placements read;
} Verifier;

typedef struct {
    Verifier *verifier;
    TgContext *context;
    TgError *error;
    const Schedule *schedule;
    const TgStep *launch;
    const Step *step;
} Moment;

static Moment moment_of(Verifier *self, TgContext *context, const TgEntry *entry, int launch, TgError *error)
{
    int number = call_entry_number(self->image, entry);
    const Schedule *schedule = number == TG_NONE ? &self->plan->load : &self->plan->entries.items[number];
    const TgStep *current = tg_step(self->image, entry, launch);
    return (Moment){self, context, error, schedule, current, &schedule->steps.items[current->origin]};
}

/* The buffer's contents as they are now, on the host. */
static TgStatus snapshot(const Moment *now, Arena *arena, int buffer, bool is_constant, void **data)
{
    Verifier *self = now->verifier;
    if (is_constant && now->context->device->gpu == TG_NONE) {
        *data = tg_context_address(now->context, buffer);
        return TG_OK;
    }
    if (is_constant && (*data = self->constants[buffer]))
        return TG_OK;
    size_t bytes = (size_t)tg_context_size(now->context, tg_buffer(self->image, buffer)->bytes);
    *data = arena_alloc(is_constant ? &self->plan->module->ctx->arena : arena, bytes);
    if (is_constant)
        self->constants[buffer] = *data;
    return tg_context_download(now->context, buffer, *data, now->error);
}

static bool is_constant(const Moment *now, const Buffer *buffer)
{
    bool is_loaded = now->schedule != &now->verifier->plan->load;
    return buffer->kind == BUFFER_WEIGHT || (buffer->kind == BUFFER_DERIVED && is_loaded);
}

/* The tensor that a step reads through an argument, or NULL. A scatter updates its operand where it lies. */
static const Tensor *tensor_read(const Step *step, int argument)
{
    const Tensor *tensor = step->bindings[argument].tensor;
    if (!step->kernel->arguments.items[argument].is_written)
        return tensor;
    return node_is(tensor->node, FAMILY_SCATTER) ? tensor->node->operands[0] : NULL;
}

static TgStatus begin_step(const Moment *now)
{
    Verifier *self = now->verifier;
    arena_free(&self->step_arena);
    self->read = (Placements){0};
    for (int i = 0; i < now->step->kernel->arguments.count; i++) {
        const Binding *binding = &now->step->bindings[i];
        Placement placement = {.tensor = tensor_read(now->step, i), .strides = &binding->layout->strides};
        if (!placement.tensor)
            continue;
        TgStatus status = snapshot(now, &self->step_arena, binding->buffer->number,
                                   is_constant(now, binding->buffer), &placement.data);
        if (status != TG_OK)
            return status;
        VEC_PUSH(&self->step_arena, self->read, placement);
    }
    return TG_OK;
}

static TgStatus before_launch(void *user, TgContext *context, const TgEntry *entry, int launch,
                              TgError *error)
{
    Verifier *self = user;
    Moment now = moment_of(self, context, entry, launch, error);
    if (now.launch->kind != TG_STEP_LAUNCH || self->in_step)
        return TG_OK;
    self->in_step = true;
    return begin_step(&now);
}

static bool is_last_of_step(const Moment *now, const TgEntry *entry)
{
    const TgStep *end = tg_step(now->verifier->image, entry, entry->steps.count);
    for (const TgStep *later = now->launch + 1; later < end && later->origin == now->launch->origin; later++)
        if (tg_context_size(now->context, later->blocks) > 0)
            return false;
    return true;
}

/* The fp8 tensor cores cut their sums short, which errs about as much as rounding to a 16-bit float does. */
static DType precision_of(Scalar s)
{
    if (s->kind == SCALAR_MATMUL && dtype_is_storage(s->operands[0]->dtype))
        return s->flag ? DTYPE_F16 : DTYPE_BF16;
    return s->dtype;
}

static DType coarsest_float(const Kernel *kernel)
{
    static const DType BY_PRECISION[] = {DTYPE_F8E8M0, DTYPE_F8E5M2, DTYPE_F8E4M3,
                                         DTYPE_BF16,   DTYPE_F16,    DTYPE_F32};
    for (int i = 0; i < COUNT_OF(BY_PRECISION); i++) {
        VEC_EACH (scalar, kernel->scalars)
            if (precision_of(*scalar) == BY_PRECISION[i] && (*scalar)->kind != SCALAR_LOAD)
                return BY_PRECISION[i];
        VEC_EACH (argument, kernel->arguments)
            if (kernel->handwritten && argument->dtype == BY_PRECISION[i])
                return BY_PRECISION[i];
    }
    return DTYPE_F64;
}

static TgStatus report(const Moment *now, const Tensor *tensor, const Comparison *comparison)
{
    const TgImage *image = now->verifier->image;
    Context *ctx = now->verifier->plan->module->ctx;
    const TgKernel *kernel = tg_kernel(image, now->launch->kernel);
    Text text = {.arena = &now->verifier->step_arena};
    text_printf(&text, "kernel %s, step %d of '%s', differs from the interpreter\n",
                tg_string(image, kernel->name), now->launch->origin, now->schedule->graph->name);
    text_printf(&text, "  %" PRId64 " of %" PRId64 " elements of its result %s are wrong\n",
                comparison->wrong, comparison->total, type_text(ctx, tensor->type));
    text_printf(&text, "  the largest error is %s\n  it computes these lines:", comparison->worst);
    VEC_EACH (loc, now->step->sources)
        if (loc->source)
            text_printf(&text, "\n  %s:%d: %s", loc->source->path, loc->line, loc_line(ctx, *loc));
    snprintf(now->error->message, sizeof now->error->message, "%s", text_string(&text));
    return TG_ERROR_FAULT;
}

static TgStatus check_result(const Moment *now, const Replay *replay, int argument)
{
    const Binding *binding = &now->step->bindings[argument];
    Arena *arena = &now->verifier->step_arena;
    Placement result = {.tensor = binding->tensor, .strides = &binding->layout->strides};
    TgStatus status = snapshot(now, arena, binding->buffer->number, false, &result.data);
    if (status != TG_OK)
        return status;
    /* The argument ends where its tensor does, which may be only a part of the buffer. */
    Context *ctx = replay->graph->ctx;
    Expr start =
        expr_sub(ctx, now->step->kernel->arguments.items[argument].elements, type_span(ctx, binding->layout));
    result.data =
        (char *)result.data + interpret_size(start, replay->dims) * dtype_bytes(binding->layout->dtype);
    Comparison comparison;
    InterpretFault fault;
    if (!compare_result(arena, replay, result, &comparison, &fault))
        return call_fault(ctx, &fault, now->error);
    return comparison.wrong ? report(now, binding->tensor, &comparison) : TG_OK;
}

static TgStatus after_launch(void *user, TgContext *context, const TgEntry *entry, int launch, TgError *error)
{
    Verifier *self = user;
    Moment now = moment_of(self, context, entry, launch, error);
    if (now.launch->kind != TG_STEP_LAUNCH)
        return TG_OK;
    self->launches_checked++;
    if (!is_last_of_step(&now, entry))
        return TG_OK;
    self->in_step = false;
    const Kernel *kernel = now.step->kernel;
    Replay replay = {.graph = now.step->graph,
                     .dims = call_dims(&self->step_arena, self->image, entry, context),
                     .read = self->read,
                     .coarsest = coarsest_float(kernel)};
    TgStatus status = TG_OK;
    for (int i = 0; i < kernel->arguments.count && status == TG_OK; i++)
        if (kernel->arguments.items[i].is_written)
            status = check_result(&now, &replay, i);
    return status;
}

int verify_main(Session *session, int argc, char **argv)
{
    Context *ctx = &session->ctx;
    const TgProgram *program = link_into_process(session);
    Verifier verifier = {.plan = session->unit.plan, .image = program->image};
    verifier.constants = NEW_ARRAY(&ctx->arena, void *, program->image->buffers.count);
    TgHooks hooks = {.user = &verifier, .before_step = before_launch, .after_step = after_launch};
    int status = tg_main(program, &hooks, argc, argv);
    arena_free(&verifier.step_arena);
    session_lap(session, "verification");
    if (status == EXIT_SUCCESS)
        fprintf(stderr, "tgc: every kernel agrees with the interpreter (%d %s)\n", verifier.launches_checked,
                verifier.launches_checked == 1 ? "launch" : "launches");
    return status;
}
