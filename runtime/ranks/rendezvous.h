/* Connects each rank to rank 0: by a Unix socket if all are on one machine, else by TCP. */
#ifndef TG_RUNTIME_RANKS_RENDEZVOUS_H
#define TG_RUNTIME_RANKS_RENDEZVOUS_H

#include "runtime/ranks/world.h"

/* Fills the world's `peers`. */
TgStatus tg_rendezvous(TgWorld *world, TgError *error);

#endif
