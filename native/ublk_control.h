/* Commands to /dev/ublk-control. Any thread may call; each blocks, and gives -ETIME past the deadline.
 *
 * A device's life: add, ublk_attach, start ... stop, ublk_detach, delete.
 * After the server's death: begin_recovery, ublk_attach, end_recovery. Requests in flight are sent again. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

struct ublk_control {
    int fd; /* borrowed */
    unsigned timeout_ms;
};

/* Returns the new device's number. The kernel keeps `owner`, so that a device made just before a crash can
 * be told from other programs'. -EOPNOTSUPP if the kernel lacks user copy (Linux 6.5) or recovery. */
int ublk_add(const struct ublk_control *control, uint64_t owner);
int ublk_owner(const struct ublk_control *control, unsigned number, uint64_t *owner);

int ublk_start(const struct ublk_control *control, unsigned number, uint64_t size, bool writable);
int ublk_stop(const struct ublk_control *control, unsigned number);
int ublk_delete(const struct ublk_control *control, unsigned number);

/* -EBUSY until the kernel has finished with the dead server. */
int ublk_begin_recovery(const struct ublk_control *control, unsigned number);
int ublk_end_recovery(const struct ublk_control *control, unsigned number);
