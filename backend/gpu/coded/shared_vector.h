/* The vector that multiplies quantized weights, which each block computes into its shared memory. */
#ifndef TG_BACKEND_GPU_CODED_SHARED_VECTOR_H
#define TG_BACKEND_GPU_CODED_SHARED_VECTOR_H

#include "backend/gpu/coded/band.h"

/* A plane is padded with zeros to whole spans. Of each 32 inputs, a lane's four pairs make one 16-byte
 * vector. */
typedef struct {
    ScalarList norms; /* the reductions that it depends on, each after those that it needs */
    const Codes *codes;
    int inputs; /* one after another, of so many of those codes */
    Emitter *e;
    Value address;
    /* This thread's part. */
    Point *points;
    Value *starts;
    int count, width;
} SharedVector;

int vector_plane_bytes(const Codes *codes);
int vector_bytes(const Codes *codes); /* of one input */

/* Fills in all but the first three fields. */
void vector_place(SharedVector *vector, Emitter *e);
void vector_start_loads(const SharedVector *vector, bool only_constants);

/* Every thread calls it, and can then read the whole vector. It also defines the norms. */
void vector_compute(const SharedVector *vector);

#endif
