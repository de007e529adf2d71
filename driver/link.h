/* From a plan to a binary, with the runtime that tgc carries inside. */
#ifndef TG_DRIVER_LINK_H
#define TG_DRIVER_LINK_H

#include "backend/backend.h"
#include "driver/session.h"

/* The name under which the runtime's `main` looks for the program. */
#define EXECUTABLE_SYMBOL "tg_program"

/* Generates code for the session's plan and links it. Returns the path of the result, in the scratch folder.
 */
const char *link_program(Session *session, Emit emit, const char *symbol);

/* The text of runtime/tg.h. */
const char *runtime_header(void);

#endif
