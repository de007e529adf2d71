#include "runtime/ranks/rendezvous.h"

#include "runtime/error.h"
#include "runtime/host.h"
#include "runtime/ranks/message.h"

#include <errno.h>
#include <inttypes.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { RETRY_MICROSECONDS = 10000, GREETING_SECONDS = 2, MOST_LISTED = 16, NAME_BYTES = TG_HOST_BYTES + 16 };

typedef struct {
    union {
        struct sockaddr any;
        struct sockaddr_un local;
        struct sockaddr_in6 widest;
    };
    socklen_t length;
    char name[NAME_BYTES];
} Address;

/* Rank 0 listens on every interface, since its name may mean loopback to itself alone; unless the user named
 * that. */
static TgStatus resolve(const TgMembership *self, Address *address, TgError *error)
{
    char host[TG_HOST_BYTES], service[sizeof "65535"];
    int port;
    TG_TRY(tg_find_rendezvous(self, host, &port, error));
    snprintf(service, sizeof service, "%d", port);
    snprintf(address->name, sizeof address->name, "%s:%d", host, port);
    struct addrinfo hints = {.ai_family = strchr(host, ':') ? AF_INET6 : AF_INET,
                             .ai_socktype = SOCK_STREAM,
                             .ai_flags = AI_PASSIVE},
                    *found;
    bool is_loopback = strcmp(host, "localhost") == 0 || strcmp(host, "::1") == 0 ||
                       strncmp(host, "127.", strlen("127.")) == 0;
    int result = getaddrinfo(self->rank || is_loopback ? host : NULL, service, &hints, &found);
    if (result != 0)
        return TG_FAIL(error, TG_ERROR_DEVICE, "cannot find the machine of rank 0, '%s': %s", host,
                       gai_strerror(result));
    memcpy(&address->widest, found->ai_addr, found->ai_addrlen);
    address->length = found->ai_addrlen;
    freeaddrinfo(found);
    return TG_OK;
}

/* A name that starts with NUL is in no file system, so nothing is left behind. */
static void name_local(const TgMembership *self, Address *address)
{
    address->local.sun_family = AF_UNIX;
    int length = snprintf(address->local.sun_path + 1, sizeof address->local.sun_path - 1,
                          "tg-ranks-%u-%" PRIx64, getuid(), self->job);
    address->length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    snprintf(address->name, sizeof address->name, "@%s", address->local.sun_path + 1);
}

/* Only the same user may be at the other end of a Unix socket. */
static bool adopt(int socket, const Address *address)
{
    if (address->any.sa_family != AF_UNIX)
        return setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0;
    struct ucred peer;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 &&
           peer.uid == geteuid();
}

static TgStatus fail_absent(TgWorld *world, TgError *error)
{
    TgError list = {""};
    int absent = 0;
    for (int rank = 1; rank < world->self.size; rank++)
        if (world->peers[rank].fd < 0 && absent++ < MOST_LISTED)
            tg_say_more(&list, "%s%d", absent > 1 ? ", " : "", rank);
    return tg_world_fail(world, error, "rank%s %s%s did not arrive within %" PRId64 " s (TG_TIMEOUT)",
                         absent > 1 ? "s" : "", list.message, absent > MOST_LISTED ? ", ..." : "",
                         world->timeout);
}

/* A caller that does not greet as a rank is hung up on. */
static TgStatus accept_ranks(TgWorld *world, int listener, const Address *address, double deadline,
                             TgError *error)
{
    for (int arrived = 1; arrived < world->self.size;) {
        if (tg_host_seconds() >= deadline)
            return fail_absent(world, error);
        if (poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, tg_milliseconds_until(deadline)) <= 0)
            continue;
        int socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (socket < 0 && (errno == EMFILE || errno == ENFILE))
            return tg_world_fail(world, error, "rank 0 cannot accept more ranks: %s", strerror(errno));
        if (socket < 0)
            continue;
        TgMessage greeting;
        if (!adopt(socket, address) ||
            !tg_receive_message(socket, tg_host_seconds() + GREETING_SECONDS, &greeting)) {
            close(socket);
        } else if (greeting.rank < 1 || greeting.rank >= world->self.size ||
                   world->peers[greeting.rank].fd >= 0) {
            close(socket);
            return tg_world_fail(world, error, "an unexpected rank %d came to %s; is another job using it?",
                                 greeting.rank, address->name);
        } else {
            world->peers[greeting.rank].fd = socket;
            arrived++;
        }
    }
    return TG_OK;
}

static TgStatus listen_for_ranks(TgWorld *world, const Address *address, double deadline, TgError *error)
{
    int listener = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    bool listens =
        listener >= 0 && setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        bind(listener, &address->any, address->length) == 0 && listen(listener, world->self.size) == 0;
    TgStatus status = listens ? accept_ranks(world, listener, address, deadline, error)
                              : tg_world_fail(world, error, "rank 0 cannot listen on %s: %s", address->name,
                                              strerror(errno));
    if (listener >= 0)
        close(listener);
    return status;
}

static TgStatus call_first_rank(TgWorld *world, const Address *address, double deadline, TgError *error)
{
    struct timeval patience = {.tv_sec = world->timeout};
    int cause;
    do {
        int own = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (own >= 0 && setsockopt(own, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) == 0 &&
            connect(own, &address->any, address->length) == 0 && adopt(own, address) &&
            tg_send_text(own, world->self.rank, false, "")) {
            world->peers[0].fd = own;
            return TG_OK;
        }
        cause = errno;
        if (own >= 0)
            close(own);
        usleep(RETRY_MICROSECONDS);
    } while (tg_host_seconds() < deadline);
    return tg_world_fail(world, error, "rank 0 did not arrive at %s within %" PRId64 " s (TG_TIMEOUT): %s",
                         address->name, world->timeout, strerror(cause));
}

TgStatus tg_rendezvous(TgWorld *world, TgError *error)
{
    Address address = {0};
    if (world->self.is_local)
        name_local(&world->self, &address);
    else
        TG_TRY(resolve(&world->self, &address, error));
    double deadline = tg_host_seconds() + (double)world->timeout;
    return (world->self.rank ? call_first_rank : listen_for_ranks)(world, &address, deadline, error);
}
