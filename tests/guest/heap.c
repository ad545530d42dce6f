/* A program with a large heap that it can prove intact, for the swap tests and benchmarks.
 *
 *   heap SOURCE MIB STEP...
 *
 * SOURCE is a block device of pages, "random" (incompressible) or "text" (about 4:1).
 * With RANDOM_EVERY=N in the environment, one run of 256 KiB in every N is incompressible, whatever the source.
 * Steps, in order:
 *   pause:N     sleep for N milliseconds
 *   huge        ask for huge pages
 *   fill        write every page
 *   verify      check every page
 *   check:N     check the first N pages
 *   thin        free seven of every eight pages
 *   churn:N     for N seconds check, free and rewrite pages at random
 *   doom:N      have the kernel send SIGKILL in N seconds
 *   lock        lock the program in RAM
 *   stop:PID    send SIGSTOP to a process; "resume:PID" sends SIGCONT, and "kill:PID" SIGKILL
 *   alert:PID   send SIGURG, which tells a keeper that its device has changed
 *   freeze:TID  stop one thread of another process, until this program ends
 *   cut:PID:FD  shut down a socket of another process
 *   outlive:PID wait until a process has been killed, even if a request keeps it from ending
 *   min-free:N  set vm.min_free_kbytes
 *   say:FILE    create FILE
 *   await:FILE  wait for FILE
 *   until:FILE  churn until FILE exists
 *   spin:FILE   keep a processor busy at the highest real-time priority until FILE exists
 * Each step prints its seconds, and its longest wait for one page. A wrong page exits with 3. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifndef SYSTEM_PAGE
#define SYSTEM_PAGE 4096
#endif

enum { PAGE = SYSTEM_PAGE, WORDS = PAGE / 8, BATCH = (256 << 10) / PAGE };

static uint64_t (*heap)[WORDS], *sums, state = 88172645463325252u, generation;
static size_t pages, random_every, source_pages, batch_start = SIZE_MAX;
static const char *source;
static int disk = -1;
static _Alignas(PAGE) uint64_t batch[BATCH][WORDS];
static double last_page, longest_wait;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void die(const char *what) {
    perror(what);
    exit(2);
}

static uint64_t next_random(void) {
    state ^= state << 13;
    state ^= state >> 7;
    return state ^= state << 17;
}

static void note_wait(size_t page) {
    if (page % 16) return;
    double time = now();
    if (time - last_page > longest_wait) longest_wait = time - last_page;
    last_page = time;
}

/* 0 for a page of zeros, which is what a freed page reads as. */
static uint64_t sum_of(size_t page) {
    uint64_t sum = 0;
    for (int word = 0; word < WORDS; word++) sum = (sum << 1 | sum >> 63) * 33 + heap[page][word];
    return sum;
}

static void copy_from_disk(size_t page) {
    size_t wanted = page % source_pages;
    if (wanted / BATCH * BATCH != batch_start) {
        batch_start = wanted / BATCH * BATCH;
        if (pread(disk, batch, sizeof batch, batch_start * PAGE) != sizeof batch) die(source);
    }
    memcpy(heap[page], batch[wanted % BATCH], PAGE);
    /* Pages past the end of the source must not be duplicates. */
    for (int word = 7; word < WORDS; word += 512) heap[page][word] += page / source_pages + generation;
}

static void write_page(size_t page) {
    int is_random = *source == 'r' || (random_every && page / BATCH % random_every == 0);
    if (is_random) for (int word = 0; word < WORDS; word++) heap[page][word] = next_random();
    else if (disk >= 0) copy_from_disk(page);
    else for (int word = 0; word < WORDS; word++) heap[page][word] = word % 5 ? 0x2074786574 : next_random();
    sums[page] = sum_of(page);
    note_wait(page);
}

static void check_page(size_t page) {
    if (sum_of(page) != sums[page]) {
        printf("heap: WRONG PAGE %zu\n", page);
        exit(3);
    }
    note_wait(page);
}

static void free_pages(size_t first, size_t count) {
    if (madvise(heap[first], count * PAGE, MADV_DONTNEED)) die("madvise");
    memset(sums + first, 0, count * sizeof *sums);
}

static void churn_once(void) {
    size_t first = next_random() % (pages / BATCH) * BATCH, count = 1 + next_random() % BATCH;
    uint64_t action = next_random() % 4;
    generation++;
    for (size_t page = first; page < first + count; page++) check_page(page);
    if (action == 0) free_pages(first, count);
    for (size_t page = first; action < 3 && page < first + count; page++) write_page(page);
}

static void doom(int seconds) {
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    struct itimerspec when = {.it_value.tv_sec = seconds};
    if (timer_create(CLOCK_MONOTONIC, &event, &timer) || timer_settime(timer, 0, &when, NULL)) die("timer");
}

/* The file of vm.min_free_kbytes. It is opened at the start, since opening may need memory. */
static int min_free;

static void run(const char *step, const char *argument) {
    double began = last_page = now();
    longest_wait = 0;
    if (!strcmp(step, "pause")) {
        usleep(1000 * atoi(argument));
    } else if (!strcmp(step, "huge")) {
        if (madvise(heap, pages * PAGE, MADV_HUGEPAGE)) die("huge pages");
    } else if (!strcmp(step, "fill")) {
        for (size_t page = 0; page < pages; page++) write_page(page);
    } else if (!strcmp(step, "verify")) {
        for (size_t page = 0; page < pages; page++) check_page(page);
    } else if (!strcmp(step, "check")) {
        for (size_t page = 0; page < strtoul(argument, NULL, 10); page++) check_page(page);
    } else if (!strcmp(step, "spin")) {
        if (mlockall(MCL_CURRENT)) die("mlockall");
        if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){99})) die("real time");
        while (access(argument, F_OK)) continue;
    } else if (!strcmp(step, "lock")) {
        if (mlockall(MCL_CURRENT)) die("mlockall");
    } else if (!strcmp(step, "stop") || !strcmp(step, "resume") || !strcmp(step, "kill")) {
        if (kill(atoi(argument), *step == 's' ? SIGSTOP : *step == 'r' ? SIGCONT : SIGKILL)) die(step);
    } else if (!strcmp(step, "alert")) {
        if (kill(atoi(argument), SIGURG)) die(step);
    } else if (!strcmp(step, "freeze")) {
        if (ptrace(PTRACE_SEIZE, atoi(argument), 0, 0) || ptrace(PTRACE_INTERRUPT, atoi(argument), 0, 0)) die(step);
    } else if (!strcmp(step, "min-free")) {
        if (write(min_free, argument, strlen(argument)) < 0) die(step);
    } else if (!strcmp(step, "cut")) {
        int process = syscall(SYS_pidfd_open, atoi(argument), 0);
        if (shutdown(syscall(SYS_pidfd_getfd, process, atoi(strchr(argument, ':') + 1), 0), SHUT_RDWR)) die(step);
    } else if (!strcmp(step, "outlive")) {
        int process = syscall(SYS_pidfd_open, atoi(argument), 0);
        while (syscall(SYS_process_mrelease, process, 0) && errno == EINVAL) usleep(100000);
    } else if (!strcmp(step, "thin")) {
        for (size_t page = 0; page < pages; page += 8) free_pages(page + 1, 7);
    } else if (!strcmp(step, "churn")) {
        while (now() - began < atof(argument)) churn_once();
    } else if (!strcmp(step, "doom")) {
        doom(atoi(argument));
    } else if (!strcmp(step, "until")) {
        while (access(argument, F_OK)) churn_once();
    } else if (!strcmp(step, "await")) {
        while (access(argument, F_OK)) usleep(100000);
    } else if (strcmp(step, "say") || close(creat(argument, 0600))) {
        die(step);
    }
    printf("heap: %s %.2f s, longest wait %.2f s\n", step, now() - began, longest_wait);
}

int main(int count, char **arguments) {
    if (count < 4) return fputs("usage: heap SOURCE MIB STEP...\n", stderr), 2;
    setlinebuf(stdout);
    source = arguments[1];
    min_free = open("/proc/sys/vm/min_free_kbytes", O_WRONLY);
    pages = strtoul(arguments[2], NULL, 10) * ((1 << 20) / PAGE);
    if (getenv("RANDOM_EVERY")) random_every = strtoul(getenv("RANDOM_EVERY"), NULL, 10);
    if (getenv("SEED")) state += strtoull(getenv("SEED"), NULL, 10) * 0x9e3779b97f4a7c15u;
    if (*source == '/') {
        if ((disk = open(source, O_RDONLY | O_DIRECT)) < 0) die(source);
        source_pages = lseek(disk, 0, SEEK_END) / PAGE / BATCH * BATCH;
    }
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    heap = mmap(NULL, pages * PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
    sums = mmap(NULL, pages * sizeof *sums, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (heap == MAP_FAILED || sums == MAP_FAILED) die("mmap");
    for (int step = 3; step < count; step++) {
        char *argument = strchr(arguments[step], ':');
        if (argument) *argument++ = 0;
        run(arguments[step], argument);
    }
    return 0;
}
