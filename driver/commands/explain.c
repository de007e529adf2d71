/* Reads the figures off the compiled program, with the runtime's own arithmetic, so they are those of a call.
 */
#include "driver/commands/explain.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "driver/toolchain/cubin.h"
#include "ir/target/cost.h"
#include "runtime/call/dims.h"
#include "runtime/call/layout.h"

enum { MOST_LINES_SHOWN = 12 };

/* A dim whose bound passes INT32_MAX has none to speak of, and is shown at this size. */
enum { TYPICAL_SIZE = 1024 };

typedef struct {
    Context *ctx;
    const Target *target;
    const TgImage *image;
    const char **schedules; /* of its kernels */
    int64_t *dims;
    const int64_t *sizes; /* of the entry being described */
    Text text;
} Explainer;

/* Launches or collectives of one description, as the layers of a model make them. */
typedef struct {
    const char *name, *description;
    bool is_collective;
    int count;
    Strings lines; /* of the source, in any of them */
    Map has_line;
} Repeated;

static void set_dim(Explainer *self, const char *setting)
{
    int length = (int)strcspn(setting, "=");
    for (uint32_t i = 0; i < self->image->dims.count; i++) {
        const char *name = tg_string(self->image, tg_dim(self->image, i)->name);
        if (strncmp(name, setting, (size_t)length) != 0 || name[length])
            continue;
        char *end;
        errno = 0;
        self->dims[i] = strtoll(setting + length + 1, &end, 10);
        if (errno || *end || end == setting + length + 1)
            fail(self->ctx, "--dim %s: the value must be a whole number", setting);
        TgError error;
        if (tg_check_dim(self->image, (int)i, self->dims[i], &error) != TG_OK)
            fail(self->ctx, "%s", error.message);
        return;
    }
    fail(self->ctx, "--dim %s: the program has no dim named '%.*s'", setting, length, setting);
}

static const char *quantity(const Explainer *self, double value, const char *unit)
{
    static const char *const PREFIXES[] = {"", "k", "M", "G", "T", "P", "E"};
    int prefix = 0;
    for (; value >= 999.5 && prefix + 1 < COUNT_OF(PREFIXES); prefix++)
        value /= 1000;
    return arena_printf(&self->ctx->arena, "%.3g %s%s", value, PREFIXES[prefix], unit);
}

static void describe_launch(const Explainer *self, Text *text, const TgStep *launch)
{
    const TgKernel *kernel = tg_kernel(self->image, launch->kernel);
    if (self->schedules[launch->kernel])
        text_printf(text, "  schedule   %s\n", self->schedules[launch->kernel]);
    int threads = kernel->threads, shared = kernel->shared_bytes;
    if (launch->shape.count) {
        const TgSizeRef *shape = tg_span(self->image, launch->shape), *block = shape + TG_SHAPE_BLOCK;
        threads = (int)(self->sizes[block[0]] * self->sizes[block[1]] * self->sizes[block[2]]);
        shared = (int)self->sizes[shape[TG_SHAPE_SHARED]];
    }
    text_printf(text, "  grid       %" PRId64 " blocks", self->sizes[launch->blocks]);
    if (self->target->is_gpu)
        text_printf(text, " of %d threads", threads);
    if (kernel->cluster > 1)
        text_printf(text, ", in clusters of %d", kernel->cluster);
    text_puts(text, "\n");
    KernelResources used;
    if (!kernel->cubin.count || threads <= 0 ||
        !cubin_resources(tg_span(self->image, kernel->cubin), tg_string(self->image, kernel->name), &used))
        return;
    shared += used.shared_bytes;
    Occupancy occupancy = cost_occupancy(self->target, threads, used.registers, shared);
    text_printf(text, "  resources  %d registers, %d bytes of spills and stack, %s of shared memory\n",
                used.registers, used.local_bytes, quantity(self, shared, "B"));
    text_printf(text, "  occupancy  %d%%: %d per SM, limited by %s\n", occupancy.percent, occupancy.blocks,
                occupancy.limit);
}

static void describe_work(const Explainer *self, Text *text, const TgStep *launch, const Kernel *kernel)
{
    Work work = kernel_work(self->ctx, kernel);
    work.bytes = (double)self->sizes[launch->bytes];
    work.flops = (double)self->sizes[launch->flops];
    Bound bound = cost_bound(self->target, work);
    text_printf(text, "  work       %s, ", quantity(self, work.bytes, "B"));
    if (kernel->handwritten) {
        text_printf(text, "and arithmetic that is not counted; at least %.1f us\n", bound.time);
        return;
    }
    text_printf(text, "%s; bound by %s, at least %.1f us\n", quantity(self, work.flops, "FLOPs"),
                bound.is_arithmetic ? "arithmetic" : "memory", bound.time);
}

static const char *describe_step(const Explainer *self, const TgStep *launch, const Step *step)
{
    Text text = {.arena = &self->ctx->arena};
    text_printf(&text, "  fuses      %s\n  stops as   %s\n", step->operators, step->boundary);
    describe_launch(self, &text, launch);
    describe_work(self, &text, launch, step->kernel);
    return text_string(&text);
}

static const char *describe_collective(const Explainer *self, const TgStep *collective, const Step *step)
{
    return arena_printf(&self->ctx->arena, "  size       %s\n  because    %s\n",
                        quantity(self, (double)self->sizes[collective->bytes], "B"), collective_reason(step));
}

static void add_lines(Context *ctx, Repeated *repeated, const Step *step)
{
    VEC_EACH (loc, step->sources) {
        if (!loc->source)
            continue;
        const char *code = loc_line(ctx, *loc);
        const char *line =
            arena_printf(&ctx->arena, "%s:%d: %s", loc->source->path, loc->line, code + strspn(code, " \t"));
        if (!map_get_string(&repeated->has_line, line))
            VEC_PUSH(&ctx->arena, repeated->lines, line);
        map_put_string(&ctx->arena, &repeated->has_line, line, line);
    }
}

static void print_repeated(Text *text, const Repeated *repeated)
{
    static const char *const WORDS[][3] = {{"kernel", "launch", "launches"}, {"collective", "call", "calls"}};
    const char *const *words = WORDS[repeated->is_collective];
    text_printf(text, "\n%s %s, %d %s\n", words[0], repeated->name, repeated->count,
                words[repeated->count == 1 ? 1 : 2]);
    for (int i = 0; i < repeated->lines.count && i < MOST_LINES_SHOWN; i++)
        text_printf(text, "  %s\n", repeated->lines.items[i]);
    if (repeated->lines.count > MOST_LINES_SHOWN)
        text_printf(text, "  and %d more lines\n", repeated->lines.count - MOST_LINES_SHOWN);
    text_puts(text, repeated->description);
}

static void describe_steps(Explainer *self, const TgEntry *entry, const Schedule *schedule)
{
    Arena *arena = &self->ctx->arena;
    VEC(Repeated *) distinct = {0};
    Map found = {0};
    for (uint32_t i = 0; i < entry->steps.count; i++) {
        const TgStep *launch = tg_step(self->image, entry, i);
        bool is_collective = tg_step_communicates(launch);
        if ((launch->kind != TG_STEP_LAUNCH && !is_collective) || self->sizes[launch->blocks] == 0)
            continue;
        const Step *step = &schedule->steps.items[launch->origin];
        const char *name = is_collective
                               ? step->kernel->name
                               : tg_string(self->image, tg_kernel(self->image, launch->kernel)->name);
        const char *description = (is_collective ? describe_collective : describe_step)(self, launch, step);
        const char *key = arena_printf(arena, "%s %s", name, description);
        Repeated *repeated = map_get_string(&found, key);
        if (!repeated) {
            Repeated first = {.name = name, .description = description, .is_collective = is_collective};
            repeated = arena_copy(arena, &first, sizeof first);
            map_put_string(arena, &found, key, repeated);
            VEC_PUSH(arena, distinct, repeated);
        }
        repeated->count++;
        add_lines(self->ctx, repeated, step);
    }
    VEC_EACH (each, distinct)
        print_repeated(&self->text, *each);
}

static void describe_traffic(Explainer *self, const TgEntry *entry)
{
    const char *heading = "\ncollectives in all\n";
    for (int kind = TG_STEP_ALL_REDUCE; kind <= TG_STEP_ALL_TO_ALL; kind++) {
        int count = 0;
        double bytes = 0;
        for (uint32_t i = 0; i < entry->steps.count; i++) {
            const TgStep *step = tg_step(self->image, entry, i);
            if (step->kind == kind && self->sizes[step->blocks]) {
                count++;
                bytes += (double)self->sizes[step->bytes];
            }
        }
        if (!count)
            continue;
        text_printf(&self->text, "%s  %-14s %s in %d\n", heading,
                    prim_info(PRIM_ALL_REDUCE + kind - TG_STEP_ALL_REDUCE)->name, quantity(self, bytes, "B"),
                    count);
        heading = "";
    }
}

static double bytes_of(const Explainer *self, TgSpan buffers)
{
    double bytes = 0;
    for (uint32_t i = 0; i < buffers.count; i++)
        bytes += (double)self->sizes[tg_buffer(self->image, tg_index_at(self->image, buffers, i))->bytes];
    return bytes;
}

static void describe_memory(Explainer *self, const TgEntry *entry, int64_t workspace)
{
    double weights = 0, state = 0;
    for (uint32_t i = 0; i < self->image->buffers.count; i++) {
        const TgBuffer *buffer = tg_buffer(self->image, i);
        bool stays = !buffer->load_only || entry == &self->image->load;
        if ((buffer->kind == TG_BUFFER_WEIGHT && stays) || buffer->kind == TG_BUFFER_DERIVED)
            weights += (double)self->sizes[buffer->bytes];
        else if (buffer->kind == TG_BUFFER_STATE)
            state += (double)self->sizes[buffer->bytes];
    }
    const struct {
        const char *name;
        double bytes;
    } parts[] = {{"weights", weights},
                 {"state", state},
                 {"inputs", bytes_of(self, entry->inputs)},
                 {"outputs", bytes_of(self, entry->outputs)},
                 {"workspace", (double)workspace}};
    double total = 0;
    for (int i = 0; i < COUNT_OF(parts); i++)
        total += parts[i].bytes;
    text_printf(&self->text, "\npeak memory %s\n", quantity(self, total, "B"));
    for (int i = 0; i < COUNT_OF(parts); i++)
        text_printf(&self->text, "  %-10s %s\n", parts[i].name, quantity(self, parts[i].bytes, "B"));
}

static void describe_entry(Explainer *self, const TgEntry *entry, const Schedule *schedule)
{
    const TgImage *image = self->image;
    Arena *arena = &self->ctx->arena;
    int64_t *dims = arena_copy(arena, self->dims, image->dims.count * sizeof *dims);
    for (uint32_t i = 0; i < entry->dims.count; i++) {
        int dim = tg_index_at(image, entry->dims, i);
        if (dims[dim] == TG_UNKNOWN)
            dims[dim] = tg_choose_dim(image, entry, dims, dim,
                                      tg_dim(image, dim)->max > INT32_MAX ? TYPICAL_SIZE : INT64_MAX);
    }
    TgTensor *inputs = NEW_ARRAY(arena, TgTensor, entry->inputs.count);
    for (uint32_t i = 0; i < entry->inputs.count; i++)
        inputs[i] = tg_declared_tensor(image, tg_buffer(image, tg_index_at(image, entry->inputs, i)), dims);
    TgDevice device = {.program = &(TgProgram){.image = image}, .sm_count = self->target->sm_count};
    TgLayoutCache cache = {0};
    const TgLayout *layout;
    TgError error;
    if (tg_layout_find(&cache, &device, entry, inputs, &layout, &error) != TG_OK) {
        tg_layout_cache_free(&cache);
        fail(self->ctx, "%s; choose other sizes with --dim", error.message);
    }
    self->sizes = layout->sizes;
    if (entry == &image->load)
        text_puts(&self->text, "\n== once, when the weights load");
    else
        text_printf(&self->text, "\n== entry %s", tg_string(image, entry->name));
    for (uint32_t i = 0; i < entry->dims.count; i++) {
        int dim = tg_index_at(image, entry->dims, i);
        text_printf(&self->text, "%s%s=%" PRId64, i ? ", " : ", with ",
                    tg_string(image, tg_dim(image, dim)->name), dims[dim]);
    }
    text_puts(&self->text, "\n");
    describe_steps(self, entry, schedule);
    describe_traffic(self, entry);
    describe_memory(self, entry, layout->workspace_bytes);
    tg_layout_cache_free(&cache);
}

const char *explain_text(Session *session)
{
    Context *ctx = &session->ctx;
    Explainer self = {.ctx = ctx, .target = &session->unit.target, .text = {.arena = &ctx->arena}};
    session_run_to(session, STAGE_PLAN);
    BackendOptions options = session_assembly_options(session);
    Outline outline = backend_outline(session->unit.plan, &options);
    session_lap(session, "backend");
    self.image = outline.image.data;
    self.schedules = outline.schedules;
    self.dims = NEW_ARRAY(&ctx->arena, int64_t, self.image->dims.count);
    for (uint32_t i = 0; i < self.image->dims.count; i++)
        self.dims[i] = TG_UNKNOWN;
    VEC_EACH (setting, session->options.dims)
        set_dim(&self, *setting);

    text_printf(&self.text, "Built for %s. Bounds and times are estimates for %s.\n", self.target->arch,
                self.target->device);
    const Plan *plan = session->unit.plan;
    if (self.image->load.steps.count)
        describe_entry(&self, &self.image->load, &plan->load);
    for (int i = 0; i < plan->entries.count; i++)
        describe_entry(&self, tg_entry(self.image, i), &plan->entries.items[i]);
    return text_string(&self.text);
}
