/* Stands in for the layers that this build lacks. */
#include <stdlib.h>

#include "backend/backend.h"
#include "driver/explain.h"
#include "driver/interpret.h"
#include "driver/verify.h"
#include "ir/base/embedded.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
#ifdef NO_BACKEND
ObjectList backend_objects(const Plan *plan, const BackendOptions *options)
{
    fail(plan->module->ctx, "this build has no back end");
}
const char *backend_llvm_text(const Plan *plan, const BackendOptions *options)
{
    fail(plan->module->ctx, "this build has no back end");
}
const char *backend_ptx_text(const Plan *plan, const BackendOptions *options)
{
    fail(plan->module->ctx, "this build has no back end");
}
#endif
#ifdef NO_RUNTIME
const EmbeddedFile CARRIED_FILES[1];
const char *explain_text(Session *session)
{
    fail(&session->ctx, "this build has no runtime");
}
int verify_main(Session *session, int argc, char **argv)
{
    fail(&session->ctx, "this build has no runtime");
}
int interpret_main(Session *session, int argc, char **argv)
{
    fail(&session->ctx, "this build has no runtime or no interpreter");
}
#endif
#ifdef NO_PASSES
#include "ir/print.h"
const Pass PIPELINE[1];
const Pass *pass_find(const char *name)
{
    return NULL;
}
void pass_run(const Pass *pass, Unit *unit)
{
}
const char *unit_text(const Unit *unit)
{
    return module_text(unit->module);
}
#endif
#ifdef NO_FRONTEND
Program frontend_load(Context *ctx, const char *path, const FrontendOptions *options)
{
    fail(ctx, "this build has no front end");
}
#endif
