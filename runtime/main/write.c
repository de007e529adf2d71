/* A file is written beside its place and renamed into it. A device or a pipe is written as it is. */
#include "runtime/main/write.h"

#include "runtime/error.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define PARTIAL_PREFIX ".tg-partial-"

enum { PERMISSIONS = 0777, NEW_FILE_PERMISSIONS = 0666, PARTIAL_BYTES = PATH_MAX + 64 };

typedef struct {
    char target[PATH_MAX]; /* with links followed, so that a link stays one */
    char folder[PATH_MAX];
    bool is_special;
    mode_t permissions;
} Place;

static TgStatus fail_write(const char *path, int cause, TgError *error)
{
    return TG_FAIL(error, TG_ERROR_FILE, "cannot write '%s': %s", path, strerror(cause));
}

static TgStatus locate(Place *place, const char *path, TgError *error)
{
    struct stat status;
    bool exists = stat(path, &status) == 0;
    if (exists && S_ISDIR(status.st_mode))
        return fail_write(path, EISDIR, error);
    if (!realpath(path, place->target) && snprintf(place->target, PATH_MAX, "%s", path) >= PATH_MAX)
        return fail_write(path, ENAMETOOLONG, error);
    const char *slash = strrchr(place->target, '/');
    snprintf(place->folder, PATH_MAX, "%.*s", slash ? (int)(slash - place->target) + 1 : 2,
             slash ? place->target : "./");
    mode_t mask = umask(0);
    umask(mask);
    place->is_special = exists && !S_ISREG(status.st_mode);
    place->permissions = exists ? status.st_mode & PERMISSIONS : NEW_FILE_PERMISSIONS & ~mask;
    if ((exists && access(path, W_OK) != 0) || (!place->is_special && access(place->folder, W_OK) != 0))
        return fail_write(path, errno, error);
    return TG_OK;
}

TgStatus tg_check_writable(const char *path, TgError *error)
{
    Place place;
    return locate(&place, path, error);
}

/* Closes the descriptor. */
static TgStatus fill(int descriptor, const char *path, TgWriter writer, const void *user, TgError *error)
{
    FILE *stream = descriptor < 0 ? NULL : fdopen(descriptor, "w");
    if (!stream) {
        int cause = errno;
        if (descriptor >= 0)
            close(descriptor);
        return fail_write(path, cause, error);
    }
    TgStatus status = writer(stream, user, error);
    bool has_failed = fflush(stream) == EOF || ferror(stream) || (fsync(descriptor) != 0 && errno != EINVAL);
    if (status == TG_OK && has_failed)
        status = fail_write(path, errno, error);
    if (fclose(stream) == EOF && status == TG_OK)
        status = fail_write(path, errno, error);
    return status;
}

/* A file without a name vanishes if the process is killed, so this names it only once it is whole: by its
 * inode's number, which no other file has. Where the system can't do that, `partial` stays empty. */
static TgStatus write_unnamed(const Place *place, const char *path, TgWriter writer, const void *user,
                              char *partial, TgError *error)
{
    int descriptor = open(place->folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0);
    if (descriptor < 0)
        return TG_OK;
    fchmod(descriptor, place->permissions);
    TgStatus status = fill(fcntl(descriptor, F_DUPFD_CLOEXEC, 0), path, writer, user, error);
    struct stat file;
    if (status == TG_OK && fstat(descriptor, &file) == 0) {
        char source[PATH_MAX];
        snprintf(source, sizeof source, "/proc/self/fd/%d", descriptor);
        snprintf(partial, PARTIAL_BYTES, "%s" PARTIAL_PREFIX "%ju", place->folder, (uintmax_t)file.st_ino);
        if (linkat(AT_FDCWD, source, AT_FDCWD, partial, AT_SYMLINK_FOLLOW) != 0)
            partial[0] = '\0';
    }
    close(descriptor);
    return status;
}

TgStatus tg_write_file(const char *path, TgWriter writer, const void *user, TgError *error)
{
    Place place;
    TG_TRY(locate(&place, path, error));
    if (place.is_special)
        return fill(open(path, O_WRONLY | O_CLOEXEC), path, writer, user, error);
    char partial[PARTIAL_BYTES] = "";
    TG_TRY(write_unnamed(&place, path, writer, user, partial, error));
    TgStatus status = TG_OK;
    if (!partial[0]) {
        snprintf(partial, sizeof partial, "%s" PARTIAL_PREFIX "XXXXXX", place.folder);
        int descriptor = mkostemp(partial, O_CLOEXEC);
        if (descriptor < 0)
            return fail_write(path, errno, error);
        fchmod(descriptor, place.permissions);
        status = fill(descriptor, path, writer, user, error);
    }
    if (status == TG_OK && rename(partial, place.target) != 0)
        status = fail_write(path, errno, error);
    if (status != TG_OK)
        unlink(partial);
    return status;
}

void tg_write_json_string(FILE *stream, const char *text)
{
    fputc('"', stream);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        fprintf(stream, *c < ' ' ? "\\u%04x" : *c == '"' || *c == '\\' ? "\\%c" : "%c", *c);
    fputc('"', stream);
}
