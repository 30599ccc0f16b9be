#include "instances/muon.cpp"
