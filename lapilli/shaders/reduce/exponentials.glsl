// A row's greatest element and the sum of exponentials below it, in one pass over x.

int top = MINUS_INFINITY_RANK;  // the rank of the greatest element so far
float sum = 0.0;                // of exp(element - that one)

int top_of(vec4 v, uint n) { return greatest(mix(ivec4(top), ranks_of(v), first(n))); }

void raise_top(int rank) {
    sum *= rank > top ? decay(vec4(ranked(top) - ranked(rank))).x : 1.0;
    top = max(top, rank);
}

void measure_exponentials() {
    if (PHASE == APPLY) {
        EACH_SEGMENT(s) {
            vec2 other = partial(s);
            raise_top(rank_of(other.x));
            sum += other.y * decay(vec4(other.x - ranked(top))).x;
        }
    } else {
        EACH_QUAD(at, begin, end) {
            vec4 v = LOAD(x, at, end - at);
            raise_top(top_of(v, end - at));
            sum += total(only(end - at, decay(v - ranked(top))));
        }
    }
    raise_top(team_max(top));
    sum = team_sum(sum);
    if (PHASE == MEASURE) put_partial(vec2(ranked(top), sum));
}
