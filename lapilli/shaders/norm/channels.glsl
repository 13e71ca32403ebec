// How the elements of a norm's row map to its weights. A row is some channels of push.inner
// elements each, and a parameter has one value for each channel of each column of the grid.

const uint ALONG = 0;        // inner is 1, so a quad has four neighbouring channels
const uint RUNS = 1;         // the team takes one channel at a time; a held row has only one
const uint PER_QUAD = 2;     // no quad straddles two channels
const uint PER_ELEMENT = 3;
layout(constant_id = 13) const uint MAPPING = 0;

// Declares NAME_at(at, n), and NAME_start(at), which must be called at the start of each run.
#define PARAMETER(NAME, absent)                                                                    \
    float NAME##_of_run;                                                                           \
    float NAME##_of(uint at) {                                                                     \
        return NAME##_load(cell.y * push.channels + min(at, push.width - 1u) / push.inner);        \
    }                                                                                              \
    void NAME##_start(uint at) { if (NAME##_present && MAPPING == RUNS) NAME##_of_run = NAME##_of(at); } \
    vec4 NAME##_at(uint at, uint n) {                                                              \
        if (!NAME##_present) return vec4(absent);                                                  \
        if (MAPPING == ALONG) return NAME##_load4(cell.y * push.channels + at, 1u, n);             \
        if (MAPPING == RUNS) return vec4(NAME##_of_run);                                           \
        if (MAPPING == PER_QUAD) return vec4(NAME##_of(at));                                       \
        return vec4(NAME##_of(at), NAME##_of(at + 1u), NAME##_of(at + 2u), NAME##_of(at + 3u));    \
    }

uint run_end(uint at) { return MAPPING == RUNS ? min(end, at - at % push.inner + push.inner) : end; }
#define EACH_RUN(from, to) \
    for (uint from = begin, to = run_end(begin); from < end; from = to, to = run_end(to))
