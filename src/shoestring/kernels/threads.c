// Running a kernel on several threads, each with scratch memory of its own.
#include <pthread.h>
#include <setjmp.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "common.h"

enum { CACHE_LINE = 64 };
typedef void Kernel(Thread *, const void *job);

typedef struct {
    Thread thread;
    Kernel *kernel;
    const void *job;
    _Atomic Size *next_part;
    void **latest;  // block of scratch. Each begins with the address of the one before
    jmp_buf escape;
    int has_finished;
} Worker;

void *take(Thread *thread, Size bytes) {
    Worker *worker = (Worker *)thread;
    void **block = aligned_alloc(CACHE_LINE, CACHE_LINE + rounded_up(bytes, CACHE_LINE));
    if (!block) longjmp(worker->escape, 1);
    *block = worker->latest, worker->latest = block;
    return memset((char *)block + CACHE_LINE, 0, bytes);
}

int take_next_part(Thread *thread) {
    thread->part = atomic_fetch_add(((Worker *)thread)->next_part, 1);
    return thread->part < thread->parts;
}

static void *work(void *argument) {
    Worker *worker = argument;
    if (!setjmp(worker->escape)) {
        if (take_next_part(&worker->thread)) worker->kernel(&worker->thread, worker->job);
        worker->has_finished = 1;
    }
    for (void **block; (block = worker->latest); free(block)) worker->latest = *block;
    return NULL;
}

// Returns 0 if memory ran out.
int run(Kernel *kernel, const void *job, int count, int parts) {
    _Atomic Size next_part = 0;
    Worker workers[count];
    EACH(i, count) workers[i] = (Worker){{0, parts}, kernel, job, &next_part};
#if defined _OPENMP && !defined __clang__  // torch's own threads. Clang's would be a second pool
#pragma omp parallel for num_threads(count)
    EACH(i, count) work(workers + i);
#else
    pthread_t threads[count];
    int started = 0;
    while (started < count - 1 && !pthread_create(threads + started, NULL, work, workers + started))
        started++;
    for (int i = started; i < count; i++) work(workers + i);
    EACH(i, started) pthread_join(threads[i], NULL);
#endif
    EACH(i, count) if (!workers[i].has_finished) return 0;
    return 1;
}
