/* Stores rows of 16-bit elements that may start anywhere, by aligned vectors. A warp stages 16 rows in shared
 * memory, each as far past a multiple of 16 bytes as it will lie in global memory:
 *
 *   |   head | body: whole vectors | tail   |
 *
 * The head and the tail go element by element. Stores that fill only part of a sector are dear, so a row is
 * as long as there is room for. */
#ifndef TG_BACKEND_GPU_TILE_REALIGN_H
#define TG_BACKEND_GPU_TILE_REALIGN_H

#include "backend/gpu/tile/layout.h"

enum {
    REALIGNED_ROWS = 16,
    REALIGNED_COLUMNS = 128,
    REALIGNED_PITCH = 2 * REALIGNED_COLUMNS + VECTOR_BYTES, /* in bytes */
    REALIGNED_BYTES = REALIGNED_ROWS * REALIGNED_PITCH
};

/* Whether the kernel does nothing but store `value` at every point, in contiguous rows. */
bool only_stores_rows(Context *ctx, const Kernel *kernel, Scalar value);

/* A part of what such a kernel stores, of up to REALIGNED_COLUMNS. */
typedef struct {
    Emitter *e;
    Value address; /* of the staging */
    Point origin;
    int columns;
    Expr lane;
} Realigned;

/* Stages neighbours of one row, at that position within the part. */
void realigned_put(const Realigned *part, Position at, Value values);

/* The whole warp calls it, once all is staged. */
void realigned_store(const Realigned *part);

#endif
