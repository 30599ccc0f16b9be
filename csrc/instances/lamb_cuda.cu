#include "instances/lamb.cpp"
