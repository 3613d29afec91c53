// The parts of Metal's library that naga uses, so that a C++ compiler can check the types in its MSL and run it.
// Address spaces are ignored. Passing this does not prove that Apple's compiler accepts a shader.
//
// `tests/fast_math/threads.hpp` defines what threads do together. Matrix units are only declared.

#define kernel
#define device
#define thread
#define threadgroup
#define constant const

typedef unsigned uint;
typedef unsigned short ushort;
typedef unsigned long ulong;
typedef unsigned long uint64_t;
typedef _Float16 half;

template <class To, class From> To as_type(From x) { return __builtin_bit_cast(To, x); }

namespace metal {

using ::uint;
using ::ushort;
template <class T> struct same { typedef T type; };
template <class T, int N> struct vec;

template <class T, int N> struct parts;
template <class T> struct parts<T, 2> { T x, y; };
template <class T> struct parts<T, 3> { T x, y, z, padding; };
template <class T> struct parts<T, 4> { T x, y, z, w; };
template <class T> struct count { enum { value = 1 }; };
template <class T, int N> struct count<vec<T, N>> { enum { value = N }; };

#define EACH(Element, value) \
    vec<Element, N> result{}; \
    for (int i = 0; i < N; i++) result[i] = value; \
    return result;

// A scalar widens to a vector by itself. A vector changes its element type only when asked to.
template <class T, int N> struct vec : parts<T, N> {
    vec() = default;
    constexpr vec(T all) : parts<T, N>{} { for (int i = 0; i < N; i++) (*this)[i] = all; }
    template <class U> explicit vec(vec<U, N> other) { for (int i = 0; i < N; i++) (*this)[i] = T(other[i]); }
    template <class A, class B, class... Rest> constexpr vec(A a, B b, Rest... rest) : parts<T, N>{} {
        static_assert(((count<A>::value + count<B>::value) + ... + count<Rest>::value) == N);
        int next = 0;
        append(next, a), append(next, b), (append(next, rest), ...);
    }
    template <class U> constexpr void append(int& next, U one) { (*this)[next++] = T(one); }
    template <class U, int M> constexpr void append(int& next, vec<U, M> several) {
        for (int i = 0; i < M; i++) append(next, several[i]);
    }

    constexpr T& operator[](uint i) {
        if constexpr (N > 3) if (i == 3) return this->w;
        if constexpr (N > 2) if (i == 2) return this->z;
        return i == 1 ? this->y : this->x;
    }
    constexpr const T& operator[](uint i) const { return const_cast<vec&>(*this)[i]; }
    // C++ has no swizzles, so `as_cpp` makes calls of them.
    template <int... Place> vec<T, sizeof...(Place)> swizzle() const {
        static_assert(((Place < N) && ...));
        return {(*this)[Place]...};
    }

    void operator-=(vec other) { *this = *this - other; }
    vec operator-() const { EACH(T, -(*this)[i]) }
    vec operator~() const { EACH(T, ~(*this)[i]) }
    vec<bool, N> operator!() const { EACH(bool, !(*this)[i]) }
#define ARITHMETIC(op) friend vec operator op(vec a, vec b) { EACH(T, a[i] op b[i]) }
    ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/) ARITHMETIC(%)
    ARITHMETIC(&) ARITHMETIC(|) ARITHMETIC(^) ARITHMETIC(<<) ARITHMETIC(>>)
#define COMPARISON(op) friend vec<bool, N> operator op(vec a, vec b) { EACH(bool, a[i] op b[i]) }
    COMPARISON(==) COMPARISON(!=) COMPARISON(<) COMPARISON(<=) COMPARISON(>) COMPARISON(>=)
};

#define VECTORS(T) typedef vec<T, 2> T##2; typedef vec<T, 3> T##3; typedef vec<T, 4> T##4;
VECTORS(bool) VECTORS(int) VECTORS(uint) VECTORS(half) VECTORS(float)

template <int Columns, int Rows> struct matrix {
    vec<float, Rows> columns[Columns];
    matrix() = default;
    template <class... Rest> matrix(vec<float, Rows> first, Rest... rest) : columns{first, rest...} {
        static_assert(1 + sizeof...(Rest) == Columns);
    }
    vec<float, Rows>& operator[](uint i) { return columns[i]; }
};
typedef matrix<3, 4> float3x4;
typedef matrix<4, 3> float4x3;
typedef matrix<4, 4> float4x4;
template <int Columns, int Rows> matrix<Rows, Columns> transpose(matrix<Columns, Rows> m) {
    matrix<Rows, Columns> result{};
    for (int i = 0; i < Columns * Rows; i++) result[i / Columns][i % Columns] = m[i % Columns][i / Columns];
    return result;
}

// All arguments have one type, or Metal's overloads would be ambiguous. Floats go to the compiler's own functions,
// about which fast maths lets it reason.
#define UNARY(name, value) \
    template <class T> T name(T x) { return value; } \
    template <class T, int N> vec<T, N> name(vec<T, N> x) { EACH(T, name(x[i])) }
#define BINARY(name, value) \
    template <class T> T name(T a, T b) { return value; } \
    template <class T, int N> vec<T, N> name(vec<T, N> a, vec<T, N> b) { EACH(T, name(a[i], b[i])) }
#define TERNARY(name, value) \
    template <class T> T name(T a, T b, T c) { return value; } \
    template <class T, int N> vec<T, N> name(vec<T, N> a, vec<T, N> b, vec<T, N> c) { EACH(T, name(a[i], b[i], c[i])) }
#define BUILT_IN(name) UNARY(name, __builtin_##name##f(x))
inline float abs(float x) { return __builtin_fabsf(x); }
inline float min(float a, float b) { return __builtin_fminf(a, b); }
inline float max(float a, float b) { return __builtin_fmaxf(a, b); }
BUILT_IN(floor) BUILT_IN(ceil) BUILT_IN(rint) BUILT_IN(trunc) BUILT_IN(sqrt) BUILT_IN(exp) BUILT_IN(exp2) BUILT_IN(log)
UNARY(abs, x < 0 ? -x : x) UNARY(sign, T(x > 0) - T(x < 0)) UNARY(fract, x - floor(x)) UNARY(rsqrt, 1 / sqrt(x))
UNARY(clz, x ? __builtin_clz(x) : 32) UNARY(ctz, x ? __builtin_ctz(x) : 32) UNARY(popcount, __builtin_popcount(x))
BINARY(min, b < a ? b : a) BINARY(max, b > a ? b : a)
TERNARY(clamp, min(max(a, b), c)) TERNARY(fma, __builtin_fmaf(a, b, c))
template <class T> T extract_bits(T x, uint first, uint bits) {
    return bits ? T(x << (32 - first - bits)) >> (32 - bits) : 0;
}
template <class T> T select(T a, T b, bool takes_b) { return takes_b ? b : a; }
template <class T, int N> vec<T, N> select(vec<T, N> a, vec<T, N> b, vec<bool, N> takes_b) {
    EACH(T, takes_b[i] ? b[i] : a[i])
}
template <class T, int N> T dot(vec<T, N> a, vec<T, N> b) {
    T total = a.x * b.x;
    for (int i = 1; i < N; i++) total += a[i] * b[i];
    return total;
}
template <int N> bool any(vec<bool, N> flags) { return dot(vec<uint, N>(flags), vec<uint, N>(1)) > 0; }
template <int N> bool all(vec<bool, N> flags) { return !any(!flags); }

template <class T> T simd_sum(T);
template <class T> T simd_max(T);
template <class T> T simd_shuffle(T, uint);
template <class T> T simd_shuffle_xor(T, uint);
uint64_t simd_ballot(bool);
bool simd_any(bool);
bool simd_all(bool);
enum mem_flags { mem_none, mem_device, mem_threadgroup };
void threadgroup_barrier(mem_flags);

// Threads take turns, so these need no lock.
enum memory_order { memory_order_relaxed };
template <class T> struct atomic { T value; };
typedef atomic<uint> atomic_uint;
typedef atomic<int> atomic_int;
template <class T> T atomic_load_explicit(const atomic<T>* place, memory_order) { return place->value; }
#define ATOMIC(name, new_value) \
    template <class T> T atomic_##name##_explicit(atomic<T>* place, typename same<T>::type x, memory_order) { \
        T old = place->value; \
        place->value = new_value; \
        return old; \
    }
ATOMIC(exchange, x) ATOMIC(store, x) ATOMIC(fetch_add, old + x) ATOMIC(fetch_and, old & x) ATOMIC(fetch_or, old | x)
ATOMIC(fetch_max, max(old, x))

template <class T> struct simdgroup_matrix { T element; };
typedef simdgroup_matrix<half> simdgroup_half8x8;
typedef simdgroup_matrix<float> simdgroup_float8x8;
template <class T> void simdgroup_load(simdgroup_matrix<T>&, const T*, ulong, vec<ulong, 2> = 0, bool = false);
template <class T> void simdgroup_store(simdgroup_matrix<T>, T*, ulong, vec<ulong, 2> = 0, bool = false);
template <class R, class T>
void simdgroup_multiply_accumulate(simdgroup_matrix<R>&, simdgroup_matrix<T>, simdgroup_matrix<T>, simdgroup_matrix<R>);

}

typedef metal::vec<signed char, 4> packed_char4;
typedef metal::vec<unsigned char, 4> packed_uchar4;

using metal::float2;
using metal::half2;
using metal::uint2;

// The suffix of a half, as in `0.25h`.
constexpr half operator""h(long double value) { return static_cast<half>(value); }
