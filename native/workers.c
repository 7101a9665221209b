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

static _Thread_local struct workers *own_pool;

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

static void release(struct worker *worker)
{
    if (worker->buffer != MAP_FAILED)
        munmap(worker->buffer, WORKER_BUFFER_BYTES);
    free(worker);
}

static void retire(struct worker *idle_worker)
{
    idle_worker->pool->idle--;
    idle_worker->pool->total--;
    release(idle_worker);
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    struct workers *pool = own_pool = worker->pool;
    for (void *request; (request = pool->take(worker->buffer));) {
        /* If no thread can be added, requests queue for the ones there are. */
        if (--pool->idle == 0 && pool->total < MAX_WORKERS)
            workers_add(pool);
        pool->serve(request, worker->buffer);
        /* After a stall there may be too many. One leaves only if another is idle to take the next request.
         */
        if (pool->total > MAX_WORKERS && pool->idle > 0) {
            pool->total--;
            release(worker);
            return NULL;
        }
        pool->idle++;
    }
    retire(worker);
    return NULL;
}

void worker_stalls(void)
{
    if (own_pool && --own_pool->total < MAX_WORKERS && own_pool->idle == 0)
        workers_add(own_pool);
}

void worker_goes_on(void)
{
    if (own_pool)
        own_pool->total++;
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
