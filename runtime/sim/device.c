/* The simulated GPU as a device: its settings, and the limits that a launch must keep. */
#include "runtime/sim/machine.h"

#include "runtime/base/error.h"
#include "runtime/base/host.h"
#include "runtime/base/mix.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_PARAMETER_BYTES = 32764, MAP_BYTES = 128 };

typedef struct {
    TgDevice base;
    int64_t seed;
} Simulator;

static TgStatus open_simulator(const TgProgram *program, TgPlace place, TgDevice **device, TgError *error)
{
    TG_TRY(tg_host_check_place(place, error));
    Simulator settings = {.base = {.ops = program->device,
                                   .program = program,
                                   .gpu = TG_NONE,
                                   .sm_count = program->image->sm_count}};
    TG_TRY(tg_host_setting("TG_SIM_SEED", 0, INT64_MAX, &settings.seed, error));
    TG_TRY(tg_host_setting("TG_SIM_PROCESSORS", 1, TG_SIM_MOST_SMS, &settings.base.sm_count, error));
    snprintf(settings.base.name, sizeof settings.base.name, "a simulated %s",
             tg_string(program->image, program->image->arch));
    *device = malloc(sizeof settings);
    if (!*device)
        return TG_NO_MEMORY(error);
    memcpy(*device, &settings, sizeof settings);
    return TG_OK;
}

static void close_simulator(TgDevice *device)
{
    free(device);
}

/* Returns the most shared memory of one block, by the CUDA programming guide's table of compute
 * capabilities, or the LDS of AMD's GPUs. */
static int shared_limit(int capability)
{
    enum { KIB = 1024, A100 = 80, ORIN = 87, CONSUMER_BLACKWELL = 120 };
    if (!capability)
        return 64 * KIB;
    if (capability == A100 || capability == ORIN)
        return 163 * KIB;
    return capability >= TG_SIM_HOPPER && capability < CONSUMER_BLACKWELL ? 227 * KIB : 99 * KIB;
}

static void free_machine(TgContext *context)
{
    TgSimMachine *machine = context->launcher;
    tg_sim_free_blocks(machine);
    free(machine->runnable);
    free(machine->regions);
    free(machine->maps);
    free(machine);
    context->launcher = NULL;
}

static TgStatus make_machine(TgContext *context, TgError *error)
{
    const TgImage *image = context->image;
    TgSimMachine *machine = context->launcher = calloc(1, sizeof *machine);
    if (!machine)
        return TG_NO_MEMORY(error);
    machine->context = context;
    machine->random = tg_mix(0, (uint64_t)((const Simulator *)context->device)->seed);
    const char *arch = tg_string(image, image->arch);
    machine->capability =
        strncmp(arch, "sm_", strlen("sm_")) == 0 ? (int)strtol(arch + strlen("sm_"), NULL, 10) : 0;
    machine->warp_size = image->warp_size ? image->warp_size : TG_SIM_WARP;
    for (uint32_t i = 0; i < image->kernels.count; i++) {
        const TgKernel *kernel = tg_kernel(image, i);
        if (kernel->threads > machine->most_threads && kernel->threads <= TG_SIM_MOST_THREADS)
            machine->most_threads = kernel->threads;
        if (kernel->shared_bytes > machine->most_shared_bytes &&
            kernel->shared_bytes <= shared_limit(machine->capability))
            machine->most_shared_bytes = kernel->shared_bytes;
    }
    size_t most_blocks = (size_t)context->device->sm_count + TG_SIM_MOST_CLUSTER;
    machine->runnable = malloc(most_blocks * TG_SIM_MOST_THREADS * sizeof *machine->runnable);
    machine->regions = calloc(context->most_arguments, sizeof *machine->regions);
    machine->maps = calloc(context->most_arguments, sizeof *machine->maps);
    if (machine->runnable && machine->regions && machine->maps)
        return TG_OK;
    free_machine(context);
    return TG_NO_MEMORY(error);
}

static void check_limit(TgSimMachine *machine, const char *what, int64_t value, int64_t least, int64_t most)
{
    const TgImage *image = machine->context->image;
    const char *arch = tg_string(image, image->arch);
    if (value < least || value > most)
        tg_sim_fault(machine,
                     "the launch is past the hardware's limits: it has %" PRId64
                     " %s, and %.*s allows %" PRId64 "..%" PRId64,
                     value, what, (int)strcspn(arch, "a"), arch, least, most);
}

static void check_limits(TgSimMachine *machine, int64_t blocks)
{
    const TgKernel *kernel = machine->kernel;
    check_limit(machine, "blocks", blocks, 1, INT32_MAX);
    check_limit(machine, "threads a block", kernel->threads, 1, TG_SIM_MOST_THREADS);
    check_limit(machine, "bytes of shared memory", kernel->shared_bytes, 0,
                shared_limit(machine->capability));
    check_limit(machine, "blocks a cluster", kernel->cluster, 1,
                machine->capability >= TG_SIM_HOPPER ? TG_SIM_MOST_CLUSTER : 1);
    if (machine->status == TG_OK && blocks % kernel->cluster)
        tg_sim_fault(machine, "its %" PRId64 " blocks make no whole number of clusters of %d", blocks,
                     kernel->cluster);
}

static void bind_arguments(TgSimMachine *machine)
{
    TgContext *context = machine->context;
    const TgImage *image = context->image;
    const TgArgument *arguments = tg_span(image, machine->step->arguments);
    tg_context_arguments(context, machine->step);
    int64_t parameter_bytes = 0;
    for (uint32_t i = 0; i < machine->step->arguments.count; i++) {
        TgSimRegion *region = &machine->regions[i];
        int index = tg_argument_buffer(image, &arguments[i]);
        *region = (TgSimRegion){0};
        if (index != TG_NONE)
            *region =
                (TgSimRegion){tg_context_address(context, index), (int64_t)tg_context_bytes(context, index),
                              tg_buffer(image, index), arguments[i].is_written, arguments[i].is_constant};
        if (arguments[i].kind == TG_ARGUMENT_FAULTS)
            *region =
                (TgSimRegion){(char *)context->faults, (int64_t)((image->checks.count + 1) * sizeof(TgFault)),
                              .is_written = true};
        if (arguments[i].kind == TG_ARGUMENT_TENSOR_MAP) {
            tg_sim_make_map(machine, tg_tensor_map(image, arguments[i].index), region, &machine->maps[i]);
            context->words[i] = (uintptr_t)&machine->maps[i];
        }
        parameter_bytes +=
            arguments[i].kind == TG_ARGUMENT_TENSOR_MAP ? MAP_BYTES : (int64_t)sizeof(uint64_t);
    }
    check_limit(machine, "bytes of parameters", parameter_bytes, 0, MOST_PARAMETER_BYTES);
}

/* Checks that the kernel left its counters as zeros. It also zeroes them, so that a fault leaves the context
 * usable. */
static void check_counters(TgSimMachine *machine)
{
    for (const TgSimRegion *region = machine->regions;
         region < machine->regions + machine->step->arguments.count; region++) {
        for (int64_t i = 0; region->buffer && region->buffer->kind == TG_BUFFER_COUNTERS && i < region->bytes;
             i++) {
            if (region->address[i])
                tg_sim_fault(machine, "it leaves byte %" PRId64 " of its counters other than zero", i);
            region->address[i] = 0;
        }
    }
}

static TgStatus launch_step(void *user, TgContext *context, int step, void *stream, TgError *error)
{
    (void)user, (void)stream;
    TgSimMachine *machine = context->launcher;
    machine->step = tg_context_step(context, step);
    int64_t blocks = tg_context_size(context, machine->step->blocks);
    if (blocks == 0)
        return TG_OK;
    machine->kernel = tg_kernel(context->image, machine->step->kernel);
    machine->block_count = (int32_t)blocks;
    machine->runnable_count = machine->resident_clusters = machine->held_count = machine->has_grid_wait = 0;
    machine->spinners = NULL;
    machine->status = TG_OK;
    machine->error = error;
    check_limits(machine, blocks);
    bind_arguments(machine);
    if (machine->status == TG_OK && tg_sim_run_grid(machine) == TG_OK && machine->kernel->uses_pdl &&
        !machine->has_grid_wait)
        tg_sim_fault(machine, "it uses programmatic dependent launch and never runs griddepcontrol.wait, so "
                              "it may end before its predecessor");
    check_counters(machine);
    return machine->status;
}

/* A GPU's memory holds anything at first. Bytes of all ones, a NaN in every float type, show where that is
 * read. */
static void poison(const TgContext *context)
{
    const TgEntry *entry = context->layout->entry;
    memset(context->workspace.address, 0xff, (size_t)context->layout->workspace_bytes);
    for (uint32_t i = 0; i < entry->outputs.count; i++) {
        int output = tg_index_at(context->image, entry->outputs, i);
        memset(tg_context_address(context, output), 0xff, tg_context_bytes(context, output));
    }
}

static TgStatus launch(TgContext *context, int first, int count, void *stream, TgError *error)
{
    (void)stream;
    if (!context->launcher)
        TG_TRY(make_machine(context, error));
    if (count > 1)
        TG_TRY(tg_sim_check_streams(context, error));
    if (first == 0 && !context->model->hooks)
        poison(context);
    return tg_context_run_on_host(context, first, count, launch_step, error);
}

const TgDeviceOps tg_sim_device = {TG_HOST_OPS, .open = open_simulator, .close = close_simulator,
                                   .launch = launch, .free_launcher = free_machine};
