/* Casts between float32, bfloat16 and float16, looking for NaN and infinity in the same pass.
 *
 * The loops have no branches, so compilers vectorise them for any CPU. On x86-64 they are built a second time for
 * AVX2, which is used where the CPU has it. casts.py has the same in NumPy, and the tests hold both to torch's bits.
 */
#include <Python.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

/* Blocks may start at any byte. */
typedef uint16_t __attribute__((aligned(1), may_alias)) u16;
typedef uint32_t __attribute__((aligned(1), may_alias)) u32;

enum dtype { F32, BF16, F16, DTYPES };
static const char *const CODES[] = {"F32", "BF16", "F16"};
static const size_t ITEMSIZES[] = {4, 2, 2};
static const int32_t INFINITIES[] = {0x7F800000, 0x7F80, 0x7C00};

INLINE float as_float(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
INLINE uint32_t as_bits(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
INLINE uint32_t choose(int condition, uint32_t yes, uint32_t no) { return no ^ ((yes ^ no) & -(uint32_t)condition); }

/* Drops `bits` bits, rounding to nearest and halves to even. */
INLINE uint32_t round_off(uint32_t value, int bits) {
    return (value + (1u << (bits - 1)) - 1 + ((value >> bits) & 1)) >> bits;
}

INLINE uint32_t to_bfloat16(uint32_t value, uint32_t nan) {
    return choose((int32_t)(value & 0x7FFFFFFF) > INFINITIES[F32], nan, round_off(value, 16));
}

INLINE uint32_t to_float16(uint32_t value) {
    int32_t size = value & 0x7FFFFFFF;
    uint32_t normal = round_off(size - ((127 - 15) << 23), 13);
    /* The last place of 0.5 is float16's smallest step, so the addition does the rounding. */
    uint32_t subnormal = as_bits(as_float(size) + 0.5f) - as_bits(0.5f);
    uint32_t beyond = choose(size > INFINITIES[F32], 0x7E00 | ((size >> 13) & 0x3FF), INFINITIES[F16]);
    uint32_t within = choose(size < (127 - 14) << 23, subnormal, normal);
    return ((value >> 16) & 0x8000) | choose(size < (127 + 16) << 23, within, beyond);
}

INLINE uint32_t from_float16(uint32_t value) {
    int32_t size = value & 0x7FFF;
    uint32_t within = choose(size < 0x400, as_bits((float)size * 0x1p-24f), (size << 13) + ((127 - 15) << 23));
    uint32_t beyond = (size << 13) | choose(size > INFINITIES[F16], 0x7FC00000, INFINITIES[F32]);
    return ((value & 0x8000) << 16) | choose(size < INFINITIES[F16], within, beyond);
}

/* A magnitude's top bit is set by this addition exactly if it is infinity or more. */
INLINE uint16_t mark16(uint16_t value, enum dtype dtype) { return (value & 0x7FFF) + (0x8000 - INFINITIES[dtype]); }
INLINE uint32_t mark32(uint32_t value) { return (value & 0x7FFFFFFF) + (0x80000000 - INFINITIES[F32]); }

/* Whether all results are finite. Between equal dtypes it only looks. */
INLINE int loop(const void *restrict source, enum dtype from, void *restrict out, enum dtype to, size_t count) {
    uint16_t marks16 = 0;
    uint32_t marks32 = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t value = from == F32 ? ((const u32 *)source)[i] : ((const u16 *)source)[i];
        if (from != to) {
            value = from == BF16 ? value << 16 : from == F16 ? from_float16(value) : value;
            value = to == BF16 ? to_bfloat16(value, from == F32 ? 0xFFFF : 0x7FC0) : to == F16 ? to_float16(value) : value;
            if (to == F32) ((u32 *)out)[i] = value;
            else ((u16 *)out)[i] = (uint16_t)value;
        }
        if (to == F32) marks32 |= mark32(value);
        else marks16 |= mark16((uint16_t)value, to);
    }
    return !(marks16 >> 15 | marks32 >> 31);
}

/* One loop for each pair, with its dtypes as constants. */
#define PAIR(FROM, TO) if (from == FROM && to == TO) return loop(source, FROM, out, TO, count);
#define PAIRS(FROM) PAIR(FROM, F32) PAIR(FROM, BF16) PAIR(FROM, F16)
#define LOOPS(NAME) \
    static int NAME(const void *source, enum dtype from, void *out, enum dtype to, size_t count) { \
        PAIRS(F32) PAIRS(BF16) PAIRS(F16) \
        return 0; \
    }

LOOPS(baseline)
#if defined(__x86_64__) && !defined(BASELINE_ONLY)
#define HAS_AVX2_LOOPS
__attribute__((target("avx2"))) LOOPS(avx2)
#endif
static int (*loops)(const void *, enum dtype, void *, enum dtype, size_t) = baseline;

static enum dtype dtype_of(const char *code) {
    enum dtype dtype = F32;
    while (dtype < DTYPES && strcmp(code, CODES[dtype])) dtype++;
    return dtype;
}

static const char *fault_in(const Py_buffer *source, enum dtype from, const Py_buffer *out, enum dtype to) {
    if (from == DTYPES || to == DTYPES) return "the dtypes must be F32, BF16 or F16";
    if (source->len % ITEMSIZES[from]) return "the source ends within an element";
    if (!out) return NULL;
    if (from == to) return "the dtypes must differ";
    if (source->len / ITEMSIZES[from] * ITEMSIZES[to] != (size_t)out->len) return "the buffers' lengths do not agree";
    uintptr_t first = (uintptr_t)source->buf, second = (uintptr_t)out->buf;
    return first < second + out->len && second < first + source->len ? "the buffers overlap" : NULL;
}

/* Releases the buffers. */
static PyObject *run(Py_buffer *source, enum dtype from, Py_buffer *out, enum dtype to) {
    const char *fault = fault_in(source, from, out, to);
    int is_finite = 0;
    if (!fault) {
        Py_BEGIN_ALLOW_THREADS
        is_finite = loops(source->buf, from, out ? out->buf : NULL, to, source->len / ITEMSIZES[from]);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(source);
    if (out) PyBuffer_Release(out);
    return fault ? PyErr_Format(PyExc_ValueError, "%s", fault) : PyBool_FromLong(is_finite);
}

static PyObject *convert(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer source, out;
    const char *from, *to;
    if (!PyArg_ParseTuple(arguments, "y*sw*s", &source, &from, &out, &to)) return NULL;
    return run(&source, dtype_of(from), &out, dtype_of(to));
}

static PyObject *all_finite(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer data;
    const char *code;
    if (!PyArg_ParseTuple(arguments, "y*s", &data, &code)) return NULL;
    return run(&data, dtype_of(code), NULL, dtype_of(code));
}

static int choose_loops(PyObject *module) {
#ifdef HAS_AVX2_LOOPS
    if (__builtin_cpu_supports("avx2")) loops = avx2;
#endif
    return PyModule_AddStringConstant(module, "INSTRUCTIONS", loops == baseline ? "baseline" : "AVX2");
}

static PyMethodDef functions[] = {
    {"convert", convert, METH_VARARGS, "Cast `source` into `out`, and tell whether all results are finite."},
    {"all_finite", all_finite, METH_VARARGS, "Whether there is no NaN or infinity."},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef_Slot slots[] = {{Py_mod_exec, choose_loops}, {0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = functions, .m_slots = slots};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }
