#include "ublk_shim.h"

#include "file_io.h"
#include "ublk_abi.h"
#include "workers.h"

#include <errno.h>
#include <liburing.h>
#include <linux/capability.h>
#include <pthread.h>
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
#define DESCRIPTOR_BYTES (QUEUE_DEPTH * sizeof(struct ublksrv_io_desc))

/* A tag is always in one place: the kernel, the list to serve, a worker, or the list to submit. */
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
    struct tag tags[QUEUE_DEPTH];
};

static struct {
    struct io_uring ring; /* the ring thread's alone */
    int wake_fd;
    eventfd_t wake_count;

    pthread_mutex_t lock; /* guards both lists and each queue's live_tags */
    pthread_cond_t has_work;
    pthread_cond_t tag_ended;
    struct tag_list to_serve;
    struct tag_list to_submit;
} shim = {
    .lock = PTHREAD_MUTEX_INITIALIZER,
    .has_work = PTHREAD_COND_INITIALIZER,
    .tag_ended = PTHREAD_COND_INITIALIZER,
    .to_serve = STAILQ_HEAD_INITIALIZER(shim.to_serve),
    .to_submit = STAILQ_HEAD_INITIALIZER(shim.to_submit),
};

static void hand_to_ring(struct tag *tag, unsigned command, int result)
{
    tag->command = command;
    tag->result = result;
    pthread_mutex_lock(&shim.lock);
    bool first = STAILQ_EMPTY(&shim.to_submit);
    STAILQ_INSERT_TAIL(&shim.to_submit, tag, link);
    pthread_mutex_unlock(&shim.lock);
    if (first)
        eventfd_write(shim.wake_fd, 1);
}

/* Workers. */

static void *take(void *buffer)
{
    (void)buffer;
    pthread_mutex_lock(&shim.lock);
    while (STAILQ_EMPTY(&shim.to_serve))
        pthread_cond_wait(&shim.has_work, &shim.lock);
    struct tag *tag = STAILQ_FIRST(&shim.to_serve);
    STAILQ_REMOVE_HEAD(&shim.to_serve, link);
    pthread_mutex_unlock(&shim.lock);
    return tag;
}

/* Returns the bytes moved, or -errno. */
static int perform(const struct tag *tag, void *buffer)
{
    struct ublk_queue *queue = tag->queue;
    const struct ublksrv_io_desc *request = &queue->descriptors[tag->number];
    uint64_t offset = request->start_sector * SECTOR_BYTES;
    uint64_t length = (uint64_t)request->nr_sectors * SECTOR_BYTES;
    uint64_t data_offset = REQUEST_DATA_OFFSET(tag->number);

    switch (ublksrv_get_op(request)) {
    case UBLK_IO_OP_READ:
        return disk_read(queue->disk, buffer, length, offset)
                   ?: write_exactly(queue->fd, buffer, length, data_offset) ?: (int)length;
    case UBLK_IO_OP_WRITE:
        return read_exactly(queue->fd, buffer, length, data_offset)
                   ?: disk_write(queue->disk, buffer, length, offset) ?: (int)length;
    case UBLK_IO_OP_FLUSH:
        return disk_flush_for_guest(queue->disk);
    case UBLK_IO_OP_DISCARD:
    case UBLK_IO_OP_WRITE_ZEROES:
        return disk_discard(queue->disk, length, offset);
    default:
        return -EOPNOTSUPP;
    }
}

static void serve(void *tag, void *buffer)
{
    hand_to_ring(tag, UBLK_IO_COMMIT_AND_FETCH_REQ, perform(tag, buffer));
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

/* Take what the workers finished, and listen for more. The wake-up read carries no tag. */
static void queue_handed_tags(void)
{
    struct tag_list handed = STAILQ_HEAD_INITIALIZER(handed);
    pthread_mutex_lock(&shim.lock);
    STAILQ_CONCAT(&handed, &shim.to_submit);
    pthread_mutex_unlock(&shim.lock);
    for (struct tag *tag = STAILQ_FIRST(&handed); tag; tag = STAILQ_NEXT(tag, link))
        queue_command(tag);
    io_uring_prep_read(next_sqe(), shim.wake_fd, &shim.wake_count, sizeof shim.wake_count, 0);
}

static void receive(struct tag *tag, int status)
{
    pthread_mutex_lock(&shim.lock);
    if (status == UBLK_IO_RES_OK)
        STAILQ_INSERT_TAIL(&shim.to_serve, tag, link);
    else
        tag->queue->live_tags--; /* the device has stopped */
    pthread_mutex_unlock(&shim.lock);
    if (status == UBLK_IO_RES_OK)
        pthread_cond_signal(&shim.has_work);
    else
        pthread_cond_broadcast(&shim.tag_ended);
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
    for (bool woken = true;;) {
        if (woken)
            queue_handed_tags();
        submit(1);
        woken = false;
        for (struct io_uring_cqe *cqe; io_uring_peek_cqe(&shim.ring, &cqe) == 0;) {
            struct tag *tag = io_uring_cqe_get_data(cqe);
            if (tag)
                receive(tag, cqe->res);
            else
                woken = true;
            io_uring_cqe_seen(&shim.ring, cqe);
        }
    }
    return unused;
}

/* Callers. */

int ublk_serve(void)
{
    static struct workers workers = {.take = take, .serve = serve};
    struct io_uring_params params = {.flags = IORING_SETUP_CQSIZE, .cq_entries = COMPLETION_ENTRIES};
    if ((shim.wake_fd = eventfd(0, EFD_CLOEXEC)) < 0)
        return -errno;
    return io_uring_queue_init_params(RING_ENTRIES, &shim.ring, &params)
               ?: workers_add(&workers) ?: start_thread(run_ring, NULL);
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
    for (uint16_t number = 0; number < QUEUE_DEPTH; number++) {
        queue->tags[number] = (struct tag){.queue = queue, .number = number};
        hand_to_ring(&queue->tags[number], UBLK_IO_FETCH_REQ, 0);
    }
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
