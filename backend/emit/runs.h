/* Stores that join the values of a run of rows (Store.run). A skeleton keeps the totals, and makes these
 * stores apart from the others. */
#ifndef TG_BACKEND_EMIT_RUNS_H
#define TG_BACKEND_EMIT_RUNS_H

#include "backend/emit/emit.h"

typedef VEC(const Store *) RunStores;

/* Takes them out of the lowering's kernel, which keeps their scalars. */
RunStores lowering_take_runs(Lowering *lowering);

/* `point` is in the first row of the run. */
void emit_run_total(Emitter *e, const Point *point, const Store *store, Value total);

#endif
