#pragma once

namespace expertly {

// Several lambdas as one visitor of a std::variant.
template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};

template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace expertly
