#include "backend/backend.h"

#include "backend/cpu/cpu.h"
#include "backend/gpu/gpu.h"
#include "backend/handwritten/handwritten.h"
#include "backend/image/image.h"
#include "backend/toolkit.h"

typedef struct {
    Lowering *lowerings;
    JobList jobs;
} Compiled;

static Compiled compile(const Plan *plan, const BackendOptions *options, Output output)
{
    Context *ctx = plan->module->ctx;
    if (options->ptxas)
        toolkit_check_version(ctx, options);
    Compiled compiled = {.lowerings = NEW_ARRAY(&ctx->arena, Lowering, plan->kernels.count)};
    /* Host functions share one name space with the C library and the other variants, and those of OpenCL with
     * its built-ins. */
    const char *prefix = options->target.kind == TARGET_CUDA ? ""
                         : options->variant ? arena_printf(&ctx->arena, "kernel%d_", options->variant)
                                            : "kernel_";
    Map handwritten = {0};
    for (int i = 0; i < plan->kernels.count; i++) {
        Lowering *lowering = &compiled.lowerings[i];
        *lowering = (Lowering){.ctx = ctx,
                               .target = options->target,
                               .plan = plan,
                               .kernel = plan->kernels.items[i],
                               .prefix = prefix,
                               .tuner = options->tuner};
        if (lowering->kernel->handwritten)
            handwritten_lower(lowering, options, &handwritten);
        else
            (options->target.is_gpu ? gpu_lower : cpu_lower)(lowering);
        VEC_EACH (launch, lowering->launches)
            VEC_PUSH(&ctx->arena, compiled.jobs, (Job){.launch = *launch});
    }
    jobs_run(ctx, compiled.jobs, output, options);
    return compiled;
}

Variant backend_variant(const Plan *plan, const BackendOptions *options)
{
    Arena *arena = &plan->module->ctx->arena;
    Compiled compiled = compile(plan, options, OUTPUT_CODE);
    Variant variant = {.image = image_write(plan, options->target, compiled.lowerings, compiled.jobs)};
    VEC_EACH (job, compiled.jobs) {
        if (target_has_device_code(&options->target))
            break;
        VEC_PUSH(arena, variant.objects, job->output);
        VEC_PUSH(arena, variant.symbols, job->launch->name);
    }
    return variant;
}

ObjectList backend_objects(Context *ctx, TargetKind kind, const char *symbol, const Variant *variants,
                           int count)
{
    static const char *const DEVICES[] = {[TARGET_CPU] = "tg_cpu_device",
                                          [TARGET_CUDA] = "tg_cuda_device",
                                          [TARGET_CUDA_SIM] = "tg_sim_device",
                                          [TARGET_OPENCL] = "tg_opencl_device",
                                          [TARGET_HIP] = "tg_hip_device"};
    ObjectList objects = {0};
    for (const Variant *variant = variants; variant < variants + count; variant++)
        VEC_EACH (object, variant->objects)
            VEC_PUSH(&ctx->arena, objects, *object);
    Bytes object;
    Gen *program = gen_program(ctx, symbol, DEVICES[kind], variants, count);
    ASSERT(!gen_compile(program, OUTPUT_CODE, (Bytes){0}, &ctx->arena, &object));
    VEC_PUSH(&ctx->arena, objects, object);
    return objects;
}

Outline backend_outline(const Plan *plan, const BackendOptions *options)
{
    Compiled compiled =
        compile(plan, options, options->target.kind == TARGET_CUDA ? OUTPUT_CODE : OUTPUT_NONE);
    const char **schedules = NEW_ARRAY(&plan->module->ctx->arena, const char *, compiled.jobs.count);
    for (int i = 0; i < compiled.jobs.count; i++)
        schedules[i] = compiled.jobs.items[i].launch->schedule;
    return (Outline){image_write(plan, options->target, compiled.lowerings, compiled.jobs), schedules};
}

static const char *all_text(const Plan *plan, const BackendOptions *options, Output output)
{
    Text text = {.arena = &plan->module->ctx->arena};
    Compiled compiled = compile(plan, options, output);
    VEC_EACH (job, compiled.jobs)
        text_printf(&text, "%s%s", text.length ? "\n" : "", (const char *)job->output.data);
    return text_string(&text);
}

const char *backend_llvm_text(const Plan *plan, const BackendOptions *options)
{
    return all_text(plan, options, OUTPUT_LLVM);
}

const char *backend_ptx_text(const Plan *plan, const BackendOptions *options)
{
    return all_text(plan, options, OUTPUT_CODE);
}
