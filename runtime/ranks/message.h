/* What ranks send to each other over their sockets. */
#ifndef TG_RUNTIME_RANKS_MESSAGE_H
#define TG_RUNTIME_RANKS_MESSAGE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TG_MESSAGE_TEXT_BYTES = 1000 };

/* Its first field changes with its layout. */
typedef struct {
    uint64_t format;
    int32_t rank, is_failure;
    uint64_t attached_bytes; /* that follow it */
    char text[TG_MESSAGE_TEXT_BYTES];
} TgMessage;

bool tg_send_bytes(int socket, const void *data, size_t bytes);
bool tg_send_message(int socket, int rank, TgMessage *message, const void *attachment);
bool tg_send_text(int socket, int rank, bool is_failure, const char *text);

/* These are false at the end of the stream, at the deadline, or for what is no message. The caller receives
 * a message's attachment. */
bool tg_receive_bytes(int socket, double deadline, void *data, size_t bytes);
bool tg_receive_message(int socket, double deadline, TgMessage *message);

int tg_milliseconds_until(double deadline);

#endif
