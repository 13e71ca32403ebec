// For kernels that fetch ahead. It must come before elements.glsl.
//
// RADV and ANV move a load from a readonly buffer down to the block that uses it, which puts a fetch
// behind the products that should hide it. With ORDERED_LOADS no input is declared readonly, so each
// load stays where it is written. Other drivers must not get this: NVK would then bypass its first cache.
#ifdef ORDERED_LOADS
#define readonly
#endif
