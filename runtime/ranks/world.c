/* Each agreement is one message to rank 0 and one back. A failure travels the same way, and ends the
 * connection. */
#include "runtime/ranks/world.h"

#include "runtime/error.h"
#include "runtime/host.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* The others wait a little longer than rank 0, which can tell them who is late. */
enum { DEFAULT_TIMEOUT_SECONDS = 600, MOST_TIMEOUT_SECONDS = 1000000, GRACE_SECONDS = 2 };

int tg_milliseconds_until(double deadline)
{
    double left = deadline - tg_host_seconds();
    return left > 0 ? (int)(1e3 * left) + 1 : 0;
}

bool tg_send_message(int socket, int rank, TgMessage *message)
{
    message->format = TG_MESSAGE_FORMAT;
    message->rank = rank;
    for (size_t done = 0; done < sizeof *message;) {
        ssize_t sent = send(socket, (const char *)message + done, sizeof *message - done, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR)
            return false;
        done += sent > 0 ? (size_t)sent : 0;
    }
    return true;
}

bool tg_receive_message(int socket, double deadline, TgMessage *message)
{
    for (size_t done = 0; done < sizeof *message;) {
        if (poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, tg_milliseconds_until(deadline)) == 0)
            return false;
        ssize_t got = recv(socket, (char *)message + done, sizeof *message - done, MSG_DONTWAIT);
        if (got == 0 || (got < 0 && errno != EINTR && errno != EAGAIN))
            return false;
        done += got > 0 ? (size_t)got : 0;
    }
    message->text[sizeof message->text - 1] = '\0';
    return message->format == TG_MESSAGE_FORMAT;
}

static void hang_up(TgWorld *world, TgMessage *last_word)
{
    for (struct pollfd *peer = world->peers; peer < world->peers + world->self.size; peer++) {
        if (peer->fd >= 0 && last_word)
            tg_send_message(peer->fd, world->self.rank, last_word);
        if (peer->fd >= 0)
            close(peer->fd);
        peer->fd = -1;
    }
}

static TgStatus repeat_failure(const TgWorld *world, TgError *error)
{
    return TG_FAIL(error, TG_ERROR_DEVICE, "%s", world->failure.message);
}

TgStatus tg_world_fail(TgWorld *world, TgError *error, const char *format, ...)
{
    if (!world->has_failed) {
        va_list list;
        va_start(list, format);
        tg_say_more_list(&world->failure, format, list);
        va_end(list);
        world->has_failed = true;
        TgMessage message = {.is_failure = true};
        memcpy(message.text, world->failure.message, sizeof message.text - 1);
        hang_up(world, &message);
    }
    return repeat_failure(world, error);
}

/* The peer has hung up, perhaps after saying why. */
static TgStatus mourn(TgWorld *world, int rank, TgError *error)
{
    for (TgMessage message; tg_receive_message(world->peers[rank].fd, 0, &message);)
        if (message.is_failure)
            return tg_world_fail(world, error, "%s", message.text);
    return tg_world_fail(world, error, "rank %d has died or lost its connection", rank);
}

/* Waits until the deadline for a message from `awaited`, unless that is TG_NONE. Fails if any other peer is
 * gone. */
static TgStatus listen_to(TgWorld *world, int awaited, double deadline, TgError *error)
{
    for (int rank = 0; rank < world->self.size; rank++)
        world->peers[rank].events = POLLRDHUP | (rank == awaited ? POLLIN : 0);
    while (poll(world->peers, (nfds_t)world->self.size, tg_milliseconds_until(deadline)) < 0)
        if (errno != EINTR)
            return tg_world_fail(world, error, "rank %d cannot wait for the others: %s", world->self.rank,
                                 strerror(errno));
    for (int rank = 0; rank < world->self.size; rank++)
        if (world->peers[rank].revents && rank != awaited)
            return mourn(world, rank, error);
    return TG_OK;
}

static TgStatus hear(TgWorld *world, int rank, double deadline, const char *intent, TgMessage *message,
                     TgError *error)
{
    TG_TRY(listen_to(world, rank, deadline, error));
    if (!world->peers[rank].revents)
        return tg_world_fail(world, error,
                             "rank %d %s, but rank %d did not follow within %" PRId64 " s (TG_TIMEOUT)",
                             world->self.rank, intent, rank, world->timeout);
    if (!tg_receive_message(world->peers[rank].fd, deadline, message))
        return mourn(world, rank, error);
    return message->is_failure ? tg_world_fail(world, error, "%s", message->text) : TG_OK;
}

static TgStatus preside(TgWorld *world, TgMessage *own, double deadline, TgError *error)
{
    for (int rank = 1; rank < world->self.size; rank++) {
        TgMessage other;
        TG_TRY(hear(world, rank, deadline, own->text, &other, error));
        if (strcmp(other.text, own->text) != 0)
            return tg_world_fail(world, error, "the ranks disagree: rank 0 %s, but rank %d %s", own->text,
                                 rank, other.text);
    }
    for (int rank = 1; rank < world->self.size; rank++)
        if (!tg_send_message(world->peers[rank].fd, 0, own))
            return mourn(world, rank, error);
    return TG_OK;
}

TgStatus tg_world_agree(TgWorld *world, const char *intent, void *payload, size_t bytes, TgError *error)
{
    if (world->has_failed)
        return repeat_failure(world, error);
    TgMessage message = {0};
    snprintf(message.text, sizeof message.text, "%s", intent);
    double deadline = tg_host_seconds() + (double)world->timeout;
    if (world->self.rank == 0) {
        if (bytes)
            memcpy(message.payload, payload, bytes);
        return preside(world, &message, deadline, error);
    }
    if (!tg_send_message(world->peers[0].fd, world->self.rank, &message))
        return mourn(world, 0, error);
    TG_TRY(hear(world, 0, deadline + GRACE_SECONDS, intent, &message, error));
    if (bytes)
        memcpy(payload, message.payload, bytes);
    return TG_OK;
}

TgStatus tg_world_watch(TgWorld *world, double start, TgError *error)
{
    if (world->has_failed)
        return repeat_failure(world, error);
    TG_TRY(listen_to(world, TG_NONE, 0, error));
    if (tg_host_seconds() - start < (double)world->timeout)
        return TG_OK;
    return tg_world_fail(world, error,
                         "rank %d has waited %" PRId64
                         " s (TG_TIMEOUT) for a collective: another rank is stuck or stopped",
                         world->self.rank, world->timeout);
}

void tg_world_close(TgWorld *world)
{
    tg_world_agree(world, "has finished", NULL, 0, NULL);
    hang_up(world, NULL);
    free(world);
}

TgStatus tg_world_open(const TgMembership *self, uint64_t build, TgWorld **world, TgError *error)
{
    int64_t timeout = DEFAULT_TIMEOUT_SECONDS;
    TG_TRY(tg_host_setting("TG_TIMEOUT", 1, MOST_TIMEOUT_SECONDS, &timeout, error));
    TgWorld *opened = calloc(1, sizeof *opened + (size_t)self->size * sizeof *opened->peers);
    if (!opened)
        return TG_NO_MEMORY(error);
    opened->self = *self;
    opened->timeout = timeout;
    for (int rank = 0; rank < self->size; rank++)
        opened->peers[rank].fd = -1;
    TgError intent;
    tg_say(&intent, "runs build %016" PRIx64 " for %d ranks", build, self->size);
    TgStatus status = tg_world_connect(opened, error);
    if (status == TG_OK)
        status = tg_world_agree(opened, intent.message, NULL, 0, error);
    if (status == TG_OK) {
        *world = opened;
    } else {
        hang_up(opened, NULL);
        free(opened);
    }
    return status;
}
