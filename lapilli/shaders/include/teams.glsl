// How the row kernels divide their work (ops/reduce/teams.py decides).
//
// A matrix is a grid of rows, each of push.width elements and cut into segments. A task is one
// segment of one row, and a team of TEAM invocations does it, which take its vec4s in turn.
// The kernel's push block has tasks, rows, columns, width and segment, and <name>_step0, _step1
// and _step for each binding that ROW and AT are used on.

layout(constant_id = 9) const uint TEAM = 1;
layout(constant_id = 10) const bool TEAM_IS_SUBGROUP = false;
layout(constant_id = 11) const uint HELD = 0;  // the vec4s of a row that each invocation keeps in registers
layout(constant_id = 20) const bool FILLED = false;  // the row fills them, and no team is idle
const uint SLOTS = HELD > 0u ? HELD : 1u;

// Where the team is the workgroup, the compiler can see that its task is uniform.
#ifdef SUBGROUP_ARITHMETIC
#define MEMBER (TEAM == GROUP_SIZE ? LANE : gl_SubgroupInvocationID)
#define TEAM_INDEX (TEAM == GROUP_SIZE ? GROUP : GROUP * (GROUP_SIZE / TEAM) + gl_SubgroupID)
#else
#define MEMBER (LANE % TEAM)
#define TEAM_INDEX (TEAM == GROUP_SIZE ? GROUP : GROUP * (GROUP_SIZE / TEAM) + LANE / TEAM)
#endif

uvec2 cell;       // the row's place in the grid
uint part;        // which of its segments
uint begin, end;  // that segment's elements
bool leader;      // whether this invocation writes what the team found

// Sets the variables above for a task. A team without one still meets the barriers, on an empty
// segment of the last row.
void take(uint task) {
    bool busy = task < push.tasks;
    uint row = min(task, push.tasks - 1u);
    part = cell.x = 0u;
    // A software driver divides one lane at a time, and can skip these branches.
    if (push.tasks > push.rows) {
        part = row / push.rows;
        row -= part * push.rows;
    }
    if (push.rows > push.columns) cell.x = row / push.columns;
    cell.y = row - cell.x * push.columns;
    begin = part * push.segment;
    end = busy ? begin + min(push.segment, push.width - begin) : begin;
    leader = busy && MEMBER == 0u;
}

// These index a binding at the task's row, and load or store n elements of it from `at` on.
#define ROW(NAME) (cell.x * push.NAME##_step0 + cell.y * push.NAME##_step1)
#define AT(NAME, at) (ROW(NAME) + (at) * push.NAME##_step)
#define LOAD(NAME, at, n) NAME##_load4(AT(NAME, at), push.NAME##_step, n)
#define STORE(NAME, at, n, v) NAME##_store4(AT(NAME, at), push.NAME##_step, n, v)

// These are the heads of loops over a member's vec4s: those in a range, and those that it holds.
#define EACH_QUAD(at, from, to) for (uint at = from + 4u * MEMBER; at < to; at += 4u * TEAM)
#define EACH_HELD(k, at) UNROLL for (uint k = 0u, at = 4u * MEMBER; k < HELD; k++, at += 4u * TEAM)
#define REST(at) (FILLED ? 4u : left(end, at))  // a constant spares the masks and the branches

// EACH_TERM and TERMS are EACH_QUAD and LOAD for a sum, in which any member may take any element. With
// ADDRESSES the team is the workgroup, and rows are contiguous float32 with whole vec4s for every member.
#ifdef ADDRESSES
#define EACH_TERM(at, from, to) for (uint at = from; at < to; at += 4u * TEAM)
#define TERMS(SLOT, NAME, further, at, n) \
    dealt4(Words(ADDRESS(SLOT, NAME, ROW(NAME) + (further) + min(at, push.width - 4u * TEAM))))
#else
#define EACH_TERM(at, from, to) EACH_QUAD(at, from, to)
#define TERMS(SLOT, NAME, further, at, n) NAME##_load4(AT(NAME, at) + (further), push.NAME##_step, n)
#endif

// Keeps the first n components, and zeroes the rest.
vec4 only(uint n, vec4 v) { return mix(vec4(0), v, first(n)); }

// TEAM_REDUCTION declares a function that combines a value of each member and gives the result to all.
// The function has barriers, so every invocation of the workgroup must call it.
#ifdef SUBGROUP_ARITHMETIC
#define TEAM_REDUCTION(T, NAME, subgroup_reduce, combine)                                          \
    shared T NAME##_slots[GROUP_SIZE];                                                             \
    T NAME(T v) {                                                                                  \
        v = subgroup_reduce(v);                                                                    \
        if (TEAM_IS_SUBGROUP) return v;                                                            \
        if (subgroupElect()) NAME##_slots[gl_SubgroupID] = v;                                      \
        barrier();                                                                                 \
        v = NAME##_slots[0];                                                                       \
        for (uint i = 1u; i < gl_NumSubgroups; i++) v = combine(v, NAME##_slots[i]);               \
        barrier();                                                                                 \
        return v;                                                                                  \
    }
#else
// A tree of two wide levels, which needs fewer barriers than a binary one.
const uint FAN = TEAM < 16u ? TEAM : 16u;
#define TEAM_REDUCTION(T, NAME, subgroup_reduce, combine)                                          \
    shared T NAME##_slots[GROUP_SIZE];                                                             \
    T NAME(T v) {                                                                                  \
        if (TEAM == 1u) return v;                                                                  \
        NAME##_slots[LANE] = v;                                                                    \
        barrier();                                                                                 \
        if (TEAM > FAN) {                                                                          \
            if (MEMBER < FAN) {                                                                    \
                for (uint i = FAN; i < TEAM; i += FAN) v = combine(v, NAME##_slots[LANE + i]);     \
                NAME##_slots[LANE] = v;                                                            \
            }                                                                                      \
            barrier();                                                                             \
        }                                                                                          \
        v = NAME##_slots[LANE - MEMBER];                                                           \
        for (uint i = 1u; i < FAN; i++) v = combine(v, NAME##_slots[LANE - MEMBER + i]);           \
        barrier();                                                                                 \
        return v;                                                                                  \
    }
#endif

#define PLUS(a, b) ((a) + (b))
TEAM_REDUCTION(float, team_sum, subgroupAdd, PLUS)
TEAM_REDUCTION(int, team_max, subgroupMax, max)

// Maxima are taken over ranks (rank_of), since a GPU's own max promises nothing for NaN.
const int LEAST_RANK = int(0x80000000), MINUS_INFINITY_RANK = -0x7F800000, NAN_RANK = 0x7FFFFFFF;
ivec4 ranks_of(vec4 v) { return ivec4(rank_of(v.x), rank_of(v.y), rank_of(v.z), rank_of(v.w)); }
float ranked(int rank) { return intBitsToFloat(rank < 0 ? -rank | LEAST_RANK : rank); }
int greatest(ivec4 v) { return max(max(v.x, v.y), max(v.z, v.w)); }
