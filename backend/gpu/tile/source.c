#include "backend/gpu/tile/source.h"

#include "backend/emit/split.h"

TileSource source_by_threads(Scalar operand, SharedTile tile)
{
    return (TileSource){operand, tile, .planes = 1, .multicast = 1};
}

static bool has_pages_of_keys(const Lowering *lowering, Scalar operand, Role outer, Role k, MatrixView *view)
{
    Context *ctx = lowering->ctx;
    view->is_transposed = k == ROLE_KEY;
    return (outer == ROLE_KEY || k == ROLE_KEY) &&
           paged_view(ctx, operand, kernel_var(ctx, lowering->kernel, ROLE_KEY),
                      kernel_var(ctx, lowering->kernel, view->is_transposed ? outer : k), view);
}

bool source_by_tma(const Lowering *lowering, Scalar operand, Role outer, Role k, TileSource *source)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    Expr outer_var = kernel_var(ctx, kernel, outer), k_var = kernel_var(ctx, kernel, k);
    MatrixView view;
    MatrixStack stack;
    if (!lowering->target.has_tma)
        return false;
    bool is_stack = matrix_stack(ctx, operand, outer_var, k_var, &stack);
    if (is_stack)
        view = stack.view;
    else if (!matrix_view(ctx, operand, outer_var, k_var, &view) &&
             !has_pages_of_keys(lowering, operand, outer, k, &view))
        return false;
    *source = source_by_threads(operand, (SharedTile){operand->dtype, view.is_transposed ? outer : k,
                                                      view.is_transposed ? k : outer, .is_swizzled = true});
    source->uses_tma = true;
    source->view = view;
    source->stack = is_stack ? stack : (MatrixStack){0};
    return true;
}

SharedTile tile_for_operand(const Lowering *lowering, Scalar operand, DType dtype, Role outer, Role k)
{
    bool is_transposed = scalar_favours(lowering->ctx, lowering->kernel, operand, outer, k);
    return (SharedTile){dtype, is_transposed ? outer : k, .across = is_transposed ? k : outer};
}

/* Whether the lines are aligned, but may end within a vector. cp.async can read a part of one. */
static bool has_ragged_lines(const Lowering *lowering, const TileSource *source)
{
    Context *ctx = lowering->ctx;
    const SharedTile *tile = &source->tile;
    Expr along = kernel_var(ctx, lowering->kernel, tile->along);
    MatrixView view;
    return lowering->target.has_async_copy && source->scalar->dtype == tile->dtype &&
           along->kind == EXPR_VAR && !expr_is_multiple(along->a, VECTOR_BYTES / dtype_bytes(tile->dtype)) &&
           matrix_view(ctx, source->scalar, kernel_var(ctx, lowering->kernel, tile->across), along, &view) &&
           !view.is_transposed;
}

bool source_by_copies(const Lowering *lowering, Scalar operand, Role outer, Role k, TileSource *source)
{
    *source = source_by_threads(operand, tile_for_operand(lowering, operand, operand->dtype, outer, k));
    return has_ragged_lines(lowering, source) ||
           matrix_gather(lowering->ctx, operand,
                         kernel_var(lowering->ctx, lowering->kernel, source->tile.along));
}

void source_swizzle(TileSource *source, const int *sizes)
{
    SharedTile *tile = &source->tile;
    int bytes = sizes[tile->along] * dtype_bytes(tile->dtype);
    tile->has_narrow_panels = bytes % SWIZZLE_BYTES != 0;
    tile->is_swizzled = bytes % shared_tile_panel_bytes(tile) == 0;
    source->uses_tma &= tile->is_swizzled;
}

int source_bytes(const TileSource *source)
{
    return source->planes * shared_tile_bytes(&source->tile);
}

void source_place(TileSource *source, const int *sizes, int *stage_bytes)
{
    ASSERT(!source->tile.is_swizzled || *stage_bytes % SWIZZLE_PERIOD == 0);
    source->tile = shared_tile_sized(source->tile, sizes);
    source->offset = *stage_bytes;
    *stage_bytes += source_bytes(source);
}

static int count_matrices(const TileSource *source)
{
    return source->stack.count ? source->stack.count : 1;
}

static Scalar matrix_load(const TileSource *source, int matrix)
{
    return source->stack.count ? source->stack.loads[matrix] : source->scalar;
}

Scalar source_first_load(const TileSource *source)
{
    return matrix_load(source, 0);
}

bool source_is_constant(const Kernel *kernel, const TileSource *source)
{
    for (int i = 0; i < count_matrices(source); i++) {
        Scalar load = matrix_load(source, i);
        if (load->kind != SCALAR_LOAD || !kernel->arguments.items[load->number].is_constant ||
            load->index->has_value || load->mask->has_value)
            return false;
    }
    return true;
}

static int panel_width(const SharedTile *tile)
{
    return shared_tile_panel_bytes(tile) / dtype_bytes(tile->dtype);
}

/* A block's share of a tile is one box, unless that could span two matrices or two bands of a stack. */
static int box_lines(const TileSource *source)
{
    int64_t lines = integer_gcd(source->tile.lines / source->multicast, source->stack.band);
    for (int i = 1; i < source->stack.count; i++)
        lines = integer_gcd(lines, source->stack.first[i]);
    return (int)lines;
}

void source_map(Emitter *e, TileSource *source, int thread)
{
    Context *ctx = e->ctx;
    const MatrixView *view = &source->view;
    const SharedTile *tile = &source->tile;
    ASSERT(view->page_lines % tile->lines == 0);
    Expr lines = view->page_lines ? expr_int(ctx, view->page_lines) : e->kernel->extents[tile->across];
    TensorMap map = {.rank = 2 + view->batch_axes,
                     .swizzle_bytes = shared_tile_panel_bytes(tile),
                     .keeps_bits = source->keeps_bits,
                     .start = view->start,
                     .sizes = {e->kernel->extents[tile->along], lines},
                     .strides = {expr_int(ctx, 1), view->pitch},
                     .box = {panel_width(tile), box_lines(source)}};
    for (int axis = 0; axis < view->batch_axes; axis++) {
        map.sizes[2 + axis] = expr_offset(ctx, expr_upper_bound(ctx, view->batch_index[axis]), 1);
        map.strides[2 + axis] = view->batch_stride[axis];
        map.box[2 + axis] = 1;
    }
    for (int i = 0; i < count_matrices(source); i++) {
        map.argument = matrix_load(source, i)->number;
        const MatrixStack *stack = &source->stack;
        if (stack->count)
            map.sizes[1] =
                expr_int(ctx, (stack->band ? 2 : 1) * (stack->first[i + 1] - stack->first[i]) - stack->band);
        source->maps[i] = launch_tensor_map(e, map);
        GEN_IF (e->g, gen_opi(e->g, OP_EQ, gpu_thread(e->g), thread))
            gpu_do(e->g, GPU_PREFETCH_TENSOR_MAP, VALUES(source->maps[i]));
    }
}

void source_resolve(Emitter *e, const TileSource *sources, int count, Point origin)
{
    for (const TileSource *source = sources; source < sources + count; source++)
        emit_invariants(e, &origin, source->scalar, ROLE_BIT(ROLE_BATCH));
}

/* Gives the map of the matrix that has the operand's line `*line`, and makes that a line of the matrix. */
static Value find_matrix(Gen *g, const TileSource *source, Value *line)
{
    Value map = source->maps[0], whole = *line;
    for (int i = 1; i < source->stack.count; i++) {
        Value is_reached = gen_opi(g, OP_GE, whole, source->stack.first[i]);
        map = gen_select(g, is_reached, source->maps[i], map);
        *line = gen_select(g, is_reached, gen_opi(g, OP_SUB, whole, source->stack.first[i]), *line);
    }
    if (source->stack.band)
        *line = gen_mad(g, gen_opi(g, OP_UDIV, *line, source->stack.band), source->stack.band, *line);
    return map;
}

void source_load_by_tma(Emitter *e, const TileSource *source, Value stage, Point origin, Value barrier)
{
    Gen *g = e->g;
    const SharedTile *tile = &source->tile;
    Value along = emit_word(e, origin.at[tile->along]),
          rank = gen_opi(g, OP_UREM, gpu_block(g), source->multicast);
    int share = tile->lines / source->multicast, line_bytes = shared_tile_panel_bytes(tile);
    Expr line = origin.at[tile->across];
    if (source->view.page_lines)
        line = expr_mod(e->ctx, line, expr_int(e->ctx, source->view.page_lines));
    Value coordinates[TG_MAX_MAP_RANK], first_line = gen_mad(g, rank, share, emit_word(e, line));
    Value target = gen_mad(g, rank, share * line_bytes, gen_opi(g, OP_ADD, stage, source->offset));
    for (int axis = 0; axis < source->view.batch_axes; axis++)
        coordinates[2 + axis] = emit_word(e, emit_substitute(e, &origin, source->view.batch_index[axis]));
    TmaCopy copy = {
        NULL, {coordinates, 2 + source->view.batch_axes}, .barrier = barrier, .multicast = source->multicast};
    copy.evicts_first = source->is_streamed ||
                        kernel_l2_policy(e->kernel, source_first_load(source)->number) == L2_EVICT_FIRST;
    for (int box = 0; box < share; box += box_lines(source)) {
        coordinates[1] = gen_opi(g, OP_ADD, first_line, box);
        copy.map = find_matrix(g, source, &coordinates[1]);
        for (int first = 0; first < tile->length; first += panel_width(tile)) {
            int offset = shared_tile_offset(tile, tile->along, first, 0) + box * line_bytes;
            coordinates[0] = gen_opi(g, OP_ADD, along, first);
            copy.target = gen_opi(g, OP_ADD, target, offset);
            device_ops(g)->tma_copy(g, copy);
        }
    }
}

/* Each plane takes the upper half of what is left, and what is not finite goes to the last. */
void split_planes(Gen *g, Value values, int count, Value *planes)
{
    enum { HALF_BITS = 16 };
    planes[0] = values;
    if (count == 1)
        return;
    Value is_finite = gen_op(g, OP_EQ, gen_sub(g, values, values), gen_f32(g, 0));
    for (int plane = 0; plane < count; plane++) {
        Value taken = gen_opi(g, OP_AND, gen_bitcast(g, values, ELEMENT_I32), ~(int64_t)UINT16_MAX);
        if (plane < count - 1)
            taken = gen_select(g, is_finite, taken, gen_zero(g, type_of(taken)));
        planes[plane] = gen_cast(g, gen_opi(g, OP_USHR, taken, HALF_BITS), ELEMENT_I16);
        values = gen_sub(g, values, gen_bitcast(g, taken, ELEMENT_F32));
    }
}

static Value compute_vector(Emitter *e, const TileSource *source, const Point *point)
{
    Gen *g = e->g;
    DType dtype = source->planes > 1 ? DTYPE_F32 : source->tile.dtype;
    Value value = emit_convert(g, emit_scalar(e, point, source->scalar), source->scalar->dtype, dtype);
    value = gen_splat(g, value, point->width);
    Value inside = gen_both(g, point->inside[source->tile.along], point->inside[source->tile.across]);
    return gen_select(g, inside, value, gen_zero(g, type_of(value)));
}

static void store_vector(Gen *g, const TileSource *source, SharedPlace place, Value value)
{
    Value planes[MAX_PLANES];
    split_planes(g, value, source->planes, planes);
    for (int plane = 0; plane < source->planes; plane++, place.offset += shared_tile_bytes(&source->tile))
        shared_store(g, place, planes[plane]);
}

static int copied_width(const Kernel *kernel, const SharedTile *tile)
{
    return dividing_width(kernel, tile->along, VECTOR_BYTES / dtype_bytes(tile->dtype));
}

void source_resolve_lines(Emitter *e, const TileSource *source, Point origin, Expr thread)
{
    const SharedTile *tile = &source->tile;
    Scalar load = matrix_gather(e->ctx, source->scalar, kernel_var(e->ctx, e->kernel, tile->along));
    if (!load || !(index_value_roles(load->index) & ROLE_BIT(tile->across)))
        return;
    Cover cover = cover_tile(e, tile, copied_width(e->kernel, tile), thread);
    for (int first = 0; first + cover.lines <= tile->lines && !cover.takes_part; first += cover.lines) {
        Point point = tile_point(e, origin, tile->across, expr_offset(e->ctx, cover.line, first), 1);
        emit_invariants(e, &point, load, ROLE_BIT(ROLE_BATCH) | ROLE_BIT(tile->across));
    }
}

/* Gives the bytes of the vector at a point that lie within a ragged line. */
static Value bytes_left(Emitter *e, const SharedTile *tile, const Point *point)
{
    Context *ctx = e->ctx;
    Expr left = expr_sub(ctx, e->kernel->extents[tile->along], point->at[tile->along]);
    return emit_word(
        e, expr_min(ctx, expr_scale(ctx, left, dtype_bytes(tile->dtype)), expr_int(ctx, VECTOR_BYTES)));
}

/* All that is computed is loaded before any of it is stored, so that the loads travel together. A tile that
 * does not exist must not even look up its place. */
void source_load_if(Emitter *e, const TileSource *source, Value stage, Point origin, Expr thread,
                    Value exists)
{
    Context *ctx = e->ctx;
    Gen *g = e->g;
    const SharedTile *tile = &source->tile;
    bool is_ragged = has_ragged_lines(e->lowering, source);
    int width = is_ragged ? VECTOR_BYTES / dtype_bytes(tile->dtype) : copied_width(e->kernel, tile);
    Expr var = kernel_var(ctx, e->kernel, tile->along);
    Scalar load = source->scalar->dtype == tile->dtype ? matrix_gather(ctx, source->scalar, var) : NULL;
    load = is_ragged ? source->scalar : load;
    bool branches = !load || load->index->has_value || load->mask->has_value;
    Cover cover = cover_tile(e, tile, width, thread);
    Point start = tile_point(e, origin, tile->along, cover.position, is_ragged ? 1 : width);
    Value read = is_ragged ? bytes_left(e, tile, &start) : gen_int(g, VECTOR_BYTES);
    Value address = gen_opi(g, OP_ADD, stage, source->offset);
    struct {
        SharedPlace place;
        Value guard, value;
    } *rounds = arena_alloc(&ctx->arena, tile->lines * sizeof *rounds), *round = rounds;
    GEN_IF (g, gen_both(g, cover.takes_part, branches ? exists : ALWAYS)) {
        for (int first = 0; first < tile->lines; first += cover.lines, round++) {
            Expr line = expr_offset(ctx, cover.line, first);
            Point point = tile_point(e, start, tile->across, line, 1);
            round->guard = point.guard = emit_condition(e, expr_less(ctx, line, expr_int(ctx, tile->lines)));
            round->place = shared_tile_place(e, tile, address, tile->across, line, cover.position);
            if (!load) {
                round->value = compute_vector(e, source, &point);
                continue;
            }
            Place from = emit_place(e, &point, load->index, load->mask,
                                    ROLE_BIT(tile->along) | ROLE_BIT(tile->across));
            from.mask = gen_both(g, from.mask, exists);
            GEN_IF (g, round->guard)
                gpu_copy_part_async(g, gen_opi(g, OP_ADD, round->place.address, round->place.offset),
                                    launch_argument(e, load->number), from, VECTOR_BYTES, read);
        }
        for (; rounds < round && !load; rounds++)
            GEN_IF (g, rounds->guard)
                store_vector(g, source, rounds->place, rounds->value);
    }
}

void source_load_by_threads(Emitter *e, const TileSource *source, Value stage, Point origin, Expr thread)
{
    source_load_if(e, source, stage, origin, thread, ALWAYS);
}

MmaOperand source_operand(Gen *g, const TileSource *source, Value stage)
{
    return (MmaOperand){&source->tile, .address = gen_opi(g, OP_ADD, stage, source->offset)};
}
