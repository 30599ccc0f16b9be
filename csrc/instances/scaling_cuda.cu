#include "instances/scaling.cpp"
