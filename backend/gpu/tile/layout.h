/* Tiles in registers and in shared memory. A layout turns the number of a thread or of an element into index
 * expressions, which the simplifier then splits into one address for a thread and constant offsets. */
#ifndef TG_BACKEND_GPU_TILE_LAYOUT_H
#define TG_BACKEND_GPU_TILE_LAYOUT_H

#include "backend/gpu/grid.h"

typedef struct {
    Expr row, column;
} Position;

/* The position that the modes give to a number. */
Position modes_at(Context *ctx, const Mode *modes, Expr number);

/* Appends a slower mode. */
void modes_add(Mode *modes, Mode mode);

/* The accumulators of `m_tiles` by `columns / atom->n` atoms, as one warp holds them. */
RegLayout accumulator_layout(const MmaAtom *atom, int m_tiles, int columns);

/* The rows or the columns that all threads cover together. */
int layout_rows(const RegLayout *layout);
int layout_columns(const RegLayout *layout);

/* The bits of a lane's number that change its columns. Lanes that differ only in those share their rows. */
int layout_row_lanes(const Gen *g, const RegLayout *layout);

/* Moves a point by `offset` along a role, where it gets `width` neighbours, and finds which are inside. */
Point tile_point(Emitter *e, Point point, Role role, Expr offset, int width);

/* A thread's share of a tile. Two 16-bit elements share a register, as the tensor cores want them. */
typedef struct {
    RegLayout layout;
    Expr thread;        /* its number in the layout */
    Role rows, columns; /* of the kernel, that the layout's axes stand for */
    DType dtype;
    int count; /* of vectors */
    Variable *registers;
} RegTile;

/* The new tile holds zeros. */
RegTile reg_tile_new(Gen *g, RegLayout layout, Expr thread, Role rows, Role columns, DType dtype);
Value reg_tile_get(Gen *g, const RegTile *tile, int vector);
void reg_tile_set(Gen *g, const RegTile *tile, int vector, Value value);
void reg_tile_fill(Gen *g, const RegTile *tile, Value element);
void reg_tile_add(Gen *g, const RegTile *tile, const RegTile *addend);

/* The same registers as vectors of 16 bytes, for moving them without regard to their positions. */
RegTile reg_tile_flat(RegTile tile);

/* Keeps what computes the tile before this point, and what uses it after. It must follow the wait for a
 * wgmma, since the compilers take the instruction itself to give the results. */
void reg_tile_pin(Gen *g, const RegTile *tile);

/* Makes ptxas believe that every register is used. It serializes a wgmma that has dead results. */
void reg_tile_keep_alive(Emitter *e, const RegTile *tile);

/* A thread numbers its own rows from 0. These give their count, the one of a vector, and the first vector of
 * one. */
int reg_tile_row_count(const RegTile *tile);
int reg_tile_row(const RegTile *tile, int vector);
int reg_tile_row_start(const RegTile *tile, int row);

Position reg_tile_position(Context *ctx, const RegTile *tile, int vector);
Point reg_tile_point(Emitter *e, const RegTile *tile, Point origin, int vector);

enum { SWIZZLE_BYTES = 128, SWIZZLE_LINES = 8, SWIZZLE_PERIOD = SWIZZLE_LINES * SWIZZLE_BYTES };

/* A tile in shared memory is made of lines, each contiguous. Either layout puts the same 16 bytes of eight
 * neighbouring lines into different banks:
 *
 *   padded    The lines lie an odd number of 16-byte chunks apart.
 *   swizzled  The lines are cut into panels of 128 bytes. Within a panel, chunk c of line l lies at
 *             128 l + 16 (c ^ l % 8). TMA writes this layout, and wgmma reads it. Narrow panels have 64
 * bytes, and the chunk then lies at 64 l + 16 (c ^ l / 2 % 4). */
typedef struct {
    DType dtype;
    Role along, across; /* a line, and the lines */
    bool is_swizzled;
    int length, lines;
    bool has_narrow_panels;
} SharedTile;

static inline int shared_tile_panel_bytes(const SharedTile *tile)
{
    return tile->has_narrow_panels ? SWIZZLE_BYTES / 2 : SWIZZLE_BYTES;
}

/* `sizes` has one for each role. */
SharedTile shared_tile_sized(SharedTile tile, const int *sizes);
int shared_tile_bytes(const SharedTile *tile);

/* Where the element lies that is at `at` along `role`, and at `other` along the tile's other role. */
SharedPlace shared_tile_place(Emitter *e, const SharedTile *tile, Value address, Role role, Expr at,
                              Expr other);

/* The bytes to such an element, before any swizzle. */
int shared_tile_offset(const SharedTile *tile, Role role, int at, int other);

/* Every thread stores its share. The two tiles have the same roles. */
void reg_tile_store(Emitter *e, const RegTile *tile, const SharedTile *target, Value address);

/* Threads cover a shared tile some lines at a time, with a vector each. */
typedef struct {
    Expr line, position; /* of this thread in the first round */
    Value takes_part;    /* NULL if all threads do */
    int lines;           /* of a round */
} Cover;

Cover cover_tile(Emitter *e, const SharedTile *tile, int width, Expr thread);

#endif
