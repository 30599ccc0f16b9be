#include "instances/arithmetic.cpp"
