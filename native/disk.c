#include "disk.h"

#include "file_io.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

struct disk {
    uint64_t size;
    bool uncached;
    atomic_uint failures;
    atomic_bool was_used;

    pthread_rwlock_t layers_lock; /* shared by requests; guards the next three */
    const struct layer_stack *sealed;
    struct upper **uppers;
    size_t upper_count;

    /* One writer at a time costs nothing: the host's filesystem locks the file for each write anyway. */
    pthread_mutex_t write_lock;
};

struct disk *disk_open(uint64_t size, const struct layer_stack *sealed, bool uncached)
{
    struct disk *disk = malloc(sizeof *disk);
    if (disk)
        *disk = (struct disk){
            .size = size,
            .uncached = uncached,
            .layers_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP,
            .sealed = sealed,
            .write_lock = PTHREAD_MUTEX_INITIALIZER,
        };
    return disk;
}

void disk_close(struct disk *disk)
{
    free(disk->uppers);
    free(disk);
}

int disk_set_layers(struct disk *disk, const struct layer_stack *sealed, struct upper *const *uppers,
                    size_t count)
{
    struct upper **copy = calloc(count + 1, sizeof *copy);
    if (!copy)
        return -ENOMEM;
    for (size_t i = 0; i < count; i++)
        copy[i] = uppers[i];

    pthread_rwlock_wrlock(&disk->layers_lock);
    free(disk->uppers);
    disk->sealed = sealed;
    disk->uppers = copy;
    disk->upper_count = count;
    pthread_rwlock_unlock(&disk->layers_lock);
    return 0;
}

uint64_t disk_size(const struct disk *disk)
{
    return disk->size;
}

unsigned disk_take_failures(struct disk *disk)
{
    return atomic_exchange(&disk->failures, 0);
}

static int noting(struct disk *disk, enum disk_failure kind, int error)
{
    if (error)
        disk->failures |= kind;
    return error;
}

bool disk_was_used(struct disk *disk)
{
    return atomic_exchange(&disk->was_used, false);
}

static bool in_bounds(const struct disk *disk, uint64_t length, uint64_t offset)
{
    return offset <= disk->size && length <= disk->size - offset;
}

/* Read through the lowest `depth` upper layers. Needs layers_lock. */
static int read_through(struct disk *disk, size_t depth, char *buffer, uint64_t length, uint64_t offset)
{
    if (depth == 0)
        return stack_read(disk->sealed, buffer, length, offset, disk->uncached);
    int fd, error = 0;
    struct mapping run;
    for (uint64_t done = 0; done < length && !error; done += run.length) {
        if (!upper_locate(disk->uppers[depth - 1], offset + done, length - done, &run, &fd))
            error = read_through(disk, depth - 1, buffer + done, run.length, run.offset);
        else if (run.zeroed)
            memset(buffer + done, 0, run.length);
        else
            error = read_exactly(fd, buffer + done, run.length, run.file_offset);
    }
    return error;
}

int disk_read(struct disk *disk, void *buffer, uint64_t length, uint64_t offset)
{
    if (!in_bounds(disk, length, offset))
        return -EINVAL;
    atomic_store_explicit(&disk->was_used, true, memory_order_relaxed);
    pthread_rwlock_rdlock(&disk->layers_lock);
    int error = read_through(disk, disk->upper_count, buffer, length, offset);
    pthread_rwlock_unlock(&disk->layers_lock);
    return noting(disk, DISK_READ_FAILED, error);
}

static int patch_block(struct disk *disk, const char *data, uint64_t length, uint64_t offset)
{
    char block[BLOCK_BYTES];
    uint64_t within = offset % BLOCK_BYTES;
    int error = read_through(disk, disk->upper_count, block, sizeof block, offset - within);
    if (error)
        return error;
    if (data)
        memcpy(block + within, data, length);
    else
        memset(block + within, 0, length);
    return upper_write(disk->uppers[disk->upper_count - 1], block, sizeof block, offset - within);
}

/* NULL `data` stands for zeros. */
static int change(struct disk *disk, const char *data, uint64_t length, uint64_t offset)
{
    if (!in_bounds(disk, length, offset))
        return -EINVAL;
    atomic_store_explicit(&disk->was_used, true, memory_order_relaxed);
    pthread_rwlock_rdlock(&disk->layers_lock);
    pthread_mutex_lock(&disk->write_lock);
    bool writable = disk->upper_count;
    int error = writable ? 0 : -EROFS;
    for (uint64_t done = 0, step; done < length && !error; done += step) {
        const char *piece = data ? data + done : NULL;
        uint64_t at = offset + done, left = length - done;
        if (at % BLOCK_BYTES || left < BLOCK_BYTES) {
            step = min_u64(left, BLOCK_BYTES - at % BLOCK_BYTES);
            error = patch_block(disk, piece, step, at);
        } else {
            step = left - left % BLOCK_BYTES;
            error = upper_write(disk->uppers[disk->upper_count - 1], piece, step, at);
        }
    }
    pthread_mutex_unlock(&disk->write_lock);
    pthread_rwlock_unlock(&disk->layers_lock);
    return writable ? noting(disk, DISK_WRITE_FAILED, error) : error;
}

int disk_write(struct disk *disk, const void *data, uint64_t length, uint64_t offset)
{
    return change(disk, data, length, offset);
}

int disk_discard(struct disk *disk, uint64_t length, uint64_t offset)
{
    return change(disk, NULL, length, offset);
}

int disk_flush(struct disk *disk)
{
    int error = 0;
    pthread_rwlock_rdlock(&disk->layers_lock);
    for (size_t i = 0; i < disk->upper_count && !error; i++)
        error = upper_flush(disk->uppers[i]);
    pthread_rwlock_unlock(&disk->layers_lock);
    return error;
}

int disk_flush_for_guest(struct disk *disk)
{
    return noting(disk, DISK_WRITE_FAILED, disk_flush(disk));
}
