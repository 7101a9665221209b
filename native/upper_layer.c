#include "upper_layer.h"

#include "file_io.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A map entry is 0 if the layer lacks the block. Otherwise it is the block's slot (its offset in the file,
 * in blocks; the header is slot 0), with ZEROED on top while the block is discarded. */
#define ZEROED 0x80000000U
#define SLOT(entry) ((entry) & ~ZEROED)
#define PAGE_ENTRIES 1024U
#define PAGE_BYTES (PAGE_ENTRIES * sizeof(uint32_t))

/* Pages of the map exist only where the guest has written. */
struct map_page {
    _Atomic uint32_t entries[PAGE_ENTRIES];
    size_t number;
    bool unsaved;
    struct map_page *next_unsaved;
};

struct page_copy {
    size_t number;
    uint32_t entries[PAGE_ENTRIES];
};

struct upper {
    struct upper_files files;
    uint32_t next_slot;
    atomic_bool empty;

    pthread_mutex_t map_lock; /* guards changes to entries, and the next three */
    bool data_unsynced;
    size_t unsaved_count;
    struct map_page *unsaved;

    pthread_mutex_t flush_lock; /* guards the next two */
    bool folder_synced;
    int lost_data_error;

    size_t page_count;
    struct map_page *_Atomic pages[];
};

static struct map_page *obtain_page(struct upper *upper, size_t number)
{
    struct map_page *page = upper->pages[number];
    if (!page && (page = calloc(1, sizeof *page))) {
        page->number = number;
        upper->pages[number] = page;
    }
    return page;
}

static uint32_t entry_of(const struct upper *upper, uint64_t block)
{
    struct map_page *page = upper->pages[block / PAGE_ENTRIES];
    return page ? page->entries[block % PAGE_ENTRIES] : 0;
}

/* Needs map_lock. */
static void mark_unsaved(struct upper *upper, struct map_page *page)
{
    if (page->unsaved)
        return;
    page->unsaved = true;
    page->next_unsaved = upper->unsaved;
    upper->unsaved = page;
    upper->unsaved_count++;
}

static void publish(struct upper *upper, struct map_page *page, size_t first, const uint32_t *entries,
                    size_t count)
{
    pthread_mutex_lock(&upper->map_lock);
    for (size_t i = 0; i < count; i++) {
        if (entries[i] == page->entries[first + i])
            continue;
        atomic_store_explicit(&page->entries[first + i], entries[i], memory_order_release);
        mark_unsaved(upper, page);
        if (SLOT(entries[i]) >= upper->next_slot)
            upper->next_slot = SLOT(entries[i]) + 1;
    }
    upper->data_unsynced = true;
    upper->empty = false;
    pthread_mutex_unlock(&upper->map_lock);
}

static int load_live_map(struct upper *upper)
{
    int fd = upper->files.live_map_fd;
    for (off_t offset = 0;; offset += PAGE_BYTES) {
        if ((offset = lseek(fd, offset, SEEK_DATA)) < 0)
            return errno == ENXIO ? 0 : -errno;
        size_t number = offset / PAGE_BYTES;
        offset = number * PAGE_BYTES;
        if (number >= upper->page_count)
            return -EBADMSG;
        uint32_t entries[PAGE_ENTRIES] = {0}; /* the file may stop within its last page */
        if (pread(fd, entries, sizeof entries, offset) < 0)
            return -errno;
        struct map_page *page = obtain_page(upper, number);
        if (!page)
            return -ENOMEM;
        publish(upper, page, 0, entries, PAGE_ENTRIES);
    }
}

int upper_open(const struct upper_files *files, uint64_t size, struct upper **result)
{
    if (size % BLOCK_BYTES || size / BLOCK_BYTES >= SLOT(~0U))
        return -EINVAL;
    size_t page_count = (size / BLOCK_BYTES + PAGE_ENTRIES - 1) / PAGE_ENTRIES;
    struct upper *upper = calloc(1, sizeof *upper + page_count * sizeof upper->pages[0]);
    if (!upper)
        return -ENOMEM;
    upper->files = *files;
    upper->next_slot = 1;
    upper->empty = true;
    upper->page_count = page_count;
    pthread_mutex_init(&upper->map_lock, NULL);
    pthread_mutex_init(&upper->flush_lock, NULL);

    int error = load_live_map(upper);
    if (error)
        upper_close(upper);
    else
        *result = upper;
    return error;
}

void upper_close(struct upper *upper)
{
    for (size_t i = 0; i < upper->page_count; i++)
        free(upper->pages[i]);
    free(upper);
}

/* Whether `entry`, `distance` blocks after `first`, is part of the same run. */
static bool same_run(uint32_t first, uint32_t entry, uint64_t distance)
{
    if (first & ZEROED)
        return entry & ZEROED;
    return entry == (first ? first + distance : 0);
}

bool upper_locate(const struct upper *upper, uint64_t offset, uint64_t length, struct mapping *run, int *fd)
{
    uint64_t block = offset / BLOCK_BYTES, blocks = 1;
    uint32_t first = entry_of(upper, block);
    while ((block + blocks) * BLOCK_BYTES < offset + length &&
           same_run(first, entry_of(upper, block + blocks), blocks))
        blocks++;
    *run = (struct mapping){
        .offset = offset,
        .length = min_u64((block + blocks) * BLOCK_BYTES - offset, length),
        .file_offset = (uint64_t)SLOT(first) * BLOCK_BYTES + offset % BLOCK_BYTES,
        .zeroed = first & ZEROED,
    };
    *fd = upper->files.data_fd;
    return first != 0;
}

/* Write `data` to the entries' slots or, without data, give the slots' space back to the host. */
static int store_blocks(struct upper *upper, const uint32_t *entries, size_t count, const char *data)
{
    for (size_t i = 0, run; i < count; i += run) {
        uint64_t slot = SLOT(entries[i]);
        for (run = 1; slot && i + run < count && SLOT(entries[i + run]) == slot + run;)
            run++;
        int fd = upper->files.data_fd, error = 0;
        if (data)
            error = write_exactly(fd, data + i * BLOCK_BYTES, run * BLOCK_BYTES, slot * BLOCK_BYTES);
        else if (slot) /* If this fails the space stays taken, and the map still says zeros. */
            fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, slot * BLOCK_BYTES, run * BLOCK_BYTES);
        if (error)
            return error;
    }
    return 0;
}

static int write_within_page(struct upper *upper, const char *data, uint64_t block, size_t count)
{
    struct map_page *page = obtain_page(upper, block / PAGE_ENTRIES);
    if (!page)
        return -ENOMEM;
    size_t first = block % PAGE_ENTRIES;
    uint32_t entries[PAGE_ENTRIES], next_slot = upper->next_slot;
    bool changed = false;
    for (size_t i = 0; i < count; i++) {
        uint32_t old = page->entries[first + i];
        entries[i] = data ? (SLOT(old) ?: next_slot++) : old | ZEROED;
        changed |= entries[i] != old;
    }

    /* Data, then map, so that a kill at any point leaves each block either old or new. */
    int error = store_blocks(upper, entries, count, data);
    if (!error && changed)
        error = write_exactly(upper->files.live_map_fd, entries, count * sizeof *entries,
                              block * sizeof *entries);
    if (!error)
        publish(upper, page, first, entries, count);
    return error;
}

int upper_write(struct upper *upper, const void *data, uint64_t length, uint64_t offset)
{
    int error = 0;
    for (uint64_t done = 0, blocks; done < length && !error; done += blocks * BLOCK_BYTES) {
        uint64_t block = (offset + done) / BLOCK_BYTES;
        blocks = min_u64((length - done) / BLOCK_BYTES, PAGE_ENTRIES - block % PAGE_ENTRIES);
        error = write_within_page(upper, data ? (const char *)data + done : NULL, block, blocks);
    }
    return error;
}

/* Copy the unsaved pages now, since later writes may add entries whose data this flush will not cover. */
static int take_unsaved(struct upper *upper, struct page_copy **copies, size_t *count, bool *data_unsynced)
{
    pthread_mutex_lock(&upper->map_lock);
    *copies = reallocarray(NULL, upper->unsaved_count + 1, sizeof **copies);
    if (*copies) {
        for (struct map_page *page = upper->unsaved; page; page = page->next_unsaved, ++*count) {
            (*copies)[*count].number = page->number;
            memcpy((*copies)[*count].entries, (const void *)page->entries, PAGE_BYTES);
            page->unsaved = false;
        }
        *data_unsynced = upper->data_unsynced;
        upper->data_unsynced = false;
        upper->unsaved = NULL;
        upper->unsaved_count = 0;
    }
    pthread_mutex_unlock(&upper->map_lock);
    return *copies ? 0 : -ENOMEM;
}

static void put_back_unsaved(struct upper *upper, const struct page_copy *copies, size_t count)
{
    pthread_mutex_lock(&upper->map_lock);
    for (size_t i = 0; i < count; i++)
        mark_unsaved(upper, upper->pages[copies[i].number]);
    pthread_mutex_unlock(&upper->map_lock);
}

static int save_map(struct upper *upper, const struct page_copy *copies, size_t count)
{
    int fd = upper->files.saved_map_fd;
    for (size_t i = 0; i < count; i++) {
        int error = write_exactly(fd, copies[i].entries, PAGE_BYTES, copies[i].number * PAGE_BYTES);
        if (error)
            return error;
    }
    if (fdatasync(fd) || (!upper->folder_synced && fsync(upper->files.folder_fd)))
        return -errno;
    upper->folder_synced = true;
    return 0;
}

int upper_flush(struct upper *upper)
{
    struct page_copy *copies = NULL;
    size_t count = 0;
    bool data_unsynced = false;

    pthread_mutex_lock(&upper->flush_lock);
    int error = upper->lost_data_error ?: take_unsaved(upper, &copies, &count, &data_unsynced);
    /* The kernel drops the pages that it failed to write, so a second fdatasync would succeed and lie. */
    if (!error && data_unsynced && fdatasync(upper->files.data_fd))
        error = upper->lost_data_error = -errno;
    if (!error && count && (error = save_map(upper, copies, count)))
        put_back_unsaved(upper, copies, count);
    pthread_mutex_unlock(&upper->flush_lock);
    free(copies);
    return error;
}

bool upper_is_empty(const struct upper *upper)
{
    return upper->empty;
}

int upper_index(const struct upper *upper, struct layer_index *index)
{
    *index = (struct layer_index){.data_end = (uint64_t)upper->next_slot * BLOCK_BYTES};
    int fd, error = 0;
    for (size_t number = 0; number < upper->page_count; number++) {
        uint64_t offset = (uint64_t)number * PAGE_ENTRIES * BLOCK_BYTES;
        uint64_t end = upper->pages[number] ? offset + PAGE_ENTRIES * BLOCK_BYTES : 0;
        for (struct mapping run; offset < end && !error; offset += run.length)
            if (upper_locate(upper, offset, end - offset, &run, &fd))
                error = index_append(index, run);
    }
    return error;
}
