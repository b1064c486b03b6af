// A thread that makes a Client's calls that can sleep: it opens the port, reads it, and closes it.
#pragma once

#include <memory>

#include "ibpmd/mad/umad.hpp"

namespace ibpmd::mad {

class Keeper {
 public:
  [[nodiscard]] static Result<Keeper> open(const UmadConfig& config, Duration timeout);
  Keeper(Keeper&&) noexcept = default;
  Keeper& operator=(Keeper&&) = delete;
  // Leaves the closing to the thread, and does not wait for it.
  ~Keeper();

  [[nodiscard]] UmadPort& transport() const noexcept;
  // Asks for the port to be read again; take_news() has the result a little later.
  void refresh();
  [[nodiscard]] std::optional<LocalPort> take_news();

 private:
  struct Shared;
  explicit Keeper(std::shared_ptr<Shared> shared) noexcept : shared_{std::move(shared)} {}
  static void run(const std::shared_ptr<Shared>& shared, const UmadConfig& config);

  std::shared_ptr<Shared> shared_;
};

}  // namespace ibpmd::mad
