#include "workers.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>

#define MAX_WORKERS 64

struct worker {
    struct workers *pool;
    void *buffer;
};

int start_thread(void *(*run)(void *), void *argument)
{
    sigset_t all, previous;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(&thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error ? -error : pthread_detach(thread);
}

static void retire(struct worker *worker)
{
    worker->pool->idle--;
    worker->pool->total--;
    if (worker->buffer != MAP_FAILED)
        munmap(worker->buffer, WORKER_BUFFER_BYTES);
    free(worker);
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    struct workers *pool = worker->pool;
    for (void *request; (request = pool->take(worker->buffer));) {
        /* If no thread can be added, requests queue for the ones there are. */
        if (--pool->idle == 0 && pool->total < MAX_WORKERS)
            workers_add(pool);
        pool->serve(request, worker->buffer);
        pool->idle++;
    }
    retire(worker);
    return NULL;
}

int workers_add(struct workers *pool)
{
    struct worker *worker = malloc(sizeof *worker);
    if (!worker)
        return -ENOMEM;
    pool->idle++;
    pool->total++;
    worker->pool = pool;
    /* Populated, because the kernel fails a request whose copy has to fault in a process being killed. */
    worker->buffer = mmap(NULL, WORKER_BUFFER_BYTES, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    int error = worker->buffer == MAP_FAILED ? -ENOMEM : start_thread(work, worker);
    if (error)
        retire(worker);
    return error;
}
