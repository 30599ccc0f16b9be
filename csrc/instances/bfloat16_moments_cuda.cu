#include "instances/bfloat16_moments.cpp"
