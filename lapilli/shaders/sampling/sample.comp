// Chooses a token for each row of logits; ops/sampling/sample.py describes the operands.
// A workgroup takes one row, and its invocations take the row's quads in turn. Each step is a pass
// over the row that runs only if the row's settings ask for it, so greedy decoding is one pass.
// Nothing is sorted: top-k and top-p are thresholds on the score, found a byte at a time.
#version 450
#include "include/common.glsl"

layout(push_constant) uniform Push {
    uint first_group, vocabulary, edits_size;
    uint logits_offset, logits_row, logits_step, settings_offset, edits_offset, last_tokens_offset, y_offset;
} push;

#include "include/elements.glsl"
#include "include/mathematics.glsl"
#include "include/philox.glsl"
INPUT(0, logits)
INPUT(1, settings)
INPUT(2, edits)
INPUT(3, last_tokens)
OUTPUT(4, y)

const uint TEMPERATURE = 0, TOP_K = 1, TOP_P = 2, MIN_P = 3, NEGATIVE_FACTOR = 4, POSITIVE_FACTOR = 5;
const uint SEED_LOW = 6, SEED_HIGH = 7, LOGPROBS = 8, EDITS = 9, PENDING = 10, SETTINGS_WORDS = 11;
const uint MOST_ALTERNATIVES = 20, RESULT_WORDS = 2u + 2u * MOST_ALTERNATIVES;
const float NOT_FINITE = -1.0, NONE_ALLOWED = -2.0, HIGHEST_SCORE = 1e30;
const float WHOLE_MASS = 2147483648.0;  // probabilities are summed as integers, which atomics can add
const uint DIGITS = 256, NO_TOKEN = 0xFFFFFFFFu, STRIDE = 4u * GROUP_SIZE;

shared uint histogram[DIGITS];
shared float partial_sums[GROUP_SIZE];
shared uint best_key, best_token, found_digit;

int setting(uint field) { return settings_int(GROUP * SETTINGS_WORDS + field); }
float real_setting(uint field) { return intBitsToFloat(setting(field)); }

// A key is an integer that orders as its float does. The key 0 is no float's, and marks a token
// that is out of the running.
uvec4 keys_of(vec4 x) {
    uvec4 size = magnitude_bits(x);
    return mix(0x80000000u + size, 0x80000000u - size, sign_bit(x));
}

vec4 floats_of(uvec4 keys) {
    return uintBitsToFloat(mix(keys - 0x80000000u, (0x80000000u - keys) | 0x80000000u, lessThan(keys, uvec4(0x80000000u))));
}

bvec4 are_tokens(uint token) { return first(left(push.vocabulary, token)); }

vec4 logit_quad(uint token) {
    return logits_load4(GROUP * push.logits_row + token * push.logits_step, push.logits_step, left(push.vocabulary, token));
}

int edits_start;
vec2 penalty_factors;
uint edit_word(uint index) { return edits_bits(min(uint(edits_start) + index, push.edits_size - 1u)); }
vec4 bounded(vec4 x) { return with_sign_of(x, size_up_to(x, HIGHEST_SCORE)); }

// The row's last token if its edits do not count that yet, and the bits of the shift that it gets.
uint pending_token = NO_TOKEN, pending_shift = 0u;

void find_pending_shift() {
    pending_token = uint(last_tokens_int(GROUP));
    uint shifts = 4u * ceil_div(push.vocabulary, 32u), header = pending_token / 32u * 4u;
    uint usual = shifts + edit_word(shifts - 1u) + uint(bitCount(edit_word(shifts - 2u)));
    uint shifted = edit_word(header + 2u), bit = 1u << (pending_token % 32u);
    uint own = usual + 1u + edit_word(header + 3u) + uint(bitCount(shifted & (bit - 1u)));
    pending_shift = edit_word((shifted & bit) != 0u ? own : usual);
}

// The keys of four tokens' scores, which are their logits after the row's edits.
uvec4 score_keys(uint token, vec4 logit) {
    bvec4 allowed = both(are_tokens(token), not(is_minus_infinity(logit)));
    vec4 scores = bounded(logit);
    if (edits_start >= 0) {
        uint header = token / 32u * 4u, shifted = edit_word(header + 2u);
        uvec4 bits = uvec4(1, 2, 4, 8) << (token % 32u);
        allowed = both(allowed, bvec4(edit_word(header) & bits));
        bvec4 is_pending = equal(token + uvec4(0, 1, 2, 3), uvec4(pending_token));
        if (any(either(bvec4(shifted & bits), is_pending))) {
            uvec4 entries = 4u * ceil_div(push.vocabulary, 32u) + edit_word(header + 3u) + uvec4(bitCount(shifted & (bits - 1u)));
            uvec4 shifts = uvec4(edit_word(entries.x), edit_word(entries.y), edit_word(entries.z), edit_word(entries.w));
            shifts = mix(mix(uvec4(0), shifts, bvec4(shifted & bits)), uvec4(pending_shift), is_pending);
            scores = op_add(scores, uintBitsToFloat(shifts));
        }
        vec4 factors = mix(penalty_factors.yyyy, penalty_factors.xxxx, sign_bit(scores));
        bvec4 repeated = either(bvec4(edit_word(header + 1u) & bits), is_pending);
        scores = bounded(mix(scores, op_multiply(scores, factors), repeated));
    }
    return mix(uvec4(0), keys_of(scores), allowed);
}

uvec4 score_keys(uint token) { return score_keys(token, logit_quad(token)); }
uvec4 logit_keys(uint token) { return mix(uvec4(0), keys_of(logit_quad(token)), are_tokens(token)); }

struct Candidate { uint key, token; };
const Candidate NOBODY = Candidate(0u, NO_TOKEN);

// Keeps the highest key, and the first of equal ones.
void consider(inout Candidate best, uvec4 keys, uint token) {
    UNROLL for (uint i = 0; i < 4u; i++) if (keys[i] > best.key) best = Candidate(keys[i], token + i);
}

Candidate best_of_group(Candidate mine) {
    barrier();
    if (LANE == 0u) { best_key = 0u; best_token = NO_TOKEN; }
    barrier();
    atomicMax(best_key, mine.key);
    barrier();
    if (mine.key == best_key) atomicMin(best_token, mine.token);
    barrier();
    return Candidate(best_key, best_token);
}

// A barrier must lie between two calls, since the second overwrites what the first returns.
float sum_of_group(float mine) {
    partial_sums[LANE] = mine;
    barrier();
    for (uint reach = GROUP_SIZE / 2u; reach > 0u; reach /= 2u) {
        if (LANE < reach) partial_sums[LANE] += partial_sums[LANE + reach];
        barrier();
    }
    return partial_sums[0];
}

float highest_score, temperature;

// The logarithms of the scores' weights. The highest score has the weight 1.
vec4 exponents_of(uvec4 keys) { return op_divide(op_subtract(floats_of(keys), vec4(highest_score)), vec4(temperature)); }

// The highest key at which the tokens from the top down add up to `target`, among those from the
// key `least` up. A token counts as its weight times `mass_scale`, or as 1 if that is zero.
uint threshold(uint least, uint target, float mass_scale) {
    uint prefix = 0u, known = 0u;
    for (int shift = 24; shift >= 0; shift -= 8) {
        for (uint digit = LANE; digit < DIGITS; digit += GROUP_SIZE) histogram[digit] = 0u;
        barrier();
        for (uint token = 4u * LANE; token < push.vocabulary; token += STRIDE) {
            uvec4 keys = score_keys(token);
            bvec4 counted = both(greaterThanEqual(keys, uvec4(least)), equal(keys & known, uvec4(prefix)));
            if (any(counted)) {
                uvec4 amounts = mass_scale > 0.0 ? uvec4(decay(exponents_of(keys)) * mass_scale + 0.5) : uvec4(1);
                UNROLL for (uint i = 0; i < 4u; i++) {
                    if (counted[i] && amounts[i] > 0u) atomicAdd(histogram[(keys[i] >> shift) % DIGITS], amounts[i]);
                }
            }
        }
        barrier();
        if (LANE == 0u) {  // only its `target` is kept up to date
            uint digit = DIGITS - 1u;
            for (; digit > 0u && histogram[digit] < target; digit--) target -= histogram[digit];
            found_digit = digit;
        }
        barrier();
        prefix |= found_digit << shift;
        known |= (DIGITS - 1u) << shift;
    }
    return max(prefix, least);
}

float weight_from(uint least) {
    float sum = 0.0;
    for (uint token = 4u * LANE; token < push.vocabulary; token += STRIDE) {
        uvec4 keys = score_keys(token);
        sum += total(mix(vec4(0), decay(exponents_of(keys)), greaterThanEqual(keys, uvec4(least))));
    }
    return sum_of_group(sum);
}

// Times with an exponential distribution. The short ones, by which an unlikely token wins, keep all
// their digits.
vec4 race_times(uint token, uvec2 seed) {
    uvec4 words = philox(uvec4(token / 4u, 0, 0, 0), seed);
    words = mix(words & ~0xFFu, words, lessThan(words, uvec4(1u << 24)));  // so that a float is exact
    vec4 uniforms = max(vec4(words), 0.5) * (1.0 / 4294967296.0);
    return -op_log1p(-uniforms);
}

uint draw(uint highest_key) {
    highest_score = floats_of(uvec4(highest_key)).x;
    uint least = 1u;
    int top_k = setting(TOP_K);
    if (top_k > 0 && uint(top_k) < push.vocabulary) least = threshold(least, uint(top_k), 0.0);
    float top_p = real_setting(TOP_P), min_p = real_setting(MIN_P);
    if (top_p < 1.0) {
        float mass_scale = WHOLE_MASS / weight_from(least);
        least = threshold(least, max(uint(max(top_p, 0.0) * WHOLE_MASS), 1u), mass_scale);
    }
    uvec2 seed = uvec2(setting(SEED_LOW), setting(SEED_HIGH));
    Candidate fastest = NOBODY;
    for (uint token = 4u * LANE; token < push.vocabulary; token += STRIDE) {
        uvec4 keys = score_keys(token);
        vec4 exponents = exponents_of(keys);
        bvec4 likely = either(greaterThanEqual(decay(exponents), vec4(min_p)), equal(keys, uvec4(highest_key)));
        bvec4 kept = both(greaterThanEqual(keys, uvec4(least)), likely);
        if (any(kept)) consider(fastest, mix(uvec4(0), keys_of(exponents - op_log(race_times(token, seed))), kept), token);
    }
    return best_of_group(fastest).token;
}

// Writes the chosen token's log-probability, and then the likeliest tokens with theirs.
void write_logprobs(uint chosen, uint alternatives, float highest_logit) {
    float sum = 0.0;
    for (uint token = 4u * LANE; token < push.vocabulary; token += STRIDE) {
        vec4 logit = logit_quad(token);
        sum += total(mix(vec4(0), decay(logit - highest_logit), both(are_tokens(token), is_finite(logit))));
    }
    vec4 log_sum = op_log(vec4(sum_of_group(sum)));
    Candidate last = Candidate(0xFFFFFFFFu, chosen);
    for (uint place = 0; place <= alternatives; place++) {
        if (place > 0u) {
            Candidate next = NOBODY;
            for (uint token = 4u * LANE; token < push.vocabulary; token += STRIDE) {
                uvec4 keys = logit_keys(token);
                bvec4 later_tie = both(equal(keys, uvec4(last.key)), greaterThan(token + uvec4(0, 1, 2, 3), uvec4(last.token)));
                consider(next, mix(uvec4(0), keys, either(lessThan(keys, uvec4(last.key)), later_tie)), token);
            }
            last = best_of_group(next);
        }
        if (LANE == 0u) {
            vec4 logit = vec4(logits_load(GROUP * push.logits_row + min(last.token, push.vocabulary - 1u) * push.logits_step));
            vec4 logprob = op_subtract(op_subtract(logit, vec4(highest_logit)), log_sum);
            y_store(GROUP * RESULT_WORDS + 2u * place, float(last.token));
            y_store(GROUP * RESULT_WORDS + 2u * place + 1u, mix(logprob, logit, is_minus_infinity(logit)).x);
        }
    }
}

void main() {
    edits_start = setting(EDITS);
    if (edits_start >= 0 && setting(PENDING) != 0) find_pending_shift();
    penalty_factors = vec2(real_setting(NEGATIVE_FACTOR), real_setting(POSITIVE_FACTOR));
    temperature = real_setting(TEMPERATURE);

    Candidate best = NOBODY;
    uvec4 highest = uvec4(0);  // of the logits' own keys, with NaN above all
    for (uint token = 4u * LANE; token < push.vocabulary; token += STRIDE) {
        vec4 logit = logit_quad(token);
        consider(best, score_keys(token, logit), token);
        highest = max(highest, mix(uvec4(0), mix(keys_of(logit), uvec4(0xFFFFFFFFu), is_nan(logit)), are_tokens(token)));
    }
    best = best_of_group(best);
    uint highest_key = best_of_group(Candidate(max(max(highest.x, highest.y), max(highest.z, highest.w)), 0u)).key;
    bool finite = highest_key < keys_of(vec4(INFINITY)).x, valid = finite && best.key > 0u;

    uint chosen = best.token, written = 1u;
    if (valid && temperature > 0.0) chosen = draw(best.key);
    if (valid && setting(LOGPROBS) >= 0) {
        uint alternatives = min(uint(setting(LOGPROBS)), min(MOST_ALTERNATIVES, push.vocabulary));
        write_logprobs(chosen, alternatives, floats_of(uvec4(highest_key)).x);
        written = 2u + 2u * alternatives;
    } else if (LANE == 0u) {
        y_store(GROUP * RESULT_WORDS, valid ? float(chosen) : finite ? NONE_ALLOWED : NOT_FINITE);
    }
    if (LANE >= written && LANE < RESULT_WORDS) y_store(GROUP * RESULT_WORDS + LANE, 0.0);
}
