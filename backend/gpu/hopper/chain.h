/* What the chain kernel's producer and consumers share. */
#ifndef TG_BACKEND_GPU_HOPPER_CHAIN_H
#define TG_BACKEND_GPU_HOPPER_CHAIN_H

#include "backend/gpu/hopper/attention.h"

enum { MAX_LINKS = 2, NOTE_BYTES = 4 };

/* A tile at its place in a stage. */
typedef struct {
    Tile tile;
    int offset;
} Slot;

/* Its weights are `core` where `mask` holds, else 0. */
typedef struct {
    Scalar core;
    Expr mask;
    Slot values; /* without a map if they are also the right operand of a product */
} Weighing;

/* It walks its tiles as attention does. The ring of queries holds every left operand, and that of keys all
 * the rest. Notes are the parts of the weights that depend on the key alone, which the producer works out. */
typedef struct {
    Flash flash;
    ScalarList products, results, notes;
    Slot lefts[MAX_LINKS], rights[MAX_LINKS];
    Weighing weighings[MAX_LINKS];
    int notes_offset; /* also the bytes of the stage's tiles */
} Chained;

void chain_consume(const Chained *chain, Value warp);

#endif
