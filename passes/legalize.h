/* Which matrix products the legalize pass turns into reductions. */
#ifndef TG_PASSES_LEGALIZE_H
#define TG_PASSES_LEGALIZE_H

#include "ir/graph.h"
#include "ir/target.h"

/* Whether the matmul is too thin for tiles, or of a type that has no tiled kernel. */
bool product_is_reduction(const Target *target, const Node *matmul);

#endif
