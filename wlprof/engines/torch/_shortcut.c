/* The short way through a module's call, for the common cases. _shortcut.pyi documents it.
 *
 * Whatever it does not know goes to the general function in stand_in.py, which alone gives the same results. It needs
 * no header of PyTorch's.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* The arguments of make_shortcut, which the function that it makes keeps as a tuple. */
enum { GENERAL, ORIGINAL, HERE, GET_COMPILER, TENSOR_TYPE, SET_KEY, GET_TRACER, CALL_IMPL, OWN_HOOKS, GLOBAL_HOOKS, PARTS };
#define PART(place) PyTuple_GET_ITEM(parts, place)

#define EACH_NAME(DO)                                                                                                  \
    DO(position) DO(caller) DO(opaque) DO(compiled) DO(callees) DO(on_move) DO(tally) DO(whole) DO(meter) DO(by_first) \
    DO(shape) DO(dtype) DO(forward) DO(_call_impl) DO(_compiled_call_impl) DO(__enter__) DO(__exit__)
#define DECLARE(name) static PyObject *name##_name;
EACH_NAME(DECLARE)

/* Functions that give an int give -1 for an error. These two take over the reference to `value`, which may be NULL. */
static int is_true(PyObject *value) {
    int truth = value ? PyObject_IsTrue(value) : -1;
    Py_XDECREF(value);
    return truth;
}

static int is_set(PyObject *value) {
    int set = value ? value != Py_None : -1;
    Py_XDECREF(value);
    return set;
}

/* ---- Running the module ---- */

/* Whether PyTorch's own __call__ would do more than call `forward`. It makes the same checks as that. */
static int needs_original(PyObject *parts, PyObject *module) {
    if (PART(CALL_IMPL) == Py_None) return 1;
    PyObject *method = PyObject_GetAttr(module, _call_impl_name);
    if (!method) return -1;
    int needs = !PyMethod_Check(method) || PyMethod_GET_FUNCTION(method) != PART(CALL_IMPL) ||
                PyMethod_GET_SELF(method) != module; /* a shallow copy may hold its original's */
    Py_DECREF(method);
    if (!needs) needs = is_set(PyObject_GetAttr(module, _compiled_call_impl_name));
    if (!needs) needs = is_true(PyObject_CallNoArgs(PART(GET_TRACER)));
    for (Py_ssize_t i = 0; !needs && i < PyTuple_GET_SIZE(PART(OWN_HOOKS)); i++)
        needs = is_true(PyObject_GetAttr(module, PyTuple_GET_ITEM(PART(OWN_HOOKS), i)));
    PyObject *globals = PyFunction_GET_GLOBALS(PART(CALL_IMPL));
    for (Py_ssize_t i = 0; !needs && i < PyTuple_GET_SIZE(PART(GLOBAL_HOOKS)); i++)
        needs = is_true(PyObject_GetItem(globals, PyTuple_GET_ITEM(PART(GLOBAL_HOOKS), i)));
    return needs;
}

/* `call` is the module, its arguments and its keywords. */
static PyObject *run_module(PyObject *parts, PyObject *const *call) {
    int needs = needs_original(parts, call[0]);
    if (needs < 0) return NULL;
    PyObject *function = needs ? PyMethod_New(PART(ORIGINAL), call[0]) : PyObject_GetAttr(call[0], forward_name);
    PyObject *result = function ? PyObject_Call(function, call[1], call[2]) : NULL;
    Py_XDECREF(function);
    return result;
}

/* ---- Timing it ---- */

/* As stand_in.read_key. */
static PyObject *read_key(PyObject *parts, PyObject *const *call) {
    PyObject *first = NULL;
    Py_ssize_t place = 0;
    if (PyTuple_GET_SIZE(call[1]))
        first = PyTuple_GET_ITEM(call[1], 0);
    else
        PyDict_Next(call[2], &place, NULL, &first);
    if (!first || (PyObject *)Py_TYPE(first) != PART(TENSOR_TYPE)) Py_RETURN_NONE;
    PyObject *shape = PyObject_GetAttr(first, shape_name), *dtype = shape ? PyObject_GetAttr(first, dtype_name) : NULL;
    PyObject *key = dtype ? PyTuple_Pack(2, shape, dtype) : NULL;
    Py_XDECREF(shape);
    Py_XDECREF(dtype);
    if (key || !PyErr_ExceptionMatches(PyExc_RuntimeError)) return key;
    PyErr_Clear();
    Py_RETURN_NONE;
}

/* `owner.<table>.get(key)`, but NULL for none. It takes over the references to `owner` and `key`. */
static PyObject *look_up(PyObject *owner, PyObject *table_name, PyObject *key) {
    PyObject *table = owner && key ? PyObject_GetAttr(owner, table_name) : NULL;
    PyObject *found = table ? Py_XNewRef(PyDict_GetItemWithError(table, key)) : NULL;
    Py_XDECREF(table);
    Py_XDECREF(owner);
    Py_XDECREF(key);
    return found;
}

/* Makes `caller` the module whose code runs, with `tally` for its products. `watched` is what the dispatch key is to
 * be, or NULL to leave that and the tally alone. */
static int move_to(PyObject *parts, PyObject *position, PyObject *caller, PyObject *tally, PyObject *watched) {
    if (PyObject_SetAttr(position, caller_name, caller) < 0) return -1;
    if (!watched) return 0;
    return PyObject_SetAttr(position, tally_name, tally) < 0 ? -1 : is_set(PyObject_CallOneArg(PART(SET_KEY), watched));
}

/* As in a `finally`, an error is set aside while things are put in order, and a later error takes its place. */
typedef struct {
    PyObject *type, *value, *traceback;
} Raised;

static PyObject *end_finally(Raised raised, PyObject *result) {
    if (!PyErr_Occurred()) {
        PyErr_Restore(raised.type, raised.value, raised.traceback);
        return result;
    }
    Py_XDECREF(raised.type);
    Py_XDECREF(raised.value);
    Py_XDECREF(raised.traceback);
    Py_XDECREF(result);
    return NULL;
}

static PyObject *run_in_event(PyObject *parts, PyObject *const *call, PyObject *event) {
    if (is_set(PyObject_CallMethodNoArgs(event, __enter___name)) < 0) return NULL;
    PyObject *result = run_module(parts, call);
    Raised raised;
    PyErr_Fetch(&raised.type, &raised.value, &raised.traceback);
    is_set(PyObject_CallMethodOneArg(event, __exit___name, raised.type ? raised.type : Py_None));
    return end_finally(raised, result);
}

static PyObject *time_module(PyObject *parts, PyObject *const *call, PyObject *position, PyObject *caller,
                             PyObject *layer, PyObject *event) {
    PyObject *tally = PyObject_GetAttr(position, tally_name);
    if (!tally) return NULL;
    int moved = move_to(parts, position, layer, Py_None, tally == Py_None ? NULL : Py_False) >= 0;
    PyObject *result = moved ? run_in_event(parts, call, event) : NULL;
    Raised raised;
    PyErr_Fetch(&raised.type, &raised.value, &raised.traceback);
    PyObject *whole = tally == Py_None ? NULL : PyObject_GetAttr(tally, whole_name);
    if (!PyErr_Occurred()) move_to(parts, position, caller, tally, whole);
    Py_XDECREF(whole);
    Py_DECREF(tally);
    return end_finally(raised, result);
}

/* Gives NULL with no error if the call is not one of the common cases. */
static PyObject *try_call(PyObject *parts, PyObject *const *call, PyObject *position, PyObject *caller) {
    if (caller == Py_None || is_set(PyObject_CallNoArgs(PART(GET_COMPILER)))) return NULL;
    int opaque = is_true(PyObject_GetAttr(caller, opaque_name));
    if (opaque) return opaque < 0 || is_true(PyObject_GetAttr(caller, compiled_name)) ? NULL : run_module(parts, call);
    if (is_set(PyObject_GetAttr(position, on_move_name))) return NULL;
    PyObject *layer = look_up(Py_NewRef(caller), callees_name, PyLong_FromVoidPtr(call[0]));
    PyObject *key = layer ? read_key(parts, call) : NULL;
    PyObject *event = key ? look_up(PyObject_GetAttr(layer, meter_name), by_first_name, key) : NULL;
    PyObject *result = event ? time_module(parts, call, position, caller, layer, event) : NULL;
    Py_XDECREF(event);
    Py_XDECREF(layer);
    return result;
}

static PyObject *call_module(PyObject *parts, PyObject *const *call, Py_ssize_t count) {
    if (count != 3 || !PyTuple_Check(call[1]) || !PyDict_Check(call[2]))
        return PyErr_Format(PyExc_TypeError, "expected a module, a tuple and a dict");
    PyObject *position = PyObject_GetAttr(PART(HERE), position_name);
    PyObject *caller = position ? PyObject_GetAttr(position, caller_name) : NULL;
    PyObject *result = caller ? try_call(parts, call, position, caller) : NULL;
    Py_XDECREF(caller);
    Py_XDECREF(position);
    return result || PyErr_Occurred() ? result : PyObject_Vectorcall(PART(GENERAL), call, 3, NULL);
}

/* ---- For Python ---- */

static PyMethodDef call_definition = {"call_module", (PyCFunction)(void (*)(void))call_module, METH_FASTCALL, NULL};

static PyObject *make_shortcut(PyObject *Py_UNUSED(module), PyObject *parts) {
    if (PyTuple_GET_SIZE(parts) != PARTS || !PyTuple_Check(PART(OWN_HOOKS)) || !PyTuple_Check(PART(GLOBAL_HOOKS)) ||
        (PART(CALL_IMPL) != Py_None && !PyFunction_Check(PART(CALL_IMPL))))
        return PyErr_Format(PyExc_TypeError, "the arguments are not as _shortcut.pyi gives them");
    return PyCFunction_New(&call_definition, parts);
}

static PyMethodDef methods[] = {{"make_shortcut", make_shortcut, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_shortcut", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__shortcut(void) {
#define INTERN(name) \
    if (!(name##_name = PyUnicode_InternFromString(#name))) return NULL;
    EACH_NAME(INTERN)
    return PyModule_Create(&definition);
}
