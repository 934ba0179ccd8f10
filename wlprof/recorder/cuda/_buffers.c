/* Takes CUPTI's activity records, and queues the few fields that wlprof needs. _buffers.pyi documents it.
 *
 * CUPTI calls back while it holds locks of its own, so a callback that waited for the GIL could deadlock the
 * program. That is why this part is C. It needs no CUDA header or library: cupti.py passes in the two functions
 * that it calls, and checks that the version is one whose records have the offsets below.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* These stand in records.py too. All but SWITCH, NODE and CLONE are CUPTI's own numbers. */
enum { SWITCH = 0, COPY = 1, FILL = 2, DRIVER_CALL = 4, RUNTIME_CALL = 5, KERNEL = 10, PEER_COPY = 22 };
enum { NODE = 100, CLONE = 101 };
enum { DRIVER_DOMAIN = 1, RESOURCE_DOMAIN = 3, NODE_CLONED = 20 };
#define NO_PYTHON 1

typedef struct {
    uint32_t kind, name;
    int64_t start_ns, end_ns;
    uint32_t correlation, place, device, status;
    uint64_t detail, bytes;
} Record;

#define BUFFER_BYTES (256 * 1024)
#define MOST_QUEUED (1 << 20)
#define NAME_BUCKETS 4096
#define UNWANTED_PLACES (1 << 18)
#define MOST_GENERATORS 4096

typedef struct Buffer {
    struct Buffer *next;
    int64_t lent_ns;
    _Alignas(16) uint8_t data[BUFFER_BYTES];
} Buffer;

typedef struct Name {
    struct Name *next_in_bucket, *next_new;
    uint32_t number;
    char text[];
} Name;

static int (*next_record)(uint8_t *buffer, size_t size, uint8_t **record);
static int (*find_node_id)(void *node, uint64_t *id);
static atomic_int follows_tasks, system_thread_ids, generation, listening, ran_graph;
static _Thread_local struct {
    uint64_t task;
    int generation;
    int64_t call_start_ns; /* 0 outside a call that is to be queued */
} here;

/* The correlations of recent calls whose work is timed only because CUPTI has to stay on. It is not queued. */
static _Atomic uint32_t unwanted[UNWANTED_PLACES];

/* The exception states of the generators that hold an inference open. They are only compared, and 0 is a free place. */
static _Atomic uintptr_t generators[MOST_GENERATORS];
static atomic_int generator_places;
static pthread_mutex_t generators_lock = PTHREAD_MUTEX_INITIALIZER; /* for changing them */

/* Buffers have a lock of their own, so that a launch never waits while another buffer is being read. */
static pthread_mutex_t lent_lock = PTHREAD_MUTEX_INITIALIZER, queue_lock = PTHREAD_MUTEX_INITIALIZER;
static Buffer *lent;
static Record *queue;
static size_t queued, capacity, dropped;
static Name *buckets[NAME_BUCKETS], *new_names;
static uint32_t name_count;

static int64_t read_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static int64_t now_ns(void) { return read_ns(CLOCK_MONOTONIC); }

static uint32_t thread_id(void) {
    return system_thread_ids ? (uint32_t)syscall(SYS_gettid) : (uint32_t)(uintptr_t)pthread_self();
}

/* ---- The queue. These two need queue_lock. ---- */

static void push(Record record) {
    if (queued == capacity) {
        size_t larger = capacity ? 2 * capacity : 1024;
        Record *moved = larger <= MOST_QUEUED ? realloc(queue, larger * sizeof(Record)) : NULL;
        if (!moved) {
            dropped++;
            return;
        }
        queue = moved;
        capacity = larger;
    }
    queue[queued++] = record;
}

/* Names are numbered from 1. They are copied, as CUPTI's may go when the program unloads the kernel. */
static uint32_t number_name(const char *text) {
    if (!text) return 0;
    size_t length = 0, hash = 0;
    for (; text[length]; length++) hash = hash * 31 + (unsigned char)text[length];
    Name **bucket = &buckets[hash % NAME_BUCKETS], *name = *bucket;
    while (name && strcmp(name->text, text)) name = name->next_in_bucket;
    if (!name && (name = malloc(sizeof(Name) + length + 1))) {
        name->next_in_bucket = *bucket;
        name->next_new = new_names;
        name->number = ++name_count;
        memcpy(name->text, text, length + 1);
        *bucket = new_names = name;
    }
    return name ? name->number : 0;
}

/* ---- CUPTI's callbacks ---- */

static void push_alone(Record record) {
    pthread_mutex_lock(&queue_lock);
    push(record);
    pthread_mutex_unlock(&queue_lock);
}

#define U32(offset) (*(const uint32_t *)(from + (offset)))
#define U64(offset) (*(const uint64_t *)(from + (offset)))

static void push_work(Record work) {
    if (work.detail) ran_graph = 1;
    if (!ran_graph || unwanted[work.correlation % UNWANTED_PLACES] != work.correlation) push(work);
}

static void read_record(const uint8_t *from) {
    uint32_t kind = U32(0);
    if (kind == DRIVER_CALL || kind == RUNTIME_CALL) /* CUpti_ActivityAPI */
        push((Record){kind, U32(4), U64(8), U64(16), U32(32), U32(28), .status = U32(36)});
    else if (kind == KERNEL) /* CUpti_ActivityKernel9 to 13 */
        push_work((Record){kind, number_name((const char *)(uintptr_t)U64(104)), U64(16), U64(24), U32(92), U32(48),
                           U32(40), .detail = U64(144)});
    else if (kind == COPY || kind == FILL) /* CUpti_ActivityMemcpy5 to 7, and Memset4 and 5 */
        push_work((Record){kind, kind == COPY ? U32(4) & 0xFFFFFF : 0, U64(16), U64(24), U32(44), U32(40), U32(32),
                           .detail = U64(64), .bytes = U64(8)});
    else if (kind == PEER_COPY) /* CUpti_ActivityMemcpyPtoP4 and 5 */
        push_work((Record){COPY, U32(4) & 0xFFFFFF, U64(16), U64(24), U32(60), U32(40), U32(32), .detail = U64(72),
                           .bytes = U64(8)});
}

static void lend_buffer(uint8_t **data, size_t *size, size_t *most_records) {
    Buffer *buffer = malloc(sizeof(Buffer));
    *data = buffer ? buffer->data : NULL;
    *size = buffer ? BUFFER_BYTES : 0;
    *most_records = 0;
    if (!buffer) return; /* CUPTI counts what it then drops */
    pthread_mutex_lock(&lent_lock);
    buffer->lent_ns = now_ns();
    buffer->next = lent;
    lent = buffer;
    pthread_mutex_unlock(&lent_lock);
}

static Buffer **find_lent(const uint8_t *data) {
    Buffer **link = &lent;
    while (*link && (*link)->data != data) link = &(*link)->next;
    return link;
}

static void take_buffer(void *Py_UNUSED(context), uint32_t Py_UNUSED(stream), uint8_t *data, size_t Py_UNUSED(size),
                        size_t used) {
    pthread_mutex_lock(&lent_lock);
    Buffer *buffer = *find_lent(data);
    pthread_mutex_unlock(&lent_lock);
    if (!buffer) return; /* another profiler left it behind, and it is theirs to free */
    for (uint8_t *record = NULL; used && next_record(data, used, &record) == 0;) {
        pthread_mutex_lock(&queue_lock); /* not around CUPTI's function, which may read our clock */
        read_record(record);
        pthread_mutex_unlock(&queue_lock);
    }
    pthread_mutex_lock(&lent_lock); /* only now, so that its records are always either awaited or queued */
    *find_lent(data) = buffer->next;
    pthread_mutex_unlock(&lent_lock);
    free(buffer);
}

/* A running generator links its own exception state into its thread's. */
static uintptr_t find_marked_generator(PyThreadState *thread) {
    int places = generator_places;
    for (_PyErr_StackItem *item = thread->exc_info; places && item; item = item->previous_item)
        for (int place = 0; place < places; place++)
            if (atomic_load_explicit(&generators[place], memory_order_relaxed) == (uintptr_t)item) return (uintptr_t)item;
    return 0;
}

/* Each task and greenlet has a context of its own, but generators share that of whoever resumes them. */
static uint64_t identify_task(PyThreadState *thread) { return (uintptr_t)thread->context + find_marked_generator(thread); }

/* A thread may read its own state without the GIL. */
static uint64_t find_task(void) {
    PyThreadState *thread = Py_IsInitialized() ? PyGILState_GetThisThreadState() : NULL;
#if PY_VERSION_HEX >= 0x030C0000
    if (!thread || thread->py_recursion_remaining == thread->py_recursion_limit) return NO_PYTHON;
#else
    if (!thread || thread->recursion_remaining == thread->recursion_limit) return NO_PYTHON;
#endif
    return identify_task(thread);
}

/* CUPTI reads this clock on the launching thread, which is the chance to see which task is running there. */
static uint64_t read_clock(void) {
    if (!follows_tasks) return read_ns(CLOCK_REALTIME); /* CUPTI's own choice, which another profiler may expect */
    int64_t time_ns = now_ns();
    uint64_t task = find_task();
    if (task != here.task || here.generation != generation) {
        here.task = task;
        here.generation = generation;
        push_alone((Record){SWITCH, .start_ns = time_ns, .place = thread_id(), .detail = task});
    }
    return time_ns;
}

/* `data` is a CUpti_ResourceData, whose third pointer is to a CUpti_GraphData. That has the node third, and then the
 * one that it is a copy of. */
static void see_node(uint32_t event, void *const *data) {
    void *const *graph = data[2];
    Record record = {event == NODE_CLONED ? CLONE : NODE, .start_ns = now_ns()};
    if (graph && !find_node_id(graph[2], &record.detail) &&
        (record.kind == NODE || !find_node_id(graph[3], &record.bytes)))
        push_alone(record);
}

/* `from` is a CUpti_CallbackData. It comes as a call begins and as it returns. */
static void see_call(uint32_t function, const uint8_t *from) {
    static const char replay[] = "cuGraphLaunch";
    if (U32(0) != 0) {
        if (here.call_start_ns)
            push_alone((Record){DRIVER_CALL, function, here.call_start_ns, read_clock(), U32(64), thread_id()});
        here.call_start_ns = 0;
        return;
    }
    const char *name = (const char *)(uintptr_t)U64(8);
    int wanted = listening;
    if (wanted && name && !strncmp(name, replay, sizeof(replay) - 1)) ran_graph = 1;
    if (ran_graph) atomic_store_explicit(&unwanted[U32(64) % UNWANTED_PLACES], wanted ? 0 : U32(64), memory_order_relaxed);
    here.call_start_ns = wanted ? now_ns() : 0;
}

static void see_event(void *Py_UNUSED(ours), int domain, uint32_t event, void *data) {
    if (domain == RESOURCE_DOMAIN)
        see_node(event, data);
    else if (domain == DRIVER_DOMAIN)
        see_call(event, data);
}

/* ---- For Python ---- */

static PyObject *connect_to(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long address, for_nodes;
    int system_ids;
    if (!PyArg_ParseTuple(args, "KKp", &address, &for_nodes, &system_ids)) return NULL;
    find_node_id = (int (*)(void *, uint64_t *))(uintptr_t)for_nodes;
    next_record = (int (*)(uint8_t *, size_t, uint8_t **))(uintptr_t)address;
    system_thread_ids = system_ids;
    generation++;
    follows_tasks = 1;
    return Py_BuildValue("KKKK", (unsigned long long)(uintptr_t)lend_buffer, (unsigned long long)(uintptr_t)take_buffer,
                         (unsigned long long)(uintptr_t)read_clock, (unsigned long long)(uintptr_t)see_event);
}

static PyObject *disconnect(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    follows_tasks = 0;
    for (size_t place = 0; ran_graph && place < UNWANTED_PLACES; place++) unwanted[place] = 0; /* ids may restart */
    pthread_mutex_lock(&lent_lock);
    for (Buffer *buffer = lent; buffer; buffer = buffer->next) buffer->lent_ns = INT64_MAX;
    pthread_mutex_unlock(&lent_lock);
    Py_RETURN_NONE;
}

static PyObject *listen_to_calls(PyObject *Py_UNUSED(module), PyObject *on) {
    listening = on == Py_True;
    Py_RETURN_NONE;
}

static PyObject *has_run_graph(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return PyBool_FromLong(ran_graph);
}

static PyObject *drain(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    int64_t oldest_ns = INT64_MAX;
    Record *records;
    Name *names;
    size_t count, lost;
    Py_BEGIN_ALLOW_THREADS
    pthread_mutex_lock(&lent_lock);
    for (Buffer *buffer = lent; buffer; buffer = buffer->next)
        if (buffer->lent_ns < oldest_ns) oldest_ns = buffer->lent_ns;
    pthread_mutex_unlock(&lent_lock);
    pthread_mutex_lock(&queue_lock);
    records = queue, count = queued, lost = dropped, names = new_names;
    queue = NULL, new_names = NULL;
    queued = capacity = dropped = 0;
    pthread_mutex_unlock(&queue_lock);
    Py_END_ALLOW_THREADS

    PyObject *data = PyBytes_FromStringAndSize((const char *)records, count * sizeof(Record)), *named = PyDict_New();
    free(records);
    for (; named && names; names = names->next_new) {
        PyObject *number = PyLong_FromUnsignedLong(names->number), *text = PyBytes_FromString(names->text);
        if (!number || !text || PyDict_SetItem(named, number, text) < 0) Py_CLEAR(named);
        Py_XDECREF(number);
        Py_XDECREF(text);
    }
    return Py_BuildValue("NNnL", data, named, (Py_ssize_t)lost, (long long)oldest_ns);
}

static PyObject *identify_caller(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return Py_BuildValue("IK", thread_id(), (unsigned long long)identify_task(PyThreadState_Get()));
}

static PyObject *mark_generator(PyObject *Py_UNUSED(module), PyObject *frame) {
    if (!PyFrame_Check(frame)) return PyErr_Format(PyExc_TypeError, "expected a frame");
    PyObject *generator = PyFrame_GetGenerator((PyFrameObject *)frame);
    if (!generator) Py_RETURN_NONE;
    _PyErr_StackItem *item = PyThreadState_Get()->exc_info; /* its own is the one that lies inside it */
    while (item && (uintptr_t)item - (uintptr_t)generator >= (uintptr_t)Py_TYPE(generator)->tp_basicsize)
        item = item->previous_item;
    Py_DECREF(generator);
    if (!item) Py_RETURN_NONE;
    pthread_mutex_lock(&generators_lock);
    int place = 0;
    while (place < generator_places && generators[place]) place++;
    if (place < MOST_GENERATORS) {
        generators[place] = (uintptr_t)item;
        if (place == generator_places) generator_places++;
    }
    pthread_mutex_unlock(&generators_lock);
    return place < MOST_GENERATORS ? PyLong_FromLong(place) : Py_NewRef(Py_None);
}

static PyObject *unmark_generator(PyObject *Py_UNUSED(module), PyObject *number) {
    long place = PyLong_AsLong(number);
    if (place < 0 || place >= MOST_GENERATORS) return PyErr_Format(PyExc_ValueError, "that is no generator's mark");
    pthread_mutex_lock(&generators_lock);
    generators[place] = 0;
    while (generator_places && !generators[generator_places - 1]) generator_places--;
    pthread_mutex_unlock(&generators_lock);
    Py_RETURN_NONE;
}

static PyObject *count_queued(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    pthread_mutex_lock(&queue_lock);
    size_t count = queued;
    pthread_mutex_unlock(&queue_lock);
    return PyLong_FromSize_t(count);
}

static int read_loads(struct dl_phdr_info *library, size_t Py_UNUSED(size), void *loads) {
    *(unsigned long long *)loads = library->dlpi_adds;
    return 1;
}

static PyObject *has_context(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    static unsigned long long seen_loads;
    static int (*read_state)(int device, unsigned *flags, int *active); /* it fails until CUDA has been started */
    if (!read_state) {
        unsigned long long loads = 0;
        dl_iterate_phdr(read_loads, &loads);
        void *driver = loads == seen_loads ? NULL : dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
        seen_loads = loads;
        if (driver) read_state = (int (*)(int, unsigned *, int *))dlsym(driver, "cuDevicePrimaryCtxGetState");
    }
    unsigned flags;
    int active = 0;
    for (int device = 0; read_state && !active && read_state(device, &flags, &active) == 0;) device++;
    return PyBool_FromLong(active);
}

static PyMethodDef methods[] = {
    {"connect", connect_to, METH_VARARGS, NULL},
    {"disconnect", disconnect, METH_NOARGS, NULL},
    {"listen", listen_to_calls, METH_O, NULL},
    {"has_run_graph", has_run_graph, METH_NOARGS, NULL},
    {"drain", drain, METH_NOARGS, NULL},
    {"identify_caller", identify_caller, METH_NOARGS, NULL},
    {"mark_generator", mark_generator, METH_O, NULL},
    {"unmark_generator", unmark_generator, METH_O, NULL},
    {"count_queued", count_queued, METH_NOARGS, NULL},
    {"has_context", has_context, METH_NOARGS, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_buffers", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__buffers(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
