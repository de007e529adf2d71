/* Goes through the steps of a call in the order in which they run. */
#include "runtime/context.h"
#include "runtime/error.h"

TgStatus tg_context_walk(TgContext *context, int first, int count, TgVisitor visit, void *user, void *stream,
                         TgError *error)
{
    for (int i = first; i < first + count; i++)
        TG_TRY(visit(user, context, i, stream, error));
    return TG_OK;
}
