// Runs the kernel calls that come on standard input. arm.py describes them.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static int64_t next_word(void) {
    int64_t word;
    if (fread(&word, 8, 1, stdin) != 1) exit(0);
    return word;
}

int main(int count, char **names) {
    void *self = dlopen(NULL, RTLD_NOW);
    ((void (*)(int))dlsym(self, "start_threads"))(2);
    for (int i = 1; i < count; i++) fwrite(dlsym(self, names[i]), 8, 1, stdout);
    for (char name[32]; fflush(stdout), fread(name, sizeof name, 1, stdin) == 1;) {
        int64_t size = next_word(), arguments[next_word()];
        char *memory = aligned_alloc(64, size);
        for (size_t i = 0; i < sizeof arguments / 8; i++) {
            int64_t is_address = next_word();
            arguments[i] = next_word() + is_address * (int64_t)memory;
        }
        if (fread(memory, size, 1, stdin) != 1) return 1;
        ((void (*)(const void *))dlsym(self, name))(arguments);
        fwrite(memory, size, 1, stdout);
        free(memory);
    }
}
