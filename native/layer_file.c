#include "layer_file.h"

#include "file_io.h"
#include "workers.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

static int read_and_close(int fd, void *buffer, size_t length, uint64_t offset)
{
    int error = read_exactly(fd, buffer, length, offset);
    close(fd);
    return error;
}

static int read_chunk(const struct layer_file *file, uint64_t chunk, void *buffer, size_t length,
                      uint64_t offset)
{
    char name[24];
    snprintf(name, sizeof name, "%" PRIu64, chunk);
    int fd = openat(file->fd, name, O_RDONLY | O_CLOEXEC);
    if (fd >= 0 && read_and_close(fd, buffer, length, offset) == 0) {
        __atomic_store_n(&file->was_read[chunk], 1, __ATOMIC_RELAXED);
        return 0;
    }

    worker_begin_stall();
    fd = file->fetch(file->context, chunk);
    worker_end_stall();
    return fd < 0 ? fd : read_and_close(fd, buffer, length, offset);
}

int layer_file_read(const struct layer_file *file, void *buffer, size_t length, uint64_t offset,
                    enum read_mode mode)
{
    if (mode == READ_NOWAIT)
        return !file->fetch && read_if_cached(file->fd, buffer, length, offset) ? 0 : -EAGAIN;
    int error = 0;
    if (!file->fetch) {
        error = read_exactly(file->fd, buffer, length, offset);
        if (mode == READ_AND_DROP)
            posix_fadvise(file->fd, offset, length, POSIX_FADV_DONTNEED);
        return error;
    }
    for (size_t done = 0, step; done < length && !error; done += step) {
        uint64_t chunk = (offset + done) / CACHE_CHUNK_BYTES, within = (offset + done) % CACHE_CHUNK_BYTES;
        step = min_u64(length - done, CACHE_CHUNK_BYTES - within);
        error = read_chunk(file, chunk, (char *)buffer + done, step, within);
    }
    return error;
}
