#pragma once

#include <algorithm>

namespace apex::bindings {

// A string as a template argument.
template <size_t N>
struct Literal {
  constexpr Literal(const char (&source)[N]) { std::copy_n(source, N, text); }
  char text[N];
};

}  // namespace apex::bindings
