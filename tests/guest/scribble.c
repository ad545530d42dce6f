/* Overwrites the start of a block device at random until a file exists, and checks all it reads.
 *
 *   scribble DEVICE MIB FILE
 *
 * Three pages in four do not compress. A wrong page exits with 3. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PAGE = 4096, WORDS = PAGE / 8, RUN = 8 };

static _Alignas(PAGE) uint64_t run[RUN][WORDS];
static uint64_t *versions;
static int disk;

static uint64_t mix(uint64_t value) {
    value = (value ^ value >> 31) * 0x9e3779b97f4a7c15u;
    return (value ^ value >> 29) * 0xbf58476d1ce4e5b9u;
}

static void make_page(uint64_t *words, size_t page) {
    uint64_t key = mix(page << 32 | versions[page]);
    for (int word = 0; word < WORDS; word++) words[word] = mix(key + (page % 4 ? word : word / 8));
}

static void write_run(size_t first, size_t count) {
    for (size_t page = 0; page < count; page++) {
        versions[first + page]++;
        make_page(run[page], first + page);
    }
    if (pwrite(disk, run, count * PAGE, first * PAGE) != (ssize_t)count * PAGE) perror("scribble: write"), exit(2);
}

static void check_run(size_t first) {
    uint64_t wanted[WORDS];
    if (pread(disk, run, sizeof run, first * PAGE) != sizeof run) perror("scribble: read"), exit(2);
    for (size_t page = 0; page < RUN; page++) {
        make_page(wanted, first + page);
        if (memcmp(wanted, run[page], PAGE)) printf("scribble: WRONG PAGE %zu\n", first + page), exit(3);
    }
}

int main(int count, char **arguments) {
    if (count != 4) return fputs("usage: scribble DEVICE MIB FILE\n", stderr), 2;
    size_t pages = strtoul(arguments[2], NULL, 10) * 256;
    if (getenv("SEED")) srand(atoi(getenv("SEED")));
    versions = calloc(pages, sizeof *versions);
    if ((disk = open(arguments[1], O_RDWR | O_DIRECT)) < 0 || !versions) return perror(arguments[1]), 2;
    for (size_t first = 0; first < pages; first += RUN) write_run(first, RUN);
    /* At least enough to write every page twice more. */
    for (size_t round = 0; round < pages / 2 || access(arguments[3], F_OK); round++) {
        write_run(rand() % (pages - RUN), 1 + rand() % RUN);
        if (round % 4 == 0) check_run(rand() % (pages - RUN));
        if (round >= pages / 2) usleep(20000);
    }
    for (size_t first = 0; first < pages; first += RUN) check_run(first);
    return 0;
}
