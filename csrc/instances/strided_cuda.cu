#include "instances/strided.cpp"
