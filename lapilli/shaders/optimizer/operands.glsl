// The operands of an optimiser's step. Each invocation takes four elements, and reads all that it
// needs before it writes, so an output may be the same memory as its input.
#include "include/elements.glsl"
INPUT(0, parameter)
INPUT(1, grad)
INPUT(2, schedule)  // the learning rate, and the number of this step, from 1
INPUT(3, average)
OUTPUT(4, new_parameter)
OUTPUT(5, new_average)

#define AT (4u * INVOCATION)
#define LOAD(name) name##_load4(AT, 1u, left(push.size, AT))
#define STORE(name, value) name##_store4(AT, 1u, left(push.size, AT), value)
