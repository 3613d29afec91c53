// Runs one dispatch of a kernel on the CPU. It follows `metal.hpp`, and the system's headers come before both.
//
// The threads of a workgroup are coroutines. Each runs until it needs the others of its subgroup or its workgroup.

const uint LANES = 32;
const uint STACK_BYTES = 1 << 17;

enum class Waits { ForSubgroup, ForWorkgroup, Done };
struct Fiber { ucontext_t context; Waits waits; std::vector<char> stack = std::vector<char>(STACK_BYTES); };

static std::vector<Fiber> fibers;
static ucontext_t scheduler;
static uint workgroup, current;

// Memory that a kernel takes as a reference to any type.
struct Bytes {
    std::vector<char> bytes;
    template <class T> operator T&() { return *reinterpret_cast<T*>(bytes.data()); }
};
static Bytes buffers[31], shared[31];

static void wait(Waits waits) {
    fibers[current].waits = waits;
    swapcontext(&fibers[current].context, &scheduler);
}

// What each thread of this subgroup gives.
template <class T> std::array<T, LANES> gathered(T own) {
    static std::array<T, LANES> given;
    given[current % LANES] = own;
    wait(Waits::ForSubgroup);
    auto all = given;
    wait(Waits::ForSubgroup);
    return all;
}

namespace metal {

void threadgroup_barrier(mem_flags) { wait(Waits::ForWorkgroup); }
template <class T> T simd_shuffle(T x, uint lane) { return gathered(x)[lane]; }
template <class T> T simd_shuffle_xor(T x, uint mask) { return gathered(x)[(current ^ mask) % LANES]; }
template <class T> T simd_sum(T x) {
    for (uint gap = 1; gap < LANES; gap *= 2) x = x + simd_shuffle_xor(x, gap);
    return x;
}
template <class T> T simd_max(T x) {
    for (uint gap = 1; gap < LANES; gap *= 2) x = max(x, simd_shuffle_xor(x, gap));
    return x;
}
uint64_t simd_ballot(bool is_set) { return simd_sum(uint64_t(is_set) << current % LANES); }

}

// Resumes the threads of a subgroup until each has ended or waits at a barrier. Tells whether any does wait.
static bool run_subgroup(uint first, uint end) {
    bool is_exchanging = true, is_waiting = false;
    for (auto resumed = Waits::ForWorkgroup; is_exchanging; resumed = Waits::ForSubgroup) {
        is_exchanging = false;
        for (current = first; current < end; current++) {
            if (fibers[current].waits == resumed) swapcontext(&scheduler, &fibers[current].context);
            is_exchanging |= fibers[current].waits == Waits::ForSubgroup;
            is_waiting |= fibers[current].waits == Waits::ForWorkgroup;
        }
    }
    return is_waiting;
}

// Standard input has each of Metal's 31 buffers after its length. Standard output gets their new contents.
static void dispatch(void (*body)(), uint workgroups, uint threads) {
    for (auto& buffer : buffers) {
        uint length;
        fread(&length, 4, 1, stdin);
        buffer.bytes.resize(length);
        fread(buffer.bytes.data(), 1, length, stdin);
    }
    for (auto& array : shared) array.bytes.resize(32 << 10);
    fibers.resize(threads);
    for (workgroup = 0; workgroup < workgroups; workgroup++) {
        for (auto& fiber : fibers) {
            getcontext(&fiber.context);
            fiber.context.uc_stack = {fiber.stack.data(), 0, STACK_BYTES};
            makecontext(&fiber.context, body, 0);
            fiber.waits = Waits::ForWorkgroup;
        }
        for (bool is_waiting = true; is_waiting;) {
            is_waiting = false;
            for (uint first = 0; first < threads; first += LANES) {
                is_waiting |= run_subgroup(first, metal::min(first + LANES, threads));
            }
        }
    }
    for (auto& buffer : buffers) fwrite(buffer.bytes.data(), 1, buffer.bytes.size(), stdout);
}
