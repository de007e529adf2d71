#ifndef TG_PASSES_LAYOUT_BIASES_H
#define TG_PASSES_LAYOUT_BIASES_H

#include "passes/pipeline.h"

void lay_out_biases(Unit *unit);

#endif
