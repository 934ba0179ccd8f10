/* The recorder's hot path. _twin.py is the same in Python, and _core.pyi documents both.
 *
 * A span is written once, when it ends, as a fixed-size record. While it is open it is a frame on the stack
 * of its lane. Everything here relies on the GIL, so core.py does not load it on free-threaded Python.
 * Python code (find_lane, a test's clock) runs only before a change begins, never in the middle of one.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <structmember.h>

/* These stand in layout.py too; the tests run both cores against the same expectations. */
enum { FAILED = 1, PARTIAL = 2, WARMUP = 4, CAUSED = 8, HEAD = 16, LATE = 32, MARK = 64, UNSAMPLED = 128, LOST = 256 };
#define FLAG_BITS 7
#define ENTRY_BYTES 1024
#define VARIANT_BYTES 320
#define LABEL_BYTES 64
#define DRAFTED_BYTES 80
#define MAX_DEPTH 10000
#define MAX_LANES (1 << 24)
#define REMEMBERED_CUTS 8
#define CHUNK_RECORDS 2048
/* These stand in data/labels.py too. */
#define MAX_LABELS 32
#define MAX_KEY_CHARS 64
#define MAX_VALUE_CHARS 256

#define SKIPPED (UNSAMPLED | LOST)

typedef struct {
    uint64_t id;
    int64_t start_ns, end_ns;
    uint32_t link, inference; /* distances back from id; 0 is none */
    uint32_t scope;
    uint32_t lane_flags; /* lane << FLAG_BITS | flags */
} Record;

/* The first member of whatever a record refers to. It remembers its place in the last batch that listed it. */
typedef struct {
    PyObject_HEAD
    uint64_t batch;
    uint32_t slot;
    unsigned int size_bytes; /* what it counts against the limit; 0 stands for ENTRY_BYTES */
} Entry;

typedef struct Draft Draft;

typedef struct {
    Entry *scope;
    Draft *draft;
    uintptr_t owner;
    uint64_t id, link, inference;
    int64_t start_ns;
    uint32_t flags;
    uint32_t reserved_bytes;
} Frame;

typedef struct {
    PyObject_HEAD
    PyObject *clock;
    PyObject *chunks, *scopes, *lanes; /* the last two map each entry to its place */
    Record *next, *end;                /* the free part of the last chunk */
    uint64_t batch, last_id;
    long long limit_bytes, written_bytes, reserved_bytes, lost, open;
    long long *begun, own_begun;
    Py_buffer counter;
    char closed;
} Log;

typedef struct Lane {
    Entry entry;
    Log *log;
    struct Lane *under;
    Frame *frames;
    int depth, capacity;
    int too_deep;  /* open scopes past MAX_DEPTH, which have no frame */
    Frame outside; /* what the outermost spans take on: link, inference, flags and draft */
    struct {
        const Entry *scope; /* only compared */
        uintptr_t owner;
    } cuts[REMEMBERED_CUTS];
    unsigned int cut_count;
} Lane;

typedef struct {
    Frame frame;
    Lane *lane;
    int64_t end_ns;
} Drafted;

struct Draft {
    PyObject_HEAD
    Drafted *spans;
    Py_ssize_t count, capacity;
    long long lost;
    enum { UNDECIDED, KEPT, DROPPED } fate;
};

static PyTypeObject ScopeType, LaneType, LogType, DraftType;
static uint64_t last_batch;

/* ---- The current lane ---- */

static PyObject *find_lane, *generator_lanes;
static struct {
    PyObject *lane; /* a Lane, None, or NULL if it is not known */
    uint64_t thread, context, generators, epoch;
} cached;

/* A running generator or coroutine links its own exception state into its thread's. */
static inline uintptr_t running_generator(PyThreadState *thread) { return (uintptr_t)thread->exc_info; }

static inline uint64_t hash_running_generators(PyThreadState *thread) {
    uint64_t hash = 0;
    for (_PyErr_StackItem *item = thread->exc_info; item; item = item->previous_item)
        hash = (hash + (uintptr_t)item) * 0x9E3779B97F4A7C15u;
    return hash;
}

/* Returns a new reference to a Lane or to None. */
static inline PyObject *current_lane(PyThreadState *thread) {
    uint64_t generators = generator_lanes && PyDict_GET_SIZE(generator_lanes) ? hash_running_generators(thread) : 0;
    if (cached.lane && cached.thread == thread->id && cached.context == thread->context_ver &&
        cached.generators == generators)
        return Py_NewRef(cached.lane);
    if (!find_lane) Py_RETURN_NONE;
    uint64_t epoch = cached.epoch;
    PyObject *find = Py_NewRef(find_lane), *lane = PyObject_CallNoArgs(find);
    Py_DECREF(find);
    if (lane && lane != Py_None && !PyObject_TypeCheck(lane, &LaneType)) {
        Py_CLEAR(lane);
        PyErr_SetString(PyExc_TypeError, "find_lane must return a Lane or None");
    }
    if (lane && epoch == cached.epoch) { /* else the answer was out of date before it came */
        cached.thread = thread->id;
        cached.context = thread->context_ver;
        cached.generators = generators;
        Py_XSETREF(cached.lane, Py_NewRef(lane));
    }
    return lane;
}

static PyObject *forget_lane(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    cached.epoch++;
    Py_CLEAR(cached.lane);
    Py_RETURN_NONE;
}

static PyObject *activate(PyObject *module, PyObject *args) {
    PyObject *find, *generators;
    if (!PyArg_ParseTuple(args, "OO!", &find, &PyDict_Type, &generators)) return NULL;
    Py_XSETREF(generator_lanes, Py_NewRef(generators));
    Py_XSETREF(find_lane, find == Py_None ? NULL : Py_NewRef(find));
    return forget_lane(module, NULL);
}

static PyObject *get_lane(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return current_lane(PyThreadState_Get());
}

/* ---- Writing records ---- */

static inline int now_ns(Log *log, int64_t *out) {
    if (log->clock != Py_None) {
        PyObject *value = PyObject_CallNoArgs(log->clock);
        if (!value) return -1;
        *out = PyLong_AsLongLong(value);
        Py_DECREF(value);
        return PyErr_Occurred() ? -1 : 0;
    }
#if PY_VERSION_HEX >= 0x030D0000
    return PyTime_PerfCounterRaw(out);
#else
    *out = _PyTime_GetPerfCounter();
    return 0;
#endif
}

static inline int enlist(Log *log, PyObject *table, Entry *entry) {
    if (entry->batch == log->batch) return 0;
    Py_ssize_t size = PyDict_GET_SIZE(table);
    PyObject *next = PyLong_FromSsize_t(size);
    PyObject *place = next ? PyDict_SetDefault(table, (PyObject *)entry, next) : NULL;
    Py_XDECREF(next);
    if (!place) return -1;
    entry->batch = log->batch;
    entry->slot = (uint32_t)PyLong_AsSsize_t(place);
    if (PyDict_GET_SIZE(table) > size) log->written_bytes += entry->size_bytes ? entry->size_bytes : ENTRY_BYTES;
    return 0;
}

static inline uint32_t distance(uint64_t id, uint64_t earlier) {
    return earlier && id - earlier <= UINT32_MAX ? (uint32_t)(id - earlier) : 0;
}

static inline int write_record(Log *log, Lane *lane, const Frame *frame, int64_t end_ns) {
    if (log->next == log->end) {
        PyObject *chunk = PyByteArray_FromStringAndSize(NULL, CHUNK_RECORDS * sizeof(Record));
        if (!chunk) return -1;
        int status = PyList_Append(log->chunks, chunk);
        Py_DECREF(chunk);
        if (status < 0) return -1;
        log->next = (Record *)PyByteArray_AS_STRING(chunk);
        log->end = log->next + CHUNK_RECORDS;
    }
    if (enlist(log, log->scopes, frame->scope) < 0 || enlist(log, log->lanes, &lane->entry) < 0) return -1;
    *log->next++ = (Record){
        frame->id, frame->start_ns, end_ns,
        distance(frame->id, frame->link), distance(frame->id, frame->inference),
        frame->scope->slot, lane->entry.slot << FLAG_BITS | frame->flags,
    };
    log->written_bytes += sizeof(Record);
    return 0;
}

static int add_to_draft(Lane *lane, const Frame *frame, int64_t end_ns) {
    Draft *draft = frame->draft;
    if (draft->count == draft->capacity) {
        Py_ssize_t capacity = draft->capacity ? 2 * draft->capacity : 4;
        Drafted *spans = PyMem_Realloc(draft->spans, capacity * sizeof(Drafted));
        if (!spans) return PyErr_NoMemory(), -1;
        draft->spans = spans;
        draft->capacity = capacity;
    }
    draft->spans[draft->count++] = (Drafted){*frame, (Lane *)Py_NewRef(lane), end_ns};
    Py_INCREF(frame->scope);
    return 0;
}

/* Takes a span that has ended to the log, to its draft, or nowhere. */
static inline int finish(Lane *lane, const Frame *frame, int64_t end_ns) {
    Log *log = lane->log;
    if (frame->flags & SKIPPED) return 0;
    if (frame->draft && frame->draft->fate == UNDECIDED) return add_to_draft(lane, frame, end_ns);
    log->reserved_bytes -= frame->reserved_bytes;
    if (frame->draft && frame->draft->fate == DROPPED) return 0;
    if (!(frame->flags & MARK)) { /* a mark is no span, and is not counted */
        if (frame->draft)
            ++*log->begun;
        else
            log->open--;
    }
    return write_record(log, lane, frame, end_ns);
}

static inline void lose(Log *log, long long events) {
    log->lost += events;
    *log->begun += events;
}

/* Decides whether a new span is kept. If so it gets an id, and room. */
static inline void admit(Log *log, Frame *frame) {
    Draft *draft = frame->draft;
    if (draft && draft->fate != UNDECIDED) {
        frame->flags |= draft->fate == DROPPED ? UNSAMPLED : 0;
        draft = frame->draft = NULL;
    }
    if (frame->flags & UNSAMPLED) return;
    uint32_t size_bytes = draft ? DRAFTED_BYTES + frame->scope->size_bytes : sizeof(Record);
    int full = log->written_bytes + log->reserved_bytes + size_bytes > log->limit_bytes ||
               PyDict_GET_SIZE(log->lanes) >= MAX_LANES;
    if (full && (frame->flags & (MARK | CAUSED)) != (MARK | CAUSED)) frame->flags |= LOST;
    if (frame->flags & LOST) {
        if (draft)
            draft->lost++;
        else
            lose(log, 1);
        return;
    }
    frame->id = ++log->last_id;
    log->reserved_bytes += frame->reserved_bytes = size_bytes;
    if (!draft && !(frame->flags & MARK)) {
        log->open++;
        ++*log->begun;
    }
}

/* ---- The stack of a lane ---- */

/* What a span that began now would take on: link, inference, flags and draft. */
static inline Frame next_frame(const Lane *lane) {
    if (!lane->depth) return lane->outside;
    const Frame *top = &lane->frames[lane->depth - 1];
    return (Frame){
        .link = top->id,
        .inference = top->flags & HEAD ? top->id : top->inference,
        .flags = top->flags & (WARMUP | SKIPPED),
        .draft = top->draft,
    };
}

static void mark_partial(Lane *lane) {
    for (int i = lane->depth - 1; i >= 0 && !(lane->frames[i].flags & PARTIAL); i--)
        lane->frames[i].flags |= PARTIAL;
}

/* Returns 1 if the span has a frame. */
static inline int begin(Lane *lane, Entry *scope, uint32_t flags, uintptr_t owner, Draft *draft) {
    Log *log = lane->log;
    int64_t start_ns = 0;
    if (log->clock != Py_None && now_ns(log, &start_ns) < 0) return -1;
    if (log->closed) return 0;
    if (lane->depth == lane->capacity) {
        int capacity = lane->capacity ? 2 * lane->capacity : 2;
        Frame *frames = PyMem_Realloc(lane->frames, capacity * sizeof(Frame));
        if (!frames) return PyErr_NoMemory(), -1;
        lane->frames = frames;
        lane->capacity = capacity;
    }
    Frame frame = next_frame(lane);
    if (flags & HEAD) { /* its fate is its own, so it cannot lean on a span whose fate is different */
        if (frame.draft || frame.flags & SKIPPED) frame = (Frame){.flags = frame.flags & WARMUP};
        frame.draft = draft;
    }
    frame.scope = scope;
    frame.owner = owner;
    frame.flags |= flags | (lane->depth && frame.link ? 0 : CAUSED) | (lane->depth == MAX_DEPTH ? LOST : 0);
    admit(log, &frame);
    if (frame.flags & LOST && !(frame.flags & UNSAMPLED)) mark_partial(lane);
    if (lane->depth == MAX_DEPTH) return lane->too_deep++, 0;
    Py_INCREF(scope);
    Py_XINCREF(frame.draft);
    Frame *top = &lane->frames[lane->depth++];
    *top = frame;
    top->start_ns = start_ns;
    /* The real clock is read last, so that none of the above is in the span. */
    return log->clock == Py_None && !(frame.flags & SKIPPED) && now_ns(log, &top->start_ns) < 0 ? -1 : 1;
}

static inline int pop_frame(Lane *lane, int64_t end_ns, uint32_t flags) {
    Frame frame = lane->frames[--lane->depth];
    frame.flags |= flags | (lane->log->closed ? PARTIAL : 0);
    int status = finish(lane, &frame, end_ns);
    Py_DECREF(frame.scope);
    Py_XDECREF(frame.draft);
    return status;
}

/* Ends the frames above `depth`, which were left open, as by a suspended generator. */
static int cut_above(Lane *lane, int depth, int64_t end_ns) {
    lane->too_deep = 0;
    while (lane->depth > depth) {
        const Frame *top = &lane->frames[lane->depth - 1];
        unsigned int place = lane->cut_count++ % REMEMBERED_CUTS;
        lane->cuts[place].scope = top->scope;
        lane->cuts[place].owner = top->owner;
        if (pop_frame(lane, end_ns, PARTIAL) < 0) return -1;
    }
    return 0;
}

static inline int find_frame(const Lane *lane, const Entry *scope, uintptr_t owner) {
    int place = lane->depth - 1;
    while (place >= 0 && (lane->frames[place].scope != scope || lane->frames[place].owner != owner)) place--;
    return place;
}

/* For an event that ends in another generator than it began in, as under an AsyncExitStack. */
static int find_frame_of_any_owner(Lane *lane, const Entry *scope, uintptr_t owner) {
    for (int i = 0; i < REMEMBERED_CUTS; i++)
        if (lane->cuts[i].scope == scope && lane->cuts[i].owner == owner) return lane->cuts[i].scope = NULL, -1;
    int place = lane->depth - 1;
    while (place >= 0 && lane->frames[place].scope != scope) place--;
    return place;
}

static inline int end_event(Lane *lane, Entry *scope, uint32_t flags, uintptr_t owner) {
    int64_t end_ns;
    if (now_ns(lane->log, &end_ns) < 0) return -1;
    if (lane->too_deep) return lane->too_deep--, 0;
    int place = find_frame(lane, scope, owner);
    if (place < 0) place = find_frame_of_any_owner(lane, scope, owner);
    if (place < 0) return 0; /* it was cut, or was entered before the recording began */
    if (lane->depth > place + 1 && cut_above(lane, place + 1, end_ns) < 0) return -1;
    return pop_frame(lane, end_ns, flags);
}

/* ---- Scope ---- */

/* These two take over the reference to `found`. */
static inline int begin_on_each(PyObject *found, Entry *scope, uintptr_t owner) {
    int status = 0;
    for (Lane *lane = found == Py_None ? NULL : (Lane *)found; lane && status >= 0; lane = lane->under) {
        Py_SETREF(found, Py_NewRef(lane));
        status = begin(lane, scope, 0, owner, NULL);
    }
    Py_DECREF(found);
    return status;
}

static inline int end_on_each(PyObject *found, Entry *scope, uint32_t flags, uintptr_t owner) {
    int status = 0;
    for (Lane *lane = found == Py_None ? NULL : (Lane *)found; lane && status >= 0; lane = lane->under) {
        Py_SETREF(found, Py_NewRef(lane));
        status = end_event(lane, scope, flags, owner);
    }
    Py_DECREF(found);
    return status;
}

static PyObject *Scope_enter(Entry *self, PyObject *Py_UNUSED(ignored)) {
    if (find_lane) {
        PyThreadState *thread = PyThreadState_Get();
        PyObject *lane = current_lane(thread);
        if (!lane || begin_on_each(lane, self, running_generator(thread)) < 0) return NULL;
    }
    return Py_NewRef(self);
}

/* A signal's handler raised inside find_lane. The span must still end, and then that exception goes on. */
static PyObject *end_after_exception(Entry *scope, PyThreadState *thread) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *lane = current_lane(thread);
    if (lane) end_on_each(lane, scope, FAILED, running_generator(thread));
    PyErr_Restore(type, value, traceback);
    return NULL;
}

static PyObject *Scope_exit(Entry *self, PyObject *const *args, Py_ssize_t count) {
    if (find_lane) {
        PyThreadState *thread = PyThreadState_Get();
        PyObject *lane = current_lane(thread);
        if (!lane) return end_after_exception(self, thread);
        if (end_on_each(lane, self, count && args[0] != Py_None ? FAILED : 0, running_generator(thread)) < 0)
            return NULL;
    }
    Py_RETURN_NONE;
}

static PyMethodDef Scope_methods[] = {
    {"__enter__", (PyCFunction)Scope_enter, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)(void (*)(void))Scope_exit, METH_FASTCALL, NULL},
    {NULL},
};

static PyMemberDef Scope_members[] = {
    {"size_bytes", T_UINT, offsetof(Entry, size_bytes), 0, NULL},
    {NULL},
};

static PyTypeObject ScopeType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "wlprof.recorder._core.Scope",
    .tp_basicsize = sizeof(Entry),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_methods = Scope_methods,
    .tp_members = Scope_members,
};

/* ---- Draft ---- */

static void release_drafted(Drafted *spans, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        Py_DECREF(spans[i].frame.scope);
        Py_DECREF(spans[i].lane);
    }
    PyMem_Free(spans);
}

static void Draft_dealloc(Draft *self) {
    release_drafted(self->spans, self->count);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject DraftType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "wlprof.recorder._core.Draft",
    .tp_basicsize = sizeof(Draft),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)Draft_dealloc,
};

/* The next two are converters for PyArg_ParseTuple. They give borrowed references. */
static int to_draft(PyObject *object, Draft **out) {
    if (object != Py_None && !Py_IS_TYPE(object, &DraftType))
        return PyErr_SetString(PyExc_TypeError, "expected a Draft or None"), 0;
    *out = object == Py_None ? NULL : (Draft *)object;
    return 1;
}

static int to_position(PyObject *object, Frame *out) {
    unsigned long long link, inference;
    if (!PyTuple_Check(object)) return PyErr_SetString(PyExc_TypeError, "expected a position"), 0;
    *out = (Frame){0};
    if (!PyArg_ParseTuple(object, "KKIO&", &link, &inference, &out->flags, to_draft, &out->draft)) return 0;
    out->link = link;
    out->inference = inference;
    out->flags &= WARMUP | SKIPPED;
    return 1;
}

/* ---- Lane ---- */

static PyObject *Lane_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *log = PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, 0) : Py_None;
    if (!Py_IS_TYPE(log, &LogType)) return PyErr_Format(PyExc_TypeError, "a Lane's first argument is its Log");
    Lane *self = (Lane *)type->tp_alloc(type, 0);
    if (self) self->log = (Log *)Py_NewRef(log);
    return (PyObject *)self;
}

static int Lane_init(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords)) {
    return 0;
}

static void Lane_dealloc(Lane *self) {
    for (int i = 0; i < self->depth; i++) {
        Py_DECREF(self->frames[i].scope);
        Py_XDECREF(self->frames[i].draft);
    }
    PyMem_Free(self->frames);
    Py_XDECREF(self->outside.draft);
    Py_XDECREF(self->under);
    Py_XDECREF(self->log);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *Lane_position(Lane *self, PyObject *Py_UNUSED(ignored)) {
    Frame next = next_frame(self);
    return Py_BuildValue("KKIN", (unsigned long long)next.link, (unsigned long long)next.inference,
                         next.flags | (self->too_deep ? LOST : 0),
                         Py_NewRef(next.draft ? (PyObject *)next.draft : Py_None));
}

static PyObject *Lane_follow(Lane *self, PyObject *position) {
    Frame outside;
    if (!to_position(position, &outside)) return NULL;
    Draft *old = self->outside.draft;
    Py_XINCREF(outside.draft);
    self->outside = outside;
    Py_XDECREF(old);
    Py_RETURN_NONE;
}

static PyObject *Lane_lie_on(Lane *self, PyObject *under) {
    if (under != Py_None && !PyObject_TypeCheck(under, &LaneType))
        return PyErr_Format(PyExc_TypeError, "expected a Lane or None");
    Py_XSETREF(self->under, under == Py_None ? NULL : (Lane *)Py_NewRef(under));
    Py_RETURN_NONE;
}

static PyObject *Lane_open_scopes(Lane *self, PyObject *Py_UNUSED(ignored)) {
    PyObject *scopes = PyList_New(0);
    for (int i = 0; scopes && i < self->depth; i++)
        if (PyList_Append(scopes, (PyObject *)self->frames[i].scope) < 0) Py_CLEAR(scopes);
    return scopes;
}

static PyObject *Lane_mark_partial(Lane *self, PyObject *Py_UNUSED(ignored)) {
    mark_partial(self);
    Py_RETURN_NONE;
}

static PyObject *Lane_begin(Lane *self, PyObject *args) {
    Entry *scope;
    unsigned int flags;
    PyObject *owner;
    Draft *draft;
    if (!PyArg_ParseTuple(args, "O!IOO&", &ScopeType, &scope, &flags, &owner, to_draft, &draft)) return NULL;
    int status = begin(self, scope, flags & (HEAD | WARMUP | UNSAMPLED), (uintptr_t)owner, draft);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

static PyObject *Lane_end(Lane *self, PyObject *args) {
    Entry *scope, *written_as;
    unsigned int flags;
    PyObject *owner;
    int64_t end_ns;
    if (!PyArg_ParseTuple(args, "O!IOO!", &ScopeType, &scope, &flags, &owner, &ScopeType, &written_as) ||
        now_ns(self->log, &end_ns) < 0)
        return NULL;
    int place = find_frame(self, scope, (uintptr_t)owner);
    if (place < 0) {
        self->too_deep -= self->too_deep > 0;
        Py_RETURN_FALSE;
    }
    if (cut_above(self, place + 1, end_ns) < 0) return NULL;
    Py_SETREF(self->frames[place].scope, (Entry *)Py_NewRef(written_as));
    return pop_frame(self, end_ns, flags & (FAILED | PARTIAL)) < 0 ? NULL : Py_NewRef(Py_True);
}

static PyObject *Lane_add(Lane *self, PyObject *args) {
    Entry *scope;
    long long start_ns, end_ns;
    Frame frame;
    unsigned int flags;
    if (!PyArg_ParseTuple(args, "O!LLO&I", &ScopeType, &scope, &start_ns, &end_ns, to_position, &frame, &flags))
        return NULL;
    frame.scope = scope;
    frame.start_ns = start_ns;
    frame.flags |= flags & (FAILED | PARTIAL | CAUSED | LATE | MARK);
    admit(self->log, &frame);
    return finish(self, &frame, end_ns) < 0 ? NULL : PyLong_FromUnsignedLongLong(frame.id);
}

static PyObject *Lane_cut(Lane *self, PyObject *Py_UNUSED(ignored)) {
    int64_t end_ns;
    if (self->depth && (now_ns(self->log, &end_ns) < 0 || cut_above(self, 0, end_ns) < 0)) return NULL;
    Py_RETURN_NONE;
}

static PyMethodDef Lane_methods[] = {
    {"position", (PyCFunction)Lane_position, METH_NOARGS, NULL},
    {"follow", (PyCFunction)Lane_follow, METH_O, NULL},
    {"lie_on", (PyCFunction)Lane_lie_on, METH_O, NULL},
    {"open_scopes", (PyCFunction)Lane_open_scopes, METH_NOARGS, NULL},
    {"mark_partial", (PyCFunction)Lane_mark_partial, METH_NOARGS, NULL},
    {"begin", (PyCFunction)Lane_begin, METH_VARARGS, NULL},
    {"end", (PyCFunction)Lane_end, METH_VARARGS, NULL},
    {"add", (PyCFunction)Lane_add, METH_VARARGS, NULL},
    {"cut", (PyCFunction)Lane_cut, METH_NOARGS, NULL},
    {NULL},
};

static PyMemberDef Lane_members[] = {
    {"depth", T_INT, offsetof(Lane, depth), READONLY, NULL},
    {"under", T_OBJECT, offsetof(Lane, under), READONLY, NULL},
    {NULL},
};

static PyTypeObject LaneType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "wlprof.recorder._core.Lane",
    .tp_basicsize = sizeof(Lane),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = Lane_new,
    .tp_init = Lane_init,
    .tp_dealloc = (destructor)Lane_dealloc,
    .tp_methods = Lane_methods,
    .tp_members = Lane_members,
};

/* ---- Log ---- */

static void Log_dealloc(Log *self) {
    if (self->counter.obj) PyBuffer_Release(&self->counter);
    Py_XDECREF(self->clock);
    Py_XDECREF(self->chunks);
    Py_XDECREF(self->scopes);
    Py_XDECREF(self->lanes);
    Py_TYPE(self)->tp_free(self);
}

static int count_in(Log *log, PyObject *counter) {
    if (PyObject_GetBuffer(counter, &log->counter, PyBUF_WRITABLE) < 0) return -1;
    if (log->counter.len < (Py_ssize_t)sizeof(long long) || (uintptr_t)log->counter.buf % sizeof(long long))
        return PyErr_SetString(PyExc_ValueError, "the counter must start with an aligned 64-bit integer"), -1;
    log->begun = log->counter.buf;
    return 0;
}

static PyObject *Log_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    long long limit_bytes;
    PyObject *clock, *counter;
    if (!PyArg_ParseTuple(args, "LOO", &limit_bytes, &clock, &counter)) return NULL;
    Log *self = (Log *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->limit_bytes = limit_bytes;
    self->clock = Py_NewRef(clock);
    self->batch = ++last_batch;
    self->begun = &self->own_begun;
    if (!(self->chunks = PyList_New(0)) || !(self->scopes = PyDict_New()) || !(self->lanes = PyDict_New()) ||
        (counter != Py_None && count_in(self, counter) < 0))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *Log_lose(Log *self, PyObject *events) {
    long long count = PyLong_AsLongLong(events);
    if (PyErr_Occurred()) return NULL;
    lose(self, count);
    Py_RETURN_NONE;
}

static PyObject *Log_settle(Log *self, PyObject *args) {
    Draft *draft;
    int keep, status = 0;
    if (!PyArg_ParseTuple(args, "O!p", &DraftType, &draft, &keep)) return NULL;
    if (draft->fate == UNDECIDED) {
        Drafted *spans = draft->spans;
        Py_ssize_t count = draft->count;
        draft->fate = keep ? KEPT : DROPPED;
        draft->spans = NULL;
        draft->count = draft->capacity = 0;
        if (keep) lose(self, draft->lost);
        for (Py_ssize_t i = 0; i < count && status >= 0; i++)
            status = finish(spans[i].lane, &spans[i].frame, spans[i].end_ns);
        release_drafted(spans, count);
    }
    return status < 0 ? NULL : PyBool_FromLong(draft->fate == KEPT);
}

static PyObject *Log_drain(Log *self, PyObject *Py_UNUSED(ignored)) {
    /* Allocating can run the collector, and so other threads: do all of it before touching the log. */
    PyObject *result = Py_BuildValue("(NNN)", PyList_New(0), PyDict_New(), PyDict_New());
    if (!result) return NULL;
    if (self->next != self->end) {
        PyObject *last = PyList_GET_ITEM(self->chunks, PyList_GET_SIZE(self->chunks) - 1);
        if (PyByteArray_Resize(last, (char *)self->next - PyByteArray_AS_STRING(last)) < 0)
            return Py_DECREF(result), NULL;
    }
    PyObject **tables[] = {&self->chunks, &self->scopes, &self->lanes};
    for (int i = 0; i < 3; i++) {
        PyObject *empty = PyTuple_GET_ITEM(result, i);
        PyTuple_SET_ITEM(result, i, *tables[i]);
        *tables[i] = empty;
    }
    self->next = self->end = NULL;
    self->batch = ++last_batch;
    self->written_bytes = 0;
    return result;
}

static PyMethodDef Log_methods[] = {
    {"lose", (PyCFunction)Log_lose, METH_O, NULL},
    {"settle", (PyCFunction)Log_settle, METH_VARARGS, NULL},
    {"drain", (PyCFunction)Log_drain, METH_NOARGS, NULL},
    {NULL},
};

static PyMemberDef Log_members[] = {
    {"limit_bytes", T_LONGLONG, offsetof(Log, limit_bytes), 0, NULL},
    {"written_bytes", T_LONGLONG, offsetof(Log, written_bytes), READONLY, NULL},
    {"lost", T_LONGLONG, offsetof(Log, lost), READONLY, NULL},
    {"open", T_LONGLONG, offsetof(Log, open), READONLY, NULL},
    {"closed", T_BOOL, offsetof(Log, closed), 0, NULL},
    {NULL},
};

static PyTypeObject LogType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "wlprof.recorder._core.Log",
    .tp_basicsize = sizeof(Log),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Log_new,
    .tp_dealloc = (destructor)Log_dealloc,
    .tp_methods = Log_methods,
    .tp_members = Log_members,
};

/* ---- Labels ---- */

static inline int is_ascii_within(PyObject *text, Py_ssize_t most_chars) {
    return PyUnicode_CheckExact(text) && PyUnicode_IS_ASCII(text) && PyUnicode_GET_LENGTH(text) <= most_chars;
}

static PyObject *plain_labels_bytes(PyObject *Py_UNUSED(module), PyObject *labels) {
    if (!PyDict_CheckExact(labels) || PyDict_GET_SIZE(labels) > MAX_LABELS) return PyLong_FromLong(0);
    Py_ssize_t place = 0, size_bytes = VARIANT_BYTES;
    PyObject *key, *value;
    while (PyDict_Next(labels, &place, &key, &value)) {
        int plain = is_ascii_within(key, MAX_KEY_CHARS) && PyUnicode_GET_LENGTH(key) &&
                    PyUnicode_CompareWithASCIIString(key, "name");
        int overflow = 0;
        if (is_ascii_within(value, MAX_VALUE_CHARS))
            size_bytes += PyUnicode_GET_LENGTH(value);
        else if (!plain || !PyUnicode_CompareWithASCIIString(key, "phase"))
            plain = 0;
        else if (PyLong_CheckExact(value))
            PyLong_AsLongLongAndOverflow(value, &overflow);
        else
            plain = PyBool_Check(value) || (PyFloat_CheckExact(value) && isfinite(PyFloat_AS_DOUBLE(value)));
        if (!plain || overflow) return PyLong_FromLong(0);
        size_bytes += LABEL_BYTES;
    }
    return PyLong_FromSsize_t(size_bytes);
}

static PyMethodDef module_methods[] = {
    {"activate", activate, METH_VARARGS, NULL},
    {"current_lane", get_lane, METH_NOARGS, NULL},
    {"forget_lane", forget_lane, METH_NOARGS, NULL},
    {"plain_labels_bytes", plain_labels_bytes, METH_O, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_core", .m_size = -1, .m_methods = module_methods};

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &ScopeType) < 0 || PyModule_AddType(module, &LaneType) < 0 ||
                   PyModule_AddType(module, &LogType) < 0 || PyModule_AddType(module, &DraftType) < 0))
        Py_CLEAR(module);
    return module;
}
