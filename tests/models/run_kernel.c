// run_kernel LIBRARY KERNEL FILE: the file holds 64 fields, 64 flags, and then the arrays.
// A flagged field is an offset into the file.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char **words) {
    void *library = dlopen(words[1], RTLD_NOW);
    int (*run)(void *, void *, int, int) = dlsym(library, "run"), file = open(words[3], O_RDWR);
    int64_t *job = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    for (int i = 0; i < 64; i++) job[i] += job[64 + i] ? (int64_t)job : 0;
    return !run(dlsym(library, words[2]), job, 3, 12);
}
