#include "ext4_cache.h"

#include "file_io.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BLOCK_BYTES 4096
#define CACHED_BLOCKS 2048
#define BUCKETS (2 * CACHED_BLOCKS)
#define RUN_BLOCKS 256 /* the most in one write */

struct block {
    uint64_t number;
    bool dirty;
    struct block *next_in_bucket;
    char data[BLOCK_BYTES];
};

struct cache {
    struct struct_io_channel channel;
    int fd;
    uint64_t disk_blocks;
    size_t count;
    struct block *buckets[BUCKETS];
    struct block blocks[CACHED_BLOCKS];
    char run[RUN_BLOCKS][BLOCK_BYTES];
};

static int by_number(const void *left, const void *right)
{
    uint64_t a = (*(struct block *const *)left)->number, b = (*(struct block *const *)right)->number;
    return (a > b) - (a < b);
}

/* A block stays dirty until it is written, so a failure that libext2fs ignores comes back at the flush. */
static errcode_t write_back(struct cache *cache)
{
    struct block *dirty[CACHED_BLOCKS];
    size_t count = 0;
    for (size_t i = 0; i < cache->count; i++)
        if (cache->blocks[i].dirty)
            dirty[count++] = &cache->blocks[i];
    qsort(dirty, count, sizeof *dirty, by_number);

    for (size_t i = 0, length; i < count; i += length) {
        uint64_t first = dirty[i]->number, most = min_u64(count - i, RUN_BLOCKS);
        for (length = 0; length < most && dirty[i + length]->number == first + length; length++)
            memcpy(cache->run[length], dirty[i + length]->data, BLOCK_BYTES);
        int error = write_exactly(cache->fd, cache->run, length * BLOCK_BYTES, first * BLOCK_BYTES);
        if (error)
            return -error;
    }
    for (size_t i = 0; i < count; i++)
        dirty[i]->dirty = false;
    return 0;
}

/* A full cache is emptied whole. Nearly all of it is files' data, and the rest is soon read again. */
static errcode_t obtain_block(struct cache *cache, uint64_t number, bool to_overwrite, struct block **result)
{
    struct block **bucket = &cache->buckets[number % BUCKETS];
    for (*result = *bucket; *result; *result = (*result)->next_in_bucket)
        if ((*result)->number == number)
            return 0;

    if (number >= cache->disk_blocks) /* not EIO, since the filesystem is at fault rather than the disk */
        return EXT2_ET_BAD_BLOCK_NUM;
    errcode_t error;
    if (cache->count == CACHED_BLOCKS) {
        if ((error = write_back(cache)))
            return error;
        memset(cache->buckets, 0, sizeof cache->buckets);
        cache->count = 0;
    }
    struct block *block = &cache->blocks[cache->count];
    if (!to_overwrite && (error = -read_exactly(cache->fd, block->data, BLOCK_BYTES, number * BLOCK_BYTES)))
        return error;
    block->number = number;
    block->next_in_bucket = *bucket;
    *result = *bucket = block;
    cache->count++;
    return 0;
}

/* Reads `into` or writes `from`. The channel's blocks may be smaller than ours, and a negative count is
 * bytes. */
static errcode_t transfer(io_channel channel, uint64_t first, int count, char *into, const char *from)
{
    uint64_t offset = first * channel->block_size;
    uint64_t length = count < 0 ? -(int64_t)count : (int64_t)count * channel->block_size;
    for (uint64_t done = 0, piece; done < length; done += piece) {
        uint64_t number = (offset + done) / BLOCK_BYTES, within = (offset + done) % BLOCK_BYTES;
        piece = min_u64(length - done, BLOCK_BYTES - within);
        struct block *block;
        errcode_t error = obtain_block(channel->private_data, number, from && piece == BLOCK_BYTES, &block);
        if (error)
            return error;
        if (from) {
            memcpy(block->data + within, from + done, piece);
            block->dirty = true;
        } else {
            memcpy(into + done, block->data + within, piece);
        }
    }
    return 0;
}

static errcode_t read_blocks64(io_channel channel, unsigned long long first, int count, void *data)
{
    return transfer(channel, first, count, data, NULL);
}

static errcode_t write_blocks64(io_channel channel, unsigned long long first, int count, const void *data)
{
    return transfer(channel, first, count, NULL, data);
}

static errcode_t read_blocks(io_channel channel, unsigned long first, int count, void *data)
{
    return read_blocks64(channel, first, count, data);
}

static errcode_t write_blocks(io_channel channel, unsigned long first, int count, const void *data)
{
    return write_blocks64(channel, first, count, data);
}

static errcode_t set_block_size(io_channel channel, int block_bytes)
{
    channel->block_size = block_bytes;
    return 0;
}

static errcode_t flush(io_channel channel)
{
    struct cache *cache = channel->private_data;
    return write_back(cache) ?: fsync(cache->fd) ? errno : 0;
}

static errcode_t open_channel(const char *name, int flags __attribute__((unused)), io_channel *channel)
{
    off_t disk_bytes = lseek(atoi(name), 0, SEEK_END);
    if (disk_bytes < 0)
        return errno;
    struct cache *cache = calloc(1, sizeof *cache);
    if (!cache)
        return ENOMEM;
    cache->fd = atoi(name);
    cache->disk_blocks = disk_bytes / BLOCK_BYTES;
    cache->channel = (struct struct_io_channel){
        .magic = EXT2_ET_MAGIC_IO_CHANNEL,
        .manager = &ext4_cache_manager,
        .block_size = EXT2_MIN_BLOCK_SIZE,
        .refcount = 1,
        .private_data = cache,
    };
    *channel = &cache->channel;
    return 0;
}

static errcode_t close_channel(io_channel channel)
{
    if (--channel->refcount == 0)
        free(channel->private_data);
    return 0;
}

struct struct_io_manager ext4_cache_manager = {
    .magic = EXT2_ET_MAGIC_IO_MANAGER,
    .name = "write-back cache",
    .open = open_channel,
    .close = close_channel,
    .set_blksize = set_block_size,
    .read_blk = read_blocks,
    .write_blk = write_blocks,
    .flush = flush,
    .read_blk64 = read_blocks64,
    .write_blk64 = write_blocks64,
};
