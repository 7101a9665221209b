#include "ublk_shim.h"

#include "file_io.h"
#include "ublk_abi.h"
#include "workers.h"

#include <errno.h>
#include <liburing.h>
#include <linux/capability.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <sys/syscall.h>
#include <unistd.h>

#define RING_ENTRIES 256
#define COMPLETION_ENTRIES 16384 /* past this the kernel keeps an overflow list, and loses nothing */
/* A disk takes one write at a time. A second can be copied out of its request meanwhile, and any more would
 * only keep workers from other disks. */
#define MAX_WRITERS 2
/* Small writes that follow one another are answered together, which wakes the ring thread once. */
#define BATCH_BYTES (64 << 10)
/* A write that took this long has waited for the host's disk, and every device with it. The ring thread then
 * leaves writes to the workers for so many times as long, which bounds the share of its time that it waits.
 */
#define WAITED_NS 10000000
#define BACKOFF_FACTOR 100
#define DESCRIPTOR_BYTES (QUEUE_DEPTH * sizeof(struct ublksrv_io_desc))

/* A tag is always in one place: the kernel, its queue's held writes, the list to serve, a worker,
 * or the list to submit. */
struct tag {
    struct ublk_queue *queue;
    uint16_t number;
    unsigned command; /* the next one to submit */
    int result;
    STAILQ_ENTRY(tag) link;
};
STAILQ_HEAD(tag_list, tag);

struct ublk_queue {
    int fd;
    struct disk *disk;
    const struct ublksrv_io_desc *descriptors; /* the kernel writes these, one a tag */
    unsigned live_tags;
    int writers; /* writes that are with a worker or on the list to serve */
    struct tag_list held_writes;
    struct tag tags[QUEUE_DEPTH];
};

static struct {
    struct workers workers;
    struct io_uring ring; /* the ring thread's alone, as is the next */
    uint64_t no_writes_until_ns;
    int wake_fd;

    pthread_mutex_t lock; /* guards the rest, and each queue's counts and list */
    int sleepers;         /* workers that wait for has_work, less those already woken */
    sem_t has_work;
    pthread_cond_t tag_ended;
    struct tag_list to_serve;
    struct tag_list to_submit;
} shim = {
    .lock = PTHREAD_MUTEX_INITIALIZER,
    .tag_ended = PTHREAD_COND_INITIALIZER,
    .to_serve = STAILQ_HEAD_INITIALIZER(shim.to_serve),
    .to_submit = STAILQ_HEAD_INITIALIZER(shim.to_submit),
};

static const struct ublksrv_io_desc *request_of(const struct tag *tag)
{
    return &tag->queue->descriptors[tag->number];
}

static bool is_write(const struct tag *tag)
{
    unsigned operation = ublksrv_get_op(request_of(tag));
    return operation != UBLK_IO_OP_READ && operation != UBLK_IO_OP_FLUSH;
}

static uint64_t length_of(const struct tag *tag)
{
    return (uint64_t)request_of(tag)->nr_sectors * SECTOR_BYTES;
}

static uint64_t offset_of(const struct tag *tag)
{
    return request_of(tag)->start_sector * SECTOR_BYTES;
}

/* Moves `length` bytes, which start `done` bytes into the request, by way of `buffer`. */
typedef int piece_mover(const struct tag *tag, void *buffer, uint64_t length, uint64_t done);

static int deliver(const struct tag *tag, void *buffer, uint64_t length, uint64_t done)
{
    return write_exactly(tag->queue->fd, buffer, length, REQUEST_DATA_OFFSET(tag->number) + done);
}

static int read_piece(const struct tag *tag, void *buffer, uint64_t length, uint64_t done)
{
    return disk_read(tag->queue->disk, buffer, length, offset_of(tag) + done)
               ?: deliver(tag, buffer, length, done);
}

static int read_piece_nowait(const struct tag *tag, void *buffer, uint64_t length, uint64_t done)
{
    bool cached = disk_read_nowait(tag->queue->disk, buffer, length, offset_of(tag) + done);
    return cached ? deliver(tag, buffer, length, done) : -EAGAIN;
}

static int write_piece(const struct tag *tag, void *buffer, uint64_t length, uint64_t done)
{
    return read_exactly(tag->queue->fd, buffer, length, REQUEST_DATA_OFFSET(tag->number) + done)
               ?: disk_write(tag->queue->disk, buffer, length, offset_of(tag) + done);
}

static int try_write_piece(const struct tag *tag, void *buffer, uint64_t length, uint64_t done)
{
    uint64_t began_ns = now_ns();
    if (began_ns < shim.no_writes_until_ns ||
        read_exactly(tag->queue->fd, buffer, length, REQUEST_DATA_OFFSET(tag->number) + done))
        return -EAGAIN;
    bool written = disk_try_write(tag->queue->disk, buffer, length, offset_of(tag) + done);
    uint64_t taken_ns = now_ns() - began_ns;
    if (taken_ns > WAITED_NS)
        shim.no_writes_until_ns = began_ns + taken_ns * BACKOFF_FACTOR;
    return written ? 0 : -EAGAIN;
}

/* Returns the bytes moved, or -errno. */
static int move_in_pieces(const struct tag *tag, void *buffer, piece_mover *move)
{
    uint64_t length = length_of(tag);
    int error = 0;
    for (uint64_t done = 0; done < length && !error; done += PIECE_BYTES)
        error = move(tag, buffer, min_u64(length - done, PIECE_BYTES), done);
    return error ?: (int)length;
}

static void hand_to_ring(struct tag_list *tags)
{
    pthread_mutex_lock(&shim.lock);
    bool first = STAILQ_EMPTY(&shim.to_submit);
    STAILQ_CONCAT(&shim.to_submit, tags);
    pthread_mutex_unlock(&shim.lock);
    if (first)
        eventfd_write(shim.wake_fd, 1);
}

/* Wakes one worker if there is work. It wakes the next in the same way. */
static void unlock_and_wake(void)
{
    bool wake = shim.sleepers && !STAILQ_EMPTY(&shim.to_serve);
    shim.sleepers -= wake;
    pthread_mutex_unlock(&shim.lock);
    if (wake)
        sem_post(&shim.has_work);
}

/* Workers. */

static void *take(void *buffer)
{
    (void)buffer;
    pthread_mutex_lock(&shim.lock);
    while (STAILQ_EMPTY(&shim.to_serve)) {
        shim.sleepers++;
        pthread_mutex_unlock(&shim.lock);
        while (sem_wait(&shim.has_work))
            continue;
        pthread_mutex_lock(&shim.lock);
    }
    struct tag *tag = STAILQ_FIRST(&shim.to_serve);
    STAILQ_REMOVE_HEAD(&shim.to_serve, link);
    unlock_and_wake();
    return tag;
}

/* Returns the bytes moved, or -errno. */
static int perform(const struct tag *tag, void *buffer)
{
    switch (ublksrv_get_op(request_of(tag))) {
    case UBLK_IO_OP_READ:
        return move_in_pieces(tag, buffer, read_piece);
    case UBLK_IO_OP_WRITE:
        return move_in_pieces(tag, buffer, write_piece);
    case UBLK_IO_OP_FLUSH:
        return disk_flush_for_guest(tag->queue->disk);
    case UBLK_IO_OP_DISCARD:
    case UBLK_IO_OP_WRITE_ZEROES:
        return disk_discard(tag->queue->disk, length_of(tag), offset_of(tag));
    default:
        return -EOPNOTSUPP;
    }
}

/* Passes the place of a write that has ended to a held one. Returns that, unless other requests were waiting:
 * it then goes behind them, or one busy disk could keep its workers for good. */
static struct tag *next_write(struct ublk_queue *queue)
{
    pthread_mutex_lock(&shim.lock);
    struct tag *tag = STAILQ_FIRST(&queue->held_writes);
    if (tag)
        STAILQ_REMOVE_HEAD(&queue->held_writes, link);
    else
        queue->writers--;
    if (tag && !STAILQ_EMPTY(&shim.to_serve)) {
        STAILQ_INSERT_TAIL(&shim.to_serve, tag, link);
        tag = NULL;
    }
    pthread_mutex_unlock(&shim.lock);
    return tag;
}

static void serve(void *request, void *buffer)
{
    struct tag_list served = STAILQ_HEAD_INITIALIZER(served);
    uint64_t bytes = 0;
    for (struct tag *tag = request; tag;) {
        tag->command = UBLK_IO_COMMIT_AND_FETCH_REQ;
        tag->result = perform(tag, buffer);
        STAILQ_INSERT_TAIL(&served, tag, link);
        bytes += length_of(tag);
        tag = is_write(tag) ? next_write(tag->queue) : NULL;
        if (!tag || bytes + length_of(tag) > BATCH_BYTES) {
            hand_to_ring(&served);
            bytes = 0;
        }
    }
}

/* The ring thread. */

static void submit(unsigned wait_for)
{
    int result = io_uring_submit_and_wait(&shim.ring, wait_for);
    if (result >= 0 || result == -EINTR || result == -EAGAIN || result == -EBUSY)
        return;
    /* Every device would hang. If we die they wait for the next server instead. */
    fprintf(stderr, "ublk's io_uring failed: %s\n", strerror(-result));
    abort();
}

static struct io_uring_sqe *next_sqe(void)
{
    struct io_uring_sqe *sqe;
    while (!(sqe = io_uring_get_sqe(&shim.ring)))
        submit(0);
    memset(sqe, 0, sizeof *sqe);
    return sqe;
}

static void queue_command(struct tag *tag)
{
    struct ublksrv_io_cmd command = {.tag = tag->number, .result = tag->result};
    struct io_uring_sqe *sqe = next_sqe();
    sqe->opcode = IORING_OP_URING_CMD;
    sqe->fd = tag->queue->fd;
    sqe->cmd_op = IO_COMMAND(tag->command);
    memcpy((char *)sqe + offsetof(struct io_uring_sqe, cmd), &command, sizeof command);
    io_uring_sqe_set_data(sqe, tag);
}

/* Its completions carry no tag. Every write to the eventfd makes one, so nobody has to read it. */
static void listen_for_handed_tags(void)
{
    io_uring_prep_poll_multishot(next_sqe(), shim.wake_fd, POLLIN);
}

static void queue_handed_tags(void)
{
    struct tag_list handed = STAILQ_HEAD_INITIALIZER(handed);
    pthread_mutex_lock(&shim.lock);
    STAILQ_CONCAT(&handed, &shim.to_submit);
    pthread_mutex_unlock(&shim.lock);
    for (struct tag *tag = STAILQ_FIRST(&handed); tag; tag = STAILQ_NEXT(tag, link))
        queue_command(tag);
}

/* With one processor a worker could not run beside this thread, so to hand it a copy would gain nothing. */
static uint64_t unless_alone(uint64_t limit_bytes)
{
    return shim.workers.processors > 1 ? limit_bytes : UINT64_MAX;
}

/* False unless the page cache can take or answer it, and it fits in what is left of `allowance`. */
static bool serve_at_once(struct tag *tag, uint64_t *allowance)
{
    static _Alignas(BLOCK_BYTES) char buffer[PIECE_BYTES];
    unsigned operation = ublksrv_get_op(request_of(tag));
    bool is_small_write = operation == UBLK_IO_OP_WRITE && length_of(tag) <= unless_alone(BATCH_BYTES);
    if ((operation != UBLK_IO_OP_READ && !is_small_write) || length_of(tag) > *allowance)
        return false;
    *allowance -= length_of(tag);
    if ((tag->result = move_in_pieces(tag, buffer, is_small_write ? try_write_piece : read_piece_nowait)) < 0)
        return false;
    tag->command = UBLK_IO_COMMIT_AND_FETCH_REQ;
    queue_command(tag);
    return true;
}

static void hand_to_workers(struct tag_list *tags)
{
    int max_writers = min_u64(MAX_WRITERS, shim.workers.processors);
    pthread_mutex_lock(&shim.lock);
    for (struct tag *tag; (tag = STAILQ_FIRST(tags));) {
        STAILQ_REMOVE_HEAD(tags, link);
        if (is_write(tag) && tag->queue->writers == max_writers) {
            STAILQ_INSERT_TAIL(&tag->queue->held_writes, tag, link);
        } else {
            tag->queue->writers += is_write(tag);
            STAILQ_INSERT_TAIL(&shim.to_serve, tag, link);
        }
    }
    unlock_and_wake();
}

static void end_tag(struct tag *tag)
{
    pthread_mutex_lock(&shim.lock);
    tag->queue->live_tags--;
    pthread_mutex_unlock(&shim.lock);
    pthread_cond_broadcast(&shim.tag_ended);
}

static void receive(void)
{
    struct tag_list for_workers = STAILQ_HEAD_INITIALIZER(for_workers);
    uint64_t allowance = unless_alone(MAX_REQUEST_BYTES); /* every device waits while this thread copies */
    struct io_uring_cqe *cqes[RING_ENTRIES];
    unsigned count = io_uring_peek_batch_cqe(&shim.ring, cqes, RING_ENTRIES);
    for (unsigned i = 0; i < count; i++) {
        struct tag *tag = io_uring_cqe_get_data(cqes[i]);
        if (!tag && !(cqes[i]->flags & IORING_CQE_F_MORE))
            listen_for_handed_tags();
        else if (tag && cqes[i]->res != UBLK_IO_RES_OK)
            end_tag(tag); /* the device has stopped */
        else if (tag && !serve_at_once(tag, &allowance))
            STAILQ_INSERT_TAIL(&for_workers, tag, link);
    }
    io_uring_cq_advance(&shim.ring, count);
    if (!STAILQ_EMPTY(&for_workers))
        hand_to_workers(&for_workers);
}

/* The kernel scans a new device for partitions under a lock that recovery needs, so a server that dies in the
 * scan can never be reaped. Kernels without FEATURE_NO_PARTITION_SCAN still skip it if the thread that
 * fetches requests lacks CAP_SYS_ADMIN. Other threads keep theirs. */
static void forgo_partition_scans(void)
{
    struct __user_cap_header_struct this_thread = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    if (syscall(SYS_capget, &this_thread, sets) == 0) {
        sets[CAP_TO_INDEX(CAP_SYS_ADMIN)].effective &= ~CAP_TO_MASK(CAP_SYS_ADMIN);
        if (syscall(SYS_capset, &this_thread, sets) == 0)
            return;
    }
    perror("new ublk devices will be scanned for partitions");
}

static void *run_ring(void *unused)
{
    forgo_partition_scans();
    /* That makes it this thread's. Should it fail, so does the first submission. */
    io_uring_register(shim.ring.ring_fd, IORING_REGISTER_ENABLE_RINGS, NULL, 0);
    listen_for_handed_tags();
    while (true) {
        queue_handed_tags();
        submit(1);
        receive();
    }
    return unused;
}

/* Callers. */

int ublk_serve(void)
{
    /* New requests then wait until the ring thread asks for them, rather than interrupt it one by one. */
    unsigned in_batches = IORING_SETUP_DEFER_TASKRUN | IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_R_DISABLED;
    struct io_uring_params params = {.flags = IORING_SETUP_CQSIZE | in_batches,
                                     .cq_entries = COMPLETION_ENTRIES};
    shim.workers = (struct workers){.take = take, .serve = serve};
    sem_init(&shim.has_work, 0, 0);
    if ((shim.wake_fd = eventfd(0, EFD_CLOEXEC)) < 0)
        return -errno;
    return io_uring_queue_init_params(RING_ENTRIES, &shim.ring, &params)
               ?: workers_start(&shim.workers) ?: start_thread(run_ring, NULL);
}

int ublk_attach(int fd, struct disk *disk, struct ublk_queue **result)
{
    void *descriptors = mmap(NULL, DESCRIPTOR_BYTES, PROT_READ, MAP_SHARED | MAP_POPULATE, fd, 0);
    if (descriptors == MAP_FAILED)
        return -errno;
    struct ublk_queue *queue = *result = malloc(sizeof *queue);
    if (!queue) {
        munmap(descriptors, DESCRIPTOR_BYTES);
        return -ENOMEM;
    }
    *queue =
        (struct ublk_queue){.fd = fd, .disk = disk, .descriptors = descriptors, .live_tags = QUEUE_DEPTH};
    STAILQ_INIT(&queue->held_writes);
    struct tag_list tags = STAILQ_HEAD_INITIALIZER(tags);
    for (uint16_t number = 0; number < QUEUE_DEPTH; number++) {
        queue->tags[number] = (struct tag){.queue = queue, .number = number, .command = UBLK_IO_FETCH_REQ};
        STAILQ_INSERT_TAIL(&tags, &queue->tags[number], link);
    }
    hand_to_ring(&tags);
    return 0;
}

void ublk_detach(struct ublk_queue *queue)
{
    pthread_mutex_lock(&shim.lock);
    while (queue->live_tags)
        pthread_cond_wait(&shim.tag_ended, &shim.lock);
    pthread_mutex_unlock(&shim.lock);
    munmap((void *)queue->descriptors, DESCRIPTOR_BYTES);
    free(queue);
}
