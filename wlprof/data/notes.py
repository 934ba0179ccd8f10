"""The code of every note. Programs rely on these, so none is ever renamed. docs/notes.md is made from here."""

from enum import StrEnum, auto

NO_LAUNCH_MESSAGE = "{:,} kernels and copies have no launch in the file, so no op is charged for them."
"""A reader gives it the count in a whole file, and a report that in the counted inferences."""


class Code(StrEnum):
    """Each is equal to its name in lower case, which is what a `Note` stores."""

    # Recording
    EVENTS_LOST = auto()
    """Events did not fit the recording, or a destination did not take them, so figures are incomplete."""
    RECORDING_LIMIT = auto()
    """The recording reached its limit of memory or of nesting."""
    NEVER_ENDED = auto()
    """Events were still open when their thread or task ended."""
    SLOW_RECORDER = auto()
    """The recorder's C core does not work on this Python, so its slower twin recorded."""
    CHILDREN_NOT_FLUSHED = auto()
    """On this Python, a live recording cannot flush when a `multiprocessing` child exits."""
    FOLDER_UNWRITABLE = auto()
    """Spans could not be written to a live recording's folder."""
    INTERLEAVED_INFERENCES = auto()
    """Inferences overlapped on one track without nesting. They were cut short, and are partial."""
    LATE_SPANS_LOST = auto()
    """An engine did not supply the layers of some inferences, which are partial."""
    LATE_SPANS_CLIPPED = auto()
    """An engine's times did not fit the run that they belong to, and were cut."""
    PROCESS_DIED = auto()
    """A process of a live recording died before it had sent all its spans. They are counted as lost."""
    SPOOL_FULL = auto()
    """The temporary folder of `wlprof record` filled up. Later events are counted as lost."""
    SLOW_INFERENCES = auto()
    """Inferences that were kept only for being over `slow_ms` are left out of statistics."""

    # What a report counts
    OUTSIDE_INFERENCE = auto()
    """Spans ran outside any inference, and are in no row."""
    ONLY_WARMUP = auto()
    """Every inference is warm-up."""
    NO_EVENTS = auto()
    """The profile has no events, or only set-up."""
    NO_OPERATORS = auto()
    """An engine or a tool marked inferences that have no operator events, so all their time is unattributed."""
    FAILED_INFERENCES = auto()
    """Inferences ended in an exception. They are left out unless no whole one exists."""
    PARTIAL_INFERENCES = auto()
    """Inferences were cut short or lost events. They are left out unless no whole one exists."""
    PARTIAL_EVENTS = auto()
    """In a profile that marks no inference, spans were cut short or lost events."""
    MIXED_INFERENCES = auto()
    """Inferences have several names or phases. Tables show each apart; the overall figures mix them."""
    MIXED_SIZES = auto()
    """Inferences that are averaged together differ in the size of their inputs, or in their work."""
    MANY_SECTIONS = auto()
    """There are so many names, phases or values that only those with the most time have rows of their own."""
    SELECTED_INFERENCES = auto()
    """A filter left some inferences out."""
    LOOKS_LIKE_WARMUP = auto()
    """The first inference of another tool's file, or of modules on CUDA, is much slower than the rest, and counts."""
    STARVED = auto()
    """The run often waited for a core, so its times are too long and no layer is called slow."""
    UNDER_CLOCK_STEP = auto()
    """Most calls took under a microsecond, which is the clock's step, so their times and their order mislead."""
    FALLBACK = auto()
    """Layers did not run on the preferred backend."""
    ABOVE_ROOF = auto()
    """Layers ran faster than the machine's peaks allow, so they have no share of the roof."""
    FILE_BY_FILE = auto()
    """A large folder was read one file at a time, which leaves some figures out."""
    FILES_OVERLAP = auto()
    """In such a folder no inference is marked and files overlap in time, so shares are left out too."""
    FIRST_CALL_COSTS = auto()
    """A file of format 1 has the shapes of each kernel's first call only, and its costs assume that all were alike."""

    # Running a model
    CHECK_PASSED = auto()
    """`--check` found the outputs equal to an independent run's."""
    INTERRUPTED = auto()
    """Ctrl-C or another signal ended the run early. The finished iterations are kept."""
    WORKER_FAILED = auto()
    """A worker process failed after others had finished."""
    COUNTING_FAILED = auto()
    """Counting FLOPs and bytes failed or was interrupted, so some are missing. Times are whole."""
    NO_PEAKS = auto()
    """The machine's peaks could not be measured."""
    REFERENCE_ONLY = auto()
    """The slow reference backend ran, because ONNX Runtime is not installed."""
    DEVICE_UNUSED = auto()
    """`--device` was given, but no listed backend uses a device."""
    PROVIDER_FALLBACK = auto()
    """An ONNX Runtime provider is missing, failed to start or took no node."""
    PROVIDER_OPTIONS_UNUSED = auto()
    """Provider options went to ONNX Runtime's CPU provider, which takes none."""
    UNMAPPED_KERNELS = auto()
    """Kernels are under the engine's own names, with no source layers."""
    UNNAMED_KERNELS = auto()
    """XNNPACK does not say which layer a kernel runs."""
    OTHER_SIGNATURES = auto()
    """A LiteRT model has several signatures, and only the first ran."""
    GENERATED_INPUTS_STEER = auto()
    """The values of generated inputs decide how much work the model does, so real ones may take another time."""
    INPUTS_SAVED = auto()
    """`--save-inputs` kept a model's inputs. The note has the command that runs it on them."""
    INPUTS_NOT_SAVED = auto()
    """`--save-inputs` could not keep a model's inputs."""
    SHORT_MASK = auto()
    """A decoder's mask is shorter than its cache and new tokens together, so attention does less work."""
    NO_CACHE = auto()
    """A decoder has no cache, so each generated token computes the whole sequence again."""
    ENCODER_NOT_RUN = auto()
    """Only the decoder of an encoder-decoder model ran, so the time to the first token lacks the encoder's."""
    RAW_COUNTERS = auto()
    """An OpenVINO device's counters may be of the last run alone."""
    COUNTERS_EXCEED_RUN = auto()
    """OpenVINO's counters add up to more than a run, so latency is left out."""
    LAUNCH_TIMES = auto()
    """Modules on a GPU were timed on the host, so their rows show launches and not kernels."""
    LAUNCH_BOUND = auto()
    """The GPU mostly waits for the host to launch kernels."""
    LIBRARY_CHANGED = auto()
    """A private part of PyTorch or ONNX Runtime is missing or has changed. The note says what that costs."""
    OPAQUE_MODULE = auto()
    """A PyTorch module that is scripted, or compiled by another backend than Inductor, is one row."""
    NO_CUDA_CLOCK = auto()
    """CUDA kernels were not timed, as CUPTI is missing, of an unknown version, or in use by another profiler."""
    UNSEEN_LAUNCHES = auto()
    """A thread that opened no event launched CUDA work during inferences, and that work is left out."""
    UNMARKED_REPLAY = auto()
    """A CUDA graph that holds no instrumented model's call was replayed outside any inference or event."""
    INPUTS_MUTATED = auto()
    """A module changed its inputs, so the iterations of `run` were not alike."""
    TOKENS_FROM_PASSES = auto()
    """A call of `generate` could not be followed, so its tokens are counted from its passes."""
    STEP_APART = auto()
    """The parts of a training step could not be joined, so each is an inference of its own."""
    BACKWARD_UNATTRIBUTED = auto()
    """Over a tenth of a backward pass is under no module."""

    # Recording a script
    SCRIPT_FAILED = auto()
    """The script ended with an error or a signal."""
    SCRIPT_CRASHED = auto()
    """The script ended abruptly, so its last events are missing."""
    NOT_WATCHED = auto()
    """A library that the script imported could not be profiled."""
    SESSION_NOT_WATCHED = auto()
    """The script profiles an ONNX Runtime session itself, so that session has no kernels here."""
    GRAPH_NOT_SAVED = auto()
    """An optimised graph could not be saved, so its kernels keep ONNX Runtime's names."""
    DUMP_MISSING = auto()
    """ONNX Runtime wrote no profile for a session. Only files of format 1 have this."""
    KERNELS_LOST = auto()
    """Runs came after a session's profiling had ended, and are left out. Only files of format 1 have this."""
    PROFILER_COST = auto()
    """The latency of recorded ONNX Runtime runs includes the cost of its profiler."""
    SECOND_SESSION = auto()
    """ONNX Runtime could not profile single runs, so sampled ones ran in a second session."""
    COMPILED_CODE = auto()
    """Some compiled or exported code was not timed inside, so the modules that it calls have no rows."""

    # Other tools' files
    FILE_LEFT_OUT = auto()
    """A file in a folder could not be read."""
    CUT_SHORT = auto()
    """The file stops early. What was whole is kept."""
    TRUNCATED = auto()
    """ONNX Runtime, or the profiler of JAX and TensorFlow, reached its limit of events."""
    STRAY_BYTES = auto()
    """Names hold bytes that JSON does not allow, which were replaced."""
    NOT_A_NUMBER = auto()
    """The JSON holds NaN or Infinity, which were read as unknown."""
    SHORTENED_NAMES = auto()
    """OpenVINO's console output cuts long names short."""
    NO_SCOPES = auto()
    """A JAX or TensorFlow trace does not say which scope its compiled ops came from."""
    SEVERAL_DEVICES = auto()
    """The times of several devices are added up."""
    NO_STEPS = auto()
    """A JAX trace marks no step, so several calls of a function count as one inference."""
    CONCURRENT_STEPS = auto()
    """Steps of several threads overlap, so an op may be counted in its neighbour's step."""
    SEVERAL_REPORTS = auto()
    """The file holds several profiles, and only the last whole one is read."""
    AVERAGES_ONLY = auto()
    """The file gives means, and does not say over how many runs."""
    MODEL_NAMES = auto()
    """How much of the profile `--model` could name."""
    IMPOSSIBLE_COST = auto()
    """A count of FLOPs or bytes is negative or past 64 bits, and is left out."""
    OVERLAPPING_SPANS = auto()
    """Spans overlap without nesting. Each counts in full."""
    UNFINISHED_SPANS = auto()
    """Spans never end, or end before they start, and are left out."""
    UNFINISHED_EVENTS = auto()
    """Kineto events have a negative duration, and count as 0."""
    UNMATCHED_ENDS = auto()
    """End events have no beginning, and are left out."""
    ASYNCHRONOUS_SPANS = auto()
    """Asynchronous slices are left out, as they overlap the work on threads."""
    SEVERAL_PROCESSES = auto()
    """A trace that marks no inference shows several processes. Their times are added up, as one inference."""
    SEVERAL_SERVICES = auto()
    """Spans were called from another process, so their time is also in their caller's."""
    REPEATED_IDS = auto()
    """Spans share an id."""
    MISSING_PARENTS = auto()
    """Spans name a parent that is not in the file."""
    OTHER_SPANS = auto()
    """Spans that wlprof did not record are left out of a trace that it exported."""
    NO_LAUNCH = auto()
    """Kernels have no launch in the file, so no op is charged for them."""
    GRAPH_KERNELS = auto()
    """A graph launched kernels whose layers are unknown, so each kernel is a row."""
    PYTHON_FUNCTIONS = auto()
    """Python functions other than modules have no rows."""
    UNKNOWN_EVENTS = auto()
    """Events of categories that wlprof does not know are left out."""
    HOST_TIMES = auto()
    """The profile has no kernel events, so times on a GPU are the host's."""
    LITTLE_EXPLAINED = auto()
    """ONNX Runtime's nodes explain under half of the runs' time."""
    OPAQUE_PARTITION = auto()
    """Rows are compiled partitions, whose layers ONNX Runtime cannot see."""
    OPAQUE_SUBGRAPH = auto()
    """Rows are subgraphs that TensorRT times only as a whole."""
    LAYERS_EXCEED_LATENCY = auto()
    """trtexec's layers add up to much more than the latency that it measured without its profiler."""
    OPAQUE_DELEGATE = auto()
    """A LiteRT delegate runs many operators as one row."""
    INNER_TABLES = auto()
    """LiteRT's tables of subgraphs and of a delegate's insides are left out."""
    RARE_OPERATORS = auto()
    """LiteRT operators that ran in only some runs are left out."""
    CONTROL_FLOW = auto()
    """A LiteRT control-flow operator is left out, as those inside it have rows."""
    TOTAL_MISMATCH = auto()
    """OpenVINO's rows differ from the file's own total."""
    NO_KERNEL_TIMES = auto()
    """Arm NN's profile has no GPU kernel times."""
    KERNELS_EXCEED_LAYER = auto()
    """Neon kernel times exceed their layer's, and are left out."""
    SHIFTED_VALUES = auto()
    """Arm NN filed times under kernels that ran only once. They were moved back."""
    RAGGED = auto()
    """Arm NN's events do not all have one time for each run."""

    # Comparing
    ONE_PROCESS = auto()
    """A side has one process, so a change cannot be told from noise."""
    NOISY = auto()
    """The runs vary too much for a verdict."""
    FEW_PROCESSES = auto()
    """A stored side has too few processes for an unchanged model ever to pass the gate."""
    BASELINE_OPTIONS = auto()
    """A model ran with options of the stored side."""
    BASELINE_LEFT_OUT = auto()
    """A model ran without some of the stored side's options, or without its inputs' values."""
    MORE_ITERATIONS = auto()
    """Each process ran more iterations, as the budget's percentile needs them."""
    CHECK_IS_PER_SIDE = auto()
    """`--check` tested each side against itself, which says nothing of how their outputs differ."""
    FEW_MATCHED = auto()
    """Under 80% of the time is in layers that both sides have."""
    DIFFERENT_MACHINE = auto()
    """The sides ran on different CPUs."""
    DIFFERENT_HOST = auto()
    """The sides ran on different hosts."""
    DIFFERENT_DEVICE = auto()
    """The sides ran on different devices."""
    DIFFERENT_THREADS = auto()
    """The sides ran with different numbers of threads."""
    DIFFERENT_SHAPES = auto()
    """The sides ran on inputs of different shapes."""
    DIFFERENT_MIX = auto()
    """The sides ran their kinds of inference in different proportions."""
    UNCHECKED_SHAPES = auto()
    """A gate could not check that the sides ran on the same shapes."""
    UNGATED_OUTPUTS = auto()
    """The outputs differ badly, and the gate has no limit on them."""
    DIFFERENT_VERSIONS = auto()
    """The sides ran with different versions of a library."""

    # Sweeping
    CONFIGURATIONS_FAILED = auto()
    """Some configurations of a sweep failed, or were not run. Their rows have the reasons."""
    NO_WINNER = auto()
    """No configuration meets the limits."""
    WINNER_UNSURE = auto()
    """The winner's measured latency is within the budget, but not by enough for its runs to be sure."""
    RIVAL_UNSURE = auto()
    """A configuration that may be faster than the winner is over the budget as measured, but not surely."""
    SCALING_UNKNOWN = auto()
    """The profiles that would show which layers stop scaling disagree with the sweep's timing, so none is named."""
    NO_SQNR = auto()
    """A configuration's outputs could not be scored against the first model's."""
    UNSAVED_FILES = auto()
    """The winner's command names files for a model or arrays that were given in memory. Save them first."""
    UNLIKE_ITEMS = auto()
    """A swept dimension changes the size of an item, so items a second favour its smaller values."""

    # Accuracy
    SAMPLE_TIMED = auto()
    """Of a folder of samples, only the first is timed, or generated inputs if other sizes were asked for."""
    GENERATED_ACCURACY = auto()
    """Accuracy was measured on generated inputs, which say little of real data."""
    OUTPUTS_LEFT_OUT = auto()
    """The new model lacks some of the old one's outputs."""
    OUTPUTS_CROSSED = auto()
    """The new model's outputs have other names, and come in another order."""
    EXAMPLE_ACCURACY = auto()
    """Accuracy was measured on an exported program's example inputs, which are often not real data."""
    INPUTS_FILLED_IN = auto()
    """The given inputs lack a mask, token types or positions, so accuracy is on generated ones."""
    ODD_SAMPLE = auto()
    """One sample has a far lower SQNR than the usual one."""
    FLOAT16_WIDENED = auto()
    """A CPU may compute a float16 model in a wider type, so its accuracy can flatter what a GPU gives."""
    PRECISION_LOWERED = auto()
    """OpenVINO chose to compute in a 16-bit type, which adds error of its own."""
    RANDOM_OUTPUTS = auto()
    """The old model's outputs differ between two runs on the same inputs."""
    NO_ACCURACY = auto()
    """The outputs were not compared: a side is a stored profile, or the models cannot take the same inputs."""
    NO_LAYER_ERRORS = auto()
    """The outputs were compared, but the layers could not be."""
    LAYERS_UNEXPLAINED = auto()
    """The layers' errors, taken one at a time, are far from adding up to the model's."""
    FIRST_PASS_ACCURACY = auto()
    """A decoder's accuracy is that of its pass over the prompt."""

    # Exporting
    SYNTHETIC_TIMELINE = auto()
    """Spans have no start or no duration in their source, so they are drawn one after another."""
    DECODES_ADDED_UP = auto()
    """In the trace of a long request, most decodes are added up, so that its size is bounded."""
    NO_WALL_CLOCK = auto()
    """The source does not say when it ran, so it is drawn as ending now."""
    OLD_TRACES = auto()
    """The traces are over an hour old, so a viewer's default search misses them."""
    RECEIVER_WARNING = auto()
    """The receiver accepted the spans with a warning."""
    SPANS_REPEATED = auto()
    """Spans were sent again after no answer, so some may show twice."""
    LEFT_OUT = auto()
    """The HTML page leaves out some rows, inferences or spans."""
