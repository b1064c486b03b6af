// The adapters of the host on which these tests run. Each has one peculiarity.
#pragma once

#include <string>

namespace ibpmd::test {

inline const std::string kOrdinary = "mlx5_0";
inline const std::string kSpare = "mlx5_1";  // For tests that remove or rename a device.
inline const std::string kNoWriteCombining = "mlx5_2";
inline const std::string kRelaxedRequired = "mlx5_3";
inline const std::string kRelaxedRefused = "mlx5_4";
inline const std::string kRelaxedBroken = "mlx5_5";
inline const std::string kMultiPlane = "mlx5_6";

}  // namespace ibpmd::test
