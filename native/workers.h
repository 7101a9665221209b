/* Threads shared by all the devices of a front end, each with one buffer, so an idle device owns neither.
 *
 * Requests that only need a processor share a few threads, whose buffers stay in its cache and which need no
 * waking between requests. One that may wait says so, and if no other thread is free the pool adds one, so
 * that a slow disk delays no other. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>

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

    /* The rest is the pool's own. Each count is part of the one before. */
    int processors;
    atomic_int on_duty; /* neither resting nor stalled */
    atomic_int ready;   /* not waiting */
    atomic_int idle;    /* without a request */

    pthread_mutex_t lock; /* guards the next two */
    int resting;
    int recalls; /* that no resting thread has answered yet */
    pthread_cond_t recalled;
};

/* Call once, with `take` and `serve` set and the rest zero. */
int workers_start(struct workers *pool);

/* These four do nothing on a thread that is not a worker. */

/* Bracket what may wait for the host's disk, or for a request that does. Brackets may nest. */
void worker_begin_wait(void);
void worker_end_wait(void);

/* Within those, bracket a wait that has nothing to do with this host. Meanwhile the caller does not count
 * against its pool's limit, so any number of requests may stall. */
void worker_begin_stall(void);
void worker_end_stall(void);

/* Start a detached thread that takes no signals: those are Python's. */
int start_thread(void *(*run)(void *), void *argument);
