/* Takes a source through the passes, and keeps what --print-after-all and --time-passes show. */
#include "driver/session.h"

#include <string.h>
#include <unistd.h>

#include "driver/imports.h"
#include "driver/scratch.h"
#include "driver/system.h"
#include "driver/toolchain/machine.h"
#include "driver/toolchain/rocm.h"
#include "ir/graph/cuda_kernel.h"
#include "runtime/base/host.h"
#include "runtime/call/hooks.h"
#include "runtime/main/output/destination.h"

/* A terminal hears of the progress of a build that takes longer. */
static const double QUIET_SECONDS = 1;

void session_lap(Session *session, const char *name)
{
    double end = tg_host_seconds();
    VEC_PUSH(&session->ctx.arena, session->timings, (Timing){name, end - session->lap_start});
    session->lap_start = end;
}

static void finish_step(Session *session, const char *name)
{
    if (tg_host_seconds() - session->lap_start > QUIET_SECONDS && isatty(STDERR_FILENO))
        fprintf(stderr, "tgc: %s done, in %.1f s\n", name, tg_host_seconds() - session->lap_start);
    session_lap(session, name);
    if (session->options.print_after_all) {
        fprintf(stderr, "# After %s\n%s\n", name, unit_text(&session->unit));
        session->lap_start = tg_host_seconds();
    }
}

void session_load(Session *session)
{
    const Options *options = &session->options;
    FrontendOptions frontend = {.defines = options->defines.items,
                                .define_count = options->defines.count,
                                .world_size = options->world_size};
    session->start = session->lap_start = tg_host_seconds();
    session->program = frontend_load(&session->ctx, options->source, &frontend);
    imports_read(session->program.module);
    session->unit.module = session->program.module;
    session->kernel_files = module_kernel_files(session->program.module);
    session->unit.no_fusion = options->no_fusion;
    session->unit.quantization = options->quantization;
    if (options->tuning) {
        session->tuning = tuning_read(&session->ctx, options->tuning);
        session->tuner = tuning_tuner(&session->tuning);
    }
    if (options->schedule_seed)
        session->tuner = random_tuner(options->schedule_seed);
    finish_step(session, "frontend");
}

void session_choose_target(Session *session, WantedTarget instead_of_auto)
{
    const Options *options = &session->options;
    WantedTarget wanted = options->target == WANT_AUTO ? instead_of_auto : options->target;
    session->unit.target = machine_target(&session->ctx, wanted, options->arch);
    session->unit.target.is_deterministic = options->deterministic;
    session->unit.target.has_line_info = options->line_info && session->unit.target.kind == TARGET_CUDA;
    session->unit.target.uses_tf32 = options->tf32_matmul && target_has_mma_sync(&session->unit.target);
    session->unit.target.convolves_in_tf32 = options->tf32_conv && target_has_mma_sync(&session->unit.target);
}

void session_choose_portable_target(Session *session)
{
    const Options *options = &session->options;
    if (options->target == WANT_AUTO && !options->arch)
        target_init(&session->unit.target, TARGET_CPU, NULL);
    else
        session_choose_target(session, WANT_AUTO);
}

void session_run_pass(Session *session, const Pass *pass)
{
    pass_run(pass, &session->unit);
    finish_step(session, pass->name);
}

/* NULL for a stage that comes before every pass. */
static const Pass *last_pass_of(Stage stage)
{
    for (const Pass *pass = PIPELINE; pass->name; pass++)
        if (pass->stage && strcmp(pass->stage, stage_name(stage)) == 0)
            return pass;
    ASSERT(stage == STAGE_ATEN);
    return NULL;
}

void session_run_through(Session *session, const Pass *last)
{
    while (last && &PIPELINE[session->passes_run] <= last)
        session_run_pass(session, &PIPELINE[session->passes_run++]);
}

void session_run_to(Session *session, Stage stage)
{
    session_run_through(session, last_pass_of(stage));
}

static void show_kernels(void *data, int done, int total)
{
    const Session *session = data;
    if (tg_host_seconds() - session->start > QUIET_SECONDS)
        fprintf(stderr, "\rtgc: compiled %d of %d kernels%s", done, total, done == total ? "\n" : "");
}

BackendOptions session_backend_options(Session *session)
{
    Target target = session->unit.target;
    const char *nvcc = NULL;
    VEC_EACH (node, session->kernel_files)
        if (target.kind == TARGET_CUDA && cuda_file_is_cpp((*node)->args[CUDA_FILE].string))
            nvcc = machine_nvcc(&session->ctx);
    return (BackendOptions){.target = target,
                            .nvcc = nvcc,
                            .scratch = nvcc ? session_scratch(session, NULL) : NULL,
                            .libdevice = target.kind == TARGET_CUDA  ? machine_libdevice(&session->ctx)
                                         : target.kind == TARGET_HIP ? rocm_ocml(&session->ctx)
                                                                     : NULL,
                            .tuner = session->tuner,
                            .watcher = {isatty(STDERR_FILENO) ? show_kernels : NULL, session}};
}

BackendOptions session_assembly_options(Session *session)
{
    const char *ptxas = session->unit.target.kind == TARGET_CUDA ? machine_ptxas(&session->ctx) : NULL;
    BackendOptions options = session_backend_options(session);
    options.ptxas = ptxas;
    options.linker = session->unit.target.kind == TARGET_HIP ? rocm_linker(&session->ctx) : NULL;
    options.scratch = session_scratch(session, NULL);
    return options;
}

const char *session_scratch(Session *session, const char *name)
{
    Context *ctx = &session->ctx;
    if (!session->scratch)
        session->scratch = scratch_make(ctx);
    return name ? path_join(ctx, session->scratch, name) : session->scratch;
}

void session_check_output(Session *session, const char *path)
{
    const char *victim = NULL, *tuning = session->options.tuning;
    TgDestination destination;
    tg_locate(&destination, path);
    if (tg_is_tensor_file(path) || tg_is_tensor_file(destination.target))
        fail(&session->ctx,
             "the output '%s' names a file of tensors, such as weights; choose another with -o", path);
    VEC_EACH (source, session->program.sources)
        if (is_same_destination((*source)->path, path))
            victim = "a source file";
    VEC_EACH (node, session->kernel_files)
        if (is_same_destination((*node)->args[CUDA_FILE].string, path))
            victim = "the file of a kernel";
    if (tuning && is_same_destination(tuning, path))
        victim = "the tuning file";
    if (is_same_destination("/proc/self/exe", path))
        victim = "tgc itself";
    if (victim)
        fail(&session->ctx, "the output '%s' would overwrite %s; choose another with -o", path, victim);
}

Strings session_program_arguments(Session *session)
{
    Arena *arena = &session->ctx.arena;
    const Options *options = &session->options;
    Strings kept = {0}, words = {0};
    VEC_EACH (source, session->program.sources)
        VEC_PUSH(arena, kept, (*source)->path);
    VEC_EACH (file, session->program.module->tensor_files)
        VEC_PUSH(arena, kept, file->path);
    VEC_EACH (node, session->kernel_files)
        VEC_PUSH(arena, kept, (*node)->args[CUDA_FILE].string);
    VEC_PUSH(arena, kept, options->tuning);
    VEC_PUSH(arena, kept, options->output);
    VEC_EACH (path, kept)
        if (*path)
            VEC_PUSH(arena, words, arena_printf(arena, TG_KEEP_OPTION "=%s", *path));
    VEC_EACH (word, options->forwarded)
        VEC_PUSH(arena, words, *word);
    return words;
}

static void print_timings(const Session *session)
{
    double total = 0;
    VEC_EACH (timing, session->timings)
        total += timing->seconds;
    VEC_EACH (timing, session->timings)
        fprintf(stderr, "%10.1f ms %5.1f%%  %s\n", timing->seconds * 1e3, 100 * timing->seconds / total,
                timing->name);
    fprintf(stderr, "%10.1f ms 100.0%%  total\n", total * 1e3);
}

void session_finish(Session *session)
{
    scratch_remove();
    session->scratch = NULL;
    if (session->options.time_passes && session->timings.count)
        print_timings(session);
    session->timings.count = 0;
}
