#include "instances/int8_moments.cpp"
