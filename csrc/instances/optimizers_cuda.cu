#include "instances/optimizers.cpp"
