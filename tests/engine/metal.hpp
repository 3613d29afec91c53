// Declarations of the parts of Metal's library that naga uses, so that a C++ compiler can check the types in its MSL.
// Address spaces are ignored. Passing this does not prove that Apple's compiler accepts a shader.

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

template <class To, class From> To as_type(From) { static_assert(sizeof(To) == sizeof(From)); return {}; }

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

// A scalar widens to a vector by itself. A vector changes its element type only when asked to.
template <class T, int N> struct vec : parts<T, N> {
    static vec<T, 2> xy, zw;
    static vec<T, 3> xyz, yzw;
    vec() = default;
    constexpr vec(T) : parts<T, N>{} {}
    template <class U> explicit vec(vec<U, N>);
    template <class A, class B, class... Rest> constexpr vec(A, B, Rest...) : parts<T, N>{} {
        static_assert(((count<A>::value + count<B>::value) + ... + count<Rest>::value) == N);
    }
    T& operator[](uint);
    const T& operator[](uint) const;
    void operator-=(vec);
    vec operator-() const;
    vec operator~() const;
    vec<bool, N> operator!() const;
#define ARITHMETIC(op) friend vec operator op(vec, vec) { return {}; }
    ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/) ARITHMETIC(%)
    ARITHMETIC(&) ARITHMETIC(|) ARITHMETIC(^) ARITHMETIC(<<) ARITHMETIC(>>)
#define COMPARISON(op) friend vec<bool, N> operator op(vec, vec) { return {}; }
    COMPARISON(==) COMPARISON(!=) COMPARISON(<) COMPARISON(<=) COMPARISON(>) COMPARISON(>=)
};

#define VECTORS(T) typedef vec<T, 2> T##2; typedef vec<T, 3> T##3; typedef vec<T, 4> T##4;
VECTORS(bool) VECTORS(int) VECTORS(uint) VECTORS(half) VECTORS(float)

struct float4x4 {
    float4x4() = default;
    float4x4(float4, float4, float4, float4);
    float4& operator[](uint);
};
float4x4 transpose(float4x4);

// Both arguments have one type, or Metal's overloads would be ambiguous.
#define UNARY(name) template <class T> T name(T);
#define BINARY(name) template <class T> T name(T, T);
UNARY(abs) UNARY(sign) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(trunc) UNARY(fract) UNARY(sqrt) UNARY(rsqrt)
UNARY(clz) UNARY(ctz) UNARY(exp) UNARY(exp2) UNARY(popcount) UNARY(simd_sum) UNARY(simd_max) BINARY(min) BINARY(max)
UNARY(log)
template <class T> T extract_bits(T, uint, uint);
template <class T> T simd_shuffle(T, uint);
template <class T> T simd_shuffle_xor(T, uint);
uint64_t simd_ballot(bool);
template <class T> T clamp(T, T, T);
template <class T> T fma(T, T, T);
template <class T> T select(T, T, bool);
template <class T, int N> vec<T, N> select(vec<T, N>, vec<T, N>, vec<bool, N>);
template <class T, int N> T dot(vec<T, N>, vec<T, N>);
template <int N> bool all(vec<bool, N>);
template <int N> bool any(vec<bool, N>);

enum mem_flags { mem_none, mem_device, mem_threadgroup };
void threadgroup_barrier(mem_flags);
enum memory_order { memory_order_relaxed };
template <class T> struct atomic { T value; };
typedef atomic<uint> atomic_uint;
typedef atomic<int> atomic_int;
template <class T> T atomic_load_explicit(const atomic<T>*, memory_order);
#define ATOMIC(name) template <class T> T atomic_##name##_explicit(atomic<T>*, typename same<T>::type, memory_order);
ATOMIC(exchange) ATOMIC(store) ATOMIC(fetch_add) ATOMIC(fetch_and) ATOMIC(fetch_or) ATOMIC(fetch_max)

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
