/* Combines values over a team of threads: by shuffles, then through shared memory, then over the cluster. */
#ifndef TG_BACKEND_GPU_TEAM_H
#define TG_BACKEND_GPU_TEAM_H

#include "backend/emit/emit.h"

/* The members are `stride` threads apart. With a stride, the teams fill the block between them. */
typedef struct {
    int size, stride;
    int cluster; /* each of its blocks must then wait for the others before it ends */
} Team;

typedef struct {
    Prim combiner;
    DType dtype;
    Value value;
} Partial;

/* Every thread of the block calls it, outside any loop. Each gets its team's totals. */
void team_reduce(Emitter *e, Team team, Partial *partials, int count);

#endif
