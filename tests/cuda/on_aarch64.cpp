// Launches what test_aarch64.py has lowered. Its parts come on the standard input, each after its length.
#include <stdio.h>

#include <string>

#include "machine.h"

extern "C" const char* kernellab_instructions();
extern "C" void kernellab_launch(const Request*);

template <class T> T* next_part(i64* count = nullptr) {
    i64 bytes;
    fread(&bytes, sizeof bytes, 1, stdin);
    char* part = (char*)aligned_alloc(256, bytes + 256 & -256);
    fread(part, 1, bytes, stdin), part[bytes] = 0;
    if (count) *count = bytes / sizeof(T);
    return (T*)part;
}

int main() {
    i64 count, region_count, words;
    Instruction* code = next_part<Instruction>(&count);
    std::string table = std::string("\n") + kernellab_instructions();
    for (Instruction* each = code; each < code + count; each++) {
        const char* line = &table[table.find(next_part<char>()) + 1];
        sscanf(strchr(strchr(strchr(line, ',') + 1, ',') + 1, ','), ",%zu,%zu", (size_t*)&each->run, (size_t*)&each->function);
    }
    Kernel kernel = {code, next_part<i32>(), next_part<Site>(), next_part<char>(), next_part<Import>(), next_part<i32>()};
    memcpy(&kernel.entry, next_part<i64>(), 8 * sizeof(i64));
    u64* parameters = next_part<u64>();
    Region* regions = next_part<Region>(&region_count);
    u32* tensor = next_part<u32>(&words);
    regions[0] = {parameters[0] = u64(tensor), u64(tensor + words)};
    auto report = [](const Event* event) { fprintf(stderr, "%s in block %ld\n", event->kind, event->block); };
    Request request = {
        .kernel = &kernel, .parameters = (char*)parameters, .regions = regions, .region_count = region_count,
        .grid = {1, 1, 1}, .block = {32, 1, 1}, .cluster = {1, 1, 1}, .shared_bytes = 2048, .most_resident = 1,
        .spoiled_site = -1, .threads = 1, .cluster_count = 1, .report = report,
    };
    kernellab_launch(&request);
    fwrite(tensor, sizeof *tensor, words, stdout);
    request.is_checked = 1, request.grid[0] = request.cluster_count = 2;
    kernellab_launch(&request);
}
