#include "bindings/muon.cpp"
#include "bindings/optimizers.cpp"
