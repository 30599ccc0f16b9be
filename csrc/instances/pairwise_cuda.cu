#include "instances/pairwise.cpp"
