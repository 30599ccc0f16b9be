// Reduces each row of a matrix. The traversals (rows.cuh, rows_cpu.h) own threads, alignment and
// the slicing of long rows; an op owns the maths:
//   State                   what is known of part of a row; State{} knows nothing
//   op.skips(row)           whether to leave the row unread
//   op.add(state, run)      takes in a few neighbouring elements, in ascending order of column
//   op(a, b)                combines two states, in either order
//   op.finish(row, state)   writes the result
// A run has `first`, the column of its lane 0, and fold(identity, combine, term), which combines
// term(value, lane) over its elements. padded(filler) gives a run that may also hold lanes of
// `filler`, and is cheaper to fold.
#pragma once

#include "core/backend.h"
#include "core/reduce.h"
#include "type_shim.h"

namespace apex::reduce {

// Each row is contiguous.
struct Rows {
  const void* data;
  DType dtype;
  int64_t count;
  int64_t length;
  int64_t stride;

  template <class S>
  [[nodiscard]] APEX_HD const S* start(int64_t row) const {
    return static_cast<const S*>(data) + row * stride;
  }
};

}  // namespace apex::reduce
