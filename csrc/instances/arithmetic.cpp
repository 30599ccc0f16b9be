#include "multi_tensor/arithmetic.h"

#include "multi_tensor/instantiate.h"

namespace apex::multi_tensor {

APEX_TASK(Upload);
APEX_OP(ClearSign);
APEX_OP(Unary<Exp>);
APEX_OP(Binary<Add>);
APEX_OP(Binary<Multiply>);
APEX_OP(Binary<Divide>);
APEX_OP(Binary<Remainder>);
APEX_OP(Ternary<Lerp>);
APEX_OP(Copy);

}  // namespace apex::multi_tensor
