#include "backend/gpu/tile/loader.h"

#include "ir/plan/matmul_limits.h"

/* A tensor map can't be empty. */
void loader_prefer_tma(const Lowering *lowering, TileSource *source, Role outer, Role k)
{
    const Kernel *kernel = lowering->kernel;
    TileSource by_tma;
    bool is_filled = kernel->extents[ROLE_K]->min > 0 && kernel->extents[ROLE_KEY]->min > 0;
    if (is_filled && expr_is(kernel_counts_fit(lowering->ctx, kernel), 1) &&
        source_by_tma(lowering, source->scalar, outer, k, &by_tma) &&
        by_tma.tile.along == source->tile.along && !by_tma.view.page_lines && !by_tma.stack.count)
        *source = by_tma;
}

/* The same stages, with an mbarrier each that one thread arrives at. */
static Pipeline with_mbarriers(Pipeline pipeline)
{
    pipeline.producers = pipeline.consumers = pipeline.multicast = 1;
    return pipeline;
}

Loader loader_start(Emitter *e, TileSource *sources, int count, int stages, int stage_bytes, Value memory)
{
    Loader loader = {e, sources, count, {stages, stage_bytes, .memory = memory}, .thread = thread_leaf(e)};
    for (TileSource *source = sources; source < sources + count; source++) {
        if (source->uses_tma && !source->is_alias) {
            loader.tma_bytes += source_bytes(source);
            source_map(e, source, 0);
        }
    }
    if (loader.tma_bytes) {
        Pipeline counted = with_mbarriers(loader.pipeline);
        pipelines_start(e, (Pipeline *[]){&counted}, 1);
        loader.pipeline.barriers = counted.barriers;
    }
    return loader;
}

static bool is_wanted(const Loader *loader, const TileSource *source, int which)
{
    return !source->is_alias &&
           which & (source_is_constant(loader->e->kernel, source) ? LOAD_WEIGHTS : LOAD_INPUTS);
}

void loader_fill(const Loader *loader, Value iteration, Value stage, Point origin, int which)
{
    Emitter *e = loader->e;
    Gen *g = e->g;
    const TileSource *end = loader->sources + loader->source_count;
    Value exists = gen_op(g, OP_LT, iteration, loader->iterations);
    if (loader->tma_bytes) {
        GEN_IF (g, gen_both(g, exists, gen_is_zero(g, gpu_thread(g)))) {
            Value barrier = pipeline_full_barrier(g, &loader->pipeline, iteration);
            if (which & LOAD_WEIGHTS)
                pipeline_expect(g, &loader->pipeline, iteration, loader->tma_bytes);
            for (const TileSource *source = loader->sources; source < end; source++)
                if (source->uses_tma && is_wanted(loader, source, which))
                    source_load_by_tma(e, source, stage, origin, barrier);
        }
    }
    for (const TileSource *source = loader->sources; source < end; source++)
        if (!source->uses_tma && is_wanted(loader, source, which))
            source_load_if(e, source, stage, origin, loader->thread, exists);
    if (which & LOAD_INPUTS)
        pipeline_commit(g, &loader->pipeline, NULL);
}

void loader_wait(const Loader *loader, Value iteration, int in_flight)
{
    Gen *g = loader->e->g;
    Pipeline copies = loader->pipeline, counted = with_mbarriers(copies);
    if (loader->tma_bytes)
        GEN_IF (g, gen_op(g, OP_LT, iteration, loader->iterations))
            pipeline_wait(loader->e, &counted, iteration);
    copies.in_flight = in_flight;
    pipeline_wait(loader->e, &copies, NULL);
}

void loader_drain(const Loader *loader)
{
    pipeline_drain(loader->e, &loader->pipeline, NULL);
}
