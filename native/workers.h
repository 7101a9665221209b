/* A thread pool shared by all the devices of a front end. Each thread has one buffer; a device has none.
 *
 * CPU-bound requests share a few threads, whose buffers stay in the CPU cache and which need no waking
 * between requests. A request that may block calls worker_begin_wait, and if no other thread is free the
 * pool adds one, so that a slow disk delays no other. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#define NS_PER_SECOND 1000000000

enum {
    MAX_REQUEST_BYTES = 1 << 20,
    WORKER_BUFFER_BYTES = MAX_REQUEST_BYTES + 4096, /* leaves room for FUSE's headers */
    /* A request's bytes are copied twice. A piece of this size stays in the processor's cache in between. */
    PIECE_BYTES = 256 << 10,
};

struct workers {
    /* Block until there is a request and return it. NULL ends the thread. */
    void *(*take)(void *buffer);
    void (*serve)(void *request, void *buffer);

    /* The rest is private. Each count is a subset of the one before. */
    int processors;
    atomic_int active; /* neither parked nor stalled */
    atomic_int ready;  /* not waiting */
    atomic_int idle;   /* without a request */

    pthread_mutex_t lock; /* guards the next two */
    int parked;
    int wakeups; /* sent, and not yet taken by a parked thread */
    pthread_cond_t wake;
};

/* Call once, with `take` and `serve` set and the rest zero. */
int workers_start(struct workers *pool);

/* These four do nothing on a thread that is not a worker. */

/* Bracket what may wait for the host's disk, or for a request that does. Brackets may nest. */
void worker_begin_wait(void);
void worker_end_wait(void);

/* Within those, bracket a wait for something remote, such as a fetch. Meanwhile the caller does not count
 * against its pool's limit, so any number of requests may stall. */
void worker_begin_stall(void);
void worker_end_stall(void);

/* Start a detached thread that takes no signals: those are Python's. */
int start_thread(void *(*run)(void *), void *argument);

static inline uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}
