#include "workers.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#define MAX_ACTIVE 64
#define MAX_IDLE 2     /* one for the next request, and one that is left when that begins to wait */
#define KEPT_PARKED 8  /* so that the page faults of a restore do not wait for new threads */
#define PARK_SECONDS 3 /* for any more than those */

struct worker {
    struct workers *pool;
    void *buffer;
};

static _Thread_local struct workers *own_pool;
static _Thread_local int open_waits;

static void *work(void *argument);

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

static int start_worker(struct workers *pool)
{
    struct worker *worker = malloc(sizeof *worker);
    if (!worker)
        return -ENOMEM;
    worker->pool = pool;
    /* Populated, because the kernel fails a request whose copy has to fault in a process being killed. */
    worker->buffer = mmap(NULL, WORKER_BUFFER_BYTES, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    int error = worker->buffer == MAP_FAILED ? -ENOMEM : start_thread(work, worker);
    if (error)
        release(worker);
    return error;
}

static void count_idle_worker(struct workers *pool, int change)
{
    pool->active += change;
    pool->ready += change;
    pool->idle += change;
}

static bool unpark_worker(struct workers *pool)
{
    pthread_mutex_lock(&pool->lock);
    bool found = pool->wakeups < pool->parked;
    pool->wakeups += found;
    pthread_mutex_unlock(&pool->lock);
    if (found)
        pthread_cond_signal(&pool->wake);
    return found;
}

/* If this fails, requests queue for the threads that there are. */
static int add_worker(struct workers *pool)
{
    if (pool->active >= MAX_ACTIVE)
        return -EAGAIN;
    count_idle_worker(pool, +1);
    int error = unpark_worker(pool) ? 0 : start_worker(pool);
    if (error)
        count_idle_worker(pool, -1);
    return error;
}

/* False if the thread was not needed for so long that it should end. */
static bool park(struct workers *pool)
{
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += PARK_SECONDS;
    pthread_mutex_lock(&pool->lock);
    pool->parked++;
    while (!pool->wakeups && !pthread_cond_clockwait(&pool->wake, &pool->lock, CLOCK_MONOTONIC, &deadline))
        continue;
    while (!pool->wakeups && pool->parked <= KEPT_PARKED)
        pthread_cond_wait(&pool->wake, &pool->lock);
    bool needed = pool->wakeups > 0;
    pool->wakeups -= needed;
    pool->parked--;
    pthread_mutex_unlock(&pool->lock);
    return needed;
}

/* Whether the caller has left the pool's counts. The last thread that is ready never does. */
static bool leave_if_spare(struct workers *pool)
{
    int ready = pool->ready;
    bool spare = ready > MAX_IDLE && (ready > pool->processors || pool->idle >= MAX_IDLE);
    if (!spare || !atomic_compare_exchange_strong(&pool->ready, &ready, ready - 1))
        return false;
    pool->active--;
    if (pool->ready == 0) /* the others have begun to wait since, and may have found the pool full */
        add_worker(pool);
    return true;
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    struct workers *pool = own_pool = worker->pool;
    for (void *request; (request = pool->take(worker->buffer));) {
        if (--pool->idle == 0 && pool->active < pool->processors)
            add_worker(pool);
        pool->serve(request, worker->buffer);
        if (!leave_if_spare(pool))
            pool->idle++;
        else if (!park(pool))
            break;
    }
    release(worker);
    return NULL;
}

int workers_start(struct workers *pool)
{
    cpu_set_t allowed; /* too small only where there are more processors than the pool could use */
    pool->processors = sched_getaffinity(0, sizeof allowed, &allowed) ? MAX_ACTIVE : CPU_COUNT(&allowed);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    return add_worker(pool);
}

void worker_begin_wait(void)
{
    if (own_pool && open_waits++ == 0 && --own_pool->ready == 0)
        add_worker(own_pool);
}

void worker_end_wait(void)
{
    if (own_pool && --open_waits == 0)
        own_pool->ready++;
}

void worker_begin_stall(void)
{
    if (own_pool && --own_pool->active < MAX_ACTIVE && own_pool->ready == 0)
        add_worker(own_pool);
}

void worker_end_stall(void)
{
    if (own_pool)
        own_pool->active++;
}
