#include "backend/image/image.h"

#include <stdlib.h>
#include <string.h>

#include "backend/image/complex.h"
#include "backend/image/writer.h"
#include "ir/graph/measure.h"

typedef struct {
    Writer w;
    const Lowering *lowerings;
    int *first_kernel; /* in the image, for each kernel of the plan */
    int counter_count;
    int counters[STREAM_COUNT]; /* the number of each stream's buffer, or TG_NONE until one needs it */
} Imager;

/* A site is a step of the plan, with the places in the image of what the step uses. */
typedef struct {
    const Step *step;
    int origin, first_scratch, first_check;
    const Node *control; /* the outermost choice or loop that governs it, or NULL */
    const int *starts;   /* the first step of the image for each of the plan's, and then their count */
} Site;

typedef VEC(TgStep) StepList;

static int add_flat_buffer(Writer *w, TgBufferKind kind, const char *name, DType dtype, Expr elements)
{
    return write_buffer(w, kind, name, type_contiguous(w->ctx, dtype, &(Shape){1, {elements}}));
}

static int write_tensor_map(Writer *w, const Step *step, const TensorMap *map)
{
    DType dtype = step->kernel->arguments.items[map->argument].dtype;
    if (dtype == DTYPE_F32 && map->keeps_bits)
        dtype = DTYPE_I32;
    int bytes = dtype_bytes(dtype);
    TgTensorMap written = {.buffer = step->bindings[map->argument].buffer->number,
                           .dtype = (int32_t)dtype,
                           .rank = map->rank,
                           .swizzle_bytes = map->swizzle_bytes,
                           .offset_bytes = write_size(w, expr_scale(w->ctx, map->start, bytes))};
    for (int axis = 0; axis < map->rank; axis++) {
        written.sizes[axis] = write_size(w, map->sizes[axis]);
        written.stride_bytes[axis] = write_size(w, expr_scale(w->ctx, map->strides[axis], bytes));
        written.box[axis] = map->box[axis];
    }
    VEC_PUSH(&w->ctx->arena, w->tensor_maps, written);
    return w->tensor_maps.count - 1;
}

static int counters_of(Imager *imager, int stream)
{
    Writer *w = &imager->w;
    if (imager->counters[stream] == TG_NONE)
        imager->counters[stream] = add_flat_buffer(w, TG_BUFFER_COUNTERS, "counters", DTYPE_I32,
                                                   expr_int(w->ctx, imager->counter_count));
    return imager->counters[stream];
}

static TgArgument write_argument(Imager *imager, const Site *site, const LaunchInput *input)
{
    Writer *w = &imager->w;
    const Step *step = site->step;
    switch (input->kind) {
    case INPUT_ARGUMENT:
        return (TgArgument){TG_ARGUMENT_BUFFER, step->bindings[input->number].buffer->number,
                            step->kernel->arguments.items[input->number].is_written,
                            step->kernel->arguments.items[input->number].is_constant};
    case INPUT_PREFETCHED:
        return (TgArgument){TG_ARGUMENT_BUFFER, step->prefetched.items[input->number]->number,
                            .is_constant = true};
    case INPUT_SCRATCH:
        return (TgArgument){TG_ARGUMENT_BUFFER, site->first_scratch + input->number, .is_written = true};
    case INPUT_COUNTERS:
        return (TgArgument){TG_ARGUMENT_BUFFER, counters_of(imager, step->order.stream), .is_written = true};
    case INPUT_SIZE:
        return (TgArgument){TG_ARGUMENT_SIZE, write_size(w, input->size), .is_written = false};
    case INPUT_TENSOR_MAP:
        return (TgArgument){TG_ARGUMENT_TENSOR_MAP, write_tensor_map(w, step, input->map),
                            step->kernel->arguments.items[input->map->argument].is_written,
                            step->kernel->arguments.items[input->map->argument].is_constant};
    case INPUT_FIRST_CHECK:
        return (TgArgument){TG_ARGUMENT_SIZE, write_size(w, expr_int(w->ctx, site->first_check)),
                            .is_written = false};
    default:
        return (TgArgument){TG_ARGUMENT_FAULTS, 0, .is_written = true};
    }
}

static void write_checks(Writer *w, const Step *step, const Node *control)
{
    static const TgCheckKind KINDS[] = {[SCALAR_CHECK_INDEX] = TG_CHECK_INDEX,
                                        [SCALAR_CHECK_DIVISOR] = TG_CHECK_DIVISOR,
                                        [SCALAR_CHECK_TRUE] = TG_CHECK_ASSERTION};
    Context *ctx = w->ctx;
    for (int i = 0; i < step->kernel->checks.count; i++) {
        Scalar check = step->kernel->checks.items[i];
        const Node *node = step->checks[i];
        TgCheck written = {.kind = KINDS[check->kind], .place = {(control ? control : node)->id, node->id}};
        written.limit = write_size(w, check->index ? check->index : expr_int(ctx, 0));
        written.location = write_location(w, node->loc);
        written.line = write_string(w, loc_line(ctx, node->loc));
        written.message = write_string(w, node->prim == PRIM_CHECK ? node->args[1].string : "");
        VEC_PUSH(&ctx->arena, w->checks, written);
    }
}

/* The first of a step's launches waits for other streams, and the last is the one that they wait for. */
static TgStreamOrder launch_order(Site site, bool is_first, bool is_last)
{
    _Static_assert((int)STREAM_COUNT == (int)TG_STREAMS, "the plan's streams are the runtime's");
    StreamOrder order = site.step->order;
    TgStreamOrder written = {.stream = order.stream,
                             .forks = is_first ? order.forks : 0,
                             .is_awaited = is_last && order.is_awaited,
                             .joins = is_last ? order.joins : 0};
    const int *start = &site.starts[site.origin];
    for (int stream = 0; stream < STREAM_COUNT && is_first; stream++)
        if (order.awaits[stream])
            written.awaits[stream] = *start - (start[1 - order.awaits[stream]] - 1);
    return written;
}

static TgSpan write_shape(Writer *w, const Expr *shape)
{
    TgSizeRef parts[TG_SHAPE_COUNT];
    for (int i = 0; i < TG_SHAPE_COUNT; i++)
        parts[i] = write_size(w, shape[i]);
    return write_array(w, parts, TG_SHAPE_COUNT, sizeof *parts);
}

static void write_step(Imager *imager, Site site, StepList *steps, Numbers *temporaries)
{
    Writer *w = &imager->w;
    Context *ctx = w->ctx;
    const Kernel *kernel = site.step->kernel;
    const Lowering *lowering = &imager->lowerings[kernel->number];
    site.first_check = w->checks.count;
    write_checks(w, site.step, site.control);
    site.first_scratch = w->buffers.count;
    VEC_EACH (bytes, lowering->scratch) {
        int number = add_flat_buffer(w, TG_BUFFER_TEMPORARY, "scratch", DTYPE_U8, *bytes);
        w->buffers.items[number].first_step = steps->count;
        w->buffers.items[number].last_step = site.starts[site.origin + site.step->order.beside + 1] - 1;
        VEC_PUSH(&ctx->arena, *temporaries, number);
    }
    for (int i = 0; i < lowering->launches.count; i++) {
        const Launch *launch = lowering->launches.items[i];
        VEC(TgArgument) arguments = {0};
        VEC_EACH (input, launch->inputs)
            VEC_PUSH(&ctx->arena, arguments, write_argument(imager, &site, input));
        TgStep step = {.kernel = imager->first_kernel[kernel->number] + i, .origin = site.origin};
        step.order = launch_order(site, i == 0, i == lowering->launches.count - 1);
        step.blocks = write_size(w, launch->blocks);
        step.arguments = WRITE_VEC(w, arguments);
        if (launch->shape)
            step.shape = write_shape(w, launch->shape);
        step.sources = write_string(w, step_sources_text(ctx, site.step));
        step.bytes = write_size(w, kernel_bytes(ctx, kernel));
        step.flops = write_size(w, kernel_flops(ctx, kernel));
        VEC_PUSH(&ctx->arena, *steps, step);
    }
}

static void describe_collective(Writer *w, const Step *collective, TgStep *step)
{
    const Node *node = collective->node;
    step->kind = TG_STEP_ALL_REDUCE + ((int)node->prim - PRIM_ALL_REDUCE);
    step->blocks = write_size(w, collective->kernel->arguments.items[0].elements);
    step->bytes = write_size(w, collective_bytes(w->ctx, collective));
    for (int i = 1; i < node->arg_count - 1; i++) {
        if (node->args[i].kind == ARG_STRING)
            step->combiner = prim_collective_op(node->args[i].string);
        else if (node->prim != PRIM_ALL_GATHER)
            step->root = (int32_t)node->args[i].size->constant;
    }
}

/* Writes a step that the runtime does itself. */
static void write_command(Imager *imager, Site site, StepList *steps)
{
    static const TgStepKind KINDS[] = {[STEP_IF] = TG_STEP_IF,
                                       [STEP_UNLESS] = TG_STEP_UNLESS,
                                       [STEP_WHILE] = TG_STEP_WHILE,
                                       [STEP_MEASURE] = TG_STEP_MEASURE,
                                       [STEP_WAIT] = TG_STEP_WAIT};
    Writer *w = &imager->w;
    Context *ctx = w->ctx;
    VEC(TgArgument) arguments = {0};
    for (int i = 0; i < site.step->kernel->arguments.count; i++)
        VEC_PUSH(&ctx->arena, arguments,
                 write_argument(imager, &site, &(LaunchInput){.kind = INPUT_ARGUMENT, .number = i}));
    TgStep step = {.kernel = TG_NONE, .origin = site.origin, .kind = KINDS[site.step->kind]};
    step.blocks = step.bytes = step.flops = write_size(w, expr_int(ctx, 0));
    step.arguments = WRITE_VEC(w, arguments);
    step.sources = write_string(w, step_sources_text(ctx, site.step));
    if (site.step->kind == STEP_COLLECTIVE)
        describe_collective(w, site.step, &step);
    if (site.step->kind == STEP_MEASURE)
        step.dim = (int32_t)measure_dim(site.step->node)->constant;
    if (site.step->kind == STEP_WAIT)
        step.length = steps->count - site.starts[site.step->awaited];
    else
        step.length = site.starts[site.origin + 1 + site.step->length] - site.starts[site.origin + 1];
    VEC_PUSH(&ctx->arena, *steps, step);
}

static TgSpan write_buffer_numbers(Writer *w, BufferList buffers)
{
    Numbers numbers = {0};
    VEC_EACH (buffer, buffers)
        VEC_PUSH(&w->ctx->arena, numbers, (*buffer)->number);
    return WRITE_VEC(w, numbers);
}

static int by_first_step(const void *a, const void *b, void *buffers)
{
    int32_t first = *(const int32_t *)a, second = *(const int32_t *)b;
    int gap = ((TgBuffer *)buffers)[first].first_step - ((TgBuffer *)buffers)[second].first_step;
    return gap ? gap : first - second;
}

static TgEntry write_schedule(Imager *imager, const Schedule *schedule)
{
    Writer *w = &imager->w;
    if (!schedule->graph)
        return (TgEntry){.name = write_string(w, "load")};
    StepList steps = {0};
    Numbers temporaries = {0};
    int *starts = NEW_ARRAY(&w->ctx->arena, int, schedule->steps.count + 1);
    for (int i = 0; i < schedule->steps.count; i++) {
        const Step *step = &schedule->steps.items[i];
        starts[i + 1] =
            starts[i] +
            (step->kind == STEP_LAUNCH ? imager->lowerings[step->kernel->number].launches.count : 1);
    }
    const int *parents = schedule_parents(w->ctx, schedule);
    for (int i = 0; i < schedule->steps.count; i++) {
        Site site = {.step = &schedule->steps.items[i], .origin = i, .starts = starts};
        for (int outer = parents[i]; outer >= 0; outer = parents[outer])
            site.control = schedule->steps.items[outer].node;
        if (site.step->kind == STEP_LAUNCH)
            write_step(imager, site, &steps, &temporaries);
        else
            write_command(imager, site, &steps);
    }
    VEC_EACH (buffer, schedule->temporaries) {
        TgBuffer *written = &w->buffers.items[(*buffer)->number];
        written->first_step = starts[(*buffer)->first_step];
        written->last_step = starts[(*buffer)->last_step + 1] - 1;
        VEC_PUSH(&w->ctx->arena, temporaries, (*buffer)->number);
    }
    if (temporaries.count)
        qsort_r(temporaries.items, temporaries.count, sizeof *temporaries.items, by_first_step,
                w->buffers.items);
    TgEntry entry = write_entry_head(w, schedule->graph);
    entry.inputs = write_buffer_numbers(w, schedule->inputs);
    entry.outputs = write_buffer_numbers(w, schedule->outputs);
    entry.temporaries = WRITE_VEC(w, temporaries);
    entry.steps = WRITE_VEC(w, steps);
    return entry;
}

static void write_plan_buffers(Writer *w, const Plan *plan)
{
    static const TgBufferKind KINDS[] = {
        [BUFFER_INPUT] = TG_BUFFER_INPUT,   [BUFFER_OUTPUT] = TG_BUFFER_OUTPUT,
        [BUFFER_WEIGHT] = TG_BUFFER_WEIGHT, [BUFFER_DERIVED] = TG_BUFFER_DERIVED,
        [BUFFER_STATE] = TG_BUFFER_STATE,   [BUFFER_TEMPORARY] = TG_BUFFER_TEMPORARY};
    VEC_EACH (buffer, plan->buffers) {
        int number = write_buffer(w, KINDS[(*buffer)->kind], (*buffer)->name, (*buffer)->type);
        w->buffers.items[number].load_only = (*buffer)->kind == BUFFER_WEIGHT;
    }
    VEC_EACH (entry, plan->entries)
        VEC_EACH (step, entry->steps)
            for (int i = 0; i < step->kernel->arguments.count; i++)
                w->buffers.items[step->bindings[i].buffer->number].load_only = false;
}

/* PTX for an architecture that ends in "a" runs on that one alone, which the cubin serves. */
static void write_kernel(Writer *w, Target target, const Job *job)
{
    const Launch *launch = job->launch;
    TgKernel kernel = {.name = write_string(w, launch->name),
                       .threads = launch->threads,
                       .shared_bytes = launch->shared_bytes,
                       .cluster = launch->cluster,
                       .uses_pdl = launch->uses_pdl};
    Bytes code = target.kind == TARGET_OPENCL ? job->output : job->binary;
    *(target.kind == TARGET_CUDA ? &kernel.cubin : &kernel.module) =
        write_array(w, code.data, (int)code.size, 1);
    if (target.kind == TARGET_CUDA && target.is_portable)
        kernel.ptx = write_array(w, job->output.data, (int)job->output.size + 1, 1);
    VEC_PUSH(&w->ctx->arena, w->kernels, kernel);
}

Bytes image_write(const Plan *plan, Target target, const Lowering *lowerings, JobList jobs)
{
    Context *ctx = plan->module->ctx;
    Imager imager = {.w = writer_begin(plan->module),
                     .lowerings = lowerings,
                     .first_kernel = NEW_ARRAY(&ctx->arena, int, plan->kernels.count + 1)};
    for (int stream = 0; stream < STREAM_COUNT; stream++)
        imager.counters[stream] = TG_NONE;
    Writer *w = &imager.w;
    if (plan->module->world_size > 1) {
        const char *text = plan_text(plan);
        w->fingerprint = hash_bytes(text, strlen(text));
    }
    write_plan_buffers(w, plan);
    VEC_EACH (job, jobs)
        write_kernel(w, target, job);
    for (int i = 0; i < plan->kernels.count; i++) {
        imager.first_kernel[i + 1] = imager.first_kernel[i] + lowerings[i].launches.count;
        if (lowerings[i].counters > imager.counter_count)
            imager.counter_count = lowerings[i].counters;
    }
    VEC_EACH (entry, plan->entries)
        VEC_PUSH(&ctx->arena, w->entries, write_schedule(&imager, entry));
    declare_complex_buffers(w);
    return writer_end(w, target, write_schedule(&imager, &plan->load));
}
