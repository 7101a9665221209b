/* ublk's data path over io_uring, for all devices at once.
 *
 * The kernel wants every command of a queue from one thread, so one ring thread fetches and commits all
 * requests. It serves reads from the page cache and small writes into it, up to a limit for each batch, and
 * leaves the rest to the workers. So it does with all writes for a while, after the host has made one wait.
 * Each thread copies between the request and its own buffer.
 * Any thread may call the functions below. */
#pragma once
#include "disk.h"

struct ublk_queue;

/* Start the threads. Call once, before the rest. */
int ublk_serve(void);

/* Serve `disk` on an open /dev/ublkcN. Both are borrowed until ublk_detach returns. */
int ublk_attach(int fd, struct disk *disk, struct ublk_queue **queue);

/* Call after ublk_stop. Waits until the kernel has given back every tag, then frees the queue. */
void ublk_detach(struct ublk_queue *queue);
