/* The kernel's Python functions, which _kernel.pyi describes. None of them holds the GIL while it works on pixels. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"
#include "simd.h"

#define BOX_FIELDS(box) &(box).top, &(box).left, &(box).height, &(box).width
#define CHANNEL_FIELDS(values) (values), (values) + 1, (values) + 2
#define VIEW_FORMAT "((iiii)(ii)(iiii)ip)"
#define VIEW_FIELDS(view) BOX_FIELDS((view).box), &(view).height, &(view).width, BOX_FIELDS((view).crop), &(view).filter, &(view).flip

static int check_sizes(const View *view, int height, int width, const Py_buffer *out) {
    if (view_fits(view, height, width) && (uint64_t)out->len == (uint64_t)view->crop.height * view->crop.width * CHANNELS) return 1;
    return PyErr_SetString(PyExc_ValueError, "the sizes do not fit the buffers"), 0;
}

static PyObject *py_resize(PyObject *module, PyObject *args) {
    PyObject *pixels;
    Py_buffer in = {0}, out;
    View view;
    if (!PyArg_ParseTuple(args, "O" VIEW_FORMAT "w*", &pixels, VIEW_FIELDS(view), &out)) return NULL;
    if (PyObject_GetBuffer(pixels, &in, PyBUF_STRIDES) == 0) {
        if (in.ndim != 3 || in.itemsize != 1 || in.shape[2] != CHANNELS || MAX(in.shape[0], in.shape[1]) > INT_MAX) {
            PyErr_SetString(PyExc_ValueError, "pixels must be bytes of the shape (height, width, 3)");
        } else if (check_sizes(&view, in.shape[0], in.shape[1], &out)) {
            int done;
            WeightCache cache = {0};
            Py_BEGIN_ALLOW_THREADS
            done = resize(read_array, &(Array){in.buf, in.strides[0], in.strides[1], in.strides[2]}, &view, &cache, out.buf);
            free_weight_cache(&cache);
            Py_END_ALLOW_THREADS
            if (!done) PyErr_NoMemory();
        }
    }
    PyBuffer_Release(&in), PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : (Py_INCREF(Py_None), Py_None);
}

typedef struct {
    Py_buffer data, out;
    View view;
    int height, width, done;
} Job;

static PyObject *py_resize_jpegs(PyObject *module, PyObject *args) {
    const Py_ssize_t count = PyTuple_GET_SIZE(args);
    Job *jobs = calloc(count + 1, sizeof(Job));
    if (!jobs) return PyErr_NoMemory();
    for (Job *job = jobs; job < jobs + count && !PyErr_Occurred(); job++) {
        PyObject *fields = PyTuple_GET_ITEM(args, job - jobs);
        if (PyArg_ParseTuple(fields, "y*(ii)" VIEW_FORMAT "w*", &job->data, &job->height, &job->width, VIEW_FIELDS(job->view), &job->out))
            check_sizes(&job->view, job->height, job->width, &job->out);
    }
    PyObject *results = PyErr_Occurred() ? NULL : PyList_New(count);
    if (results) {
        WeightCache cache = {0};
        Py_BEGIN_ALLOW_THREADS
        for (Job *job = jobs; job < jobs + count; job++)
            job->done = resize_jpeg(job->data.buf, job->data.len, job->height, job->width, &job->view, &cache, job->out.buf);
        free_weight_cache(&cache);
        Py_END_ALLOW_THREADS
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        if (results) PyList_SET_ITEM(results, i, PyBool_FromLong(jobs[i].done));
        PyBuffer_Release(&jobs[i].data), PyBuffer_Release(&jobs[i].out);
    }
    return free(jobs), results;
}

static PyObject *py_upright_jpeg_size(PyObject *module, PyObject *file) {
    Py_buffer data;
    int height, width;
    if (PyObject_GetBuffer(file, &data, PyBUF_SIMPLE) < 0) return NULL;
    const int is_known = upright_jpeg_size(data.buf, data.len, &height, &width);
    PyBuffer_Release(&data);
    return is_known ? Py_BuildValue("ii", height, width) : (Py_INCREF(Py_None), Py_None);
}

static PyObject *py_normalize(PyObject *module, PyObject *args) {
    PyObject *images;
    Py_buffer out;
    float scale[CHANNELS], offset[CHANNELS];
    if (!PyArg_ParseTuple(args, "O!(fff)(fff)w*", &PyList_Type, &images, CHANNEL_FIELDS(scale), CHANNEL_FIELDS(offset), &out)) return NULL;
    const Py_ssize_t count = PyList_GET_SIZE(images), plane = out.len / sizeof(float) / CHANNELS / Py_MAX(count, 1);
    Py_buffer *inputs = calloc(count + 1, sizeof(Py_buffer));
    if (!inputs) return PyBuffer_Release(&out), PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        PyObject *image = PyList_GET_ITEM(images, i);
        if (image != Py_None && PyObject_GetBuffer(image, inputs + i, PyBUF_SIMPLE) == 0 && inputs[i].len != CHANNELS * plane)
            PyErr_SetString(PyExc_ValueError, "an image does not fit its slot");
    }
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < count; i++) {
            const uint8_t *image = inputs[i].buf;
            for (int c = 0; c < CHANNELS; c++)
                normalize(image ? image + c * plane : NULL, (float *)out.buf + (i * CHANNELS + c) * plane, plane, scale[c], offset[c]);
        }
        Py_END_ALLOW_THREADS
    }
    for (Py_ssize_t i = 0; i < count; i++) PyBuffer_Release(inputs + i);
    free(inputs), PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : (Py_INCREF(Py_None), Py_None);
}

static Clip clip_in(const Py_buffer *buffer) { return (Clip){buffer->buf, buffer->shape[0], buffer->shape[2], buffer->shape[3]}; }

static PyObject *py_normalize_patches(PyObject *module, PyObject *args) {
    PyObject *clips;
    Py_buffer out;
    Patching patching;
    if (!PyArg_ParseTuple(args, "O!(iii)(fff)(fff)w*", &PyList_Type, &clips, &patching.side, &patching.merge, &patching.frames,
                          CHANNEL_FIELDS(patching.scale), CHANNEL_FIELDS(patching.offset), &out))
        return NULL;
    const Py_ssize_t count = PyList_GET_SIZE(clips);
    Py_buffer *inputs = calloc(count + 1, sizeof(Py_buffer));
    if (!inputs) return PyBuffer_Release(&out), PyErr_NoMemory();
    ptrdiff_t total = 0, floats = 0;
    for (Py_buffer *in = inputs; in < inputs + count && floats >= 0; in++, total += floats) {
        if (PyObject_GetBuffer(PyList_GET_ITEM(clips, in - inputs), in, PyBUF_ND) < 0) break;
        const int is_clip = in->ndim == 4 && in->itemsize == 1 && in->shape[1] == CHANNELS;
        const Clip clip = is_clip ? clip_in(in) : (Clip){0};
        floats = is_clip ? patch_floats(&clip, &patching) : -1;
    }
    if (!PyErr_Occurred() && (floats < 0 || total * sizeof(float) != (size_t)out.len))
        PyErr_SetString(PyExc_ValueError, "the clips must be bytes of the shape (frames, 3, height, width), whose patches fill the output");
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        float *next = out.buf;
        for (Py_ssize_t i = 0; i < count; i++) {
            const Clip clip = clip_in(inputs + i);
            normalize_patches(&clip, &patching, next);
            next += patch_floats(&clip, &patching);
        }
        Py_END_ALLOW_THREADS
    }
    for (Py_ssize_t i = 0; i < count; i++) PyBuffer_Release(inputs + i);
    free(inputs), PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : (Py_INCREF(Py_None), Py_None);
}

static PyObject *py_use_simd(PyObject *module, PyObject *wanted) {
    return PyBool_FromLong(uses_simd = wanted == Py_True && HAS_SIMD());
}

static PyObject *py_instructions(PyObject *module, PyObject *unused) {
#ifdef SIMD_NAME
    if (uses_simd) return PyUnicode_FromString(SIMD_NAME);
#endif
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"resize_array", py_resize, METH_VARARGS},
    {"resize_jpegs", py_resize_jpegs, METH_VARARGS},
    {"upright_jpeg_size", py_upright_jpeg_size, METH_O},
    {"normalize", py_normalize, METH_VARARGS},
    {"normalize_patches", py_normalize_patches, METH_VARARGS},
    {"use_simd", py_use_simd, METH_O},
    {"instructions", py_instructions, METH_NOARGS},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, -1, methods};

__attribute__((visibility("default"))) PyMODINIT_FUNC PyInit__kernel(void) {
    uses_simd = HAS_SIMD();
    return PyModule_Create(&definition);
}
