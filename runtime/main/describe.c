/* --describe: a program's interface, in the words of its source. */
#include "runtime/main/job.h"

#include "runtime/call/sizes.h"
#include "runtime/model/variants.h"

#include <inttypes.h>
#include <stdio.h>

static void print_buffer(const TgImage *image, const TgBuffer *buffer)
{
    printf("%s: %s", tg_string(image, buffer->name), tg_string(image, buffer->type));
    if (buffer->is_sharded)
        printf(" shard(%d)", buffer->shard_axis);
}

static void print_signature(const TgImage *image, TgSpan buffers)
{
    putchar('(');
    for (uint32_t i = 0; i < buffers.count; i++) {
        fputs(i ? ", " : "", stdout);
        print_buffer(image, tg_buffer(image, tg_index_at(image, buffers, i)));
    }
    putchar(')');
}

static void print_globals(const TgImage *image, TgBufferKind kind, const char *keyword)
{
    int count = 0;
    double bytes = 0;
    for (uint32_t i = 0; i < image->buffers.count; i++) {
        const TgBuffer *buffer = tg_buffer(image, i);
        if (buffer->kind != (int)kind || !tg_is_loadable(buffer))
            continue;
        printf("%s ", keyword);
        print_buffer(image, buffer);
        puts(buffer->is_carried ? "  # starts from an imported value" : "");
        count++;
        bytes += (double)tg_declared_size(image, buffer->bytes, NULL);
    }
    if (count > 1)
        printf("# %d %s tensors, %.1f MB\n", count, keyword, bytes / 1e6);
}

static void print_conditions(const TgImage *image, const TgEntry *entry)
{
    for (uint32_t i = 0; i < entry->conditions.count; i++) {
        const TgCondition *condition = tg_condition(image, entry, i);
        const char *message = tg_string(image, condition->message);
        printf(*message ? "    assert %s, \"%s\"\n" : "    assert %s%s\n", tg_string(image, condition->text),
               message);
    }
}

/* Whether the inputs of some entry give the dim. */
static bool is_given(const TgImage *image, int dim)
{
    for (int i = 0; tg_entry(image, i); i++)
        for (uint32_t j = 0; j < tg_entry(image, i)->dims.count; j++)
            if (tg_index_at(image, tg_entry(image, i)->dims, j) == dim)
                return true;
    return false;
}

void tg_describe(const TgProgram *program)
{
    static const char *const TARGETS[] = {[TG_TARGET_CPU] = "cpu",
                                          [TG_TARGET_CUDA] = "cuda",
                                          [TG_TARGET_CUDA_SIM] = "cuda-sim",
                                          [TG_TARGET_OPENCL] = "opencl",
                                          [TG_TARGET_HIP] = "hip"};
    const TgImage *image = program->image;
    uint32_t kernels = 0;
    for (const TgProgram *variant = program; variant; variant = variant->next)
        kernels += variant->image->kernels.count;
    printf("# target %s (%s), %u kernel%s\n", TARGETS[image->target], tg_architectures(program).message,
           kernels, kernels == 1 ? "" : "s");
    if (tg_world_size(image) > 1)
        printf("# %d ranks; a sharded tensor is shown as one rank has it\n", tg_world_size(image));
    for (uint32_t i = 0; i < image->dims.count; i++) {
        const TgDim *dim = tg_dim(image, i);
        if (dim->min == dim->max || is_given(image, (int)i))
            printf("dim %s in %" PRId64 "..%" PRId64 "\n", tg_string(image, dim->name), dim->min, dim->max);
    }
    print_globals(image, TG_BUFFER_WEIGHT, "weight");
    print_globals(image, TG_BUFFER_STATE, "state");
    for (int i = 0; tg_entry(image, i); i++) {
        printf("export def %s", tg_string(image, tg_entry(image, i)->name));
        print_signature(image, tg_entry(image, i)->inputs);
        printf(" -> ");
        print_signature(image, tg_entry(image, i)->outputs);
        putchar('\n');
        print_conditions(image, tg_entry(image, i));
    }
}
