// Rows too long for one team take two dispatches. In MEASURE each team leaves two numbers about
// its segment. In APPLY each team merges those of the whole row, and writes its own segment.
// The kernel binds INOUT(_, partials) and has push.segments.

const uint WHOLE = 0, MEASURE = 1, APPLY = 2;
layout(constant_id = 12) const uint PHASE = 0;

#define EACH_SEGMENT(s) for (uint s = MEMBER; s < push.segments; s += TEAM)

void put_partial(vec2 v) {
    if (!leader) return;
    partials_store(ROW(partials) + 2u * part, v.x);
    partials_store(ROW(partials) + 2u * part + 1u, v.y);
}

vec2 partial(uint s) {
    return vec2(partials_load(ROW(partials) + 2u * s), partials_load(ROW(partials) + 2u * s + 1u));
}
