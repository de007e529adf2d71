/* Makes the steps of one schedule, and the temporaries between them. */
#ifndef TG_PASSES_FUSION_STEPS_H
#define TG_PASSES_FUSION_STEPS_H

#include "passes/pipeline.h"

typedef struct {
    const Unit *unit;
    Map globals; /* from a Global to its Buffer */
} Planner;

Buffer *buffer_new(Context *ctx, BufferKind kind, const char *name, const Type *type);

/* The schedule has its graph and its inputs. `targets` has a buffer for each output of the graph. */
void schedule_fill(const Planner *planner, Schedule *schedule, Buffer **targets);

#endif
