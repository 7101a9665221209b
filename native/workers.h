/* Threads shared by all the devices of a front end, each with one buffer, so an idle device owns neither.
 * The pool grows whenever its last idle thread gets work: a slow request delays only itself. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>

enum {
    MAX_REQUEST_BYTES = 1 << 20,
    WORKER_BUFFER_BYTES = MAX_REQUEST_BYTES + 4096, /* leaves room for FUSE's headers */
};

struct workers {
    /* Block until there is a request and return it. NULL ends the thread. */
    void *(*take)(void *buffer);
    void (*serve)(void *request, void *buffer);
    atomic_int idle;
    atomic_int total; /* without those that are stalled */
};

/* Add a thread to the pool. */
int workers_add(struct workers *workers);

/* Bracket a wait that has nothing to do with this host. Meanwhile the caller, if it is a worker, does not
 * count against its pool's limit, so stalled requests can never keep the others waiting. */
void worker_stalls(void);
void worker_goes_on(void);

/* Start a detached thread that takes no signals: those are Python's. */
int start_thread(void *(*run)(void *), void *argument);
