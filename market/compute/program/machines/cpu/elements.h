// Define each elementwise primitive on one element, in a form that compilers turn into vectors.
// The build forbids fused multiply-adds, so every operation here rounds once, as IEEE 754 says.
#pragma once

#include <math.h>

#include "kernels.h"

// In a register, a truth value and a digit are as wide as a float.
typedef float float32;
typedef int64_t int64;
typedef int32_t narrow;

INLINE int32_t bits_of(float x) {
    union {
        float number;
        int32_t bits;
    } both = {.number = x};
    return both.bits;
}

INLINE float float_of(int32_t bits) {
    union {
        int32_t bits;
        float number;
    } both = {.bits = bits};
    return both.number;
}

enum { EXPONENT_BITS = 0x7F800000, CANONICAL_NAN = 0x7FC00000, SMALLEST_UNIT = (127 - 80) << 23 };

// The selections here work on bits, which keeps compilers from turning them into branches.
INLINE float clamped(float x, float largest) {
    int32_t bits = bits_of(x), size = bits & INT32_MAX;
    return float_of(size > EXPONENT_BITS ? 0 : MIN(size, bits_of(largest)) | (bits ^ size));
}

INLINE int32_t rounded(float x, float largest) { return (int32_t)rintf(clamped(x, largest)); }

INLINE float power_of_two(float x) {
    x = x > -127 ? x : -127;
    x = x < 128 ? x : 128;
    return float_of(((int32_t)x + 127) << 23);
}

// This follows `composites.py` line by line.
INLINE float exponential(float x) {
    x = x < -100 ? -100 : x;
    x = 100 < x ? 100 : x;
    float doublings = rintf(x * (float)1.442695);
    x = x - doublings * (float)0.693359375;
    x = x - doublings * (float)-2.1219444e-4;
    float series = (float)(1.0 / 5040);
    series = series * x + (float)(1.0 / 720);
    series = series * x + (float)(1.0 / 120);
    series = series * x + (float)(1.0 / 24);
    series = series * x + (float)(1.0 / 6);
    series = series * x + 0.5f;
    series = series * x + 1;
    series = series * x + 1;
    return series * power_of_two(doublings);
}

INLINE float uniform(uint64_t bits) {
    bits *= 0x9E3779B97F4A7C15u;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBu;
    return (float)(int32_t)(bits >> 40) * 0x1p-24f;
}

INLINE int64 floor_quotient(int64 a, int64 b) {
    if (b == 0 || b == -1) return a * b;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// As integers, these keys are in the order of their floats, with NaN last.
INLINE int32_t flipped(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }
INLINE int32_t key_of(float x) { return flipped(bits_of(x) & (x == x ? -1 : INT32_MAX)); }

// Each line has an instruction's name, the types of its result and of its operands a, b and c, and
// its formula. An instruction with fewer operands repeats its last. Integers wrap around. A
// "scaled" one is a multiplication and the primitive that reads it, which still round apart.
#define FORMULAS(F)                                                                                \
    F(copy_float32, float32, float32, float32, a)                                                  \
    F(copy_int64, int64, int64, int64, a)                                                          \
    F(copy_bool, narrow, narrow, narrow, a)                                                        \
    F(copy_digit, narrow, narrow, narrow, a)                                                       \
    F(copy_bfloat16, float32, narrow, narrow, float_of((uint32_t)a << 16))                         \
    F(copy_int8, int64, narrow, narrow, a)                                                         \
    F(output_float32, float32, float32, float32, a == a ? a : float_of(CANONICAL_NAN))             \
    F(add_float32, float32, float32, float32, a + b)                                               \
    F(add_int64, int64, int64, int64, a + b)                                                       \
    F(subtract_float32, float32, float32, float32, a - b)                                          \
    F(subtract_int64, int64, int64, int64, a - b)                                                  \
    F(multiply_float32, float32, float32, float32, a *b)                                           \
    F(multiply_int64, int64, int64, int64, a *b)                                                   \
    F(divide_float32, float32, float32, float32, a / b)                                            \
    F(divide_int64, int64, int64, int64, floor_quotient(a, b))                                     \
    F(sqrt_float32, float32, float32, float32, sqrtf(a))                                           \
    F(round_float32, float32, float32, float32, rintf(a))                                          \
    F(floor_float32, float32, float32, float32, floorf(a))                                         \
    F(exponent_float32, float32, float32, float32, (float)((bits_of(a) >> 23 & 255) - 127))        \
    F(power_of_two_float32, float32, float32, float32, power_of_two(a))                            \
    F(exp_float32, float32, float32, float32, exponential(a))                                      \
    F(less_float32, narrow, float32, float32, a < b)                                               \
    F(less_int64, narrow, int64, int64, a < b)                                                     \
    F(equal_float32, narrow, float32, float32, a == b)                                             \
    F(equal_int64, narrow, int64, int64, a == b)                                                   \
    F(and_bool, narrow, narrow, narrow, a &b)                                                      \
    F(and_int64, int64, int64, int64, a &b)                                                        \
    F(or_bool, narrow, narrow, narrow, a | b)                                                      \
    F(or_int64, int64, int64, int64, a | b)                                                        \
    F(xor_bool, narrow, narrow, narrow, a ^ b)                                                     \
    F(xor_int64, int64, int64, int64, a ^ b)                                                       \
    F(select_float32, float32, narrow, float32, a ? b : c)                                         \
    F(select_int64, int64, narrow, int64, a ? b : c)                                               \
    F(to_float_int64, float32, int64, int64, (float)a)                                             \
    F(to_float_bool, float32, narrow, narrow, (float)a)                                            \
    F(to_float_digit, float32, narrow, narrow, (float)a)                                           \
    F(to_integer_float32, int64, float32, float32, (int64)clamped(a, 0x1p62f))                     \
    F(to_integer_bool, int64, narrow, narrow, a)                                                   \
    F(scaled_to_digit_float32, narrow, float32, float32, rounded(a *b, 16383))                     \
    F(scaled_add_float32, float32, float32, float32, a *b + c)                                     \
    F(scaled_multiply_float32, float32, float32, float32, a * b * c)                               \
    F(to_digit_float32, narrow, float32, float32, rounded(a, 16383))                               \
    F(random_int64, float32, int64, int64, uniform(a))

// Each line has a reduction's name, the types of its elements and of its running total, the total
// of nothing, the term for an element x, how two terms combine, and the result from a total t.
#define REDUCTIONS(R)                                                                              \
    R(sum_float32, float32, int64, 0, rounded(x, 0x1p30f), PLUS, (float)t)                         \
    R(sum_int64, int64, int64, 0, x, PLUS, t)                                                      \
    R(max_float32, float32, narrow, key_of(-INFINITY), key_of(x), MAX,                             \
      float_of(t == -1 ? 0 : flipped(t)))                                                          \
    R(max_int64, int64, int64, INT64_MIN, x, MAX, t)                                               \
    R(unit_float32, float32, narrow, SMALLEST_UNIT, bits_of(x) & EXPONENT_BITS, MAX, float_of(t))

#define PLUS(a, b) ((a) + (b))

// Each line has a type's name, how memory and a register hold it, and what a bad index gives.
#define TYPES(T)                                                                                   \
    T(float32, float32, float32, NAN)                                                              \
    T(int64, int64, int64, 0)                                                                      \
    T(bool, uint8_t, narrow, 0)                                                                    \
    T(bfloat16, uint16_t, narrow, CANONICAL_NAN >> 16)                                             \
    T(int8, int8_t, narrow, 0)                                                                     \
    T(digit, int16_t, narrow, 0)
