/* Reduces the ranks' parts on the host, in the order of the ranks, so that each gets the same bits. */
#ifndef TG_RUNTIME_RANKS_COMBINE_H
#define TG_RUNTIME_RANKS_COMBINE_H

#include "runtime/device.h"

/* `parts` has `part_bytes` bytes from each rank. */
void tg_combine(const TgCollective *collective, char *target, const char *parts, size_t part_bytes,
                int ranks);

#endif
