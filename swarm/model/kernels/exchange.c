/* Each rank posts its term, waits for the others', and adds all of them in the order of the ranks.
 *
 * A rank posts to its two buffers in turn. It comes back to one only after every rank has posted the next term, and so
 * has finished reading. A wait has no deadline, as the group's watch ends every process when one is dead or silent.
 */
#define _GNU_SOURCE
#include "exchange.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    CHUNK = 1 << 15, /* A buffer has this many values. */
    PAUSES = 256,    /* After this many, a waiting rank offers its core to others. */
    YIELDS = 64,     /* After this many, it sleeps. */
};

struct Mailbox {
    _Alignas(64) _Atomic uint32_t posted; /* It counts the rank's terms. */
    _Atomic uint32_t sleepers;
    _Alignas(64) float buffers[2][CHUNK];
};

EXPORT const int64_t mailbox_bytes = sizeof(Mailbox);

static void wait_for(Mailbox *other, uint32_t turn) {
    for (int64_t attempt = 1; other->posted == turn - 1; attempt++) {
        if (attempt % PAUSES) {
            _mm_pause();
        } else if (attempt < PAUSES * YIELDS) {
            sched_yield();
        } else {
            other->sleepers++;
            syscall(SYS_futex, &other->posted, FUTEX_WAIT, turn - 1, NULL);
            other->sleepers--;
        }
    }
}

static void sum_chunk(const Exchange *exchange, int64_t count, const float *x, const float *add, float *y) {
    Mailbox *all = exchange->mailboxes, *own = &all[exchange->rank];
    uint32_t turn = own->posted + 1;
    memcpy(own->buffers[turn % 2], x, count * sizeof(float));
    own->posted = turn;
    if (own->sleepers) syscall(SYS_futex, &own->posted, FUTEX_WAKE, INT_MAX);
    for (int64_t rank = 0; rank < exchange->size; rank++) {
        wait_for(&all[rank], turn);
        const float *term = all[rank].buffers[turn % 2];
        if (add) for (int64_t i = 0; i < count; i++) y[i] = add[i] + term[i];
        else memcpy(y, term, count * sizeof(float));
        add = y;
    }
}

void sum_over_ranks(const Exchange *exchange, int64_t count, const float *x, const float *add, float *y) {
    for (int64_t done = 0; done < count; done += CHUNK)
        sum_chunk(exchange, least(CHUNK, count - done), x + done, add ? add + done : NULL, y + done);
}
