#include "tests/runtime/fixture.h"

#include "tests/runtime/mock_cuda.h"

enum { SPAN_ALIGNMENT = 8 };

TgSpan fixture_put(Fixture *fixture, const void *items, int count, size_t item_bytes)
{
    size_t bytes = (size_t)count * item_bytes;
    TgSpan span = {sizeof(TgImage) + fixture->used + -sizeof(TgImage) % SPAN_ALIGNMENT, (uint32_t)count};
    CHECK(span.offset + bytes <= FIXTURE_BYTES);
    if (bytes)
        memcpy(fixture->bytes + span.offset, items, bytes);
    fixture->used += bytes + -bytes % SPAN_ALIGNMENT;
    return span;
}

TgString fixture_string(Fixture *fixture, const char *text)
{
    return fixture_put(fixture, text, (int)strlen(text) + 1, 1).offset;
}

TgSizeRef fixture_size(Fixture *fixture, TgSize size)
{
    CHECK(fixture->size_count < FIXTURE_ITEMS);
    fixture->sizes[fixture->size_count] = size;
    return fixture->size_count++;
}

TgSizeRef fixture_constant(Fixture *fixture, int64_t value)
{
    return fixture_size(fixture, (TgSize){.op = TG_SIZE_CONSTANT, .constant = value});
}

TgSizeRef fixture_dim(Fixture *fixture, const char *name, int64_t min, int64_t max)
{
    fixture->dims[fixture->dim_count] =
        (TgDim){.min = min, .max = max, .name = fixture_string(fixture, name)};
    return fixture_size(fixture, (TgSize){.op = TG_SIZE_DIM, .a = fixture->dim_count++});
}

int fixture_buffer(Fixture *fixture, TgBufferKind kind, const char *name, TgDType dtype, TgSizeRef length)
{
    TgBuffer *buffer = &fixture->buffers[fixture->buffer_count];
    *buffer = (TgBuffer){.kind = kind, .dtype = dtype, .last_step = FIXTURE_ITEMS};
    buffer->name = fixture_string(fixture, name);
    buffer->type = fixture_string(fixture, tg_element(dtype)->name);
    buffer->shape = fixture_put(fixture, &length, 1, sizeof length);
    TgSizeRef width = fixture_constant(fixture, tg_element(dtype)->bytes);
    buffer->bytes = fixture_size(fixture, (TgSize){.op = TG_SIZE_MUL, .a = length, .b = width});
    return fixture->buffer_count++;
}

TgStep *fixture_step(Fixture *fixture, const char *name, TgKernel kernel, TgHostKernel function,
                     TgSizeRef blocks, const TgArgument *arguments, int count)
{
    kernel.name = fixture_string(fixture, name);
    kernel.cubin = fixture_put(fixture, &(MockCubin){function, count}, sizeof(MockCubin), 1);
    kernel.cluster = kernel.cluster ? kernel.cluster : 1;
    fixture->kernels[fixture->kernel_count] = kernel;
    fixture->functions[fixture->kernel_count] = function;
    TgStep *step = &fixture->steps[fixture->step_count];
    *step = (TgStep){.kernel = fixture->kernel_count++,
                     .blocks = blocks,
                     .bytes = blocks,
                     .flops = blocks,
                     .origin = fixture->step_count++};
    step->arguments = fixture_put(fixture, arguments, count, sizeof *arguments);
    step->sources = fixture_string(fixture, "planted.tg:7");
    return step;
}

static TgSpan list_buffers(Fixture *fixture, TgBufferKind kind)
{
    int32_t indices[FIXTURE_ITEMS];
    int count = 0;
    for (int i = 0; i < fixture->buffer_count; i++)
        if (fixture->buffers[i].kind == (int)kind)
            indices[count++] = i;
    return fixture_put(fixture, indices, count, sizeof *indices);
}

const TgProgram *fixture_finish(Fixture *fixture, TgTarget target, const char *arch)
{
    static const TgDeviceOps *const DEVICES[] = {[TG_TARGET_CPU] = &tg_cpu_device,
                                                 [TG_TARGET_CUDA] = &tg_cuda_device,
                                                 [TG_TARGET_CUDA_SIM] = &tg_sim_device};
    int32_t dims[FIXTURE_ITEMS];
    for (int i = 0; i < FIXTURE_ITEMS; i++)
        dims[i] = i;
    TgEntry entry = {.name = fixture_string(fixture, "main")};
    entry.dims = fixture_put(fixture, dims, fixture->dim_count, sizeof *dims);
    entry.inputs = list_buffers(fixture, TG_BUFFER_INPUT);
    entry.outputs = list_buffers(fixture, TG_BUFFER_OUTPUT);
    entry.temporaries = list_buffers(fixture, TG_BUFFER_TEMPORARY);
    entry.steps = fixture_put(fixture, fixture->steps, fixture->step_count, sizeof(TgStep));
    TgImage *image = &fixture->image;
    image->target = target;
    image->arch = fixture_string(fixture, arch);
    image->sm_count = 132;
    image->load.name = fixture_string(fixture, "load");
    image->dims = fixture_put(fixture, fixture->dims, fixture->dim_count, sizeof(TgDim));
    image->sizes = fixture_put(fixture, fixture->sizes, fixture->size_count, sizeof(TgSize));
    image->buffers = fixture_put(fixture, fixture->buffers, fixture->buffer_count, sizeof(TgBuffer));
    image->tensor_maps = fixture_put(fixture, fixture->maps, fixture->map_count, sizeof(TgTensorMap));
    image->checks = fixture_put(fixture, fixture->checks, fixture->check_count, sizeof(TgCheck));
    image->kernels = fixture_put(fixture, fixture->kernels, fixture->kernel_count, sizeof(TgKernel));
    image->entries = fixture_put(fixture, &entry, 1, sizeof entry);
    fixture->program = (TgProgram){image, DEVICES[target], fixture->functions, NULL};
    return &fixture->program;
}
