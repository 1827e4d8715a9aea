#pragma once

namespace steppe {

/// Several lambdas as one overload set, for `std::visit`.
template <class... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};
template <class... Handlers>
Overloaded(Handlers...) -> Overloaded<Handlers...>;

}  // namespace steppe
