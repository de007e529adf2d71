#include "backend/gpu/tile/layout.h"

#include "backend/gpu/vectors.h"

#define EACH_MODE(mode, modes) \
    for (const Mode *mode = (modes); mode < (modes) + MAX_MODES && mode->size; mode++)

Position modes_at(Context *ctx, const Mode *modes, Expr number)
{
    Position position = {expr_int(ctx, 0), expr_int(ctx, 0)};
    EACH_MODE (mode, modes) {
        Expr size = expr_int(ctx, mode->size), digit = expr_mod(ctx, number, size);
        position.row = expr_add(ctx, position.row, expr_scale(ctx, digit, mode->rows));
        position.column = expr_add(ctx, position.column, expr_scale(ctx, digit, mode->columns));
        number = expr_div(ctx, number, size);
    }
    return position;
}

void modes_add(Mode *modes, Mode mode)
{
    int count = 0;
    EACH_MODE (earlier, modes)
        count++;
    ASSERT(count < MAX_MODES && mode.size > 0);
    modes[count] = mode;
}

RegLayout accumulator_layout(const MmaAtom *atom, int m_tiles, int columns)
{
    ASSERT(columns % atom->n == 0);
    RegLayout layout = atom->accumulators;
    modes_add(layout.vectors, (Mode){columns / atom->n, 0, atom->n});
    modes_add(layout.vectors, (Mode){m_tiles, atom->m, 0});
    return layout;
}

static int farthest(const Mode *modes, bool along_rows)
{
    int distance = 0;
    EACH_MODE (mode, modes)
        distance += (mode->size - 1) * (along_rows ? mode->rows : mode->columns);
    return distance;
}

int layout_rows(const RegLayout *layout)
{
    return farthest(layout->threads, true) + farthest(layout->vectors, true) + 1;
}

int layout_columns(const RegLayout *layout)
{
    return farthest(layout->threads, false) + farthest(layout->vectors, false) + layout->width;
}

int layout_row_lanes(const Gen *g, const RegLayout *layout)
{
    int mask = 0, unit = 1;
    EACH_MODE (mode, layout->threads) {
        mask |= mode->columns ? (mode->size - 1) * unit : 0;
        unit *= mode->size;
    }
    return mask % warp_size(g);
}

Point tile_point(Emitter *e, Point point, Role role, Expr offset, int width)
{
    Expr first = expr_add(e->ctx, point.at[role], offset), extent = e->kernel->extents[role];
    point = width > 1 ? point_along(e, point, role, first, width, NULL) : point_at(point, role, first, NULL);
    Expr tested = expr_is_multiple(extent, width) ? first : point.at[role];
    point.inside[role] = emit_condition(e, expr_less(e->ctx, tested, extent));
    return point;
}

static int vector_registers(const RegTile *tile)
{
    return tile->layout.width / (dtype_is_half(tile->dtype) ? 2 : 1);
}

static int register_count(const RegTile *tile)
{
    return tile->count * vector_registers(tile);
}

RegTile reg_tile_new(Gen *g, RegLayout layout, Expr thread, Role rows, Role columns, DType dtype)
{
    RegTile tile = {layout, thread, rows, columns, dtype, .count = 1};
    EACH_MODE (mode, layout.vectors)
        tile.count *= mode->size;
    ElementType element = dtype_is_half(dtype) ? ELEMENT_I32 : element_for(dtype);
    tile.registers =
        device_ops(g)->registers(g, register_count(&tile), gen_zero(g, (VectorType){element, 1}));
    return tile;
}

Value reg_tile_get(Gen *g, const RegTile *tile, int vector)
{
    ASSERT(vector < tile->count);
    int count = vector_registers(tile);
    Value *parts = NEW_ARRAY(&g->ctx->arena, Value, count);
    for (int i = 0; i < count; i++)
        parts[i] = gen_get(g, tile->registers[vector * count + i]);
    return gen_bitcast(g, gen_join(g, parts, count), element_for(tile->dtype));
}

void reg_tile_set(Gen *g, const RegTile *tile, int vector, Value value)
{
    ASSERT(vector < tile->count);
    int count = vector_registers(tile);
    value = gen_bitcast(g, gen_splat(g, value, tile->layout.width), tile->registers->type.element);
    for (int i = 0; i < count; i++)
        gen_set(g, tile->registers[vector * count + i], gen_element(g, value, i));
}

void reg_tile_fill(Gen *g, const RegTile *tile, Value element)
{
    for (int i = 0; i < register_count(tile); i++)
        gen_set(g, tile->registers[i], element);
}

void reg_tile_add(Gen *g, const RegTile *tile, const RegTile *addend)
{
    for (int vector = 0; vector < tile->count; vector++) {
        Value before = reg_tile_get(g, tile, vector);
        reg_tile_set(g, tile, vector, gen_add(g, before, reg_tile_get(g, addend, vector)));
    }
}

RegTile reg_tile_flat(RegTile tile)
{
    ASSERT(tile.dtype == DTYPE_F32 && register_count(&tile) % VECTOR_WORDS == 0);
    tile.count = register_count(&tile) / VECTOR_WORDS;
    tile.layout = (RegLayout){.width = VECTOR_WORDS};
    return tile;
}

void reg_tile_pin(Gen *g, const RegTile *tile)
{
    int count = register_count(tile);
    Value *values = NEW_ARRAY(&g->ctx->arena, Value, count);
    for (int i = 0; i < count; i++)
        values[i] = gen_get(g, tile->registers[i]);
    device_ops(g)->pin(g, values, count);
    for (int i = 0; i < count; i++)
        gen_set(g, tile->registers[i], values[i]);
}

void reg_tile_keep_alive(Emitter *e, const RegTile *tile)
{
    Gen *g = e->g;
    GEN_IF (g, gen_not(g, opaque_true(e))) {
        Value all = gen_int(g, 0);
        for (int i = 0; i < register_count(tile); i++)
            all = gen_op(g, OP_XOR, all, gen_bitcast(g, gen_get(g, tile->registers[i]), ELEMENT_I32));
        gpu_shared_store(g, device_ops(g)->shared_base(g), 0, all);
    }
}

int reg_tile_row(const RegTile *tile, int vector)
{
    int row = 0, unit = 1;
    EACH_MODE (mode, tile->layout.vectors) {
        row += mode->rows ? vector % mode->size * unit : 0;
        unit *= mode->rows ? mode->size : 1;
        vector /= mode->size;
    }
    return row;
}

int reg_tile_row_count(const RegTile *tile)
{
    return reg_tile_row(tile, tile->count - 1) + 1;
}

int reg_tile_row_start(const RegTile *tile, int row)
{
    ASSERT(row < reg_tile_row_count(tile));
    int vector = 0;
    while (reg_tile_row(tile, vector) != row)
        vector++;
    return vector;
}

Position reg_tile_position(Context *ctx, const RegTile *tile, int vector)
{
    Position own = modes_at(ctx, tile->layout.threads, tile->thread);
    Position step = modes_at(ctx, tile->layout.vectors, expr_int(ctx, vector));
    return (Position){expr_add(ctx, own.row, step.row), expr_add(ctx, own.column, step.column)};
}

Point reg_tile_point(Emitter *e, const RegTile *tile, Point origin, int vector)
{
    Position position = reg_tile_position(e->ctx, tile, vector);
    Point row = tile_point(e, origin, tile->rows, position.row, 1);
    return tile_point(e, row, tile->columns, position.column, tile->layout.width);
}

SharedTile shared_tile_sized(SharedTile tile, const int *sizes)
{
    tile.length = sizes[tile.along];
    tile.lines = sizes[tile.across];
    ASSERT(tile.length * dtype_bytes(tile.dtype) % VECTOR_BYTES == 0);
    ASSERT(!tile.is_swizzled || tile.lines % SWIZZLE_LINES == 0);
    return tile;
}

static int pitch(const SharedTile *tile)
{
    return tile->is_swizzled ? shared_tile_panel_bytes(tile)
                             : tile->length * dtype_bytes(tile->dtype) | VECTOR_BYTES;
}

int shared_tile_bytes(const SharedTile *tile)
{
    int panels = tile->is_swizzled ? (int)ceil_div(tile->length * dtype_bytes(tile->dtype), pitch(tile)) : 1;
    return panels * tile->lines * pitch(tile);
}

int shared_tile_offset(const SharedTile *tile, Role role, int at, int other)
{
    int line = role == tile->along ? other : at,
        byte = (role == tile->along ? at : other) * dtype_bytes(tile->dtype);
    return (byte / pitch(tile) * tile->lines + line) * pitch(tile) + byte % pitch(tile);
}

SharedPlace shared_tile_place(Emitter *e, const SharedTile *tile, Value address, Role role, Expr at,
                              Expr other)
{
    Context *ctx = e->ctx;
    Gen *g = e->g;
    ASSERT(role == tile->along || role == tile->across);
    Expr line = role == tile->along ? other : at;
    Expr byte = expr_scale(ctx, role == tile->along ? at : other, dtype_bytes(tile->dtype));
    Value swizzled = gen_int(g, 0);
    if (tile->is_swizzled) {
        Expr chunk = expr_int(ctx, VECTOR_BYTES), period = expr_int(ctx, pitch(tile) / VECTOR_BYTES);
        Expr turn = expr_div(ctx, line, expr_int(ctx, SWIZZLE_BYTES / pitch(tile)));
        Value phase = emit_index(e, expr_mod(ctx, turn, period));
        swizzled = gen_op(g, OP_XOR, emit_index(e, expr_mod(ctx, expr_div(ctx, byte, chunk), period)), phase);
        Expr panel = expr_div(ctx, byte, expr_int(ctx, pitch(tile)));
        line = expr_add(ctx, line, expr_scale(ctx, panel, tile->lines));
        byte = expr_mod(ctx, byte, chunk);
    }
    Expr offset = expr_add(ctx, expr_scale(ctx, line, pitch(tile)), byte);
    int constant = (int)expr_terms(offset).constant;
    Value own = gen_mad(g, swizzled, VECTOR_BYTES, emit_index(e, expr_offset(ctx, offset, -constant)));
    return (SharedPlace){gen_add(g, address, own), constant, NULL};
}

void reg_tile_store(Emitter *e, const RegTile *tile, const SharedTile *target, Value address)
{
    int width = tile->layout.width, together = target->along == tile->columns ? width : 1;
    for (int vector = 0; vector < tile->count; vector++) {
        Position position = reg_tile_position(e->ctx, tile, vector);
        Value value = emit_convert(e->g, reg_tile_get(e->g, tile, vector), tile->dtype, target->dtype);
        for (int i = 0; i < width; i += together) {
            SharedPlace place = shared_tile_place(e, target, address, tile->rows, position.row,
                                                  expr_offset(e->ctx, position.column, i));
            shared_store(e->g, place, gen_elements(e->g, value, i, together));
        }
    }
}

Cover cover_tile(Emitter *e, const SharedTile *tile, int width, Expr thread)
{
    Context *ctx = e->ctx;
    int vectors = tile->length / width, threads = (int)thread->max + 1;
    ASSERT(vectors <= threads);
    Position own = modes_at(ctx, (Mode[MAX_MODES]){{vectors, 0, width}, {threads, 1, 0}}, thread);
    Cover cover = {own.row, own.column,
                   .lines = threads / vectors < tile->lines ? threads / vectors : tile->lines};
    cover.takes_part = emit_condition(e, expr_less(ctx, cover.line, expr_int(ctx, cover.lines)));
    if (cover.takes_part)
        cover.line = emit_leaf(e, emit_index(e, cover.line), expr_int(ctx, cover.lines));
    return cover;
}
