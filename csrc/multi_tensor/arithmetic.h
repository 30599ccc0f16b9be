// In-place arithmetic over lists. A rule maps an element and its arguments to the new element.
#pragma once

#include "core/exp.h"
#include "core/scalar.h"
#include "multi_tensor/apply.h"

namespace apex::multi_tensor {

struct Abs {
  template <class T>
  APEX_HD T operator()(T x) const {
    return std::abs(x);
  }

  // In this form a compiler sees that 16 bits need not be widened.
  APEX_HD float operator()(float x) const {
    return bit_cast<float>(bit_cast<uint32_t>(x) & 0x7fffffff);
  }
};

struct Exp {
  template <class T>
  APEX_HD T operator()(T x) const {
    return exponential(x);
  }
};

struct Add {
  double alpha;

  template <class T>
  APEX_HD T operator()(T x, T y) const {
    return x + static_cast<T>(alpha) * y;
  }
};

struct Multiply {
  template <class T>
  APEX_HD T operator()(T x, T y) const {
    return x * y;
  }
};

struct Divide {
  template <class T>
  APEX_HD T operator()(T x, T y) const {
    return x / y;
  }
};

template <class T>
APEX_HD T with_sign_of(T divisor, T rest) {
  return rest != 0 && (rest < 0) != (divisor < 0) ? rest + divisor : rest;
}

// Has the divisor's sign.
struct Remainder {
  template <class T>
  APEX_HD T operator()(T x, T y) const {
    return with_sign_of(y, std::fmod(x, y));
  }

  // The same bits without fmod(), which a CPU cannot vectorise.
  struct Shortcut {
    template <class T>
    static bool takes(T x, T y) {
      return std::abs(x / y) < 1 / std::numeric_limits<T>::epsilon() && is_finite(y);
    }

    template <class T>
    T operator()(T x, T y) const {
      // Exact, though the quotient may have been rounded up to the next integer.
      const T rest = std::fma(-std::trunc(x / y), y, x);
      return with_sign_of(y, std::copysign(with_sign_of(std::copysign(y, x), rest), x));
    }
  };
};

// Goes from the nearer end, so that weights 0 and 1 are exact.
struct Lerp {
  template <class T>
  APEX_HD T operator()(T x, T end, T weight) const {
    const bool near_start = std::abs(weight) < static_cast<T>(0.5);
    return (near_start ? x : end) + (near_start ? weight : weight - 1) * (end - x);
  }
};

// Puts a number for each row on the device, through a kernel argument as the rows themselves go.
struct Upload {
  static constexpr int kCapacity = kSmallLaunchBytes / sizeof(double) - 1;

  double* destination;
  double values[kCapacity];

  APEX_HD void operator()(int i) const { destination[i] = values[i]; }
};

template <class Backend>
const double* upload(const Backend& backend, std::span<const double> values, double* result) {
  for (size_t first = 0; first < values.size(); first += Upload::kCapacity) {
    const int count = std::min<size_t>(Upload::kCapacity, values.size() - first);
    Upload task;
    task.destination = result + first;
    std::copy_n(&values[first], count, task.values);
    run_each(backend, task, count);
  }
  return result;
}

// A rule's last argument is a number where its operand is absent.
template <class Rule, Access... kArguments>
struct InPlace : Elementwise<kUpdate, kArguments...> {
  static constexpr int kElements = 8;
  static constexpr bool kSinglePass = true;
  using FastTypes =
      Signatures<signature(kF32), signature(kF16, kF16, kF16), signature(kBF16, kBF16, kBF16),
                 signature(kF32, kF16), signature(kF32, kBF16)>;

  Rule rule;
  Scalar number;
  const double* numbers = nullptr;  // one for each row, in place of `number`

  template <class Tile, class T = typename Tile::Value>
  APEX_HD void operator()(Tile& tile) const {
    if constexpr (sizeof...(kArguments) > 0) {
      if (tile.dtype(sizeof...(kArguments)) == DType::kAbsent) {
        const T value = numbers != nullptr ? static_cast<T>(numbers[tile.row]) : number.get<T>();
        // A GPU would rather not hold the rule's code twice.
        if constexpr (!Tile::kOnCpu) {
          tile.each([value](auto&... operands) { last_of(operands...) = value; });
        } else {
          return follow(tile, [value](auto&... arguments) { last_of(arguments...) = value; });
        }
      }
    }
    follow(tile, [](auto&...) {});
  }

 private:
  // complete(arguments...) fills in what the tile lacks.
  APEX_CALLS_BACK
  template <class Tile, class Complete, class T = typename Tile::Value>
  APEX_HD void follow(Tile& tile, Complete complete) const {
    const auto with = [&](auto formula) {
      tile.each([complete, formula](T& x, auto... arguments) {
        complete(arguments...);
        x = formula(x, arguments...);
      });
    };
    if constexpr (Tile::kOnCpu && requires { typename Rule::Shortcut; }) {
      const T misfits = tile.fold(Sum{}, [complete](T x, auto... arguments) -> T {
        complete(arguments...);
        return Rule::Shortcut::takes(x, arguments...) ? 0 : 1;
      });
      if (misfits == 0) return with(typename Rule::Shortcut{});
    }
    with(rule);
  }

  template <class First, class... Rest>
  APEX_HD static First& last_of(First& first, Rest&... rest) {
    if constexpr (sizeof...(Rest) == 0) {
      return first;
    } else {
      return last_of(rest...);
    }
  }
};

// Converts as it goes.
struct Copy : Elementwise<kWrite, kRead> {
  static constexpr int kElements = 8;
  static constexpr bool kSinglePass = true;
  static constexpr bool kMovesBits = true;
  using FastTypes = Casts<signature(kBits16, kBits16)>;

  template <class Tile, class T = typename Tile::Value>
  APEX_HD void operator()(Tile& tile) const {
    tile.each([](T& to, T from) { to = from; });
  }
};

template <class Rule>
using Unary = InPlace<Rule>;
template <class Rule>
using Binary = InPlace<Rule, kOptionalRead>;
template <class Rule>
using Ternary = InPlace<Rule, kRead, kOptionalRead>;

struct ClearSign : Unary<Abs> {
  static constexpr bool kMovesBits = true;
  using FastTypes = Signatures<signature(kF32), signature(kBits16)>;
};

}  // namespace apex::multi_tensor
