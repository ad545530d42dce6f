/* An interactive program that reports how long it was kept waiting.
 *
 *   bystander STOP_FILE
 *
 * Every 50 ms it reads 16 pages of its 8 MiB heap and touches 4 new pages, as an editor does for a key press.
 * Once STOP_FILE exists, it prints "BYSTANDER WORST TOTAL": its longest stall, and the sum of all stalls of over
 * 100 ms, both in seconds. A wrong page exits with 3. */
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { PAGES = 2048, WORDS = 512, READS = 16, NEW_PAGES = 4, PAUSE_US = 50000 };
static uint64_t heap[PAGES][WORDS];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static uint64_t word_at(size_t page, size_t word) { return (page * WORDS + word) * (word % 4 ? 8 : 2654435761); }

int main(int count, char **arguments) {
    if (count != 2) return fputs("usage: bystander STOP_FILE\n", stderr), 2;
    for (size_t page = 0; page < PAGES; page++)
        for (size_t word = 0; word < WORDS; word++) heap[page][word] = word_at(page, word);

    double worst = 0, total = 0, last = now();
    for (uint64_t state = 1; access(arguments[1], F_OK);) {
        usleep(PAUSE_US);
        for (int read = 0; read < READS; read++) {
            state = state * 6364136223846793005u + 1;
            size_t page = (state >> 33) % PAGES;
            if (heap[page][4] != word_at(page, 4)) return puts("bystander: WRONG PAGE"), 3;
        }
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
        munmap(mmap(NULL, NEW_PAGES * sizeof *heap, PROT_WRITE, flags, -1, 0), NEW_PAGES * sizeof *heap);
        double stall = now() - last - PAUSE_US / 1e6;
        last = now();
        if (stall > worst) worst = stall;
        if (stall > 0.1) total += stall;
    }
    printf("BYSTANDER %.2f %.2f\n", worst, total);
    return 0;
}
