// Stacks, and switching between them. swapcontext would do, but it makes a system call each time.
#pragma once

#include <sys/mman.h>

#include "state.h"

// Saves the registers that a call preserves, stores the stack pointer in `from`, and resumes `to`.
extern "C" void kernellab_switch(void** from, void* to);

#if defined(__x86_64__)
asm(R"(
    .pushsection .text
    .p2align 4
    .type kernellab_switch, @function
kernellab_switch:
    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
    ret
    .popsection
)");
constexpr int SavedWords = 8, ReturnAddressWord = 6;
#elif defined(__aarch64__)
asm(R"(
    .pushsection .text
    .p2align 4
    .type kernellab_switch, %function
kernellab_switch:
    sub sp, sp, #160
    stp x19, x20, [sp];      stp x21, x22, [sp, #16];  stp x23, x24, [sp, #32]
    stp x25, x26, [sp, #48]; stp x27, x28, [sp, #64];  stp x29, x30, [sp, #80]
    stp d8, d9, [sp, #96];   stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp x19, x20, [sp];      ldp x21, x22, [sp, #16];  ldp x23, x24, [sp, #32]
    ldp x25, x26, [sp, #48]; ldp x27, x28, [sp, #64];  ldp x29, x30, [sp, #80]
    ldp d8, d9, [sp, #96];   ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
    add sp, sp, #160
    ret
    .popsection
)");
constexpr int SavedWords = 20, ReturnAddressWord = 11;
#else
#error "the emulator runs on x86-64 and aarch64"
#endif

namespace kernellab {

// One mapping for the stacks of a block. It is kept from launch to launch, and only the pages in use are resident.
class Stacks {
public:
    ~Stacks() { release(); }

    bool reserve(int count, size_t bytes_each) {
        // An odd number of cache lines, so that the tops of the stacks do not all fall into one set of the cache.
        stride_ = (bytes_each + 4095) / 4096 * 4096 + 5 * 64;
        if (count * stride_ > size_) {
            release();
            void* memory = mmap(nullptr, count * stride_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
            if (memory == MAP_FAILED) return false;
            begin_ = (Address)memory, size_ = count * stride_;
            madvise(memory, size_, MADV_NOHUGEPAGE);
        }
        return true;
    }

    // A stack pointer that kernellab_switch resumes by calling `entry`.
    void* start(int number, void (*entry)()) const {
        void** words = (void**)(begin_ + (number + 1) * stride_) - SavedWords;
        std::fill_n(words, SavedWords, nullptr);
        words[ReturnAddressWord] = (void*)entry;
        return words;
    }

    bool holds(Address address) const { return address - begin_ < size_; }

private:
    void release() {
        if (size_) munmap((void*)begin_, size_);
        size_ = 0;
    }
    Address begin_ = 0;
    size_t size_ = 0, stride_ = 0;
};

}  // namespace kernellab
