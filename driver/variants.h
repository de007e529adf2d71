/* Builds a program for each architecture that --arch lists. */
#ifndef TG_DRIVER_VARIANTS_H
#define TG_DRIVER_VARIANTS_H

#include "driver/session.h"

/* Gives the object files that define the TgProgram `symbol`. The session has chosen its target, which is the
 * best of the architectures. */
ObjectList variants_build(Session *session, const char *symbol);

#endif
