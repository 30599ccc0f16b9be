#include "bindings/amp_c.cpp"
#include "bindings/clip_grad.cpp"
#include "bindings/foreach.cpp"
#include "bindings/module.cpp"
