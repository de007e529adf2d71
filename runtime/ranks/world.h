/* The ranks of a job, each with a connection to rank 0. It carries no tensors: over it they agree on what
 * they are about to do, and learn that one of them is gone. Once anything here fails, all that follows fails
 * alike. */
#ifndef TG_RUNTIME_RANKS_WORLD_H
#define TG_RUNTIME_RANKS_WORLD_H

#include "runtime/ranks/membership.h"

#include <poll.h>

enum { TG_PAYLOAD_BYTES = 128, TG_INTENT_BYTES = 880 };

/* All that is ever sent. Its first field changes with its layout. */
typedef struct {
    uint64_t format;
    int32_t rank, is_failure;
    char text[TG_INTENT_BYTES];
    char payload[TG_PAYLOAD_BYTES];
} TgMessage;

#define TG_MESSAGE_FORMAT UINT64_C(0x01736b6e61726774) /* "tgranks", then the version */

typedef struct {
    TgMembership self;
    int64_t timeout; /* in seconds */
    bool has_failed;
    TgError failure;
    struct pollfd peers[]; /* by rank; -1 where there is no connection */
} TgWorld;

/* Returns once all ranks have come, and have the same `build`. */
TgStatus tg_world_open(const TgMembership *self, uint64_t build, TgWorld **world, TgError *error);

/* Waits until all ranks have finished, unless one has failed. Then frees the world. */
void tg_world_close(TgWorld *world);

/* Returns once every rank has called this with the same `intent`, a phrase such as "calls 'forward' with B =
 * 4". All get rank 0's `bytes` bytes of `payload`. */
TgStatus tg_world_agree(TgWorld *world, const char *intent, void *payload, size_t bytes, TgError *error);

/* For a loop that has waited since `start` for other ranks' work: fails if one is gone or the time is up. */
TgStatus tg_world_watch(TgWorld *world, double start, TgError *error);

/* Tells the others that this rank gives up, and why. Returns TG_ERROR_DEVICE with the world's first failure.
 */
__attribute__((format(printf, 3, 4))) TgStatus tg_world_fail(TgWorld *world, TgError *error,
                                                             const char *format, ...);

/* ---- Between world.c and rendezvous.c */

TgStatus tg_world_connect(TgWorld *world, TgError *error);
bool tg_send_message(int socket, int rank, TgMessage *message);

/* False at the end of the stream, at the deadline, or for what is no message. */
bool tg_receive_message(int socket, double deadline, TgMessage *message);

int tg_milliseconds_until(double deadline);

#endif
