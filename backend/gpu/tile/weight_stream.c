#include "backend/gpu/tile/weight_stream.h"

#include "backend/gpu/vectors.h"

enum { PREFETCHED_K_TILES = 4 }; /* ahead of the loads, into the L2 cache */

bool source_by_dequantizing(const Lowering *lowering, Scalar matmul, TileSource *source)
{
    QuantizedWeights weights;
    Scalar operand = matmul->operands[1];
    if (!dtype_is_half(operand->dtype) ||
        !quantized_match(lowering->ctx, lowering->kernel, matmul->operands[0], operand, ROLE_K, &weights) ||
        quantized_chosen_by(&weights) & ~ROLE_BIT(ROLE_BATCH))
        return false;
    *source =
        source_by_threads(operand, (SharedTile){operand->dtype, ROLE_K, ROLE_COLUMN, .is_swizzled = true});
    source->weights = arena_copy(&lowering->ctx->arena, &weights, sizeof weights);
    return true;
}

/* A k-tile is a span of bytes, and half a span of nibbles. */
static int share_of(const WeightStream *stream, int in_span)
{
    return (int)ceil_div(in_span * stream->source->tile.length, span_inputs(stream->weights->bits));
}

static VectorType type_of_scales(const WeightStream *stream)
{
    const QuantizedWeights *weights = stream->weights;
    return (VectorType){element_of_size(dtype_bytes(weights->scales->dtype)),
                        share_of(stream, weights->groups)};
}

/* Loads are kept in whole registers, since taking them apart would wait for them. */
static VectorType in_registers(VectorType type)
{
    int bytes = type.width * element_size(type.element);
    return bytes < WORD_BYTES ? (VectorType){element_of_size(bytes), 1}
                              : (VectorType){ELEMENT_I32, bytes / WORD_BYTES};
}

static Expr first_output(const WeightStream *stream)
{
    Context *ctx = stream->e->ctx;
    return expr_scale(ctx, expr_div(ctx, stream->thread, expr_int(ctx, warp_size(stream->e->g))),
                      stream->count * SPAN_OUTPUTS);
}

static WeightStream open_stream(Emitter *e, const TileSource *source, Point origin, Expr thread)
{
    Gen *g = e->g;
    const QuantizedWeights *weights = source->weights;
    int warps = warpgroup_warps(&g->target);
    WeightStream stream = {e, source, weights, thread, .count = source->tile.lines / (warps * SPAN_OUTPUTS)};
    ASSERT(source->tile.lines % (warps * WEIGHT_TILE_ROWS) == 0 && stream.count <= MAX_STREAM_OUTPUTS &&
           weights->parts == 1);
    Mode lanes[MAX_MODES] = {{SPAN_LANES, 0, 0}, {SPAN_OUTPUTS, 1, 0}};
    Expr own = expr_add(e->ctx, first_output(&stream), modes_at(e->ctx, lanes, thread).row);
    for (int i = 0; i < stream.count; i++) {
        stream.outputs[i] = tile_point(e, origin, ROLE_COLUMN, expr_offset(e->ctx, own, i * SPAN_OUTPUTS), 1);
        stream.codes[i] =
            gen_variable(g, "codes", gen_zero(g, (VectorType){ELEMENT_I32, share_of(&stream, SPAN_WORDS)}));
        if (weights->scales)
            stream.scales[i] = gen_variable(g, "scales", gen_zero(g, in_registers(type_of_scales(&stream))));
    }
    return stream;
}

WeightStreams weight_streams_open(Emitter *e, const TileSource *sources, int count, Point origin, Expr thread)
{
    WeightStreams streams = {0};
    for (const TileSource *source = sources; source < sources + count; source++)
        if (source->weights)
            streams.items[streams.count++] = open_stream(e, source, origin, thread);
    return streams;
}

/* A k-tile past the end counts as the last. */
static Expr start_of(const WeightStream *stream, Value k_tile)
{
    Emitter *e = stream->e;
    Expr count = tile_count(e->ctx, e->kernel, ROLE_K, stream->source->tile.length);
    Value inside = gen_opi(e->g, OP_MIN, k_tile, count->constant - 1);
    return expr_scale(e->ctx, emit_leaf(e, inside, count), stream->source->tile.length);
}

static void prefetch(const WeightStream *stream, Value k_tile)
{
    Emitter *e = stream->e;
    const QuantizedWeights *weights = stream->weights;
    Expr k = start_of(stream, k_tile);
    Scalar loads[] = {weights->load, weights->scales};
    for (int i = 0; i < stream->count; i++)
        for (int j = 0; j < COUNT_OF(loads) && loads[j]; j++)
            memory_prefetch(e->g, launch_argument(e, loads[j]->number),
                            weight_place(e, weights, loads[j], stream->outputs[i], k));
}

static void load_into(const WeightStream *stream, Variable variable, Scalar load, Point output, Expr k)
{
    Emitter *e = stream->e;
    Place place = weight_place(e, stream->weights, load, output, k);
    place.width = place.alignment =
        variable.type.width * element_size(variable.type.element) / dtype_bytes(load->dtype);
    Value loaded = memory_load(e->g, launch_argument(e, load->number), place);
    gen_set(e->g, variable, gen_bitcast(e->g, loaded, variable.type.element));
}

static void load_k_tile(const WeightStream *stream, Value k_tile)
{
    Expr k = start_of(stream, k_tile);
    for (int i = 0; i < stream->count; i++) {
        load_into(stream, stream->codes[i], stream->weights->load, stream->outputs[i], k);
        if (stream->weights->scales)
            load_into(stream, stream->scales[i], stream->weights->scales, stream->outputs[i], k);
    }
}

static void prefetch_first(const WeightStream *stream, Value first, int skipped)
{
    Gen *g = stream->e->g;
    for (int i = skipped; i <= PREFETCHED_K_TILES; i++)
        prefetch(stream, gen_opi(g, OP_ADD, first, i));
}

void weight_streams_warm(const WeightStreams *streams, Value first_k_tile)
{
    VEC_EACH (stream, *streams)
        if (!quantized_is_chosen(stream->weights))
            prefetch_first(stream, first_k_tile, 0);
}

void weight_streams_start(const WeightStreams *streams, Value first_k_tile, Value count)
{
    VEC_EACH (stream, *streams) {
        GEN_IF (stream->e->g, gen_opi(stream->e->g, OP_GT, count, 0)) {
            load_k_tile(stream, first_k_tile);
            prefetch_first(stream, first_k_tile, 1);
        }
    }
}

static void take(WeightStream *stream)
{
    Gen *g = stream->e->g;
    for (int i = 0; i < stream->count; i++) {
        PackedSpan *pair = &stream->pairs[i / 2];
        pair->weights = stream->weights;
        pair->words[i % 2] = gen_get(g, stream->codes[i]);
        if (stream->weights->scales)
            pair->scales[i % 2] =
                gen_bitcast(g, gen_get(g, stream->scales[i]), type_of_scales(stream).element);
    }
}

void weight_streams_advance(WeightStreams *streams, Value k_tile)
{
    VEC_EACH (stream, *streams) {
        Gen *g = stream->e->g;
        take(stream);
        load_k_tile(stream, gen_opi(g, OP_ADD, k_tile, 1));
        prefetch(stream, gen_opi(g, OP_ADD, k_tile, 1 + PREFETCHED_K_TILES));
    }
}

/* The four registers of a fragment are the matrices of one stmatrix, for which each lane names a line. */
static void store(const WeightStream *stream, Value stage)
{
    Emitter *e = stream->e;
    Gen *g = e->g;
    const SharedTile *tile = &stream->source->tile;
    Mode lanes[MAX_MODES] = {{WEIGHT_TILE_ROWS, 1, 0}, {2, 0, FRAGMENT_K / 2}};
    Position own = modes_at(e->ctx, lanes, stream->thread);
    own.row = expr_add(e->ctx, own.row, first_output(stream));
    Value address = gen_opi(g, OP_ADD, stage, stream->source->offset);
    for (int pair = 0; pair < stream->count / 2; pair++) {
        for (int k = 0; k < tile->length; k += FRAGMENT_K) {
            SharedPlace place = shared_tile_place(e, tile, address, ROLE_COLUMN,
                                                  expr_offset(e->ctx, own.row, pair * WEIGHT_TILE_ROWS),
                                                  expr_offset(e->ctx, own.column, k));
            Value fragment, operands[1 + VECTOR_WORDS] = {gen_opi(g, OP_ADD, place.address, place.offset)};
            dequantize(g, &stream->pairs[pair], k / FRAGMENT_K, &fragment);
            for (int i = 0; i < VECTOR_WORDS; i++)
                operands[1 + i] = gen_element(g, fragment, i);
            gpu_do(g, GPU_STORE_MATRICES, (Values){operands, COUNT_OF(operands)});
        }
    }
}

void weight_streams_store(const WeightStreams *streams, const Pipeline *pipeline, Value iteration)
{
    if (!streams->count)
        return;
    Gen *g = streams->items->e->g;
    VEC_EACH (stream, *streams)
        store(stream, pipeline_stage(g, pipeline, iteration));
    gpu_do(g, GPU_ASYNC_FENCE, NO_VALUES);
    gpu_warp_sync(g);
    GEN_IF (g, gen_is_zero(g, gpu_lane(g)))
        gpu_do(g, GPU_MBARRIER_ARRIVE, VALUES(pipeline_full_barrier(g, pipeline, iteration)));
}
