#include "fuse_front.h"

#include "file_io.h"
#include "workers.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/fuse.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define NOTIFY_RESEND 7     /* newer than Debian 12's headers */
#define PROTOCOL_MINOR 31   /* all that we use */
#define CACHE_SECONDS 86400 /* a node never changes, and fuse_remove tells the kernel when it goes */
#define NAME_BYTES 24
/* Where in a worker's buffer a request goes, so that the data of a write starts on a page. */
#define REQUEST_START (BLOCK_BYTES - sizeof(struct fuse_in_header) - sizeof(struct fuse_write_in))

struct node {
    uint64_t id;
    struct disk *disk;
    enum fuse_kind kind;
    unsigned requests;
};

static struct {
    int fd;
    pthread_mutex_t lock; /* guards the table and each node's `requests` */
    pthread_cond_t node_idle;
    struct node **nodes; /* sorted by id */
    size_t count;
} folder = {.fd = -1, .lock = PTHREAD_MUTEX_INITIALIZER, .node_idle = PTHREAD_COND_INITIALIZER};

/* The index of the first node whose id is at least `id`. Needs the lock. */
static size_t position_of(uint64_t id)
{
    size_t low = 0, high = folder.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (folder.nodes[middle]->id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct node *borrow_node(uint64_t id)
{
    pthread_mutex_lock(&folder.lock);
    size_t at = position_of(id);
    struct node *node = at < folder.count && folder.nodes[at]->id == id ? folder.nodes[at] : NULL;
    if (node)
        node->requests++;
    pthread_mutex_unlock(&folder.lock);
    return node;
}

static void return_node(struct node *node)
{
    pthread_mutex_lock(&folder.lock);
    if (--node->requests == 0)
        pthread_cond_broadcast(&folder.node_idle);
    pthread_mutex_unlock(&folder.lock);
}

/* A reply, or with `unique` 0 a notification whose code is in `status`. */
static int send_message(int fd, uint64_t unique, int status, const void *body, size_t length)
{
    struct fuse_out_header header = {.len = sizeof header + length, .error = status, .unique = unique};
    struct iovec parts[] = {{&header, sizeof header}, {(void *)body, length}};
    return writev(fd, parts, 2) < 0 ? -errno : 0;
}

/* Each handler below overwrites the request's body with the reply's, and returns its length or -errno. */
union body {
    struct fuse_init_in init;
    struct fuse_open_in open;
    struct fuse_read_in read;
    struct fuse_write_in write;
    struct fuse_fallocate_in fallocate;
    struct fuse_setattr_in setattr;
    struct fuse_init_out init_reply;
    struct fuse_entry_out entry_reply;
    struct fuse_attr_out attr_reply;
    struct fuse_open_out open_reply;
    struct fuse_write_out write_reply;
    struct fuse_statfs_out statfs_reply;
};

static bool is_memory(const struct node *node)
{
    return node->kind == FUSE_MEMORY || node->kind == FUSE_MEMORY_WRITE_OPEN;
}

static bool opens_for_writing(const struct node *node)
{
    return node->kind == FUSE_DISK || node->kind == FUSE_MEMORY_WRITE_OPEN;
}

/* Modes are open to all: the folder is root's alone, and a VMM sees only what is bound into its jail. */
static struct fuse_attr attributes(const struct node *node)
{
    if (!node)
        return (struct fuse_attr){.ino = FUSE_ROOT_ID, .mode = S_IFDIR | 0500, .nlink = 2};
    return (struct fuse_attr){
        .ino = node->id,
        .size = disk_size(node->disk),
        .blocks = disk_size(node->disk) / SECTOR_BYTES,
        .mode = S_IFREG | (opens_for_writing(node) ? 0666 : 0444),
        .nlink = 1,
        .blksize = BLOCK_BYTES,
    };
}

static ssize_t report_attributes(const struct node *node, union body *body)
{
    body->attr_reply = (struct fuse_attr_out){.attr_valid = CACHE_SECONDS, .attr = attributes(node)};
    return sizeof body->attr_reply;
}

static ssize_t negotiate(union body *body)
{
    body->init_reply = (struct fuse_init_out){
        .major = FUSE_KERNEL_VERSION,
        .minor = PROTOCOL_MINOR,
        .max_readahead = body->init.max_readahead,
        .flags = body->init.flags &
                 (FUSE_ASYNC_READ | FUSE_ASYNC_DIO | FUSE_BIG_WRITES | FUSE_MAX_PAGES | FUSE_PARALLEL_DIROPS),
        .max_background = 1024,
        .congestion_threshold = 1024,
        .max_write = PIECE_BYTES,
        .max_pages = MAX_REQUEST_BYTES / BLOCK_BYTES,
    };
    return sizeof body->init_reply;
}

static ssize_t look_up(union body *body)
{
    char *end;
    uint64_t id = strtoull((char *)body, &end, 10);
    struct node *node = *end ? NULL : borrow_node(id);
    if (!node)
        return -ENOENT;
    body->entry_reply = (struct fuse_entry_out){
        .nodeid = id, .entry_valid = CACHE_SECONDS, .attr_valid = CACHE_SECONDS, .attr = attributes(node)};
    return_node(node);
    return sizeof body->entry_reply;
}

/* The offset that a listing resumes from is the next node id. */
static ssize_t list_nodes(union body *body)
{
    size_t room = min_u64(body->read.size, MAX_REQUEST_BYTES), length = 0;
    pthread_mutex_lock(&folder.lock);
    for (size_t at = position_of(body->read.offset);
         at < folder.count && length + FUSE_NAME_OFFSET + NAME_BYTES <= room; at++) {
        struct fuse_dirent *entry = (struct fuse_dirent *)((char *)body + length);
        uint64_t id = folder.nodes[at]->id;
        *entry = (struct fuse_dirent){.ino = id, .off = id + 1, .type = S_IFREG >> 12};
        entry->namelen = snprintf(entry->name, NAME_BYTES, "%" PRIu64, id);
        length += FUSE_DIRENT_SIZE(entry);
    }
    pthread_mutex_unlock(&folder.lock);
    return length;
}

static ssize_t serve_folder(uint32_t opcode, union body *body)
{
    switch (opcode) {
    case FUSE_INIT:
        return negotiate(body);
    case FUSE_LOOKUP:
        return look_up(body);
    case FUSE_GETATTR:
        return report_attributes(NULL, body);
    case FUSE_OPENDIR:
        body->open_reply = (struct fuse_open_out){0};
        return sizeof body->open_reply;
    case FUSE_READDIR:
        return list_nodes(body);
    case FUSE_RELEASEDIR:
    case FUSE_DESTROY:
        return 0;
    default:
        return -ENOSYS;
    }
}

static ssize_t open_file(const struct node *node, union body *body)
{
    if ((body->open.flags & O_ACCMODE) != O_RDONLY && !opens_for_writing(node))
        return -EROFS;
    body->open_reply =
        (struct fuse_open_out){.open_flags = is_memory(node) ? FOPEN_KEEP_CACHE : FOPEN_DIRECT_IO};
    return sizeof body->open_reply;
}

static ssize_t read_file(const struct node *node, union body *body)
{
    uint64_t size = disk_size(node->disk), offset = min_u64(body->read.offset, size);
    size_t length = min_u64(min_u64(body->read.size, MAX_REQUEST_BYTES), size - offset);
    return disk_read(node->disk, body, length, offset) ?: (ssize_t)length;
}

static ssize_t write_file(const struct node *node, union body *body)
{
    uint32_t length = body->write.size;
    int error = disk_write(node->disk, &body->write + 1, length, body->write.offset);
    body->write_reply = (struct fuse_write_out){.size = length};
    return error ?: (ssize_t)sizeof body->write_reply;
}

static ssize_t punch_hole(const struct node *node, const struct fuse_fallocate_in *request)
{
    /* Report success and keep the bytes: QEMU punches the pages that its guest frees out of this file,
     * although its mapping is private and the file is every clone's memory. */
    if (is_memory(node))
        return 0;
    if (!(request->mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE)))
        return -EOPNOTSUPP;
    return disk_discard(node->disk, request->length, request->offset);
}

/* QEMU tells its guest a disk's size only after truncating the file to it. Nothing else can be set. */
static ssize_t keep_size(const struct node *node, union body *body)
{
    const struct fuse_setattr_in *request = &body->setattr;
    if ((request->valid & (FATTR_SIZE | FATTR_MODE | FATTR_UID | FATTR_GID)) != FATTR_SIZE ||
        request->size != attributes(node).size)
        return -EPERM;
    return report_attributes(node, body);
}

static ssize_t serve_file(const struct node *node, uint32_t opcode, union body *body)
{
    switch (opcode) {
    case FUSE_GETATTR:
        return report_attributes(node, body);
    case FUSE_OPEN:
        return open_file(node, body);
    case FUSE_READ:
        return read_file(node, body);
    case FUSE_WRITE:
        return write_file(node, body);
    case FUSE_FSYNC:
        return disk_flush_for_guest(node->disk);
    case FUSE_FALLOCATE:
        return punch_hole(node, &body->fallocate);
    case FUSE_SETATTR:
        return keep_size(node, body);
    case FUSE_RELEASE:
        return 0;
    default:
        return -ENOSYS; /* after which the kernel stops asking */
    }
}

static void serve(void *request, void *buffer)
{
    (void)buffer;
    const struct fuse_in_header header = *(struct fuse_in_header *)request;
    union body *body = (union body *)((char *)request + sizeof header);
    struct node *node;
    ssize_t result;

    if (header.opcode == FUSE_FORGET || header.opcode == FUSE_BATCH_FORGET || header.opcode == FUSE_INTERRUPT)
        return;
    if (header.opcode == FUSE_STATFS) {
        body->statfs_reply = (struct fuse_statfs_out){.st = {.bsize = BLOCK_BYTES, .namelen = NAME_BYTES}};
        result = sizeof body->statfs_reply;
    } else if (header.nodeid <= FUSE_ROOT_ID) {
        result = serve_folder(header.opcode, body);
    } else if ((node = borrow_node(header.nodeid))) {
        result = serve_file(node, header.opcode, body);
        return_node(node);
    } else {
        result = -ESTALE;
    }
    /* This fails only if the caller has died, and then nobody wants the answer. */
    send_message(folder.fd, header.unique, result < 0 ? result : 0, body, result < 0 ? 0 : result);
}

static void *take(void *buffer)
{
    char *request = (char *)buffer + REQUEST_START;
    while (read(folder.fd, request, WORKER_BUFFER_BYTES - REQUEST_START) < 0)
        if (errno != EINTR && errno != ENOENT)
            return NULL; /* unmounted */
    return request;
}

int fuse_serve(int fd)
{
    static struct workers workers = {.take = take, .serve = serve};
    folder.fd = fd;
    return workers_start(&workers);
}

int fuse_resend(int fd)
{
    return send_message(fd, 0, NOTIFY_RESEND, NULL, 0);
}

int fuse_add(uint64_t id, struct disk *disk, enum fuse_kind kind)
{
    struct node *node = malloc(sizeof *node), **nodes = NULL;
    pthread_mutex_lock(&folder.lock);
    if (node && (nodes = reallocarray(folder.nodes, folder.count + 1, sizeof *nodes))) {
        folder.nodes = nodes;
        size_t at = position_of(id);
        memmove(&nodes[at + 1], &nodes[at], (folder.count++ - at) * sizeof *nodes);
        nodes[at] = node;
        *node = (struct node){.id = id, .disk = disk, .kind = kind};
    }
    pthread_mutex_unlock(&folder.lock);
    if (!nodes)
        free(node);
    return nodes ? 0 : -ENOMEM;
}

void fuse_remove(uint64_t id)
{
    pthread_mutex_lock(&folder.lock);
    size_t at = position_of(id);
    if (at < folder.count && folder.nodes[at]->id == id) {
        struct node *node = folder.nodes[at];
        memmove(&folder.nodes[at], &folder.nodes[at + 1], (--folder.count - at) * sizeof *folder.nodes);
        while (node->requests)
            pthread_cond_wait(&folder.node_idle, &folder.lock);
        free(node);
    }
    pthread_mutex_unlock(&folder.lock);

    /* Fails if the kernel never looked the name up, in which case it has nothing to forget. */
    struct {
        struct fuse_notify_inval_entry_out entry;
        char name[NAME_BYTES];
    } forget = {.entry.parent = FUSE_ROOT_ID};
    forget.entry.namelen = snprintf(forget.name, sizeof forget.name, "%" PRIu64, id);
    send_message(folder.fd, 0, FUSE_NOTIFY_INVAL_ENTRY, &forget,
                 sizeof forget.entry + forget.entry.namelen + 1);
}
