#include "bindings/loss_ops.cpp"
#include "bindings/norm_autograd.cpp"
#include "bindings/norm_ops.cpp"
#include "bindings/reduce_ops.cpp"
